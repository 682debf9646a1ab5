"""An open database, and the few things in which SQLite and PostgreSQL differ."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, Self, TypeVar

import msgspec
from sqlalchemy import (
    JSON,
    ColumnElement,
    Connection,
    Engine,
    Result,
    Select,
    Table,
    Text,
    any_,
    bindparam,
    cast,
    exc,
    func,
    select,
    text,
)
from sqlalchemy.dialects import sqlite

from tellwhy import describe_failure
from tellwhy_services.errors import StoreUnavailable
from tellwhy_services.store.schema import sequences

# For a lock, or for a connection.
MAX_WAIT_S = 5
MAX_STATEMENT_S = 30
_MAX_PATIENCE_S = 3600
# PostgreSQL ends a write transaction that has been idle for this long, which frees its locks.
_MAX_IDLE_S = 10
# A holder of the aggregates lock is taken for frozen sooner, because every count waits for it.
_MAX_HOLDER_IDLE_S = 5

# Release 234a4a4 uses this key too, so its replicas and ours exclude each other.
_AGGREGATES_LOCK = int.from_bytes(b"twwrite")
# Set for each transaction, because a pooler shares its sessions and drops start-up options.
_LIMIT_WRITER = text(
    f"SELECT set_config('idle_in_transaction_session_timeout', '{_MAX_IDLE_S}s', true),"
    f" set_config('lock_timeout', '{MAX_WAIT_S}s', true),"
    f" set_config('statement_timeout', '{MAX_STATEMENT_S}s', true)"
)
# This also ends one that froze halfway through sending a statement, which no timeout does.
_END_FROZEN_HOLDER = text(f"""
    SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid)
    WHERE locktype = 'advisory' AND granted
        AND (classid::bigint << 32 | objid::bigint) = {_AGGREGATES_LOCK}
        AND datname = current_database() AND usename = current_user AND wait_event_type = 'Client'
        AND state_change < clock_timestamp() - interval '{_MAX_HOLDER_IDLE_S} seconds'
""")

_Item = TypeVar("_Item")


class _WriteState:
    """What one write transaction has put off until its end."""

    def __init__(self) -> None:
        self.deferred: dict[Callable[[Connection, list[Any]], object], list[Any]] = {}
        self.with_commit: list[str] = []
        self.has_aggregates_lock = False


class Store:
    """`place` names the database without its password. `path` is None for PostgreSQL.

    A call that gets no lock or no answer in time raises `StoreUnavailable`. Work that grows with
    the store, such as a migration, is `patient`: PostgreSQL then has an hour to answer.
    """

    def __init__(self, engine: Engine, place: str, path: Path | None) -> None:
        self.engine = engine
        self.place = place
        self.path = path
        self._unwritable_since: float | None = None

    @contextmanager
    def read(self, *, patient: bool = False) -> Iterator[Connection]:
        with self._translating(), self.engine.connect() as connection:
            if not self.path:
                driver: Any = connection.connection.driver_connection
                driver.limit_s = _MAX_PATIENCE_S if patient else MAX_STATEMENT_S
            yield connection

    @contextmanager
    def write(self, *, patient: bool = False) -> Iterator[Connection]:
        """One transaction. Keep it short: SQLite has one writer at a time."""
        with self.read(patient=patient) as connection, connection.begin():
            if self.path:
                # A transaction that reads first cannot wait for the lock: it fails at once.
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            elif not patient:
                connection.execute(_LIMIT_WRITER)
            state = connection.info["write"] = _WriteState()
            yield connection
            for flush, items in state.deferred.items():
                flush(connection, items)
            if state.with_commit:
                statements = ";".join([*state.with_commit, "COMMIT"])
                connection.exec_driver_sql(statements, execution_options={"no_parameters": True})

    def probe(self) -> None:
        """Write a row, which raises `StoreUnavailable` if a record could not be stored now."""
        with self.write() as connection:
            execute_with_commit(
                connection,
                "INSERT INTO sequences VALUES ('probes', 1) "
                "ON CONFLICT (name) DO UPDATE SET value = sequences.value + 1",
            )

    def can_be_written(self) -> bool:
        try:
            self.probe()
        except StoreUnavailable:
            return False
        return True

    def unwritable_for_s(self) -> float:
        """How long this process's `Recorder` has failed to write, or 0 while it succeeds."""
        since = self._unwritable_since
        return 0 if since is None else time.monotonic() - since

    def note_write(self, began: float, *, failed: bool) -> None:
        """`began` is by the monotonic clock."""
        self._unwritable_since = (self._unwritable_since or began) if failed else None

    def close(self) -> None:
        self.engine.dispose()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except (exc.IntegrityError, exc.DataError):
            raise
        except (exc.DBAPIError, exc.TimeoutError) as error:
            why = describe_failure(getattr(error, "orig", error), max_length=300)
            raise StoreUnavailable(f"The store at {self.place} cannot be used: {why}") from None


