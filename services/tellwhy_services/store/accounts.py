"""Customers' accounts. A key is shown once and stored only as its hash."""

import hashlib
import math
import secrets
import time
from dataclasses import asdict, dataclass, field, fields, replace
from enum import StrEnum
from typing import Any, TypedDict, Unpack

from sqlalchemy import Connection, Row, exc, select, update

from tellwhy._internal import printable
from tellwhy_services.errors import Conflict, NotFound, SetupError
from tellwhy_services.settings import Settings
from tellwhy_services.store import encryption
from tellwhy_services.store.activity import forget_account, forget_own_key
from tellwhy_services.store.database import Store, take_numbers, upsert
from tellwhy_services.store.schema import accounts
from tellwhy_services.times import iso

_LONGEST_NAME = 200


class Status(StrEnum):
    NONE = "none"
    PENDING = "pending"
    ACTIVE = "active"
    TRIALING = "trialing"
    PAST_DUE = "past_due"
    CANCELLED = "cancelled"


SERVED = (Status.ACTIVE, Status.TRIALING)


@dataclass(frozen=True, slots=True)
class Account:
    """A removed account has neither `name` nor `key_hash`."""

    id: str
    name: str | None
    key_hash: str | None = field(repr=False)
    status: Status
    created_at: float
    limit_usd: float | None = None
    connection: str | None = None
    sealed_upstream_key: str | None = field(default=None, repr=False)
    revision: int = 0

    def as_json(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "name": self.name,
            "status": self.status,
            "limit_usd": self.limit_usd,
            "connection": self.connection,
            "has_upstream_key": self.sealed_upstream_key is not None,
            "created_at": iso(self.created_at),
        }


class Changes(TypedDict, total=False):
    """What is absent stays as it is. Without an `upstream_key`, its connection and limit go too."""

    name: str
    status: Status
    limit_usd: float | None
    connection: str | None
    upstream_key: str | None


_COLUMNS = [accounts.c[attribute.name] for attribute in fields(Account)]


def hash_key(key: bytes) -> str:
    """A key has 256 random bits, so a fast hash is safe."""
    return hashlib.sha256(key).hexdigest()


