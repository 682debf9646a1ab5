"""Accounts in the database. Each change takes the next revision, by which gateways follow."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Unpack

from msgspec.structs import replace
from sqlalchemy import Connection, bindparam, select, update

from tellwhy._internal import printable
from tellwhy_services.errors import InputError, NotFound
from tellwhy_services.settings import Settings
from tellwhy_services.store.accounts import customer_keys
from tellwhy_services.store.accounts.changes import Changes, ChangeSet, Outcome, keys_in
from tellwhy_services.store.accounts.model import Account, Key, Status, forwarded_account_id
from tellwhy_services.store.accounts.rows import ACCOUNTS, from_row, has_key, to_row
from tellwhy_services.store.activity import end_spells_of, forget_account, merge_accounts
from tellwhy_services.store.database import Store, is_among, take_numbers
from tellwhy_services.store.encryption import Cipher
from tellwhy_services.store.schema import (
    accounts,
    failed_calls,
    requests,
    sequences,
    stored_responses,
)
from tellwhy_services.store.writes import replace_rows

_BATCH_ROWS = 2000
_CHANGED_AFTER = ACCOUNTS.where(accounts.c.revision > bindparam("after")).order_by("revision")
_EXISTING = ACCOUNTS.where(accounts.c.name.is_not(None))


class Accounts:
    """`who` is an account's id or its name. What is refused raises `InputError`."""

    def __init__(self, store: Store, settings: Settings) -> None:
        self._store = store
        self._settings = settings

    def add(self, **values: Unpack[Changes]) -> tuple[Account, str | None]:
        """The new account, and the key that was made for it unless it came with one."""
        given = (values.get("key"), values.get("key_sha256"), values.get("key_name"))
        key, secret = _given_or_minted(*given)
        with self._changing() as db:
            changes = self._change_set(db, values, [key])
            changes.add(values, [key])
            account = _save(db, changes)[-1]
        self._move_requests(changes.merged)
        return account, secret

    def add_forwarded(self, key_hash: str) -> Account:
        """The account of a key that an upstream has accepted, which is made if there is none.

        The key may be one that the account no longer has.
        """
        account_id = forwarded_account_id(key_hash)
        with self._changing() as db:
            for condition in (has_key(key_hash), accounts.c.id == account_id):
                if row := db.execute(_EXISTING.where(condition)).first():
                    return from_row(row)
            new = Account(account_id, account_id, Status.ACTIVE, time.time(), (Key(key_hash),))
            return _write(db, [new])[0]

    def change(self, who: str, **values: Unpack[Changes]) -> Account:
        with self._changing() as db:
            account = _find(db, who)
            changes = self._change_set(db, values, keys_in(values), account)
            changes.change(account, values)
            account = (_save(db, changes) or [account])[-1]
        self._move_requests(changes.merged)
        return account

    def add_key(
        self, who: str, name: str | None, key: str | None = None, key_sha256: str | None = None
    ) -> tuple[Account, Key, str | None]:
        """One more key, and its secret if it was made here.

        A key without a name is named by its id, so that no import replaces it.
        """
        new, secret = _given_or_minted(key, key_sha256, name)
        new = replace(new, name=new.name or new.id)
        return self._change_keys(who, lambda _: ([new], [])), new, secret

    def revoke_key(self, who: str, which: str) -> Account:
        """`which` is the key's id, name or hash."""
        return self._change_keys(who, lambda account: ([], [customer_keys.find(account, which)]))

    def rotate(self, who: str, which: str | None = None) -> tuple[Account, str]:
        """Replace the account's only key, or the key `which`. Gives the new key's secret."""
        key, secret = customer_keys.mint(None)

        def choose(account: Account) -> tuple[list[Key], list[Key]]:
            old = [customer_keys.find(account, which)] if which else account.active_keys
            if len(old) > 1:
                raise InputError(f"The account has {len(old)} keys. Say which key to rotate.")
            return [replace(key, name=old[0].name) if old else key], old

        return self._change_keys(who, choose), secret

    def remove(self, who: str) -> Account:
        with self._changing() as db:
            account = _find(db, who)
            _write(db, [account.removed()])
            forget_account(db, account.id)
            return account

    def import_rows(
        self, rows: Mapping[int, Changes], *, dry_run: bool = False
    ) -> dict[int, Outcome]:
        """Add or change the account of each row, all or none. Bad rows raise `RowErrors`."""

        def plan(db: Connection) -> tuple[ChangeSet, dict[int, Outcome]]:
            existing = map(from_row, db.execute(_EXISTING))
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
            return list(map(from_row, db.execute(_EXISTING.order_by("created_at", "revision"))))

    def with_ids(self, ids: Sequence[str]) -> list[Account]:
        """Those that exist, in any order."""
        with self._store.read() as db:
            query = _EXISTING.where(is_among(db, accounts.c.id, ids))
            return list(map(from_row, db.execute(query)))

    def changed_after(self, revision: int) -> list[Account]:
        """In the order of their last changes, removed ones included."""
        with self._store.read() as db:
            return list(map(from_row, db.execute(_CHANGED_AFTER, {"after": revision})))

    def rotate_secret(self) -> int:
        """Encrypt every upstream key again with a new secret, all or none. Gives their count."""
        query = _EXISTING.where(accounts.c.sealed_upstream_key.is_not(None))
        with self._changing() as db:
            cipher = Cipher(db)
            cipher.rotate()
            changed = [
                replace(account, sealed_upstream_key=cipher.encrypt(cipher.decrypt(encrypted)))
                for account in map(from_row, db.execute(query))
                if (encrypted := account.sealed_upstream_key)
            ]
            return len(_write(db, changed))

    @contextmanager
    def _changing(self) -> Iterator[Connection]:
        with self._store.write() as db:
            # Locked before an account is read, so that two changes cannot cross.
            take_numbers(db, "accounts", 0)
            yield db

    def _change_keys(
        self, who: str, choose: Callable[[Account], tuple[list[Key], list[Key]]]
    ) -> Account:
        """`choose` gives the keys to add and those to revoke."""
        connections = self._settings.connections
        only_forwards = all(one.forward_keys and not one.api_key_env for one in connections)
        with self._changing() as db:
            account = _find(db, who)
            added, revoked = choose(account)
            is_minted = any(key.minted for key in added)
            if is_minted and connections and only_forwards and not account.connection:
                raise InputError(
                    "Keys are forwarded, and no connection could serve a key of ours. "
                    "Replace the key at the upstream or make one there, and import it."
                )
            changes = self._change_set(db, {}, added, account)
            changes.change_keys(account, added, revoked)
            account = (_save(db, changes) or [account])[-1]
        self._move_requests(changes.merged)
        return account

    def _change_set(
        self, db: Connection, values: Changes, keys: Sequence[Key], account: Account | None = None
    ) -> ChangeSet:
        words = [printable(one.strip()) for one in (values.get("id", ""), values.get("name", ""))]
        words += [account.id] if account else []
        concerned = accounts.c.id.in_(words) | accounts.c.name.in_(words)
        for key in keys:
            concerned |= has_key(key.hash)
        found = map(from_row, db.execute(_EXISTING.where(concerned)))
        return ChangeSet(found, self._settings, Cipher(db))

    def _move_requests(self, merged: Mapping[str, str]) -> None:
        """In short transactions of their own, as there may be millions and the gateway writes."""
        waiting = list(merged.items())
        while waiting:
            with self._store.write() as db:
                room = _BATCH_ROWS
                while waiting and room > 0:
                    old, new = waiting[-1]
                    some = select(requests.c.id).filter_by(account_id=old).limit(_BATCH_ROWS)
                    ids = db.scalars(some).all()
                    for column in (requests.c.id, failed_calls.c.request_id) if ids else ():
                        moving = update(column.table).where(is_among(db, column, ids))
                        db.execute(moving.values(account_id=new))
                    if len(ids) < _BATCH_ROWS:
                        waiting.pop()
                    room -= len(ids) + 1