def upsert(connection: Connection, table: Table) -> sqlite.Insert:
    """An insert with `on_conflict_do_nothing` and `on_conflict_do_update`, alike in both."""
    if connection.dialect.name == "sqlite":
        return sqlite.insert(table)
    from sqlalchemy.dialects import postgresql

    return postgresql.insert(table)  # type: ignore[return-value]


def is_among(
    db: Connection, column: ColumnElement[str], texts: Iterable[str]
) -> ColumnElement[bool]:
    """`IN` with one parameter, however many the texts are. A statement may have only so many."""
    return _is_in_json(db.dialect.name, column, bindparam(None, _as_json(texts), Text))


class Lookup:
    """A query for the rows whose `column` is among some texts.

    It is built once for each dialect, because building it takes longer than running it.
    """

    def __init__(self, query: Select[*tuple[Any, ...]], column: ColumnElement[str]) -> None:
        given = bindparam("texts", type_=Text)
        self._query_for = cache(lambda dialect: query.where(_is_in_json(dialect, column, given)))

    def __call__(self, db: Connection, texts: Iterable[str]) -> Result[*tuple[Any, ...]]:
        return db.execute(self._query_for(db.dialect.name), {"texts": _as_json(texts)})


def _as_json(texts: Iterable[str]) -> str:
    return msgspec.json.encode(list(texts)).decode()


def _is_in_json(
    dialect: str, column: ColumnElement[str], given: ColumnElement[str]
) -> ColumnElement[bool]:
    """`given` is a JSON array of texts."""
    if dialect == "sqlite":
        return column.in_(select(func.json_each(given).table_valued("value")))
    listed = select(func.json_array_elements_text(cast(given, JSON))).scalar_subquery()
    return column == any_(func.array(listed))


def defer(
    db: Connection, flush: Callable[[Connection, list[_Item]], object], items: Iterable[_Item]
) -> None:
    """Collect items for one call of `flush`, just before this write transaction commits."""
    db.info["write"].deferred.setdefault(flush, []).extend(items)


def execute_with_commit(db: Connection, statement: str, *parameters: object) -> None:
    """For a statement that locks a row which other replicas need. It marks parameters with `?`.

    PostgreSQL gets it in one message with the COMMIT, so a client that freezes cannot hold the row.
    """
    if db.dialect.name == "sqlite":
        db.exec_driver_sql(statement, parameters)
    else:
        driver: Any = db.connection.driver_connection
        db.info["write"].with_commit.append(driver.bind(statement.replace("?", "%s"), parameters))


def try_lock_aggregates(db: Connection) -> bool:
    """Take the lock on counts, streaks and alerts until this transaction ends, if it is free.

    A holder that has frozen is disconnected, so a later try succeeds. SQLite has one writer anyway.
    """
    state = db.info["write"]
    if db.dialect.name == "sqlite" or state.has_aggregates_lock:
        return True
    if not db.scalar(select(func.pg_try_advisory_xact_lock(_AGGREGATES_LOCK))):
        db.execute(_END_FROZEN_HOLDER)
        return False
    state.has_aggregates_lock = True
    return True


def lock_aggregates(db: Connection) -> None:
    """Wait for that lock. Only rare work may, such as a change to an account."""
    if not try_lock_aggregates(db):
        db.execute(select(func.pg_advisory_xact_lock(_AGGREGATES_LOCK)))
        db.info["write"].has_aggregates_lock = True


def take_numbers(connection: Connection, sequence: str, count: int = 1) -> range:
    """The next numbers of a sequence. Other takers wait until this transaction ends."""
    taking = (
        upsert(connection, sequences)
        .values(name=sequence, value=count)
        .on_conflict_do_update(index_elements=["name"], set_={"value": sequences.c.value + count})
        .returning(sequences.c.value)
    )
    last: int = connection.execute(taking).scalar_one()
    return range(last - count + 1, last + 1)
