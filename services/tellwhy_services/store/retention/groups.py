"""Which rows count as successes and which as failures, and whose they are."""

from typing import Any, NamedTuple

from sqlalchemy import Column, ColumnElement, Table, exists, func, literal_column, or_, select, true

from tellwhy_services.store.schema import events, logs, requests, sinks, spans

Condition = ColumnElement[bool]
_FAILURE_LEVELS = ("WARNING", "ERROR", "CRITICAL")


class Group(NamedTuple):
    """The rows of one table that meet `condition`. They age by `clock`."""

    clock: Column[Any]
    condition: Condition

    @property
    def table(self) -> Table:
        return self.clock.table


class Records(NamedTuple):
    """A failure is kept whole: with it stay the spans and logs that show no error themselves."""

    successes: list[Group]
    failures: list[Group]


def _split(*parts: tuple[Column[Any], Condition, Condition]) -> Records:
    return Records(
        [Group(clock, whose & ~failed) for clock, whose, failed in parts],
        [Group(clock, whose & failed) for clock, whose, failed in parts],
    )


def _shows_failure(table: Table) -> Condition:
    itself = table.c.failed if table is spans else table.c.level.in_(_FAILURE_LEVELS)
    its_request = exists().where(requests.c.id == table.c.request_id, requests.c.code.is_not(None))
    return or_(itself, its_request)


def _in_failed_trace(table: Table) -> Condition:
    other = spans.alias("other")
    # Spelled as the index is: SQLite does not see that `failed = 1` is the same.
    return exists().where(other.c.trace_id == table.c.trace_id, literal_column("other.failed"))


# Callers choose trace ids, so only its request makes one of the gateway's spans a failure's.
OWN = _split(
    (requests.c.time, requests.c.received_at.is_(None), requests.c.code.is_not(None)),
    *[(t.c.time, t.c.received_at.is_(None), _shows_failure(t)) for t in (spans, logs)],
)
RECEIVED = _split(
    (requests.c.received_at, requests.c.received_at.is_not(None), requests.c.code.is_not(None)),
    *[
        (t.c.received_at, t.c.received_at.is_not(None), _shows_failure(t) | _in_failed_trace(t))
        for t in (spans, logs)
    ],
)


def delivered_events(sink_names: list[str]) -> Group:
    """A sink that has no row yet has been given nothing."""
    condition: Condition = true()
    for name in sink_names:
        cursor = select(sinks.c.cursor).where(sinks.c.name == name).scalar_subquery()
        condition &= events.c.seq <= func.coalesce(cursor, 0)
    return Group(events.c.time, condition)