def _given_or_minted(
    key: str | None, key_sha256: str | None, name: str | None
) -> tuple[Key, str | None]:
    if key is None and key_sha256 is None:
        return customer_keys.mint(name)
    return customer_keys.given(key, key_sha256, name), None


def _latest_revision(db: Connection) -> int:
    return db.scalar(select(sequences.c.value).filter_by(name="accounts")) or 0


def _find(db: Connection, who: str) -> Account:
    for column in (accounts.c.id, accounts.c.name) if who.isprintable() else ():
        if row := db.execute(_EXISTING.where(column == who.strip())).first():
            return from_row(row)
    raise NotFound(f'No account has the id or name "{who}". See `tellwhy accounts list`.')


def _save(db: Connection, changes: ChangeSet) -> list[Account]:
    saved = _write(db, changes.writes)
    if changes.merged:
        _hand_over(db, changes.merged)
    if changes.mended:
        end_spells_of(db, changes.mended)
    return saved


def _write(db: Connection, changed: Sequence[Account]) -> list[Account]:
    revisions = take_numbers(db, "accounts", len(changed))
    saved = [replace(one, revision=number) for one, number in zip(changed, revisions, strict=True)]
    for start in range(0, len(saved), _BATCH_ROWS):
        replace_rows(db, accounts, list(map(to_row, saved[start : start + _BATCH_ROWS])))
    return saved


def _hand_over(db: Connection, merged: Mapping[str, str]) -> None:
    """A merged account's stored responses and streak go with its key."""
    owner = stored_responses.c.account_id
    for old in db.scalars(select(owner).where(is_among(db, owner, merged)).distinct()).all():
        db.execute(update(stored_responses).where(owner == old).values(account_id=merged[old]))
    merge_accounts(db, merged)
