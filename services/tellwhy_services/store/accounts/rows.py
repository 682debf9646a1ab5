"""An account as a row of its table.

`key_hash`, `minted` and `retired_key_hashes` hold the first active key and the last few ended ones.
They are all that a replica of the previous release reads and writes, so they win where they differ
from `customer_keys`, which lists every key.
"""

from functools import lru_cache
from typing import Any

import msgspec
from msgspec.structs import asdict, replace
from sqlalchemy import ColumnElement, Row, select

from tellwhy_services.settings.gateway import parse_rate
from tellwhy_services.store.accounts.model import Account, Key, KeyState, Status
from tellwhy_services.store.schema import accounts

_MAX_RETIRED_HASHES = 5
_PLAIN = ("limit_usd", "connection", "sealed_upstream_key", "allow_shared_keys")
_KEYS = ("key_hash", "minted", "retired_key_hashes", "customer_keys")
_COLUMNS = ("id", "name", "status", "created_at", "revision", "rate_limit", *_KEYS, *_PLAIN)
_decode_keys = msgspec.json.Decoder(tuple[Key, ...]).decode
_parse_rate = lru_cache(maxsize=1024)(parse_rate)

ACCOUNTS = select(*(accounts.c[name] for name in _COLUMNS))


def has_key(key_hash: str) -> ColumnElement[bool]:
    found = accounts.c.key_hash == key_hash
    # A subquery for each, so that its partial index is used.
    for column in (accounts.c.retired_key_hashes, accounts.c.customer_keys):
        holders = select(accounts.c.id).where(column.is_not(None), column.contains(key_hash))
        found |= accounts.c.id.in_(holders)
    return found


def to_row(account: Account) -> dict[str, Any]:
    row = asdict(account) | {"rate_limit": account.rate_limit and str(account.rate_limit)}
    keys = account.keys
    del row["keys"]
    first = next(iter(account.active_keys), None)
    key_hash, minted = (first.hash, first.minted) if first else (None, False)
    ended = [key.hash for key in keys if not key.is_active]
    retired = " ".join(ended[:_MAX_RETIRED_HASHES]) or None
    is_all = _first_keys(key_hash, minted, retired) == keys
    listed = None if is_all else msgspec.json.encode(keys).decode()
    return row | dict(zip(_KEYS, (key_hash, minted, retired, listed), strict=True))


def from_row(row: Row[*tuple[Any, ...]]) -> Account:
    """Of a row that `ACCOUNTS` selected."""
    id_, name, status, created_at, revision, rate, key_hash, minted, retired, listed, *plain = row
    keys = _first_keys(key_hash, minted, retired)
    if listed and name:
        keys = _merged(keys, _decode_keys(listed))
    limit_usd, connection, sealed, shared = plain
    return Account(
        id_,
        name,
        Status(status),
        created_at,
        keys,
        limit_usd=limit_usd,
        connection=connection,
        sealed_upstream_key=sealed,
        allow_shared_keys=shared,
        rate_limit=rate and _parse_rate(rate),
        revision=revision,
    )


def _first_keys(key_hash: str | None, minted: bool, retired: str | None) -> tuple[Key, ...]:
    active = (Key(key_hash, minted),) if key_hash else ()
    if not retired:
        return active
    # Only a rotation puts a minted key in another's place.
    state = KeyState.REVOKED if minted else KeyState.REPLACED
    return (*active, *(Key(one, state=state) for one in retired.split()))


def _merged(first: tuple[Key, ...], listed: tuple[Key, ...]) -> tuple[Key, ...]:
    if listed[0].hash not in (key.hash for key in first):
        # The previous release has removed the account, and given its id to a new one.
        return first
    keys = {key.hash: key for key in listed}
    for key in first:
        if (known := keys.setdefault(key.hash, key)).is_active != key.is_active:
            keys[key.hash] = replace(known, state=key.state)
    return tuple(sorted(keys.values(), key=lambda key: not key.is_active))
