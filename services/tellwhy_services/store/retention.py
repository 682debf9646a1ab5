"""Removes old records, by age and by size, in transactions too short to hold anyone up.

Rows are found without the write lock, and removed in batches.
"""

import heapq
import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any, NamedTuple

from filelock import FileLock, Timeout
from loguru import logger
from sqlalchemy import Column, ColumnElement, Connection, Table, delete, func, select, tuple_

from tellwhy_services.background import repeat
from tellwhy_services.settings import Settings
from tellwhy_services.settings.inspector import RetentionSection
from tellwhy_services.store import schema
from tellwhy_services.store.call_metrics import idle_pairs
from tellwhy_services.store.clock import READING_INTERVAL_S, ClockReadings, redate_future_rows
from tellwhy_services.store.database import Store
from tellwhy_services.store.schema import events, failed_calls, requests, sequences
from tellwhy_services.store.usage import RowSet, Tier, bytes_on_disk, measure, row_sets, row_size
from tellwhy_services.store.writes import replace_rows

# A store that stays near its limit is sampled again and again, so the job rests in between.
_REST_PER_SAMPLING_S = 30
# Looking for old successes passes over every failure that is kept, so it is done less often.
_AGE_INTERVAL_S = 3600
_WARNING_INTERVAL_S = 3600
_POSTGRES_LOCK = int.from_bytes(b"twsweep")
_BATCH_ROWS = 500
_BATCH_PAGES = 500
_DAY_S = 86_400
# Providers keep a response for 30 days. Its owner must be known for as long, whatever the size.
_RESPONSES_LAST_S = 31 * _DAY_S
# Shares of the room for records: a sweep starts above the first and ends below the second.
_HIGH_WATER, _LOW_WATER = 0.95, 0.9
# Records get this share of `max_size`, however much is taken by what cannot be removed.
_LEAST_ROOM = 0.5
# Each tier keeps this share for the gateway and as much for other services, so that the latest
# requests can always be looked up and a trace can still be joined with its late spans.
_TIER_FLOOR = 0.02


class Pressure(NamedTuple):
    """What `retention.max_size` has cost. Counts and incidents are never removed for size."""

    # Some successes, or some failures, from before this time were removed early.
    successes_since: float | None = None
    failures_since: float | None = None
    # What cannot be removed keeps the store above its size.
    over_size: bool = False


def read_pressure(db: Connection) -> Pressure:
    names = [f"retention.{name}" for name in Pressure._fields]
    stored = {row.name: row.value for row in db.execute(select(sequences))}
    successes, failures, over = map(stored.get, names)
    return Pressure(successes or None, failures or None, bool(over))


def job(settings: Settings, store: Store) -> Callable[[threading.Event], None]:
    def run(stop: threading.Event) -> None:
        sweeper = Sweeper(store, settings.retention, settings.analytics.sink_names(), stop)
        repeat("Removing old records", sweeper.step, READING_INTERVAL_S, stop)

    return run


