"""Records from the store, in the order of time, so that those of one request come together."""

import heapq
from collections.abc import Callable, Iterator, Mapping
from operator import itemgetter
from typing import Any

from sqlalchemy import Connection, Table, select

from tellwhy_services.audit.files import as_text
from tellwhy_services.audit.records import Record, of_log, of_span
from tellwhy_services.store import Store, schema

Row = Mapping[Any, Any]


def read_store(store: Store, since: float) -> Iterator[tuple[str, int, Record]]:
    """Each record with its table and its row's number."""
    with store.read() as db:
        tables = [_rows(db, table, read, since) for table, read in _READERS.items()]
        for _, table, number, record in heapq.merge(*tables, key=itemgetter(0)):
            yield table, number, record


def _rows(
    db: Connection, table: Table, read: Callable[[str, Row], Record], since: float
) -> Iterator[tuple[float, str, int, Record]]:
    query = select(table).where(table.c.time >= since).order_by(table.c.time)
    for row in db.execute(query.execution_options(yield_per=500)).mappings():
        text = as_text({str(name): value for name, value in row.items()})
        yield row["time"], table.name, row["seq"], read(text, row)


def _request(text: str, row: Row) -> Record:
    return Record(
        text,
        is_answer=bool(row["code"]),
        request_id=row["id"],
        code=row["code"],
        status=row["status"],
        sentence=row["sentence"],
        call=row["trace_id"] and f"{row['trace_id']} {row['account_id']} {row['body_bytes']}",
        attempt=row["attempt"] or 0,
        should_retry=row["should_retry"],
    )


def _span(text: str, row: Row) -> Record:
    parent = row["parent_id"] and f"{row['trace_id']} {row['parent_id']}"
    return of_span(text, row["kind"], parent, row["attributes"])


def _log(text: str, row: Row) -> Record:
    columns = ("message", "level", "service", "request_id")
    return of_log(text, row["attributes"] | {name: row[name] for name in columns})


_READERS: dict[Table, Callable[[str, Row], Record]] = {
    schema.requests: _request,
    schema.spans: _span,
    schema.logs: _log,
    schema.events: lambda text, _: Record(text, is_event=True),
}