class Accounts:
    """`who` is an account's id or its name. What is refused raises `SetupError`."""

    def __init__(self, store: Store, settings: Settings) -> None:
        self._store = store
        self._settings = settings

    def add(self, **values: Unpack[Changes]) -> tuple[Account, str]:
        """The new account and its key."""
        key = _new_key()
        account_id = f"acct_{secrets.token_hex(8)}"
        blank = Account(account_id, None, hash_key(key.encode()), Status.ACTIVE, time.time())
        account = self._changed(blank, values)
        with self._store.write() as db:
            return _save(db, account, _next_revision(db)), key

    def change(self, who: str, **changes: Unpack[Changes]) -> Account:
        with self._store.write() as db:
            revision = _next_revision(db)
            before = _find(db, who)
            account = _save(db, self._changed(before, changes), revision)
            if before.sealed_upstream_key and not account.sealed_upstream_key:
                forget_own_key(db, account.id)
            return account

    def rotate(self, who: str) -> tuple[Account, str]:
        """The account and its new key. The old one stops working."""
        key = _new_key()
        with self._store.write() as db:
            revision = _next_revision(db)
            return _save(
                db, replace(_find(db, who), key_hash=hash_key(key.encode())), revision
            ), key

    def remove(self, who: str) -> Account:
        with self._store.write() as db:
            revision = _next_revision(db)
            account = _find(db, who)
            _save(db, Account(account.id, None, None, Status.NONE, account.created_at), revision)
            forget_account(db, account.id)
            return account

    def find(self, who: str) -> Account:
        with self._store.read() as db:
            return _find(db, who)

    def all(self) -> list[Account]:
        query = select(*_COLUMNS).where(accounts.c.name.is_not(None)).order_by("created_at")
        with self._store.read() as db:
            return list(map(_account, db.execute(query)))

    def by_name(self, after: str, limit: int) -> list[Account]:
        query = select(*_COLUMNS).where(accounts.c.name > printable(after)).order_by("name")
        with self._store.read() as db:
            return list(map(_account, db.execute(query.limit(limit))))

    def changed_after(self, revision: int) -> list[Account]:
        """In the order of their changes, removed ones included."""
        query = select(*_COLUMNS).where(accounts.c.revision > revision).order_by("revision")
        with self._store.read() as db:
            return list(map(_account, db.execute(query)))

    def reseal(self) -> int:
        """Encrypt every upstream key again with the newest secret, all or none. Gives the count."""
        sealed = accounts.c.sealed_upstream_key
        with self._store.write() as db:
            _next_revision(db)
            rows = db.execute(select(accounts.c.id, sealed).where(sealed.is_not(None))).all()
            revisions = take_numbers(db, "accounts", len(rows))
            for (account_id, old), revision in zip(rows, revisions, strict=True):
                new = {
                    sealed: encryption.encrypt(encryption.decrypt(old)),
                    accounts.c.revision: revision,
                }
                db.execute(update(accounts).filter_by(id=account_id).values(new))
        return len(rows)

    def _changed(self, account: Account, changes: Changes) -> Account:
        values: dict[str, Any] = dict(changes)
        if "upstream_key" in values:
            key = values.pop("upstream_key")
            dependents = {} if key else {"connection": None, "limit_usd": None}
            values = {
                **dependents,
                **values,
                "sealed_upstream_key": key and encryption.encrypt(key),
            }
        elif values.get("connection", account.connection) != account.connection:
            raise SetupError(
                "An upstream key is sent to one connection only. Give the key with the connection."
            )
        if "name" in values:
            values["name"] = values["name"].strip()
        if connection := changes.get("connection"):
            self._settings.connection(connection)
        return _checked(replace(account, **values))


def _checked(account: Account) -> Account:
    name, limit = account.name or "", account.limit_usd
    if not 0 < len(name) <= _LONGEST_NAME or not name.isprintable():
        raise SetupError(f"A name is one line of 1 to {_LONGEST_NAME} printable characters.")
    if name.startswith("acct_"):
        raise SetupError("A name cannot begin with acct_, as ids do.")
    if bool(account.connection) != bool(account.sealed_upstream_key):
        raise SetupError(
            "An upstream key and the connection that it is for go together. Give both."
        )
    if limit is not None and not (math.isfinite(limit) and limit >= 0):
        raise SetupError("The limit is an amount of dollars, zero or more.")
    if limit is not None and not account.sealed_upstream_key:
        raise SetupError(
            "A limit only words the message; the upstream enforces it. So it needs the account's "
            "own upstream key, capped at the provider, and that key's connection."
        )
    return account


def _new_key() -> str:
    return f"tw_{secrets.token_urlsafe(32)}"


def _next_revision(db: Connection) -> int:
    """Taken before an account is read, it also keeps two changes from crossing."""
    return take_numbers(db, "accounts")[0]


def _save(db: Connection, account: Account, revision: int) -> Account:
    saved = replace(account, revision=revision)
    row = asdict(saved)
    try:
        db.execute(
            upsert(db, accounts).values(row).on_conflict_do_update(index_elements=["id"], set_=row)
        )
    except exc.IntegrityError:
        raise Conflict(f'An account is already named "{account.name}".') from None
    return saved


def _find(db: Connection, who: str) -> Account:
    column = accounts.c.id if who.startswith("acct_") else accounts.c.name
    query = select(*_COLUMNS).where(column == who.strip(), accounts.c.name.is_not(None))
    if who.isprintable() and (row := db.execute(query).first()):
        return _account(row)
    raise NotFound(f'No account has the id or name "{who}". See `tellwhy accounts list`.')


def _account(row: Row[*tuple[Any, ...]]) -> Account:
    account_id, name, key_hash, status, *rest = row
    return Account(account_id, name, key_hash, Status(status), *rest)
