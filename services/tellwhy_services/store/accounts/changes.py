"""What may be asked of accounts, and which accounts result. Nothing here touches the database."""

import math
import re
import time
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple, TypedDict

from msgspec.structs import replace

from tellwhy._internal import scrub_value
from tellwhy_services.errors import Conflict, InputError, TellwhyError
from tellwhy_services.keys import check_key
from tellwhy_services.settings import Settings
from tellwhy_services.settings.gateway import Rate, parse_rate
from tellwhy_services.store.accounts.model import (
    ID_PREFIX,
    Account,
    Status,
    forwarded_account_id,
    hash_key,
    new_id,
)
from tellwhy_services.store.encryption import Cipher

MAX_NAME_LENGTH = MAX_ID_LENGTH = 200
MAX_RETIRED_KEYS = 5
# Even in hexadecimal this is 80 bits, which nobody who steals the hashes can search through.
MIN_KEY_LENGTH = 20
_PLAIN_FIELDS = ("name", "status", "rate_limit", "limit_usd", "connection", "allow_shared_keys")


class Changes(TypedDict, total=False):
    """What is absent stays as it is. Without an `upstream_key`, its connection and limit go too."""

    id: str
    name: str
    key: str
    key_sha256: str
    status: Status
    rate_limit: Rate | None
    limit_usd: float | None
    connection: str | None
    upstream_key: str | None
    allow_shared_keys: bool


class Outcome(NamedTuple):
    """`before` is None for a new account."""

    before: Account | None
    after: Account

    @property
    def result(self) -> str:
        if not self.before:
            return "added"
        return "unchanged" if self.before == self.after else "updated"

    def changed_fields(self) -> list[str]:
        attribute_of = {"key": "key_hash", "upstream_key": "sealed_upstream_key"}
        attribute_of |= {name: name for name in ("id", *_PLAIN_FIELDS)}
        return [
            name
            for name, attribute in attribute_of.items()
            if self.before and getattr(self.before, attribute) != getattr(self.after, attribute)
        ]


class RowErrors(InputError):
    """The bad rows of an import, by line. None of them quotes a cell, as any cell may be a key."""

    def __init__(self, problems: Mapping[int, str]) -> None:
        super().__init__(problems)
        self.problems = dict(problems)


