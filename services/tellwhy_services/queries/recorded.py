"""Every stored record, span, log line and event, row by row, for `tellwhy audit`."""

import heapq
from collections.abc import Iterator
from typing import Any, NamedTuple

from msgspec import to_builtins
from sqlalchemy import Connection, Table, select

from tellwhy_services.store import Store
from tellwhy_services.store.packed_spans import unpack_spans
from tellwhy_services.store.records import record_of
from tellwhy_services.store.schema import events, logs, requests, spans


class RecordedRow(NamedTuple):
    """`table` is `requests`, `spans`, `logs` or `events`, and `number` the row's place in it."""

    table: str
    number: int
    values: dict[str, Any]


def recorded_since(store: Store, since: float) -> Iterator[RecordedRow]:
    """In the order of time, so that the rows of one request come together."""
    with store.read() as db:
        tables = [_rows(db, table, since) for table in (requests, spans, logs, events)]
        yield from heapq.merge(*tables, key=lambda row: row.values["time"])


def _rows(db: Connection, table: Table, since: float) -> Iterator[RecordedRow]:
    query = select(table).where(table.c.time >= since).order_by(table.c.time)
    for row in db.execute(query.execution_options(yield_per=500)):
        values = row._asdict()
        if table is requests:
            del values["packed_calls"]
            values["calls"] = to_builtins(record_of(row).calls)
            if values.pop("packed_spans"):
                yield from (RecordedRow("spans", row.seq, one) for one in unpack_spans(db, [row]))
        yield RecordedRow(table.name, row.seq, values)
