"""Inserts that tolerate a repeat, so that a batch can always be tried again."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from itertools import chain
from operator import itemgetter
from typing import Any

from sqlalchemy import Connection, Table

from tellwhy_services.store.database import take_numbers, take_turn, upsert_rows
from tellwhy_services.store.schema import JsonText, events, json_text, spans

# SQLite allows a statement 32,766 parameters.
_ROWS_PER_STATEMENT = 512


def insert_new(db: Connection, table: Table, rows: Sequence[Mapping[str, Any]]) -> None:
    """The rows all have the same keys."""
    if db.dialect.name == "sqlite":
        for at in range(0, len(rows), _ROWS_PER_STATEMENT):
            _insert_values(db, table, rows[at : at + _ROWS_PER_STATEMENT])
    elif rows:
        db.execute(upsert_rows(db, table, rows).on_conflict_do_nothing())


def insert_own_spans(db: Connection, rows: Sequence[Mapping[str, Any]]) -> None:
    """A span from outside that came first, under the same ids, gives way."""
    if rows:
        insert = upsert_rows(db, spans, rows)
        ours = {name: insert.excluded[name] for name in (*rows[0], "received_at")}
        identity = ["trace_id", "span_id"]
        db.execute(
            insert.on_conflict_do_update(index_elements=identity, set_=ours, where=~spans.c.own)
        )


def append_events(db: Connection, wire_events: Sequence[Mapping[str, Any]]) -> None:
    """Add events, in their wire form, to the end of the stream."""
    if not wire_events:
        return
    take_turn(db)
    numbers = take_numbers(db, "events", len(wire_events))
    rows = [
        {**event, "seq": seq, "time": datetime.fromisoformat(event["time"]).timestamp()}
        for seq, event in zip(numbers, wire_events, strict=True)
    ]
    insert_new(db, events, rows)


def _insert_values(db: Connection, table: Table, rows: Sequence[Mapping[str, Any]]) -> None:
    """SQLite takes twice as long to pick the rows out of JSON, as `upsert_rows` has it do."""
    names = tuple(rows[0])
    values = list(chain.from_iterable(map(itemgetter(*names), rows)))
    for index, name in enumerate(names):
        if isinstance(table.c[name].type, JsonText):
            values[index :: len(names)] = map(json_text, values[index :: len(names)])
    # The last row is repeated up to a round number, so that a few prepared statements serve all.
    count = 1 << (len(rows) - 1).bit_length()
    values += values[-len(names) :] * (count - len(rows))
    row = f"({','.join('?' * len(names))})"
    db.exec_driver_sql(
        f"INSERT INTO {table.name} ({','.join(names)}) VALUES {','.join([row] * count)} "
        "ON CONFLICT DO NOTHING",
        tuple(values),
    )