class _Removable(NamedTuple):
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
        self._sink_names = sink_names
        self._stop = stop
        self._clock = ClockReadings()
        self._age_due = self._size_due = 0.0
        self._warning_due: dict[str, float] = {}
        # Where the last sweep for size ended, so that the next need not pass over older failures.
        self._swept_until: dict[tuple[Tier, bool], float] = {}
        self._lock_holder: Connection | None = None

    def step(self) -> None:
        """Does what is due, unless another process is at it."""
        self._clock.read()
        with self._exclusively() as has_lock:
            if has_lock and self._clock.is_confirmed:
                redate_future_rows(self._store, self._clock.latest())
                if time.monotonic() >= self._age_due:
                    self.remove_expired(self._clock.earliest())
                    self._age_due = time.monotonic() + _AGE_INTERVAL_S
            if has_lock and time.monotonic() >= self._size_due:
                self.remove_excess(self._clock.earliest())

    def remove_expired(self, now: float) -> None:
        successes, failures, of_events = (
            now - getattr(self._limits, name).total_seconds()
            for name in ("successes", "failures", "events")
        )
        # Successes first: whether a span is a failure's depends on rows that are removed later.
        for one in sorted(row_sets(self._sink_names, now), key=lambda one: one.tier):
            before = failures if one.tier else successes
            self._remove([one], before=of_events if one.table is events else before)
        for key, expired in _expired(now, failures, min(failures, of_events)):
            self._remove_where(key, expired)
        self._swept_until.clear()
        with self._store.read() as db:
            pressure = read_pressure(db)
        for name, before in (("successes_since", successes), ("failures_since", failures)):
            if (getattr(pressure, name) or math.inf) < before:
                self._note(**{name: 0})
        self._give_space_back(down_to=0)

    def remove_excess(self, now: float) -> None:
        # Thinning leaves SQLite's pages partly empty, which only the next measurement shows.
        while self._remove_measured_excess(now) and self._store.path and not self._stop.is_set():
            pass
        self._give_space_back(down_to=self._limits.max_size)

    def _remove_measured_excess(self, now: float) -> bool:
        """Whether it removed anything."""
        limit = self._limits.max_size
        with self._store.read(patient=True) as db:
            before = read_pressure(db)
            on_disk = bytes_on_disk(db)
            if on_disk <= limit * _HIGH_WATER and not before.over_size:
                return False
            began, sets = time.monotonic(), row_sets(self._sink_names, now)
            used = measure(db, sets, on_disk)
            self._size_due = began + min((time.monotonic() - began) * _REST_PER_SAMPLING_S, 120)
            fixed = on_disk - used.total() if self._store.path else _fixed_in_postgres(db, sets)
        room, freed = max(limit - fixed, limit * _LEAST_ROOM), 0
        if used.total() > room - limit * (1 - _HIGH_WATER):
            excess = used.total() - (room - limit * (1 - _LOW_WATER))
            # Within a tier, whichever of the gateway and the other services has more goes first.
            for group in sorted(used, key=lambda group: (group[0], -used[group])):
                spare = min(excess - freed, used[group] - limit * _TIER_FLOOR)
                freed += self._thin([one for one in sets if one[:2] == group], spare)
        if (is_over := fixed > limit * (1 - _LEAST_ROOM) and on_disk > limit) != before.over_size:
            self._note(over_size=is_over)
        if is_over:
            self._warn(
                "The store is larger than retention.max_size, because counts, undelivered events "
                "and the owners of stored responses are never removed early. Raise the limit, and "
                "see `tellwhy sinks`."
            )
        return freed > 0

    def _thin(self, sets: Sequence[RowSet], enough: float) -> int:
        group = tier, _ = sets[0][:2]
        after = self._swept_until.get(group, -math.inf)
        freed, until = self._remove(sets, after=after, enough=enough)
        if freed < enough:
            self._swept_until.pop(group, None)
        elif freed:
            self._swept_until[group] = until
        if freed and tier is not Tier.DETAILS:
            name = "failures_since" if tier else "successes_since"
            with self._store.read() as db:
                self._note(**{name: max(math.ceil(until), getattr(read_pressure(db), name) or 0)})
        if freed and tier is not Tier.SUCCESSES:
            what = "failures" if tier is Tier.FAILURES else "failures' spans and log lines"
            self._warn(f"The oldest {what} are removed early. Raise retention.max_size.")
        return freed

    def _note(self, **pressure: float) -> None:
        rows = [{"name": f"retention.{name}", "value": int(n)} for name, n in pressure.items()]
        with self._store.write() as db:
            replace_rows(db, sequences, rows)

    def _warn(self, message: str) -> None:
        if time.monotonic() >= self._warning_due.get(message, 0):
            self._warning_due[message] = time.monotonic() + _WARNING_INTERVAL_S
            logger.warning(message)

    def _remove(
        self,
        sets: Sequence[RowSet],
        *,
        after: float = -math.inf,
        before: float = math.inf,
        enough: float = math.inf,
    ) -> tuple[int, float]:
        """The oldest rows first, until `enough` bytes are gone. Returns the bytes and last time."""
        freed, until = 0, after

        def oldest_rows() -> Iterator[_Removable]:
            nonlocal freed, until
            streams = [self._rows(one, after, before) for one in sets]
            oldest = heapq.merge(*streams, key=lambda row: row.time)
            while freed < enough and (row := next(oldest, None)):
                freed, until = freed + row.size, row.time
                yield row

        rows = oldest_rows()
        while not self._stop.is_set() and (batch := list(islice(rows, _BATCH_ROWS))):
            numbers = defaultdict(list)
            for row in batch:
                numbers[row.table].append(row.seq)
            with self._brief_write() as db:
                for table, found in numbers.items():
                    if table is requests and sets[0].tier is Tier.FAILURES:
                        ids = select(requests.c.id).where(requests.c.seq.in_(found))
                        db.execute(delete(failed_calls).where(failed_calls.c.request_id.in_(ids)))
                    db.execute(delete(table).where(table.c.seq.in_(found)))
        return freed, until

    def _rows(self, rows: RowSet, after: float, before: float) -> Iterator[_Removable]:
        table, order = rows.table, (rows.clock, rows.table.c.seq)
        size = row_size(table, self._store.engine.dialect.name)
        query = select(*order, size).where(rows.clock < before, rows.condition).order_by(*order)
        last: tuple[float, int] = after, -1
        while True:
            rest = query.where(rows.clock >= last[0], tuple_(*order) > last).limit(_BATCH_ROWS)
            with self._store.read(patient=True) as db:
                page = [_Removable(*row, table) for row in db.execute(rest)]
            yield from page
            if len(page) < _BATCH_ROWS:
                return
            last = page[-1][:2]

    def _remove_where(self, key: Column[Any], condition: ColumnElement[bool]) -> None:
        while not self._stop.is_set():
            with self._store.read(patient=True) as db:
                found = set(db.scalars(select(key).where(condition).limit(_BATCH_ROWS)))
            if not found:
                return
            with self._brief_write() as db:
                db.execute(delete(key.table).where(key.in_(found), condition))

    def _give_space_back(self, down_to: int) -> None:
        """Shrink SQLite's file. Free pages within the limit are left for the next records."""
        if not self._store.path:
            return
        with self._store.read() as db:
            pages, free, page_size = (
                db.exec_driver_sql(f"PRAGMA {name}").scalar_one()
                for name in ("page_count", "freelist_count", "page_size")
            )
        surplus = min(free, pages - down_to // page_size)
        for done in range(0, surplus, _BATCH_PAGES):
            if self._stop.is_set():
                return
            with self._brief_write() as db:
                # The driver steps this statement once, and each step frees one page.
                for _ in range(min(surplus - done, _BATCH_PAGES)):
                    db.exec_driver_sql("PRAGMA incremental_vacuum(1)").close()

    @contextmanager
    def _brief_write(self) -> Iterator[Connection]:
        """Rests as long as it wrote, because SQLite does not queue those who wait for its lock."""
        if self._lock_holder:
            self._lock_holder.execute(select(1))
        started = time.monotonic()
        with self._store.write() as db:
            yield db
        self._stop.wait(time.monotonic() - started)

    @contextmanager
    def _exclusively(self) -> Iterator[bool]:
        """Two processes that measured the same excess would remove it twice."""
        if not self._store.path:
            with self._store.read() as db:
                # A frozen sweeper loses the lock. One that works renews it with each batch.
                db.execute(
                    select(func.set_config("idle_in_transaction_session_timeout", "10min", True))
                )
                self._lock_holder = db
                try:
                    yield bool(db.scalar(select(func.pg_try_advisory_xact_lock(_POSTGRES_LOCK))))
                finally:
                    self._lock_holder = None
            return
        try:
            held = FileLock(f"{self._store.path}.retention.lock").acquire(blocking=False)
        except Timeout:
            yield False
        else:
            with held:
                yield True


def _expired(
    now: float, failures_before: float, incidents_before: float
) -> Iterator[tuple[Column[Any], ColumnElement[bool]]]:
    """For each table that only ages: a column to remove its rows by, and which have expired."""
    for key, clock, before in (
        (schema.request_counts.c.minute, "minute", int(failures_before)),
        (schema.call_counts.c.minute, "updated_at", failures_before),
        (schema.detectors.c.connection, "updated_at", failures_before),
        (schema.writers.c.id, "written_at", failures_before),
        (schema.incidents.c.id, "resolved_at", incidents_before),
        (schema.acknowledgements.c.subject, "time", incidents_before),
        (schema.stored_responses.c.id, "created_at", now - _RESPONSES_LAST_S),
    ):
        yield key, key.table.c[clock] < before
    yield schema.totals.c.label, idle_pairs(failures_before)
    # Received spans can name any number of accounts and connections. Our own accounts stay.
    streaks, accounts = schema.streaks.c, schema.accounts.c
    ours = select(accounts.id).where(accounts.id == streaks.subject).exists()
    yield streaks.subject, (streaks.updated_at < failures_before) & ~streaks.watched & ~ours


def _fixed_in_postgres(db: Connection, sets: Sequence[RowSet]) -> int:
    """The bytes that no sweep for size can free."""
    swept = {one.table.name for one in sets} | {failed_calls.name}
    delivered = next(one.condition for one in sets if one.table is events)
    waiting = db.scalar(select(func.sum(row_size(events, "postgresql"))).where(~delivered))
    return bytes_on_disk(db, schema.metadata.tables.keys() - swept) + int(waiting or 0)