class ChangeSet:
    """Changes applied one after another to `accounts`, which holds all that they could concern.

    `writes` lists the results in an order in which no two accounts ever share a name or a key.
    `merged` leads from the id of each account that was merged away to the id that took its key.
    `left_their_cap` has the ids of those that gave up a key which an upstream may have capped.
    """

    def __init__(self, accounts: Iterable[Account], settings: Settings, cipher: Cipher) -> None:
        self.writes: list[Account] = []
        self.merged: dict[str, str] = {}
        self.left_their_cap: list[str] = []
        self._settings = settings
        self._cipher = cipher
        self._forwards_keys = any(one.forward_keys for one in settings.connections)
        self._by_id: dict[str, Account] = {}
        self._by_name: dict[str | None, Account] = {}
        self._by_hash: dict[str | None, Account] = {}
        self._line_of: dict[str, int] = {}
        for account in accounts:
            self._index(account)

    def add(self, changes: Changes, *, minted: bool = False) -> Account:
        if changes.get("id") in self._by_id:
            raise Conflict("An account already has this id.")
        return self._apply(None, changes, minted).after

    def change(self, account: Account, changes: Changes, *, minted: bool = False) -> Account:
        return self._apply(account, changes, minted).after

    def add_or_change_all(self, rows: Mapping[int, Changes]) -> list[Outcome]:
        """Each row, by its line, means the account with its id or, failing one, with its name."""
        outcomes, problems = [], {}
        for line, row in rows.items():
            try:
                outcomes.append(self._add_or_change(line, row))
            except InputError as error:
                problems[line] = str(error)
        if problems:
            raise RowErrors(problems)
        return outcomes

    def _add_or_change(self, line: int, row: Changes) -> Outcome:
        column = "id" if "id" in row else "name"
        account = self._by_id.get(row["id"]) if "id" in row else self._by_name.get(row["name"])
        if earlier := self._line_of.get(account.id if account else row.get("id", "")):
            raise Conflict(f"Line {earlier} has the same {column}. Give each account one row.")
        outcome = self._apply(account, row, minted=False)
        self._line_of[outcome.after.id] = line
        if outcome.before:
            self._line_of[outcome.before.id] = line
        return outcome

    def _apply(self, account: Account | None, changes: Changes, minted: bool) -> Outcome:
        key_hash = hash_of(changes)
        duplicate = self._duplicate_with_key(key_hash, account, changes)
        before = account or duplicate
        after = before or Account("", None, None, Status.ACTIVE, time.time(), minted=False)
        if not account and "id" in changes:
            after = replace(after, id=_checked_id(changes["id"], changes.get("key")))
        elif not before:
            after = replace(after, id=new_id())
        if key_hash and key_hash != after.key_hash:
            after = _with_key(after, key_hash, minted)
        after = replace(after, **self._values(after, changes))
        self._check(after, changes)
        self._check_unique(after, duplicate)

        if duplicate and duplicate.id != after.id:
            self._write(duplicate, duplicate.removed())
            self.merged[duplicate.id] = after.id
        if after != before:
            self._write(self._by_id.get(after.id), after)
        if before and self._may_be_capped(before) and not self._may_be_capped(after):
            self.left_their_cap.append(after.id)
        return Outcome(before, after)

    def _may_be_capped(self, account: Account) -> bool:
        return bool(account.sealed_upstream_key) or (self._forwards_keys and not account.minted)

    def _duplicate_with_key(
        self, key_hash: str | None, account: Account | None, changes: Changes
    ) -> Account | None:
        """Another account that has the key and is the same customer, known so far by an id of ours.

        That is one which the gateway made for a forwarded key, or an imported one of the same name.
        """
        holder = self._by_hash.get(key_hash)
        if not holder or (account and holder.id == account.id):
            return None
        if key_hash and key_hash == holder.key_hash and holder.id not in self._line_of:
            is_same_name = holder.name == changes.get("name") and holder.id.startswith(ID_PREFIX)
            gains_id = is_same_name and not account and "id" in changes
            if gains_id or holder.id == forwarded_account_id(key_hash):
                return holder
        verb = "has" if key_hash == holder.key_hash else "once had"
        raise Conflict(f"{self._called(holder)} {verb} this key, and a key serves one account.")

    def _values(self, account: Account, changes: Changes) -> dict[str, Any]:
        values: dict[str, Any] = {
            name: value for name, value in changes.items() if name in _PLAIN_FIELDS
        }
        if "name" in values:
            values["name"] = values["name"].strip()
        if "upstream_key" not in changes:
            if values.get("connection", account.connection) != account.connection:
                raise InputError(
                    "An upstream key is sent to one connection only. "
                    "Give the key with the connection."
                )
        elif (key := changes["upstream_key"]) is not None:
            key = check_key(key, "upstream_key", InputError)
            values["sealed_upstream_key"] = self._cipher.encrypt(key, account.sealed_upstream_key)
        elif account.sealed_upstream_key:
            values = {"connection": None, "limit_usd": None, **values, "sealed_upstream_key": None}
        return values

    def _check(self, account: Account, changes: Changes) -> None:
        name = account.name or ""
        if not 0 < len(name) <= MAX_NAME_LENGTH or not name.isprintable():
            raise InputError(f"A name is one line of 1 to {MAX_NAME_LENGTH} printable characters.")
        if name.startswith(ID_PREFIX) and name != account.id:
            raise InputError(f"A name cannot begin with {ID_PREFIX}, as ids do.")
        if "key" in changes and changes["key"].strip() in name:
            raise InputError("The name holds the key, and names are stored as they are.")
        if connection := changes.get("connection"):
            try:
                self._settings.connection(connection)
            except TellwhyError:
                known = ", ".join(one.name for one in self._settings.connections) or "none"
                raise InputError(f"No connection is named so. The config has: {known}.") from None
        if bool(account.connection) != bool(account.sealed_upstream_key):
            raise InputError(
                "An upstream key and the connection that it is for go together. Give both."
            )
        if (limit := changes.get("limit_usd")) is None:
            return
        if not (math.isfinite(limit) and limit >= 0):
            raise InputError("The limit is an amount of dollars, zero or more.")
        if not self._may_be_capped(account):
            raise InputError(
                "A limit only words the message; the upstream enforces it. So it needs the "
                "account's own upstream key, capped at the provider, and that key's connection, "
                "or else an imported key and a connection with forward_keys = true."
            )

    def _check_unique(self, account: Account, duplicate: Account | None) -> None:
        """Commands take an id or a name in one place, so neither may mean two accounts."""
        own_ids = (account.id, duplicate and duplicate.id)
        for other, problem in (
            (self._by_name.get(account.name), "is already named so. Names must differ"),
            (self._by_id.get(account.name or ""), "has this name as its id"),
            (self._by_name.get(account.id), "has this id as its name"),
        ):
            if other and other.id not in own_ids:
                raise Conflict(f"{self._called(other)} {problem}.")

    def _called(self, account: Account) -> str:
        line = self._line_of.get(account.id)
        return f"The account on line {line}" if line else f"The account {account.id}"

    def _write(self, old: Account | None, new: Account) -> None:
        if old:
            del self._by_id[old.id], self._by_name[old.name]
            for key_hash in (old.key_hash, *old.retired_key_hashes):
                self._by_hash.pop(key_hash, None)
        self._index(new)
        self.writes.append(new)

    def _index(self, account: Account) -> None:
        if account.name:
            self._by_id[account.id] = self._by_name[account.name] = account
            for key_hash in filter(None, (account.key_hash, *account.retired_key_hashes)):
                self._by_hash[key_hash] = account


