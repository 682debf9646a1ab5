"""An open database, and the few things in which SQLite and PostgreSQL differ."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, Self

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
# A writer that says nothing for this long has frozen, and PostgreSQL takes its locks away.
_MAX_SILENCE_S = 10

_TURN = int.from_bytes(b"twwrite")
# Set for each transaction, because a pooler shares its sessions and drops start-up options.
_LIMIT_WRITER = text(
    f"SELECT set_config('idle_in_transaction_session_timeout', '{_MAX_SILENCE_S}s', true),"
    f" set_config('lock_timeout', '{MAX_WAIT_S}s', true),"
    f" set_config('statement_timeout', '{MAX_STATEMENT_S}s', true)"
)
# One that froze halfway through sending a statement is not idle, so no timeout ends it.
_END_FROZEN_HOLDER = text(f"""
    SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid)
    WHERE locktype = 'advisory' AND granted AND (classid::bigint << 32 | objid::bigint) = {_TURN}
        AND datname = current_database() AND usename = current_user AND wait_event_type = 'Client'
        AND state_change < clock_timestamp() - interval '{_MAX_SILENCE_S} seconds'
""")


class Store:
    """`place` names the database without its password. `path` is None for PostgreSQL.

    A call that gets no lock or no answer in time raises `StoreUnavailable`. Work that grows with
    the store, such as a migration, is `patient`: PostgreSQL then has an hour to answer.
    """

    def __init__(self, engine: Engine, place: str, path: Path | None) -> None:
        self.engine = engine
        self.place = place
        self.path = path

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
            yield connection

    def can_be_written(self) -> bool:
        """Whether a record could be stored now. It tries, with a row of its own."""
        try:
            with self.write() as connection:
                take_turn(connection)
                take_numbers(connection, "probes")
        except StoreUnavailable:
            return False
        return True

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


def take_turn(db: Connection) -> None:
    """Wait for the rows that all writers share, and keep them until this transaction ends.

    One lock for all of them cannot deadlock. SQLite has only one writer anyway.
    """
    if db.dialect.name != "sqlite" and db.info.get("turn") is not db.get_transaction():
        if not db.scalar(select(func.pg_try_advisory_xact_lock(_TURN))):
            db.execute(_END_FROZEN_HOLDER)
            db.execute(select(func.pg_advisory_xact_lock(_TURN)))
        db.info["turn"] = db.get_transaction()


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
