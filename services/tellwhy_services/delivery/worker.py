"""Takes each sink's events from the store to the sink, at least once."""

import random
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from tellwhy_services.background import Outage, repeat
from tellwhy_services.delivery.sinks import Sink, SinkError, open_sink, send
from tellwhy_services.errors import StoreUnavailable
from tellwhy_services.settings import Settings
from tellwhy_services.settings.analytics import SinkSection
from tellwhy_services.store import Store
from tellwhy_services.store.events import PAGE_SIZE, Selection, WireEvent, read_page, read_pages
from tellwhy_services.store.sinks import Lease, SinkCursor, make_due, read_cursor

_POLL_S = 0.25
_MAX_BACKOFF_S = 300
_MAX_RETRY_AFTER_S = 3600
# A send that takes longer is given up at a stop. Its events stay in the store.
_GRACE_S = 2


def backoff_s(attempts: int, retry_after: float | None = None) -> float:
    """The wait after so many failures in a row."""
    own = min(2.0 ** min(attempts - 1, 20), _MAX_BACKOFF_S) * random.uniform(0.75, 1)
    return max(own, min(retry_after or 0, _MAX_RETRY_AFTER_S))


@dataclass
class _Progress:
    """What happened while the lease was held: new values for the sink's row."""

    attempts: int
    changes: dict[str, object] = field(default_factory=dict)

    def note(self, **values: object) -> None:
        # Replaced whole, because another thread saves it.
        self.changes = self.changes | values

    def delivered(self, cursor: int) -> None:
        self.attempts = 0
        self.note(cursor=cursor, attempts=0, last_delivered_at=time.time(), next_attempt_at=None)

    def failed(self, failure: SinkError) -> None:
        now = time.time()
        self.attempts += 1
        self.note(
            attempts=self.attempts,
            last_error=str(failure),
            last_error_at=now,
            next_attempt_at=None
            if failure.gone
            else now + backoff_s(self.attempts, failure.wait_s),
        )


class DeliveryWorker:
    def __init__(self, store: Store, section: SinkSection, sink: Sink, lease: Lease) -> None:
        self._store = store
        self._name = section.id
        self._selection = Selection(section.wanted_events)
        self._sink = sink
        self._lease = lease
        self._progress: _Progress | None = None
        # Keeps a late save from undoing a later one.
        self._saving = threading.Lock()
        self._started = False
        self._outage = Outage(f"Delivery to {self._name}", "WARNING")

    def run(self, stop: threading.Event) -> None:
        with self._sink:
            repeat(f"Reading events for {self._name}", lambda: self.step(stop), _POLL_S, stop)

    def keep_lease(self, stop: threading.Event) -> None:
        """Runs beside `run`, because one send can take longer than a lease lasts."""
        interval_s = self._lease.duration_s / 8
        repeat(f"Keeping the lease of {self._name}", self._save, interval_s, stop)

    def step(self, stop: threading.Event) -> None:
        """Deliver what is waiting, if it is due and no other process is at it."""
        if not self._started:
            # A start often follows a repair, so what was decided before it does not hold.
            make_due(self._store, self._name)
            self._started = True
        if not self._has_work(read_cursor(self._store, self._name)):
            return
        if not (position := self._lease.take()):
            return
        self._progress = progress = _Progress(position.attempts)
        try:
            if position.is_due(time.time()):
                self._deliver(position.cursor, progress, stop)
        except SinkError as failure:
            progress.failed(failure)
            self._outage.began(failure)
        finally:
            self.hand_over()

    def hand_over(self) -> None:
        """Save the progress and give up the lease, even if a send still hangs."""
        with self._saving:
            if progress := self._progress:
                self._progress = None
                self._lease.release(**progress.changes)

    def _save(self) -> None:
        with self._saving:
            if self._progress:
                self._lease.renew(**self._progress.changes)

    def _has_work(self, position: SinkCursor) -> bool:
        return (
            position.is_due(time.time()) and read_page(self._store, position.cursor, limit=0).more
        )

    def _deliver(self, cursor: int, progress: _Progress, stop: threading.Event) -> None:
        page_size = max(self._sink.batch_size, PAGE_SIZE)
        for page in read_pages(self._store, cursor, self._selection, page_size):
            for start in range(0, len(page.events), self._sink.batch_size):
                if stop.is_set() or not self._lease.held:
                    return
                batch = slice(start, start + self._sink.batch_size)
                self._send(page.events[batch], page.numbers[batch], progress)
                if pause_s := self._sink.pause_s():
                    progress.note(next_attempt_at=time.time() + pause_s)
                    return
            progress.note(cursor=page.cursor)

    def _send(self, events: list[WireEvent], numbers: list[int], progress: _Progress) -> None:
        try:
            send(self._sink, events)
        except SinkError as failure:
            if failure.delivered:
                progress.delivered(numbers[failure.delivered - 1])
            raise
        progress.delivered(numbers[-1])
        self._outage.ended()


def job(settings: Settings, store: Store) -> Callable[[threading.Event], None]:
    """Serves each sink in threads of its own. A mistake in the set-up raises `SetupError` here."""
    workers = [
        DeliveryWorker(store, section, open_sink(settings, section), Lease(store, section.id))
        for section in settings.analytics.sinks
    ]

    def run(stop: threading.Event) -> None:
        tasks = [task for worker in workers for task in (worker.run, worker.keep_lease)]
        threads = [threading.Thread(target=task, args=(stop,), daemon=True) for task in tasks]
        for thread in threads:
            thread.start()
        stop.wait()
        deadline = time.monotonic() + _GRACE_S
        for thread in threads:
            thread.join(deadline - time.monotonic())
        # Without the store, the leases run out by themselves.
        with suppress(StoreUnavailable):
            for worker in workers:
                worker.hand_over()

    return run