@lru_cache(maxsize=1024)
def read_rate_limit(text: str) -> Rate:
    try:
        return parse_rate(text)
    except ValueError:
        raise InputError('A rate limit is a count and a period, like "600/minute".') from None


def hash_of(changes: Changes) -> str | None:
    """The hash of the customer's key, if that is given in either form."""
    if "key" in changes and "key_sha256" in changes:
        raise InputError("Both key and key_sha256 are given. Keep one.")
    if "key_sha256" in changes:
        if not re.fullmatch(r"[0-9a-f]{64}", key_hash := changes["key_sha256"].strip().lower()):
            raise InputError("key_sha256 must be the key's SHA-256, as 64 hexadecimal digits.")
        if key_hash == hash_key(b""):
            raise InputError("key_sha256 is the hash of an empty text, so the key was missing.")
        return key_hash
    if "key" not in changes:
        return None
    key = check_key(changes["key"], "The key", InputError)
    if re.search(r"\.{3}|\*{3}", key):
        raise InputError("The key is masked with dots or stars. Give the whole key, or its hash.")
    if len(key) < MIN_KEY_LENGTH:
        raise InputError(
            f"The key is too short: under {MIN_KEY_LENGTH} characters, it could be guessed from "
            "its stored hash. Give this customer a longer key."
        )
    return hash_key(key.encode())


def _with_key(account: Account, key_hash: str, minted: bool) -> Account:
    if account.minted and key_hash in account.retired_key_hashes:
        # Keys are rotated when they leak, so yesterday's file must not bring one back.
        raise Conflict("This key was rotated, and stays revoked. Leave the key out.")
    earlier = (account.key_hash, *account.retired_key_hashes)
    retired = tuple(one for one in earlier if one and one != key_hash)[:MAX_RETIRED_KEYS]
    # A key of ours is not forwarded, so the upstream's cap on the old one no longer applies.
    limit_usd = None if minted and not account.sealed_upstream_key else account.limit_usd
    return replace(
        account, key_hash=key_hash, minted=minted, retired_key_hashes=retired, limit_usd=limit_usd
    )


def _checked_id(account_id: str, key: str | None) -> str:
    is_one_line = account_id.isprintable() and account_id == account_id.strip()
    if not 0 < len(account_id) <= MAX_ID_LENGTH or not is_one_line:
        raise InputError(
            f"An id is 1 to {MAX_ID_LENGTH} printable characters, with no space at either end."
        )
    if {".", ".."} & set(account_id.split("/")):
        raise InputError("An id is part of addresses, where a lone . or .. means a folder.")
    if (key and key.strip() in account_id) or scrub_value(account_id, emails=True) != account_id:
        raise InputError(
            "The id looks like an e-mail address or a key. Events and logs carry the id, and "
            "never carry those. Use a customer number, and put an address in the name."
        )
    return account_id
