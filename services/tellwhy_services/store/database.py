"""An open database, and the few things in which SQLite and PostgreSQL differ."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import msgspec
from sqlalchemy import (
    JSON,
    ColumnElement,
    Connection,
    Engine,
    Table,
    Text,
    any_,
    bindparam,
    cast,
    exc,
    func,
    literal_column,
    select,
    true,
)
from sqlalchemy.dialects import sqlite

from tellwhy import describe_failure
from tellwhy_services.errors import StoreUnavailable
from tellwhy_services.store.schema import JsonText, json_text, sequences

_TURN = int.from_bytes(b"twwrite")


class Store:
    """`place` names the database without its password. `path` is None for PostgreSQL."""

    def __init__(self, engine: Engine, place: str, path: Path | None) -> None:
        self.engine = engine
        self.place = place
        self.path = path

    @contextmanager
    def read(self) -> Iterator[Connection]:
        with self._translating(), self.engine.connect() as connection:
            yield connection

    @contextmanager
    def write(self) -> Iterator[Connection]:
        """One transaction. Keep it short: SQLite has one writer at a time."""
        with self._translating(), self.engine.begin() as connection:
            if self.path:
                # A transaction that reads first cannot wait for the lock: it fails at once.
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield connection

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


def upsert_rows(db: Connection, table: Table, rows: Sequence[Mapping[str, Any]]) -> sqlite.Insert:
    """`upsert` with these rows, which all have the same keys, in one parameter.

    A driver gives up the GIL for each statement. Under load it waits so long to get it back that,
    row by row, writing would fall behind the requests.
    """
    names = list(rows[0])
    if nested := [name for name in names if isinstance(table.c[name].type, JsonText)]:
        rows = [{**row, **{name: json_text(row[name]) for name in nested}} for row in rows]
    given = bindparam("rows", msgspec.json.encode(rows).decode(), Text)
    if db.dialect.name == "sqlite":
        each = func.json_each(given).table_valued("value")
        source = select(*(func.json_extract(each.c.value, f"$.{name}") for name in names))
    else:
        shape = literal_column(f"NULL::{table.name}", Text)
        source = select(func.json_populate_recordset(shape, cast(given, JSON)).table_valued(*names))
    # Without a WHERE, SQLite would read ON CONFLICT as part of a join.
    return upsert(db, table).from_select(names, source.where(true()))


def is_among(
    db: Connection, column: ColumnElement[str], texts: Iterable[str]
) -> ColumnElement[bool]:
    """`IN` with one parameter, however many the texts are. A statement may have only so many."""
    given = bindparam(None, msgspec.json.encode(list(texts)).decode(), Text)
    if db.dialect.name == "sqlite":
        return column.in_(select(func.json_each(given).table_valued("value")))
    listed = select(func.json_array_elements_text(cast(given, JSON))).scalar_subquery()
    return column == any_(func.array(listed))


def take_turn(db: Connection) -> None:
    """Wait for the rows that all writers share, and keep them until this transaction ends.

    One lock for all of them cannot deadlock. SQLite has only one writer anyway.
    """
    if db.dialect.name != "sqlite" and db.info.get("turn") is not db.get_transaction():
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
