"""Takes each sink's events from the store to the sink, at least once."""

import random
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from tellwhy_services.background import Outage, repeat
from tellwhy_services.delivery.opening import open_sink
from tellwhy_services.delivery.sink import Refusals, Sink, SinkError, send
from tellwhy_services.delivery.watchdog import watch_store
from tellwhy_services.errors import StoreUnavailable
from tellwhy_services.settings import Settings
from tellwhy_services.settings.analytics import Lane
from tellwhy_services.store import Store, set_aside
from tellwhy_services.store.events import PAGE_SIZE, Selection, WireEvent, read_page, read_pages
from tellwhy_services.store.sinks import MAX_WAIT_S, Lease, SinkCursor, make_due, read_cursor

_POLL_S = 0.25
_MAX_BACKOFF_S = 300
# A send that takes longer is given up at a stop. Its events stay in the store.
_GRACE_S = 2


def backoff_s(attempts: int, retry_after: float | None = None) -> float:
    """The wait after so many failures in a row."""
    own = min(2.0 ** min(attempts - 1, 20), _MAX_BACKOFF_S) * random.uniform(0.75, 1)
    return max(own, min(retry_after or 0, MAX_WAIT_S))


@dataclass
class _Progress:
    """What happened while the lease was held: new values for the lane's row."""

    attempts: int
    last_delivered_at: float | None
    changes: dict[str, object] = field(default_factory=dict)

    def note(self, **values: object) -> None:
        # Replaced whole, because another thread saves it.
        self.changes = self.changes | values

    def delivered(self, now: float) -> None:
        self.attempts, self.last_delivered_at = 0, now
        self.note(attempts=0, last_delivered_at=now, next_attempt_at=None)

    def refused(self, refusal: SinkError) -> None:
        """The receiver is up, so the next event need not wait."""
        self._note_error(refusal, next_attempt_at=0)

    def failed(self, failure: SinkError) -> None:
        wait_s = backoff_s(self.attempts + 1, failure.wait_s)
        self._note_error(failure, next_attempt_at=None if failure.gone else time.time() + wait_s)

    def _note_error(self, error: SinkError, next_attempt_at: float | None) -> None:
        self.attempts += 1
        self.note(
            attempts=self.attempts,
            last_error=str(error),
            last_error_at=time.time(),
            next_attempt_at=next_attempt_at,
        )


class DeliveryWorker:
    """Serves one lane of one sink.

    A refused event is set aside and the rest go on. It is offered again until the receiver has
    taken some other event in between: only that shows the event, and not the receiver, at fault.
    """

    def __init__(self, store: Store, lane: Lane, sink: Sink, keep_refused_s: float) -> None:
        self._store = store
        self._lane = lane
        self._sink = sink
        self._keep_refused_s = keep_refused_s
        self._lease = Lease(store, lane.name)
        self._progress: _Progress | None = None
        # Orders the two threads' writes of the progress.
        self._saving = threading.Lock()
        self._started = False
        self._outage = Outage(f"Delivery to {lane.name}", "WARNING")

    def run(self, stop: threading.Event) -> None:
        with self._sink:
            repeat(f"Reading events for {self._lane.name}", lambda: self.step(stop), _POLL_S, stop)

    def keep_lease(self, stop: threading.Event) -> None:
        """Runs beside `run`, because one send can take longer than a lease lasts."""
        interval_s = self._lease.duration_s / 8
        repeat(f"Keeping the lease of {self._lane.name}", self._save, interval_s, stop)

    def step(self, stop: threading.Event) -> None:
        """Deliver what is waiting, if it is due and no other process is at it."""
        if not self._started:
            # A start often follows a repair, so an earlier backoff no longer applies.
            make_due(self._store, self._lane.section)
            set_aside.forget_final(self._store, time.time() - self._keep_refused_s)
            self._started = True
        if not self._has_work(read_cursor(self._store, self._lane)):
            return
        if not (position := self._lease.take()):
            return
        self._progress = progress = _Progress(position.attempts, position.last_delivered_at)
        try:
            if position.is_due(time.time()):
                self._offer_again(progress, stop)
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
        if not position.is_due(time.time()):
            return False
        if read_page(self._store, position.cursor, limit=0).more:
            return True
        has_refused = position.last_error is not None and _may_offer_again(position)
        return has_refused and set_aside.next_to_offer(self._store, self._lane.name) is not None

    def _deliver(self, cursor: int, progress: _Progress, stop: threading.Event) -> None:
        size, selection = self._sink.batch_size, Selection(self._lane.events)
        for page in read_pages(self._store, cursor, selection, max(size, PAGE_SIZE)):
            pairs = zip(page.numbers, page.events, strict=True)
            wanted = [(number, event) for number, event in pairs if self._lane.carries(event)]
            for start in range(0, len(wanted), size):
                if stop.is_set() or not self._lease.held:
                    return
                self._send(dict(wanted[start : start + size]), progress)
                if pause_s := self._sink.pause_s():
                    progress.note(next_attempt_at=time.time() + pause_s)
                    return
            progress.note(cursor=page.cursor)

    def _send(self, batch: dict[int, WireEvent], progress: _Progress) -> None:
        try:
            refusals = send(self._sink, [*batch.values()])
        except SinkError as failure:
            if failure.delivered:
                progress.delivered(time.time())
                progress.note(cursor=[*batch][failure.delivered - 1])
            raise
        now = time.time()
        refused = [
            set_aside.Refused(number, event, refusals[event["id"]].problem, now)
            for number, event in batch.items()
            if event["id"] in refusals
        ]
        set_aside.put(self._store, self._lane.name, refused)
        self._note_answer(refusals if len(refused) == len(batch) else {}, progress, now)
        if refused:
            progress.note(last_error=str(next(iter(refusals.values()))), last_error_at=now)
        progress.note(cursor=max(batch))

    def _offer_again(self, progress: _Progress, stop: threading.Event) -> None:
        """Oldest first and before any new event, so that a mended receiver gets them in order."""
        while self._lease.held and not stop.is_set():
            if not (entry := set_aside.next_to_offer(self._store, self._lane.name)):
                return
            refusals, now = send(self._sink, [entry.event]), time.time()
            if refusals and (progress.last_delivered_at or 0) >= entry.refused_at:
                set_aside.put(self._store, self._lane.name, [entry._replace(final=True)])
                continue
            self._note_answer(refusals, progress, now)
            if refusals:
                return
            set_aside.remove(self._store, [self._lane.name], [entry.event["id"]])

    def _note_answer(self, refusals: Refusals, progress: _Progress, now: float) -> None:
        if refusal := next(iter(refusals.values()), None):
            progress.refused(refusal)
            self._outage.began(refusal)
        else:
            progress.delivered(now)
            self._outage.ended()


def _may_offer_again(position: SinkCursor) -> bool:
    waited_s = abs(time.time() - (position.last_error_at or 0))
    return not position.attempts or waited_s >= backoff_s(position.attempts)


def job(settings: Settings, store: Store) -> Callable[[threading.Event], None]:
    """Serves each lane in threads of its own. A mistake in the set-up raises `SetupError` here."""
    sections, keep_s = settings.analytics.sinks, settings.retention.events.total_seconds()
    workers = [
        DeliveryWorker(store, lane, open_sink(settings, section), keep_s)
        for section in sections
        for lane in section.lanes
    ]

    def run(stop: threading.Event) -> None:
        tasks: list[Callable[[threading.Event], None]] = [
            *(task for worker in workers for task in (worker.run, worker.keep_lease)),
            *(partial(watch_store, settings, store, section) for section in sections),
        ]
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
