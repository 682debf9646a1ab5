"""What may be asked of accounts, and which accounts result. Nothing here touches the database."""

import math
import time
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import Any, NamedTuple, TypedDict, cast

from msgspec.structs import replace

from tellwhy._internal import scrub_value
from tellwhy_services.errors import Conflict, InputError, TellwhyError
from tellwhy_services.keys import check_key
from tellwhy_services.settings import Settings
from tellwhy_services.settings.gateway import Rate, parse_rate
from tellwhy_services.store.accounts import customer_keys
from tellwhy_services.store.accounts.customer_keys import KeyConflict, check_name
from tellwhy_services.store.accounts.model import (
    ID_PREFIX,
    SERVED,
    Account,
    Key,
    Status,
    forwarded_account_id,
    new_id,
)
from tellwhy_services.store.encryption import Cipher

MAX_ID_LENGTH = 200
_PLAIN_FIELDS = ("name", "status", "rate_limit", "limit_usd", "connection", "allow_shared_keys")
_KEY_FIELDS = ("key", "key_sha256", "key_name")
_upstream_access = attrgetter("connection", "sealed_upstream_key", "allow_shared_keys")
_WITHOUT_UPSTREAM_KEY = {"connection": None, "limit_usd": None, "allow_shared_keys": False}


class Changes(TypedDict, total=False):
    """What is absent stays as it is. A null `upstream_key` clears the fields that go with it.

    A key replaces the account's keys that have the same `key_name`, or that have none either.
    """

    id: str
    name: str
    key: str
    key_sha256: str
    key_name: str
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
        attribute_of = {"key": "keys", "upstream_key": "sealed_upstream_key"}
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


class _ImportedAccount:
    """The rows of an import that mean one account. Each row after the first adds a key."""

    def __init__(self, line: int, row: Changes) -> None:
        self.line = line
        self.changes = row
        self.keys = {key.hash: (line, key) for key in keys_in(row)}

    def add(self, line: int, row: Changes) -> None:
        column = "id" if "id" in row else "name"
        if not (keys := keys_in(row)) or keys[0].hash in self.keys:
            raise Conflict(
                f"Line {self.line} has the same {column}. Give each account one row for each key."
            )
        if "id" not in row and "key_name" not in row:
            # Two customers may well have the same name.
            raise Conflict(
                f"Line {self.line} has the same name. If they are one customer, give both rows "
                "its id, or each a key_name. If not, their names must differ."
            )
        known = cast(dict[str, object], self.changes)
        for name, value in row.items():
            if name not in _KEY_FIELDS and known.get(name, value) != value:
                raise Conflict(f"Line {self.line} gives this account another {name}.")
        self.changes = row | self.changes
        self.keys[keys[0].hash] = line, keys[0]


