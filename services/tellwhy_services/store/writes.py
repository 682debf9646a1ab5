"""Inserts that tolerate a repeat, so that a batch can always be tried again."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from sqlalchemy import Connection, Table

from tellwhy_services.store.database import take_numbers, take_turn, upsert_rows
from tellwhy_services.store.schema import events, spans


def insert_new(db: Connection, table: Table, rows: Sequence[Mapping[str, Any]]) -> None:
    """The rows all have the same keys."""
    if rows:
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
