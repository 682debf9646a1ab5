"""Many rows in one statement, written so that a batch can always be tried again.

A driver releases the GIL for each statement, and under load waits long to get it back. So row by
row, writing would fall behind the requests. The SQL is text, which both databases read alike,
because building it with SQLAlchemy cost more than running it.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import datetime
from itertools import chain, repeat
from operator import is_, itemgetter
from typing import Any

import msgspec
from sqlalchemy import Connection, CursorResult, LargeBinary, Table

from tellwhy_services.store.database import execute_with_commit, take_numbers
from tellwhy_services.store.schema import (
    CompressedText,
    JsonText,
    compressed,
    events,
    json_text,
    spans,
)

# SQLite allows a statement 32,766 parameters.
_ROWS_PER_STATEMENT = 512

_APPEND_EVENTS = """
    WITH taken AS (
        INSERT INTO sequences VALUES ('events', ?)
        ON CONFLICT (name) DO UPDATE SET value = sequences.value + excluded.value RETURNING value
    )
    INSERT INTO events (seq, id, event, time, account_id, request_id, properties)
    SELECT taken.value - ? + seq, id, event, time, account_id, request_id, properties
    FROM taken, json_populate_recordset(NULL::events, ?::json) ON CONFLICT DO NOTHING
"""

# They all have the same keys.
Rows = Sequence[Mapping[str, Any]]


def insert_new(db: Connection, table: Table, rows: Rows) -> None:
    _insert(db, table, rows, "DO NOTHING")


def insert_new_ids(db: Connection, table: Table, rows: Rows) -> Collection[str]:
    """`insert_new`, which also returns the `id` of each row that was new."""
    if db.dialect.name != "sqlite":
        return set(_insert_from_json(db, table, rows, "DO NOTHING RETURNING id").scalars())
    # RETURNING would release the GIL for each row. With one writer, reading first is as exact.
    ids = [row["id"] for row in rows]
    asking = f"SELECT id FROM {table.name} WHERE id IN (SELECT value FROM json_each(?))"
    stored = set(db.exec_driver_sql(asking, (msgspec.json.encode(ids).decode(),)).scalars())
    insert_new(db, table, rows)
    return set(ids) - stored


def replace_rows(db: Connection, table: Table, rows: Rows) -> None:
    """An upsert by primary key."""
    if rows:
        _insert(db, table, rows, _overwriting(table.primary_key.columns.keys(), rows[0]))


def add_to_counts(db: Connection, table: Table, rows: Sequence[tuple[Any, ...]]) -> None:
    """The table's last column is an amount, and the others are its key. A repeat adds again."""
    *keys, amount = names = table.columns.keys()
    summing = (
        f"({','.join(keys)}) DO UPDATE SET {amount} = {table.name}.{amount} + excluded.{amount}"
    )
    named = [dict(zip(names, row, strict=True)) for row in rows]
    _insert(db, table, named, summing, may_repeat=False)


def insert_own_spans(db: Connection, rows: Rows) -> None:
    """They replace received spans with the same ids."""
    if rows:
        overwriting = _overwriting(["trace_id", "span_id"], [*rows[0], "received_at"])
        _insert(db, spans, rows, f"{overwriting} WHERE NOT spans.own")


def append_events(db: Connection, wire_events: Sequence[Mapping[str, Any]]) -> None:
    """Add events, in their wire form, to the end of the stream. They appear with the commit."""
    if not wire_events:
        return
    rows = [
        {**event, "seq": seq, "time": datetime.fromisoformat(event["time"]).timestamp()}
        for seq, event in enumerate(wire_events, 1)
    ]
    if db.dialect.name == "sqlite":
        before = take_numbers(db, "events", len(rows)).start - 1
        insert_new(db, events, [row | {"seq": before + row["seq"]} for row in rows])
    else:
        execute_with_commit(db, _APPEND_EVENTS, len(rows), len(rows), _as_json(events, rows))


def _overwriting(keys: Sequence[str], names: Collection[str]) -> str:
    changes = (f"{name} = excluded.{name}" for name in names if name not in keys)
    return f"({','.join(keys)}) DO UPDATE SET {','.join(changes)}"


def _insert(
    db: Connection, table: Table, rows: Rows, on_conflict: str, *, may_repeat: bool = True
) -> None:
    for name in rows[0] if rows else ():
        if isinstance(table.c[name].type, CompressedText):
            rows = [{**row, name: compressed(row[name])} for row in rows]
    if db.dialect.name == "sqlite":
        for at in range(0, len(rows), _ROWS_PER_STATEMENT):
            some = rows[at : at + _ROWS_PER_STATEMENT]
            # Padded to a power of two by repeating the last row, to reuse prepared statements.
            count = 1 << (len(some) - 1).bit_length() if may_repeat else len(some)
            _insert_values(db, table, some, count, on_conflict)
    elif rows:
        _insert_from_json(db, table, rows, on_conflict)


def _insert_values(db: Connection, table: Table, rows: Rows, count: int, on_conflict: str) -> None:
    """For SQLite, which would take twice as long to pick the rows out of JSON."""
    names = tuple(rows[0])
    if on_conflict == "DO NOTHING":
        # Binding costs more than storing, and half of a success's columns are null.
        names = tuple(name for name in names if not _is_all_null(rows, name))
    values = list(chain.from_iterable(map(itemgetter(*names), rows)))
    for name in _nested(table, names):
        column = slice(names.index(name), None, len(names))
        values[column] = _as_json_texts(values[column])
    values += values[-len(names) :] * (count - len(rows))
    row = f"({','.join('?' * len(names))})"
    # OR FAIL spares SQLite a statement journal. An error rolls the whole transaction back anyway.
    db.exec_driver_sql(
        f"INSERT OR FAIL INTO {table.name} ({','.join(names)}) VALUES {','.join([row] * count)} "
        f"ON CONFLICT {on_conflict}",
        tuple(values),
    )


def _is_all_null(rows: Rows, name: str) -> bool:
    return all(map(is_, map(itemgetter(name), rows), repeat(None)))


def _as_json_texts(values: list[Any]) -> list[str | None]:
    """Most spans of a batch share one resource, and have no events or links."""
    if all(map(is_, values, repeat(values[0]))):
        return [json_text(values[0])] * len(values)
    return list(map(json_text, values))


def _insert_from_json(
    db: Connection, table: Table, rows: Rows, on_conflict: str
) -> CursorResult[Any]:
    names = ",".join(rows[0])
    return db.exec_driver_sql(
        f"INSERT INTO {table.name} ({names}) SELECT {names} "
        f"FROM json_populate_recordset(NULL::{table.name}, %s::json) ON CONFLICT {on_conflict}",
        (_as_json(table, rows),),
    )


def _as_json(table: Table, rows: Rows) -> str:
    """As `json_populate_recordset` reads it."""
    encoders: dict[str, Callable[[Any], str | None]] = {
        name: _bytea_text
        for name in rows[0]
        if isinstance(table.c[name].type, LargeBinary | CompressedText)
    }
    encoders |= dict.fromkeys(_nested(table, rows[0]), json_text)
    if encoders:
        rows = [
            {**row, **{name: encode(row[name]) for name, encode in encoders.items()}}
            for row in rows
        ]
    return msgspec.json.encode(rows).decode()


def _bytea_text(value: bytes | None) -> str | None:
    return None if value is None else f"\\x{value.hex()}"


def _nested(table: Table, names: Collection[str]) -> list[str]:
    return [name for name in names if isinstance(table.c[name].type, JsonText)]
