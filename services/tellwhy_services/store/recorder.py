"""Takes records, spans, log lines and events off the request's path, and writes them in batches."""

import threading
from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any, NamedTuple

from loguru import logger
from msgspec.structs import asdict
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor
from sqlalchemy import Connection

from tellwhy._internal import RequestRecord, count_drop, current_request, dropped
from tellwhy_services.background import Outage
from tellwhy_services.errors import StoreUnavailable
from tellwhy_services.store import rows, schema
from tellwhy_services.store.database import Store
from tellwhy_services.store.tally import DROPPED, Tally
from tellwhy_services.store.writes import append_events, insert_new, insert_own_spans

INTERVAL_S = 0.25
_BATCH_SIZE = 4000


class _Item(NamedTuple):
    signal: str
    value: Any


class Recorder(SpanProcessor):
    """While the store is away, items wait in three bounded queues, so that a flood of successes
    pushes out no failure, and a flood of failures no event. What does not fit is counted.
    """

    def __init__(self, store: Store, queue_size: int = 20_000) -> None:
        self._store = store
        self._queue_size = queue_size
        self._events: deque[_Item] = deque()
        self._failures: deque[_Item] = deque()
        self._routine: deque[_Item] = deque()
        self._tally = Tally()
        self._unwritten_tally: Tally | None = None
        self._drops_written: Mapping[tuple[str, str], int] = {}
        self._tally_lock = threading.Lock()
        self._write_lock = threading.Lock()
        self._outage = Outage("Writing to the store")

    def add_request(self, record: RequestRecord) -> None:
        with self._tally_lock:
            self._tally.add(record)
        self._put(self._failures if record.code else self._routine, "requests", record)

    def on_end(self, span: ReadableSpan) -> None:
        self._put(self._failures if rows.span_failed(span) else self._routine, "spans", span)

    def add_log(self, line: Mapping[str, Any]) -> None:
        self._put(self._failures, "logs", line)

    def add_event(self, event: Mapping[str, Any]) -> None:
        self._put(self._events, "events", event)

    def run(self, stop: threading.Event) -> None:
        """Write until `stop` is set, and then once more."""
        while not stop.wait(INTERVAL_S):
            self.write_waiting()
        if not self.write_waiting():
            lost = len(self._events) + len(self._failures) + len(self._routine)
            logger.error("{} records were not stored, because the store is still away.", lost)

    def write_waiting(self) -> bool:
        """False if the store is away. What was not written goes on waiting."""
        with self._write_lock:
            try:
                while self._write_batch():
                    pass
            except StoreUnavailable as error:
                self._outage.began(error)
                return False
        self._outage.ended()
        return True

    def _put(self, queue: deque[_Item], signal: str, value: object) -> None:
        request = current_request.get()
        if request and not request.stored:
            count_drop(signal, "flood")
        elif len(queue) >= self._queue_size:
            count_drop(signal, "store_backlog")
        else:
            queue.append(_Item(signal, value))

    def _write_batch(self) -> bool:
        """True if more is waiting. Items leave their queue only once they are committed."""
        taken = []
        room = _BATCH_SIZE
        for queue in (self._events, self._failures, self._routine):
            taken.append((queue, count := min(len(queue), room)))
            room -= count
        items = [queue[index] for queue, count in taken for index in range(count)]
        tally = self._unwritten_tally = self._unwritten_tally or self._take_tally()
        if items or tally:
            self._commit(items, tally)
        self._unwritten_tally = None
        for queue, count in taken:
            for _ in range(count):
                queue.popleft()
        return room == 0

    def _take_tally(self) -> Tally:
        with self._tally_lock:
            tally, self._tally = self._tally, Tally()
        drops = dict(dropped())
        for key, count in drops.items():
            if new := count - self._drops_written.get(key, 0):
                tally.totals[DROPPED, " ".join(key)] += new
        self._drops_written = drops
        return tally

    def _commit(self, items: list[_Item], tally: Tally) -> None:
        try:
            with self._store.write() as db:
                _insert(db, items)
                tally.write(db)
        except StoreUnavailable:
            raise
        except Exception as error:
            # Halve the batch until the item that the database refuses stands alone.
            if len(items) + bool(tally) > 1:
                middle = (len(items) + 1) // 2
                self._commit(items[:middle], Tally())
                self._commit(items[middle:], tally)
            else:
                signal = items[0].signal if items else "counts"
                count_drop(signal, "refused")
                if signal != "logs":
                    logger.opt(exception=error).error("The store refused one of the {}.", signal)


def _insert(db: Connection, items: list[_Item]) -> None:
    values = defaultdict(list)
    for signal, value in items:
        values[signal].append(value)
    append_events(db, values["events"])
    insert_new(db, schema.requests, list(map(request_row, values["requests"])))
    insert_own_spans(db, list(map(rows.span_row, values["spans"])))
    insert_new(db, schema.logs, list(map(rows.log_row, values["logs"])))


def request_row(record: RequestRecord) -> dict[str, Any]:
    return {name: value for name, value in asdict(record).items() if name in schema.requests.c}
