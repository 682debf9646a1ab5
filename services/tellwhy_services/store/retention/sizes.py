"""How much room the store takes, and which records take it."""

from typing import Any, NamedTuple

from sqlalchemy import BigInteger, ColumnElement, Connection, Table, Text, cast, func, select

from tellwhy_services.store import schema
from tellwhy_services.store.schema import JsonText

# What a row takes beyond its text: numbers, headers and index entries.
_ROW_OVERHEAD = 400


class Usage(NamedTuple):
    """Bytes of the gateway's records and of other services', as `row_size` counts them."""

    own: int
    received: int


def row_size(table: Table) -> ColumnElement[int]:
    size: Any = _ROW_OVERHEAD
    for column in table.columns:
        if isinstance(column.type, Text | JsonText):
            size = size + func.coalesce(func.length(column), 0)
    return cast(size, BigInteger)


def usage(db: Connection) -> Usage:
    """Reads every record, so ask `bytes_on_disk` first."""
    own = received = 0
    for table in (schema.requests, schema.events, schema.spans, schema.logs):
        total = func.sum(row_size(table))
        if "received_at" in table.c:
            is_own = table.c.received_at.is_(None)
            sums = db.execute(select(total.filter(is_own), total.filter(~is_own))).one()
            own, received = own + int(sums[0] or 0), received + int(sums[1] or 0)
        else:
            own += int(db.scalar(select(total)) or 0)
    return Usage(own, received)


def bytes_on_disk(db: Connection) -> int:
    """SQLite's free pages are left out. PostgreSQL's are not, as it does not count them."""
    if db.dialect.name == "sqlite":
        pages, free, page_size = (
            db.exec_driver_sql(f"PRAGMA {name}").scalar_one()
            for name in ("page_count", "freelist_count", "page_size")
        )
        return int((pages - free) * page_size)
    sizes = [func.pg_total_relation_size(name) for name in schema.metadata.tables]
    return int(sum(db.execute(select(*sizes)).one()))
