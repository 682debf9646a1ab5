"""Removes the content that release 0.1 stored in received spans and logs.

It works in small transactions and keeps its place, so it blocks no writer and survives a restart.
It never ends, because an old replica that shares the store may still be writing such rows.
"""

import json
import threading
import time
from collections.abc import Callable
from typing import Any

from sqlalchemy import Connection, Table, func, select

from tellwhy._internal import printable
from tellwhy_services.background import repeat
from tellwhy_services.settings import Settings
from tellwhy_services.store.content import Attributes, ContentFilter, json_object
from tellwhy_services.store.database import Store, upsert
from tellwhy_services.store.schema import logs, sequences, spans

_COLUMNS = {spans: ("attributes", "resource", "events", "links"), logs: ("attributes", "message")}
_ROWS_PER_TRANSACTION = 250
_INTERVAL_S = 10
_AT_UPGRADE_S = 5
# The migration leaves this as the place in a table that has rows.
_NOT_BEGUN = -1


def begin_after_upgrade(settings: Settings, store: Store) -> None:
    """So that a small store is clean before any command reads it. The job does the rest."""
    with store.read() as db:
        waiting = [table for table in _COLUMNS if _place(db, table) == _NOT_BEGUN]
    for table in waiting:
        deadline = time.monotonic() + _AT_UPGRADE_S
        until = _last_seq(store, table)
        _remove(store, ContentFilter(settings.ingest), table, until, _passed(deadline))
        if not store.path:
            # An old replica may yet commit rows below `until`, so the job starts from the first.
            with store.write() as db:
                db.execute(sequences.update().filter_by(name=_place_name(table)).values(value=0))


def job(settings: Settings, store: Store) -> Callable[[threading.Event], None]:
    content, committed = ContentFilter(settings.ingest), dict.fromkeys(_COLUMNS, 0)

    def step(stop: threading.Event) -> None:
        for table, until in committed.items():
            # Transactions commit out of order, so a row's number is trusted only one round later.
            latest = _last_seq(store, table)
            # It pauses for as long as it has worked, which leaves SQLite's one lock to others.
            _remove(store, content, table, until, stop.wait)
            committed[table] = latest

    return lambda stop: repeat("Removing stored prompts", lambda: step(stop), _INTERVAL_S, stop)


def _remove(
    store: Store, content: ContentFilter, table: Table, until: int, stops: Callable[[float], bool]
) -> None:
    """`stops` is given the seconds that the last transaction took."""
    with store.read() as db:
        place = _place(db, table)
    has_changed = False
    while place < until:
        began = time.monotonic()
        with store.read() as db:
            place, changes = _next_changes(db, content, table, place, until)
        with store.write() as db:
            if changes and store.path:
                # Otherwise the old text stays in the file's free pages.
                db.exec_driver_sql("PRAGMA secure_delete = ON")
            for seq, values in changes.items():
                db.execute(table.update().where(table.c.seq == seq), values)
            noting = upsert(db, sequences).values(name=_place_name(table), value=place)
            db.execute(noting.on_conflict_do_update(index_elements=["name"], set_={"value": place}))
        has_changed |= bool(changes)
        if stops(time.monotonic() - began):
            break
    if has_changed and store.path:
        with store.read() as db:
            db.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)")


def _next_changes(
    db: Connection, content: ContentFilter, table: Table, after: int, until: int
) -> tuple[int, dict[int, dict[str, Any]]]:
    """The new place, and the new values of the rows up to it that hold content."""
    # Bounded, so that no statement scans millions of clean rows.
    until = min(until, after + 1000 * _ROWS_PER_TRANSACTION)
    query = select(table.c.seq, *table.c[_COLUMNS[table]]).where(
        table.c.seq > after, table.c.seq <= until, ~table.c.own, table.c.filtered.is_(None)
    )
    rows = db.execute(query.order_by(table.c.seq).limit(_ROWS_PER_TRANSACTION)).all()
    changes = {}
    for seq, *stored in rows:
        if table is logs:
            kept = [content(stored[0]), _filtered_message(content, *stored)]
        else:
            kept = [_filtered(content, value) for value in stored]
        if kept != stored:
            changes[seq] = dict(zip(_COLUMNS[table], kept, strict=True))
    return rows[-1].seq if len(rows) == _ROWS_PER_TRANSACTION else until, changes


def _filtered(content: ContentFilter, value: Any) -> Any:
    """`value` is attributes, a list of events or links, or None."""
    if isinstance(value, list):
        return [one | {"attributes": content(one["attributes"])} for one in value]
    return value and content(value)


def _filtered_message(content: ContentFilter, attributes: Attributes, message: str) -> str:
    """A body that was a map is stored as JSON, and one that was absent as the event's name."""
    event_name = str(attributes.get("event.name", ""))
    body = json_object(message) or message
    if message == event_name or (kept := content.body(body, event_name)) == body:
        return message
    return kept if isinstance(kept, str) else printable(json.dumps(kept, ensure_ascii=False))


def _passed(deadline: float) -> Callable[[float], bool]:
    return lambda _: time.monotonic() > deadline


def _last_seq(store: Store, table: Table) -> int:
    with store.read() as db:
        return db.scalar(select(func.max(table.c.seq))) or 0


def _place(db: Connection, table: Table) -> int:
    return db.scalar(select(sequences.c.value).filter_by(name=_place_name(table))) or 0


def _place_name(table: Table) -> str:
    return f"content removed from {table.name}"
