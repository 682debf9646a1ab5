"""Keeps a system clock that jumps for a moment from doing lasting harm to the store."""

import time
from collections import deque

from loguru import logger
from sqlalchemy import delete, func, select, update

from tellwhy_services.store import schema
from tellwhy_services.store.database import Store, lock_aggregates
from tellwhy_services.store.schema import request_counts, requests
from tellwhy_services.store.writes import add_to_counts

_READINGS = 12
# Rows are taken as misdated if they are this far ahead, and were all written within a short time.
# Otherwise it may be our own clock that is behind.
_MIN_LEAD_S = 900
_MAX_JUMP_LENGTH_S = 600
_MAX_BEFORE_OLDEST_S = 2 * 86_400
_DATED = (
    *(
        table.c[name]
        for table in (requests, schema.spans, schema.logs)
        for name in ("time", "received_at")
    ),
    schema.failed_calls.c.time,
    schema.events.c.time,
)


class ClockReadings:
    """The time by each of the last few readings, carried on by the monotonic clock."""

    def __init__(self) -> None:
        self._offsets: deque[float] = deque(maxlen=_READINGS)

    def read(self) -> None:
        self._offsets.append(time.time() - time.monotonic())

    @property
    def is_confirmed(self) -> bool:
        return len(self._offsets) > 1

    def earliest(self) -> float:
        """For deciding what has expired."""
        return time.monotonic() + min(self._offsets)

    def latest(self) -> float:
        """For deciding what is in the future. Only the last two readings count."""
        return time.monotonic() + max(list(self._offsets)[-2:])


def redate_future_rows(store: Store, now: float) -> None:
    """Move what was recorded while the clock was ahead back to `now`, with its counts."""
    with store.read() as db:
        first, last, oldest = (
            db.scalar(query)
            for query in (
                select(func.min(requests.c.time)).where(requests.c.time > now + _MIN_LEAD_S),
                select(func.max(requests.c.time)),
                select(func.min(requests.c.time)),
            )
        )
    if first is None or last - first > _MAX_JUMP_LENGTH_S or now < oldest - _MAX_BEFORE_OLDEST_S:
        return
    lead_s = last - now
    window = first - _MAX_JUMP_LENGTH_S, last + _MAX_JUMP_LENGTH_S
    with store.write() as db:
        for column in _DATED:
            db.execute(
                update(column.table)
                .where(column.between(*window))
                .values({column: column - lead_s})
            )
        lock_aggregates(db)
        minute, batches = int(now // 60 * 60), schema.call_batches
        db.execute(update(batches).where(batches.c.minute.between(*window)).values(minute=minute))
        taking = delete(request_counts).where(request_counts.c.minute.between(*window))
        for _, *labels in db.execute(taking.returning(request_counts)).all():
            add_to_counts(db, request_counts, [(minute, *labels)])
    logger.warning("The clock was {:.0f} s ahead. The records of that moment are re-dated.", lead_s)
