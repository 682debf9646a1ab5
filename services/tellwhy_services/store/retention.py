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
from sqlalchemy import (
    BigInteger,
    Column,
    ColumnElement,
    Connection,
    Table,
    Text,
    cast,
    delete,
    exists,
    func,
    literal_column,
    or_,
    select,
    true,
    tuple_,
)

from tellwhy_services.background import repeat
from tellwhy_services.settings import Settings
from tellwhy_services.settings.inspector import RetentionSection
from tellwhy_services.store.database import Store
from tellwhy_services.store.schema import (
    JsonText,
    accounts,
    activity,
    events,
    logs,
    metadata,
    request_counts,
    requests,
    sinks,
    spans,
    stored_responses,
    writers,
)

_SIZE_INTERVAL_S = 60
# Looking for old successes passes over every failure that is kept, so it is done less often.
_AGE_INTERVAL_S = 3600
_POSTGRES_LOCK = int.from_bytes(b"twsweep")
_Condition = ColumnElement[bool]
_FAILURE_LEVELS = ("WARNING", "ERROR", "CRITICAL")
_BATCH_ROWS = 500
_BATCH_PAGES = 500
_DAY_S = 86_400
# Providers keep a response for 30 days. Its owner must be known for as long, whatever the size.
_RESPONSES_LAST_S = 31 * _DAY_S
# The gateway's records have this part of `max_size` whatever other services send, who get the rest.
_OWN_SHARE = 0.75
# Going a little under the limit spares the next check from reading every record again.
_LEAVE = 0.9
# What a row takes beyond its text: numbers, headers and index entries.
_ROW_OVERHEAD = 400


def job(settings: Settings, store: Store) -> Callable[[threading.Event], None]:
    def run(stop: threading.Event) -> None:
        sweeper = Sweeper(store, settings.retention, settings.analytics.sink_names(), stop)
        age_due = 0.0

        def step() -> None:
            nonlocal age_due
            with _alone(store) as is_alone:
                if is_alone and (now := time.time()) >= age_due:
                    sweeper.remove_expired(now)
                    age_due = now + _AGE_INTERVAL_S
                if is_alone:
                    sweeper.remove_excess()

        repeat("Removing old records", step, _SIZE_INTERVAL_S, stop)

    return run


@contextmanager
def _alone(store: Store) -> Iterator[bool]:
    """Two processes that measured the same excess would remove it twice."""
    if not store.path:
        with store.read() as db:
            yield bool(db.scalar(select(func.pg_try_advisory_xact_lock(_POSTGRES_LOCK))))
        return
    try:
        held = FileLock(f"{store.path}.retention.lock").acquire(blocking=False)
    except Timeout:
        yield False
    else:
        with held:
            yield True


class _RowSet(NamedTuple):
    """The rows of one table that meet `condition`. They age by `clock`."""

    clock: Column[Any]
    condition: _Condition

    @property
    def table(self) -> Table:
        return self.clock.table


class _Split(NamedTuple):
    """A failure is kept whole: with it stay the spans and logs that show no error themselves."""

    successes: list[_RowSet]
    failures: list[_RowSet]


def _split(*parts: tuple[Column[Any], _Condition, _Condition]) -> _Split:
    return _Split(
        [_RowSet(clock, whose & ~failed) for clock, whose, failed in parts],
        [_RowSet(clock, whose & failed) for clock, whose, failed in parts],
    )


def _shows_failure(table: Table) -> _Condition:
    itself = table.c.failed if table is spans else table.c.level.in_(_FAILURE_LEVELS)
    its_request = exists().where(requests.c.id == table.c.request_id, requests.c.code.is_not(None))
    return or_(itself, its_request)


def _in_failed_trace(table: Table) -> _Condition:
    other = spans.alias("other")
    # Spelled as the index is: SQLite does not see that `failed = 1` is the same.
    return exists().where(other.c.trace_id == table.c.trace_id, literal_column("other.failed"))


# Callers choose trace ids, so only its request makes one of the gateway's spans a failure's.
_OWN = _split(
    (requests.c.time, requests.c.received_at.is_(None), requests.c.code.is_not(None)),
    *[(t.c.time, t.c.received_at.is_(None), _shows_failure(t)) for t in (spans, logs)],
)
_RECEIVED = _split(
    (requests.c.received_at, requests.c.received_at.is_not(None), requests.c.code.is_not(None)),
    *[
        (t.c.received_at, t.c.received_at.is_not(None), _shows_failure(t) | _in_failed_trace(t))
        for t in (spans, logs)
    ],
)


