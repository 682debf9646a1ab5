"""The other attempts of the same call. To the gateway, each is a request of its own.

One attempt follows another that could be retried, when both have the same account, route, model
and body size, and either the same trace or, from a stock SDK, the next attempt number.
"""

from collections.abc import Callable, Iterator

from sqlalchemy import ColumnElement, Connection, or_

from tellwhy._internal import LONGEST_WAIT_S
from tellwhy_services.queries.requests import RECORDS, Record
from tellwhy_services.store.schema import requests

_MAX_EACH_WAY = 10
_MAX_PAUSE_S = LONGEST_WAIT_S + 10
_MAX_ATTEMPT_S = 600
# The gateway closes a record just after its answer has gone out.
_OVERLAP_S = 0.05

_columns = requests.c
_RETRIABLE = or_(_columns.should_retry, _columns.cancelled)


def attempts_of(db: Connection, record: Record) -> list[Record]:
    """In order, with `record` among them."""
    earlier = list(_walk(db, record, _previous))
    return [*reversed(earlier), record, *_walk(db, record, _next)]


def _walk(
    db: Connection, record: Record, step: Callable[[Connection, Record], Record | None]
) -> Iterator[Record]:
    for _ in range(_MAX_EACH_WAY):
        if not (neighbour := step(db, record)):
            return
        yield (record := neighbour)


def _previous(db: Connection, record: Record) -> Record | None:
    if record.attempt == 0:
        return None
    pause = record.time - (_columns.time + _columns.duration_s)
    began = record.time - _MAX_PAUSE_S - _MAX_ATTEMPT_S
    return _nearest(
        db,
        record,
        -1,
        _RETRIABLE,
        _columns.time > began,
        _columns.time < record.time,
        pause.between(-_OVERLAP_S, _MAX_PAUSE_S),
    )


def _next(db: Connection, record: Record) -> Record | None:
    if not (record.should_retry or record.cancelled):
        return None
    ended = record.time + record.duration_s
    soonest = max(record.time, ended - _OVERLAP_S)
    return _nearest(db, record, 1, _columns.time > soonest, _columns.time <= ended + _MAX_PAUSE_S)


def _nearest(
    db: Connection, record: Record, direction: int, *conditions: ColumnElement[bool]
) -> Record | None:
    # A request that is refused before its body is read has neither model nor size.
    alike = [
        or_(_columns[name] == value, _columns[name].is_(None))
        for name in ("route", "model", "body_bytes")
        if (value := getattr(record, name)) is not None
    ]
    query = RECORDS.where(_columns.account_id == record.account_id, *alike, *conditions)
    query = query.order_by(_columns.time * direction).limit(1)
    if record.attempt is not None:
        query = query.where(_columns.attempt == record.attempt + direction)
    same_trace = query.where(_columns.trace_id == record.trace_id)
    found = db.execute(same_trace).first() if record.trace_id else None
    # Without an account, only a trace can show that two requests came from one caller.
    if not found and record.attempt is not None and record.account_id:
        found = db.execute(query).first()
    return found
