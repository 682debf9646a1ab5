"""Keeps a system clock that jumps for a moment from doing lasting harm to the store."""

import math
import time
from collections import deque

from loguru import logger
from sqlalchemy import bindparam, delete, func, select, update

from tellwhy_services.store import schema
from tellwhy_services.store.database import Store, lock_aggregates
from tellwhy_services.store.schema import request_counts, requests
from tellwhy_services.store.writes import add_to_counts

READING_INTERVAL_S = 5
# A machine may boot with a wrong clock, which NTP corrects within about this long.
_SYNC_S = 60
# Rows count as misdated if all that are in the future are this far ahead, and were written within
# a short time. Otherwise it may be our own clock that is behind.
_MIN_LEAD_S = 900
_MAX_JUMP_LENGTH_S = 600
# What senders' and other replicas' clocks may differ by in ordinary running.
_MAX_SKEW_S = 300
_MAX_BEFORE_OLDEST_S = 2 * 86_400
_FIRST_AFTER = select(func.min(requests.c.time)).where(requests.c.time > bindparam("after"))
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
    """The system clock's recent offsets from the monotonic clock, which never jumps."""

    def __init__(self) -> None:
        self._offsets: deque[float] = deque(maxlen=_MAX_JUMP_LENGTH_S // READING_INTERVAL_S)
        # The highest offset that has lasted too long to be a brief jump.
        self._sustained = -math.inf

    def read(self) -> None:
        self._offsets.append(time.time() - time.monotonic())
        if len(self._offsets) == self._offsets.maxlen:
            self._sustained = max(self._sustained, min(self._offsets))

    @property
    def is_confirmed(self) -> bool:
        return len(self._offsets) > _SYNC_S // READING_INTERVAL_S

    def earliest(self) -> float:
        """The time now, for deciding what has expired."""
        return time.monotonic() + min(self._offsets)

    def latest(self) -> float:
        """The time now, for deciding what is in the future."""
        return time.monotonic() + max(self._sustained, *list(self._offsets)[-2:])


def redate_future_rows(store: Store, now: float) -> None:
    """Move what was recorded while the clock was ahead back to `now`, with its counts."""
    with store.read() as db:
        first = db.scalar(_FIRST_AFTER, {"after": now + _MAX_SKEW_S})
        if first is None or first < now + _MIN_LEAD_S:
            return
        last, oldest = (db.scalar(select(end(requests.c.time))) for end in (func.max, func.min))
    if last - first > _MAX_JUMP_LENGTH_S or now < oldest - _MAX_BEFORE_OLDEST_S:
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