class ChangeSet:
    """Changes applied one after another to `accounts`, which holds all that they could concern.

    `writes` lists the results in an order in which no two accounts ever share a name or a key.
    `merged` maps the id of each account that was merged away to the id that took its keys.
    `mended` has the ids of those whose failures so far no longer say how they would be served.
    """

    def __init__(self, accounts: Iterable[Account], settings: Settings, cipher: Cipher) -> None:
        self.writes: list[Account] = []
        self.merged: dict[str, str] = {}
        self.mended: list[str] = []
        self._settings = settings
        self._cipher = cipher
        self._forwards_keys = any(one.forward_keys for one in settings.connections)
        self._by_id: dict[str, Account] = {}
        self._by_name: dict[str | None, Account] = {}
        self._by_hash: dict[str, Account] = {}
        self._line_of: dict[str, int] = {}
        for account in accounts:
            self._index(account)

    def add(self, changes: Changes, keys: Sequence[Key]) -> None:
        if changes.get("id") in self._by_id:
            raise Conflict("An account already has this id.")
        self._apply(None, changes, keys)

    def change(self, account: Account, changes: Changes) -> None:
        self._apply(account, changes, keys_in(changes))

    def change_keys(self, account: Account, added: Sequence[Key], revoked: Sequence[Key]) -> None:
        """Unlike a key among `Changes`, an added one replaces no other."""
        self._apply(account, {}, added, revoked)

    def add_or_change_all(self, rows: Mapping[int, Changes]) -> dict[int, Outcome]:
        """A row means the account with its id or, failing one, with its name.

        Gives the outcome for each account, by the line of its first row.
        """
        imported: dict[tuple[str, str], _ImportedAccount] = {}
        outcomes, problems = {}, {}
        for line, row in rows.items():
            who = ("id", row["id"]) if "id" in row else ("name", row["name"])
            try:
                if who in imported:
                    imported[who].add(line, row)
                else:
                    imported[who] = _ImportedAccount(line, row)
            except InputError as error:
                problems[line] = str(error)
        for one in imported.values():
            try:
                outcomes[one.line] = self._add_or_change(one)
            except KeyConflict as error:
                problems[one.keys[error.key_hash][0]] = str(error)
            except InputError as error:
                problems[one.line] = str(error)
        if problems:
            raise RowErrors(dict(sorted(problems.items())))
        return outcomes

    def _add_or_change(self, imported: _ImportedAccount) -> Outcome:
        row = imported.changes
        column = "id" if "id" in row else "name"
        account = self._by_id.get(row["id"]) if "id" in row else self._by_name.get(row["name"])
        if earlier := self._line_of.get(account.id if account else row.get("id", "")):
            raise Conflict(f"Line {earlier} has the same {column}. Give all its rows the same id.")
        outcome = self._apply(account, row, [key for _, key in imported.keys.values()])
        self._line_of[outcome.after.id] = imported.line
        if outcome.before:
            self._line_of[outcome.before.id] = imported.line
        return outcome

    def _apply(
        self,
        account: Account | None,
        changes: Changes,
        keys: Sequence[Key],
        revoked: Sequence[Key] | None = None,
    ) -> Outcome:
        """`keys` replace those of the same names, unless `revoked` says which ones end."""
        holders = (self._duplicate_with_key(key.hash, account, changes) for key in keys)
        duplicates = list({one.id: one for one in holders if one}.values())
        before = account or next(iter(duplicates), None)
        after = before or Account("", None, Status.ACTIVE, time.time())
        if not account and "id" in changes:
            after = replace(after, id=_checked_id(changes["id"], changes.get("key")))
        elif not before:
            after = replace(after, id=new_id())
        known = [*after.keys, *(key for one in duplicates if one is not before for key in one.keys)]
        after = replace(
            after, keys=customer_keys.updated(known, keys, revoked), **self._values(after, changes)
        )
        self._check(after, changes)
        self._check_unique(after, duplicates)
        if before and self._may_be_capped(before) and not self._may_be_capped(after):
            after = replace(after, limit_usd=None)
        # A merged account's spell goes on under its new id.
        if before and not duplicates and self._is_mended(before, after):
            self.mended.append(after.id)

        for duplicate in duplicates:
            if duplicate.id != after.id:
                self._write(duplicate, duplicate.removed())
                self.merged[duplicate.id] = after.id
        if after != before:
            self._write(self._by_id.get(after.id), after)
        return Outcome(before, after)

    def _is_mended(self, before: Account, after: Account) -> bool:
        """Or cancelled. A change that lifts no refusal, such as a new name, hides no failure."""
        if after.status != before.status and after.status in (*SERVED, Status.CANCELLED):
            return True
        if None not in (before.limit_usd, after.limit_usd) and before.limit_usd != after.limit_usd:
            return True
        if _upstream_access(before) != _upstream_access(after):
            return True
        active = {key.hash for key in after.active_keys}
        if any(key.hash in active for key in before.keys if not key.is_active):
            return True
        # A forwarded key takes its spent budget with it.
        gone = (key for key in before.active_keys if key.hash not in active)
        return self._forwards_keys and not all(key.minted for key in gone)

    def _may_be_capped(self, account: Account) -> bool:
        """Whether an upstream sees a key that is this account's alone."""
        if account.sealed_upstream_key:
            return True
        keys = account.active_keys
        return self._forwards_keys and not (keys and all(key.minted for key in keys))

    def _duplicate_with_key(
        self, key_hash: str, account: Account | None, changes: Changes
    ) -> Account | None:
        """Another account that has the key and is the same customer, known so far by an id of ours.

        That is one which the gateway made for a forwarded key, or an imported one of the same name.
        """
        holder = self._by_hash.get(key_hash)
        if not holder or (account and holder.id == account.id):
            return None
        is_active = any(key.hash == key_hash for key in holder.active_keys)
        if is_active and holder.id not in self._line_of:
            is_same_name = holder.name == changes.get("name") and holder.id.startswith(ID_PREFIX)
            gains_id = is_same_name and not account and "id" in changes
            if gains_id or holder.id == forwarded_account_id(key_hash):
                return holder
        problem = f"{self._called(holder)} {'has' if is_active else 'once had'} this key"
        raise KeyConflict(f"{problem}, and a key serves one account.", key_hash)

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
            values = {**_WITHOUT_UPSTREAM_KEY, **values, "sealed_upstream_key": None}
        return values

    def _check(self, account: Account, changes: Changes) -> None:
        name = check_name(account.name or "", "name", changes.get("key"))
        if name.startswith(ID_PREFIX) and name != account.id:
            raise InputError(f"A name cannot begin with {ID_PREFIX}, as ids do.")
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

    def _check_unique(self, account: Account, duplicates: Sequence[Account]) -> None:
        """Commands take an id or a name in one place, so neither may mean two accounts."""
        own_ids = {account.id, *(one.id for one in duplicates)}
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
            for key in old.keys:
                self._by_hash.pop(key.hash, None)
        self._index(new)
        self.writes.append(new)

    def _index(self, account: Account) -> None:
        if account.name:
            self._by_id[account.id] = self._by_name[account.name] = account
            for key in account.keys:
                self._by_hash[key.hash] = account


@lru_cache(maxsize=1024)
def read_rate_limit(text: str) -> Rate:
    try:
        return parse_rate(text)
    except ValueError:
        raise InputError('A rate limit is a count and a period, like "600/minute".') from None


def keys_in(changes: Changes) -> list[Key]:
    """The customer's key, if that is given in either form."""
    key, key_sha256, name = changes.get("key"), changes.get("key_sha256"), changes.get("key_name")
    if key is None and key_sha256 is None:
        if name is not None:
            raise InputError("key_name names a key. Give key or key_sha256 with it.")
        return []
    return [customer_keys.given(key, key_sha256, name)]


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
