"""What goes, and in which order. Rows are found without the write lock, and removed in batches."""

import heapq
import math
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any, NamedTuple

from loguru import logger
from sqlalchemy import Column, ColumnElement, Connection, Table, delete, func, select, tuple_

from tellwhy_services.settings.retention import RetentionSection
from tellwhy_services.store.database import Store
from tellwhy_services.store.retention import sizes
from tellwhy_services.store.retention.groups import OWN, RECEIVED, Group, delivered_events
from tellwhy_services.store.schema import (
    accounts,
    activity,
    request_counts,
    stored_responses,
    writers,
)

_BATCH_ROWS = 500
_BATCH_PAGES = 500
_DAY_S = 86_400
# Providers keep a response for 30 days. Its owner must be known for as long, whatever the size.
_RESPONSES_LAST_S = 31 * _DAY_S
# The gateway's records have this part of `max_size` whatever other services send, who get the rest.
OWN_SHARE = 0.75
# Going a little under the limit spares the next check from reading every record again.
_LEAVE = 0.9


class _Row(NamedTuple):
    time: float
    seq: int
    size: int
    table: Table


class Sweeper:
    def __init__(
        self, store: Store, limits: RetentionSection, sink_names: list[str], stop: threading.Event
    ) -> None:
        self._store = store
        self._limits = limits
        self._events = delivered_events(sink_names)
        self._stop = stop
        self._was_stuck = False

    def remove_expired(self, now: float) -> None:
        limits = self._limits
        for groups, age in (
            (OWN.failures + RECEIVED.failures, limits.failures),
            (OWN.successes + RECEIVED.successes, limits.successes),
            ([self._events], limits.events),
        ):
            self._remove(groups, before=now - age.total_seconds())
        self._remove_counts(now - limits.failures.total_seconds())
        too_old = stored_responses.c.created_at < now - _RESPONSES_LAST_S
        self._remove_where(stored_responses.c.id, too_old)
        self._remove_idle(now - limits.failures.total_seconds())
        self._give_space_back()

    def remove_excess(self) -> None:
        limit = self._limits.max_size
        with self._store.read(patient=True) as db:
            if (on_disk := sizes.bytes_on_disk(db)) <= limit * OWN_SHARE:
                return
            own, received = sizes.usage(db)
        # SQLite tells what its rows really take, which corrects the estimate.
        room = limit * (own + received) / on_disk if self._store.path else limit
        if own > room * OWN_SHARE:
            for groups in (OWN.successes, OWN.failures, [self._events]):
                own -= self._remove(groups, enough=own - room * OWN_SHARE * _LEAVE)
        if own + received > room:
            for groups in RECEIVED:
                received -= self._remove(groups, enough=received - (room - own) * _LEAVE)
        self._report(is_stuck=own > room * OWN_SHARE and not self._stop.is_set())
        self._give_space_back()

    def _report(self, *, is_stuck: bool) -> None:
        if is_stuck and not self._was_stuck:
            logger.warning(
                "The store stays above retention.max_size, because undelivered events are never "
                "removed. See `tellwhy sinks`."
            )
        self._was_stuck = is_stuck

    def _remove(
        self, groups: Sequence[Group], *, before: float = math.inf, enough: float = math.inf
    ) -> int:
        """The oldest rows first, until `enough` bytes are gone. Gives the bytes."""
        freed = 0

        def doomed() -> Iterator[_Row]:
            nonlocal freed
            oldest = heapq.merge(*[self._rows(g, before) for g in groups], key=lambda row: row.time)
            while freed < enough and (row := next(oldest, None)):
                freed += row.size
                yield row

        rows = doomed()
        while not self._stop.is_set() and (batch := list(islice(rows, _BATCH_ROWS))):
            numbers = defaultdict(list)
            for row in batch:
                numbers[row.table].append(row.seq)
            with self._brief_write() as db:
                for table, found in numbers.items():
                    db.execute(delete(table).where(table.c.seq.in_(found)))
        return freed

    def _rows(self, group: Group, before: float) -> Iterator[_Row]:
        table, order = group.table, (group.clock, group.table.c.seq)
        first = query = (
            select(*order, sizes.row_size(table))
            .where(group.clock < before, group.condition)
            .order_by(*order)
            .limit(_BATCH_ROWS)
        )
        while True:
            with self._store.read(patient=True) as db:
                page = [_Row(*row, table) for row in db.execute(query)]
            yield from page
            if len(page) < _BATCH_ROWS:
                return
            query = first.where(tuple_(*order) > page[-1][:2])

    def _remove_counts(self, before: float) -> None:
        minute = request_counts.c.minute
        while not self._stop.is_set():
            with self._store.read() as db:
                oldest = db.scalar(select(func.min(minute)))
            if oldest is None or oldest >= int(before):
                return
            with self._brief_write() as db:
                db.execute(delete(request_counts).where(minute < min(oldest + _DAY_S, int(before))))

    def _remove_idle(self, before: float) -> None:
        """Received spans can name any number of accounts. Those that we keep stay."""
        self._remove_where(writers.c.id, writers.c.written_at < before)
        ours = select(accounts.c.id).where(accounts.c.id == activity.c.subject).exists()
        idle = (activity.c.kind == "account") & (activity.c.updated_at < before) & ~ours
        self._remove_where(activity.c.subject, idle)

    def _remove_where(self, key: Column[Any], condition: ColumnElement[bool]) -> None:
        while not self._stop.is_set():
            with self._store.read(patient=True) as db:
                found = db.scalars(select(key).where(condition).limit(_BATCH_ROWS)).all()
            if not found:
                return
            with self._brief_write() as db:
                db.execute(delete(key.table).where(key.in_(found), condition))

    def _give_space_back(self) -> None:
        if not self._store.path:
            return
        with self._store.read() as db:
            free = db.exec_driver_sql("PRAGMA freelist_count").scalar_one()
        for done in range(0, free, _BATCH_PAGES):
            if self._stop.is_set():
                return
            with self._brief_write() as db:
                # The driver steps this statement once, and each step frees one page.
                for _ in range(min(free - done, _BATCH_PAGES)):
                    db.exec_driver_sql("PRAGMA incremental_vacuum(1)").close()

    @contextmanager
    def _brief_write(self) -> Iterator[Connection]:
        """Rests as long as it wrote, because SQLite does not queue those who wait for its lock."""
        started = time.monotonic()
        with self._store.write() as db:
            yield db
        self._stop.wait(time.monotonic() - started)
