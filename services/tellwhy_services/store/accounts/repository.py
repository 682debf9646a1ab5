"""Accounts in the database. Each change takes the next revision, by which gateways follow."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Unpack

from msgspec.structs import asdict, replace
from sqlalchemy import ColumnElement, Connection, Row, and_, or_, select, update

from tellwhy._internal import printable
from tellwhy_services.errors import InputError, NotFound
from tellwhy_services.settings import Settings
from tellwhy_services.store.accounts.changes import (
    Changes,
    ChangeSet,
    Outcome,
    hash_of,
    read_rate_limit,
)
from tellwhy_services.store.accounts.model import (
    Account,
    Status,
    forwarded_account_id,
    new_key,
)
from tellwhy_services.store.activity import forget_account, forget_own_key, merge_accounts
from tellwhy_services.store.database import Store, is_among, take_numbers
from tellwhy_services.store.encryption import Cipher
from tellwhy_services.store.schema import accounts, requests, sequences, stored_responses
from tellwhy_services.store.writes import replace_rows

_BATCH_ROWS = 2000
_FIELDS = Account.__struct_fields__
_ACCOUNTS = select(*(accounts.c[name] for name in _FIELDS))
_EXISTING = _ACCOUNTS.where(accounts.c.name.is_not(None))


class Accounts:
    """`who` is an account's id or its name. What is refused raises `InputError`."""

    def __init__(self, store: Store, settings: Settings) -> None:
        self._store = store
        self._settings = settings

    def add(self, **values: Unpack[Changes]) -> tuple[Account, str | None]:
        """The new account, and the key that was made for it unless it came with one."""
        key = None if "key" in values or "key_sha256" in values else new_key()
        if key:
            values["key"] = key
        with self._changing() as db:
            changes = self._change_set(db, values)
            changes.add(values, minted=bool(key))
            account = _save(db, changes)[-1]
        self._move_requests(changes.merged)
        return account, key

    def add_forwarded(self, key_hash: str) -> Account:
        """The account of a key that an upstream has accepted, which is made if there is none.

        The key may be one that the account has retired.
        """
        with self._changing() as db:
            if row := db.execute(_EXISTING.where(_has_key(key_hash))).first():
                return _account(row)
            account_id = forwarded_account_id(key_hash)
            # Its account may have had so many keys since that this one is forgotten.
            if row := db.execute(_EXISTING.filter_by(id=account_id)).first():
                holder = _account(row)
                return replace(holder, retired_key_hashes=(*holder.retired_key_hashes, key_hash))
            new = Account(account_id, account_id, key_hash, Status.ACTIVE, time.time())
            return _write(db, [replace(new, minted=False)])[0]

    def change(self, who: str, **values: Unpack[Changes]) -> Account:
        with self._changing() as db:
            account = _find(db, who)
            changes = self._change_set(db, values, account)
            changes.change(account, values)
            account = (_save(db, changes) or [account])[-1]
        self._move_requests(changes.merged)
        return account

    def rotate(self, who: str) -> tuple[Account, str]:
        """The account and its new key. The old one stops working."""
        key, connections = new_key(), self._settings.connections
        with self._changing() as db:
            account = _find(db, who)
            only_forwards = all(one.forward_keys and not one.api_key_env for one in connections)
            if connections and only_forwards and not (account.minted or account.connection):
                raise InputError(
                    "This account's key is forwarded, and no connection could serve a key of ours. "
                    "Replace the key at the upstream, and import the new one."
                )
            changes = self._change_set(db, {}, account)
            changes.change(account, {"key": key}, minted=True)
            return _save(db, changes)[-1], key

    def remove(self, who: str) -> Account:
        with self._changing() as db:
            account = _find(db, who)
            _write(db, [account.removed()])
            forget_account(db, account.id)
            return account

    def import_rows(self, rows: Mapping[int, Changes], *, dry_run: bool = False) -> list[Outcome]:
        """Add or change the account of each row, all or none. Bad rows raise `RowErrors`."""

        def plan(db: Connection) -> tuple[ChangeSet, list[Outcome]]:
            existing = map(_account, db.execute(_EXISTING))
            changes = ChangeSet(existing, self._settings, Cipher(db, dry_run=dry_run))
            return changes, changes.add_or_change_all(rows)

        # Planning takes longer than writing, so it holds no lock unless a change came between.
        with self._store.read() as db:
            revision = _latest_revision(db)
            changes, outcomes = plan(db)
        if changes.writes and not dry_run:
            with self._changing() as db:
                if _latest_revision(db) != revision:
                    changes, outcomes = plan(db)
                _save(db, changes)
            self._move_requests(changes.merged)
        return outcomes

    def find(self, who: str) -> Account:
        with self._store.read() as db:
            return _find(db, who)

    def all(self) -> list[Account]:
        with self._store.read() as db:
            return list(map(_account, db.execute(_EXISTING.order_by("created_at", "revision"))))

    def with_ids(self, ids: Sequence[str]) -> list[Account]:
        """Those that exist, in any order."""
        with self._store.read() as db:
            query = _EXISTING.where(is_among(db, accounts.c.id, ids))
            return list(map(_account, db.execute(query)))

    def changed_after(self, revision: int) -> list[Account]:
        """In the order of their last changes, removed ones included."""
        query = _ACCOUNTS.where(accounts.c.revision > revision).order_by("revision")
        with self._store.read() as db:
            return list(map(_account, db.execute(query)))

    def rotate_secret(self) -> int:
        """Encrypt every upstream key again with a new secret, all or none. Gives their count."""
        query = _EXISTING.where(accounts.c.sealed_upstream_key.is_not(None))
        with self._changing() as db:
            cipher = Cipher(db)
            cipher.rotate()
            changed = [
                replace(account, sealed_upstream_key=cipher.encrypt(cipher.decrypt(encrypted)))
                for account in map(_account, db.execute(query))
                if (encrypted := account.sealed_upstream_key)
            ]
            return len(_write(db, changed))

    @contextmanager
    def _changing(self) -> Iterator[Connection]:
        with self._store.write() as db:
            # Locked before an account is read, so that two changes cannot cross.
            take_numbers(db, "accounts", 0)
            yield db

    def _change_set(
        self, db: Connection, values: Changes, account: Account | None = None
    ) -> ChangeSet:
        words = [printable(one.strip()) for one in (values.get("id", ""), values.get("name", ""))]
        words += [account.id] if account else []
        concerned = accounts.c.id.in_(words) | accounts.c.name.in_(words)
        if key_hash := hash_of(values):
            concerned |= _has_key(key_hash)
        found = map(_account, db.execute(_EXISTING.where(concerned)))
        return ChangeSet(found, self._settings, Cipher(db))

    def _move_requests(self, merged: Mapping[str, str]) -> None:
        """In short transactions of their own, as there may be millions and the gateway writes."""
        waiting = list(merged.items())
        while waiting:
            with self._store.write() as db:
                room = _BATCH_ROWS
                while waiting and room > 0:
                    old, new = waiting[-1]
                    some = select(requests.c.seq).filter_by(account_id=old).limit(_BATCH_ROWS)
                    moving = update(requests).where(requests.c.seq.in_(some)).values(account_id=new)
                    if (moved := db.execute(moving).rowcount) < _BATCH_ROWS:
                        waiting.pop()
                    room -= moved + 1