def _delivered_events(sink_names: list[str]) -> _RowSet:
    """A sink that has no row yet has been given nothing."""
    condition: _Condition = true()
    for name in sink_names:
        cursor = select(sinks.c.cursor).where(sinks.c.name == name).scalar_subquery()
        condition &= events.c.seq <= func.coalesce(cursor, 0)
    return _RowSet(events.c.time, condition)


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
        self._events = _delivered_events(sink_names)
        self._stop = stop
        self._was_stuck = False

    def remove_expired(self, now: float) -> None:
        limits = self._limits
        for groups, age in (
            (_OWN.failures + _RECEIVED.failures, limits.failures),
            (_OWN.successes + _RECEIVED.successes, limits.successes),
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
            if (on_disk := _bytes_on_disk(db)) <= limit * _OWN_SHARE:
                return
            own, received = _usage(db)
        # SQLite tells what its rows really take, which corrects the estimate.
        room = limit * (own + received) / on_disk if self._store.path else limit
        if own > room * _OWN_SHARE:
            for groups in (_OWN.successes, _OWN.failures, [self._events]):
                own -= self._remove(groups, enough=own - room * _OWN_SHARE * _LEAVE)
        if own + received > room:
            for groups in _RECEIVED:
                received -= self._remove(groups, enough=received - (room - own) * _LEAVE)
        self._report(is_stuck=own > room * _OWN_SHARE and not self._stop.is_set())
        self._give_space_back()

    def _report(self, *, is_stuck: bool) -> None:
        if is_stuck and not self._was_stuck:
            logger.warning(
                "The store stays above retention.max_size, because undelivered events are never "
                "removed. See `tellwhy sinks`."
            )
        self._was_stuck = is_stuck

    def _remove(
        self, groups: Sequence[_RowSet], *, before: float = math.inf, enough: float = math.inf
    ) -> int:
        """The oldest rows first, until `enough` bytes are gone. Gives the bytes."""
        freed = 0

        def oldest_rows() -> Iterator[_Removable]:
            nonlocal freed
            oldest = heapq.merge(*[self._rows(g, before) for g in groups], key=lambda row: row.time)
            while freed < enough and (row := next(oldest, None)):
                freed += row.size
                yield row

        rows = oldest_rows()
        while not self._stop.is_set() and (batch := list(islice(rows, _BATCH_ROWS))):
            numbers = defaultdict(list)
            for row in batch:
                numbers[row.table].append(row.seq)
            with self._brief_write() as db:
                for table, found in numbers.items():
                    db.execute(delete(table).where(table.c.seq.in_(found)))
        return freed

    def _rows(self, group: _RowSet, before: float) -> Iterator[_Removable]:
        table, order = group.table, (group.clock, group.table.c.seq)
        first = query = (
            select(*order, _row_size(table))
            .where(group.clock < before, group.condition)
            .order_by(*order)
            .limit(_BATCH_ROWS)
        )
        while True:
            with self._store.read(patient=True) as db:
                page = [_Removable(*row, table) for row in db.execute(query)]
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


class _Usage(NamedTuple):
    """Bytes of the gateway's records and of other services', as `_row_size` counts them."""

    own: int
    received: int


def _row_size(table: Table) -> ColumnElement[int]:
    size: Any = _ROW_OVERHEAD
    for column in table.columns:
        if isinstance(column.type, Text | JsonText):
            size = size + func.coalesce(func.length(column), 0)
    return cast(size, BigInteger)


def _usage(db: Connection) -> _Usage:
    """Reads every record, so ask `_bytes_on_disk` first."""
    own = received = 0
    for table in (requests, events, spans, logs):
        total = func.sum(_row_size(table))
        if "received_at" in table.c:
            is_own = table.c.received_at.is_(None)
            sums = db.execute(select(total.filter(is_own), total.filter(~is_own))).one()
            own, received = own + int(sums[0] or 0), received + int(sums[1] or 0)
        else:
            own += int(db.scalar(select(total)) or 0)
    return _Usage(own, received)


def _bytes_on_disk(db: Connection) -> int:
    """SQLite's free pages are left out. PostgreSQL's are not, as it does not count them."""
    if db.dialect.name == "sqlite":
        pages, free, page_size = (
            db.exec_driver_sql(f"PRAGMA {name}").scalar_one()
            for name in ("page_count", "freelist_count", "page_size")
        )
        return int((pages - free) * page_size)
    sizes = [func.pg_total_relation_size(name) for name in metadata.tables]
    return int(sum(db.execute(select(*sizes)).one()))
