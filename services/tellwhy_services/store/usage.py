"""How much room the records take, by the order in which retention gives them up."""

import math
from collections import Counter
from collections.abc import Iterable
from enum import IntEnum
from typing import Any, NamedTuple

from sqlalchemy import (
    BigInteger,
    Column,
    ColumnElement,
    Connection,
    LargeBinary,
    Table,
    Text,
    UniqueConstraint,
    cast,
    exists,
    func,
    literal,
    literal_column,
    select,
    true,
)

from tellwhy_services.store.schema import (
    JsonText,
    events,
    failed_calls,
    logs,
    metadata,
    requests,
    sinks,
    span_templates,
    spans,
)

_Condition = ColumnElement[bool]
_FAILURE_LEVELS = ("WARNING", "ERROR", "CRITICAL")
# A large table is measured by this many evenly spaced runs of rows, about so many in all.
_SAMPLE_RUNS = 2000
_SAMPLE_ROWS = 20_000
# Bytes of a row's header and numbers, of an index entry beyond its text, and how full indexes are.
_OVERHEAD = {"sqlite": (70, 12, 0.88), "postgresql": (100, 20, 0.7)}


class Tier(IntEnum):
    """Past `retention.max_size`, the lowest goes first."""

    SUCCESSES = 0
    # The spans and log lines of failures. Without them, `explain` still has the verdict and calls.
    DETAILS = 1
    # With the events that every sink has had.
    FAILURES = 2


class RowSet(NamedTuple):
    """The rows of one table that meet `condition`. They age by `clock`."""

    tier: Tier
    is_received: bool
    clock: Column[Any]
    condition: _Condition

    @property
    def table(self) -> Table:
        return self.clock.table


def _has_failed_call(request_id: Column[str]) -> _Condition:
    return exists().where(failed_calls.c.request_id == request_id)


def _is_of_a_failure(table: Table, is_received: bool) -> _Condition:
    if table is requests:
        return requests.c.code.is_not(None) | _has_failed_call(requests.c.id)
    itself = table.c.failed if table is spans else table.c.level.in_(_FAILURE_LEVELS)
    its_request = exists().where(requests.c.id == table.c.request_id, requests.c.code.is_not(None))
    failed = itself | its_request | _has_failed_call(table.c.request_id)
    # Callers choose trace ids, so only its request makes one of the gateway's spans a failure's.
    if not is_received:
        return failed
    other = spans.alias("other")
    # Spelled as the index is: SQLite does not see that `failed = 1` is the same.
    in_trace = exists().where(other.c.trace_id == table.c.trace_id, literal_column("other.failed"))
    return failed | in_trace


def row_sets(sink_names: Iterable[str], now: float) -> list[RowSet]:
    """Everything that retention may remove for size."""
    found = []
    for table in (requests, spans, logs):
        for is_received in (False, True):
            clock = table.c.received_at if is_received else table.c.time
            whose = clock.is_not(None) if is_received else table.c.received_at.is_(None)
            failed = _is_of_a_failure(table, is_received)
            tier = Tier.FAILURES if table is requests else Tier.DETAILS
            found.append(RowSet(Tier.SUCCESSES, is_received, clock, whose & ~failed))
            found.append(RowSet(tier, is_received, clock, whose & failed))
    until = span_templates.c.used_until
    # A writer may use a template for an hour after its `used_until`, for a request that ran long.
    found.append(RowSet(Tier.SUCCESSES, False, until, until < now - 3600))
    delivered: _Condition = true()
    for name in sink_names:
        # A sink that has no row yet has been given nothing.
        cursor = select(sinks.c.cursor).where(sinks.c.name == name).scalar_subquery()
        delivered &= events.c.seq <= func.coalesce(cursor, 0)
    return [*found, RowSet(Tier.FAILURES, False, events.c.time, delivered)]


def row_size(table: Table, dialect: str) -> ColumnElement[int]:
    """An estimate in bytes, with the row's index entries."""
    size = _own_size(table, dialect)
    if table is requests:
        of_calls = select(func.sum(_own_size(failed_calls, dialect)))
        of_calls = of_calls.where(failed_calls.c.request_id == requests.c.id)
        size += func.coalesce(of_calls.scalar_subquery(), 0)
    return cast(size, BigInteger)


def _own_size(table: Table, dialect: str) -> Any:
    header, entry, fill = _OVERHEAD[dialect]
    unique = [one for one in table.constraints if isinstance(one, UniqueConstraint)]
    keys: list[Any] = [table.primary_key, *unique, *table.indexes]
    size: Any = literal(header + entry * len(keys) / fill / 2)
    for column in table.columns:
        if isinstance(column.type, Text | JsonText | LargeBinary):
            copies = 1 + sum(key.columns.contains_column(column) for key in keys) / fill
            size += func.coalesce(func.length(column), 0) * copies
    return size


def measure(db: Connection, sets: Iterable[RowSet], at_most: int) -> Counter[tuple[Tier, bool]]:
    """Bytes by tier and `is_received`. The whole store is known to take `at_most` so many."""
    found: Counter[tuple[Tier, bool]] = Counter()
    share = _SAMPLE_ROWS * 500 / at_most
    for one in sets:
        seq = one.table.c.seq
        first, last = (db.scalar(select(end(seq))) for end in (func.min, func.max))
        if first is None:
            continue
        total = select(func.sum(row_size(one.table, db.dialect.name))).where(one.condition)
        step = (last - first) // _SAMPLE_RUNS + 1
        if (width := math.ceil(step * share)) < step and last - first > _SAMPLE_ROWS:
            runs = select(cast(literal(first), BigInteger).label("start")).cte(recursive=True)
            runs = runs.union_all(select(runs.c.start + step).where(runs.c.start + step <= last))
            run = total.where(seq.between(runs.c.start, runs.c.start + (width - 1)))
            size = (
                (db.scalar(select(func.sum(run.scalar_subquery())).select_from(runs)) or 0)
                * step
                // width
            )
        else:
            size = db.scalar(total) or 0
        found[one.tier, one.is_received] += int(size)
    return found


def bytes_on_disk(db: Connection, tables: Iterable[str] = metadata.tables) -> int:
    """SQLite's free pages are left out. PostgreSQL's are not, as it does not count them.

    Only PostgreSQL can tell the size of some `tables` alone.
    """
    if db.dialect.name == "sqlite":
        pages, free, page_size = (
            db.exec_driver_sql(f"PRAGMA {name}").scalar_one()
            for name in ("page_count", "freelist_count", "page_size")
        )
        return int((pages - free) * page_size)
    return int(sum(db.execute(select(*map(func.pg_total_relation_size, tables))).one()))