def _has_key(key_hash: str) -> ColumnElement[bool]:
    retired = accounts.c.retired_key_hashes
    rotated = select(accounts.c.id).where(and_(retired.is_not(None), retired.contains(key_hash)))
    return or_(accounts.c.key_hash == key_hash, accounts.c.id.in_(rotated))


def _latest_revision(db: Connection) -> int:
    return db.scalar(select(sequences.c.value).filter_by(name="accounts")) or 0


def _find(db: Connection, who: str) -> Account:
    for column in (accounts.c.id, accounts.c.name) if who.isprintable() else ():
        if row := db.execute(_EXISTING.where(column == who.strip())).first():
            return _account(row)
    raise NotFound(f'No account has the id or name "{who}". See `tellwhy accounts list`.')


def _save(db: Connection, changes: ChangeSet) -> list[Account]:
    saved = _write(db, changes.writes)
    if changes.merged:
        _hand_over(db, changes.merged)
    for account_id in changes.left_their_cap:
        forget_own_key(db, account_id)
    return saved


def _write(db: Connection, changed: Sequence[Account]) -> list[Account]:
    revisions = take_numbers(db, "accounts", len(changed))
    saved = [replace(one, revision=number) for one, number in zip(changed, revisions, strict=True)]
    for start in range(0, len(saved), _BATCH_ROWS):
        replace_rows(db, accounts, list(map(_row, saved[start : start + _BATCH_ROWS])))
    return saved


def _hand_over(db: Connection, merged: Mapping[str, str]) -> None:
    """A merged account's stored responses and streak go with its key."""
    owner = stored_responses.c.account_id
    for old in db.scalars(select(owner).where(is_among(db, owner, merged)).distinct()).all():
        db.execute(update(stored_responses).where(owner == old).values(account_id=merged[old]))
    merge_accounts(db, merged)


def _row(account: Account) -> dict[str, Any]:
    return asdict(account) | {
        "rate_limit": account.rate_limit and str(account.rate_limit),
        "retired_key_hashes": " ".join(account.retired_key_hashes) or None,
    }


def _account(row: Row[*tuple[Any, ...]]) -> Account:
    account_id, name, key_hash, status, *plain, rate_limit, minted, retired, shared = row
    return Account(  # type: ignore[misc]
        account_id,
        name,
        key_hash,
        Status(status),
        *plain,
        rate_limit=rate_limit and read_rate_limit(rate_limit),
        minted=minted,
        retired_key_hashes=tuple(retired.split()) if retired else (),
        allow_shared_keys=shared,
    )
