"""Takes records, spans, log lines and events off the request's path, and writes them in batches."""

import itertools
import threading
import time
import uuid
from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any, NamedTuple

from loguru import logger
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor
from sqlalchemy import Connection

from tellwhy._internal import DROPS, RequestRecord, Work, log_record_uid
from tellwhy_services.background import Outage
from tellwhy_services.errors import StoreUnavailable
from tellwhy_services.store import rows, schema
from tellwhy_services.store.database import Store
from tellwhy_services.store.packed_spans import SpanPacker
from tellwhy_services.store.records import is_failed_call
from tellwhy_services.store.requests import add_requests
from tellwhy_services.store.tally import DROPPED, Tally, add_unstored, count_backlog
from tellwhy_services.store.writes import append_events, insert_new, insert_own_spans

INTERVAL_S = 0.25
_BATCH_SIZE = 4000
_LOSS_LOG_INTERVAL_S = 60
_BACKLOG_INTERVAL_S = 1
# An idle process writes this often, so that it too notices a store that cannot be written.
_PROBE_INTERVAL_S = 15


class _Queued(NamedTuple):
    signal: str
    value: Any


class Recorder(SpanProcessor):
    """While the store is unavailable, items wait in three bounded queues, so that a flood of
    successes pushes out no failure, and a flood of failures no event. What does not fit is counted,
    and a request that gets no row still counts in the metrics and the streaks.
    """

    def __init__(self, store: Store, queue_size: int = 20_000) -> None:
        self._store = store
        self._queue_size = queue_size
        self._id = uuid.uuid4().hex
        self._events: deque[_Queued] = deque()
        self._failures: deque[_Queued] = deque()
        self._routine: deque[_Queued] = deque()
        self._unstored = Tally()
        # A tally whose commit may have failed is retried unchanged, under the same batch number.
        self._sending = Tally()
        self._batch_number = 0
        self._lost = self._lost_logged = 0
        self._loss_log_due = 0.0
        self._drops_written: Mapping[tuple[str, str], int] = {}
        self._tally_lock = threading.Lock()
        self._write_lock = threading.Lock()
        self._packer = SpanPacker()
        self._backlog_due = 0.0
        self._probe_due = time.monotonic() + _PROBE_INTERVAL_S
        self._outage = Outage("Writing to the store")

    def add_request(self, record: RequestRecord) -> None:
        if not self._put(self._failures if _failed(record) else self._routine, "requests", record):
            with self._tally_lock:
                self._unstored.add(record)

    def on_end(self, span: ReadableSpan) -> None:
        self.add_span(rows.own_span(span))

    def add_span(self, span: rows.OwnSpan) -> None:
        self._put(self._failures if span.failed else self._routine, "spans", span)

    def add_log(self, line: Mapping[str, Any]) -> None:
        self._put(self._failures, "logs", (line, log_record_uid(line)))

    def add_event(self, event: Mapping[str, Any]) -> None:
        self._put(self._events, "events", event)

    def run(self, stop: threading.Event) -> None:
        """Write until `stop` is set, and then once more."""
        while not stop.wait(INTERVAL_S):
            self.write_waiting()
            self._log_loss()
        while self.write_waiting() and self._sending:
            # Another replica holds the aggregates lock, and these counts are only in memory.
            time.sleep(0.05)
        if lost := self.unwritten():
            logger.error("{} records were not stored, because the store was away or behind.", lost)

    def unwritten(self) -> int:
        """How many records wait for the store, or were lost because too many did.

        Log lines do not count: standard error has them.
        """
        queues = (self._events, self._failures, self._routine)
        return self._lost + sum(item.signal != "logs" for queue in queues for item in queue.copy())

    def write_waiting(self) -> bool:
        """False if the store is unavailable. What was not written goes on waiting."""
        with self._write_lock:
            began = time.monotonic()
            try:
                while self._write_batch():
                    began = time.monotonic()
                self._upkeep(began)
            except StoreUnavailable as error:
                self._store.note_write(began, failed=True)
                self._probe_due = 0
                self._outage.began(error)
                return False
            self._store.note_write(began, failed=False)
        self._outage.ended()
        return True

    def _upkeep(self, now: float) -> None:
        if now >= self._probe_due:
            self._store.probe()
            self._probe_due = now + _PROBE_INTERVAL_S
        if not self._store.path and now >= self._backlog_due:
            count_backlog(self._store)
            self._backlog_due = now + _BACKLOG_INTERVAL_S

    def _log_loss(self) -> None:
        if (new := self._lost - self._lost_logged) and time.monotonic() >= self._loss_log_due:
            self._lost_logged += new
            self._loss_log_due = time.monotonic() + _LOSS_LOG_INTERVAL_S
            logger.error("{} records were lost, because too many were waiting for the store.", new)

    def _put(self, queue: deque[_Queued], signal: str, value: object) -> bool:
        request = Work.current()
        if request and not request.stored:
            DROPS.add(signal, "flood")
        elif len(queue) >= self._queue_size:
            DROPS.add(signal, "store_backlog")
            self._lost += signal != "logs"
        else:
            queue.append(_Queued(signal, value))
            return True
        return False

    def _write_batch(self) -> bool:
        """True if more is waiting. Items leave their queue only once they are committed."""
        taken = []
        room = _BATCH_SIZE
        for queue in (self._events, self._failures, self._routine):
            taken.append((queue, count := min(len(queue), room)))
            room -= count
        items = [queue[index] for queue, count in taken for index in range(count)]
        if not (is_retry := bool(self._sending)):
            self._sending = self._take_tally()
            self._batch_number += 1
        refused = self._commit(items, self._sending) if items or self._sending else []
        for queue, count in taken:
            for _ in range(count):
                queue.popleft()
        for signal, value in refused:
            DROPS.add(signal, "refused")
            if signal == "requests":
                with self._tally_lock:
                    self._unstored.add(value)
        has_counts = is_retry or any(signal == "requests" for signal, _ in refused)
        return room == 0 or (has_counts and not self._sending)

    def _take_tally(self) -> Tally:
        with self._tally_lock:
            tally, self._unstored = self._unstored, Tally()
        drops = dict(DROPS.totals())
        for key, count in drops.items():
            if new := count - self._drops_written.get(key, 0):
                tally.totals[DROPPED, " ".join(key)] += new
        self._drops_written = drops
        return tally

    def _commit(self, items: list[_Queued], tally: Tally) -> list[_Queued]:
        """Returns the items that the database refuses."""
        try:
            with self._store.write() as db:
                self._insert(db, items)
                is_counted = bool(tally) and add_unstored(db, tally, self._id, self._batch_number)
        except Exception as error:
            self._packer.forget()
            if isinstance(error, StoreUnavailable):
                raise
            # Bisect the batch to find the item that the database refuses.
            if len(items) + bool(tally) > 1:
                middle = (len(items) + 1) // 2
                return self._commit(items[:middle], Tally()) + self._commit(items[middle:], tally)
            signal, value = items[0] if items else ("counts", None)
            if tally:
                self._sending = Tally()
            if signal != "logs":
                logger.opt(exception=error).error("The store refused one of the {}.", signal)
            return [_Queued(signal, value)]
        if is_counted:
            self._sending = Tally()
        return []

    def _insert(self, db: Connection, items: list[_Queued]) -> None:
        values = defaultdict(list)
        for signal, value in items:
            values[signal].append(value)
        spans_of = defaultdict(list)
        for span in values["spans"]:
            spans_of[span.request_id].append(span)
        # A span that misses its record's batch is stored as a row, like those of failures.
        packed = {}
        for record in values["requests"]:
            if record.id in spans_of and not _failed(record):
                if data := self._packer.pack(db, record, spans_of[record.id]):
                    packed[record.id] = data
                    del spans_of[record.id]
        insert_own_spans(db, [rows.span_row(span) for spans in spans_of.values() for span in spans])
        insert_new(db, schema.logs, list(itertools.starmap(rows.log_row, values["logs"])))
        add_requests(db, values["requests"], packed)
        append_events(db, values["events"])


def _failed(record: RequestRecord) -> bool:
    """Also if a retry or a backup made up for the call that failed."""
    return bool(record.code) or any(map(is_failed_call, record.calls))
