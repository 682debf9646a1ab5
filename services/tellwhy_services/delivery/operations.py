"""What an operator does to a sink from a command: test, replay and skip."""

import time
from collections.abc import Iterator
from typing import NamedTuple

from tellwhy import Event
from tellwhy._internal import to_wire
from tellwhy_services.delivery.sinks import Sink, SinkError, send
from tellwhy_services.delivery.worker import backoff_s
from tellwhy_services.errors import Conflict
from tellwhy_services.settings.analytics import SinkSection
from tellwhy_services.store import Store
from tellwhy_services.store.events import PAGE_SIZE, Selection, WireEvent, read_page, read_pages
from tellwhy_services.store.sinks import Lease

_REPLAY_ATTEMPTS = 3
_MAX_REPLAY_WAIT_S = 60


class SinkTest(Event, name="sink_test"):
    """Someone ran `tellwhy sinks test`. It is sent to the sink alone, and never stored."""

    sink: str


class SinkResult(NamedTuple):
    """`advice` says what to do, and is None when all is well."""

    name: str
    ok: bool
    detail: str
    advice: str | None = None


def send_test_event(section: SinkSection, sink: Sink) -> SinkResult:
    event = to_wire(SinkTest(section.id))
    try:
        send(sink, [event])
    except SinkError as failure:
        return SinkResult(section.id, False, failure.problem, failure.advice)
    return SinkResult(section.id, True, f"It took the test event {event['id']}.")


def replay(store: Store, sink: Sink, selection: Selection) -> Iterator[list[WireEvent]]:
    """Send stored events again, under their own ids, and yield those that arrived.

    The sink's cursor in the stream is not touched. Raises `SinkError`.
    """
    for page in read_pages(store, 0, selection, max(sink.batch_size, PAGE_SIZE)):
        for start in range(0, len(page.events), sink.batch_size):
            time.sleep(min(sink.pause_s(), 1))
            yield from _send_patiently(sink, page.events[start : start + sink.batch_size])


def _send_patiently(sink: Sink, events: list[WireEvent]) -> Iterator[list[WireEvent]]:
    for attempt in range(1, _REPLAY_ATTEMPTS + 1):
        try:
            send(sink, events)
        except SinkError as failure:
            yield events[: failure.delivered]
            events = events[failure.delivered :]
            # Only a sink that asks for a wait gets one: someone is watching this command.
            if failure.wait_s is None or attempt == _REPLAY_ATTEMPTS:
                raise
            time.sleep(min(backoff_s(attempt, failure.wait_s), _MAX_REPLAY_WAIT_S))
        else:
            yield events
            return


def skip_stuck_event(store: Store, section: SinkSection) -> WireEvent:
    """Move a failing sink past the event that it fails on. The event stays in the store."""
    lease = Lease(store, section.id)
    if not (position := lease.take()):
        raise Conflict(f"{section.id} is being served just now. Try again in a few seconds.")
    page = read_page(store, position.cursor, 1, Selection(section.wanted_events))
    if not (position.attempts and page.events):
        lease.release()
        raise Conflict(f"{section.id} is not failing on any event, so none was skipped.")
    lease.release(cursor=page.numbers[0], attempts=0, next_attempt_at=None)
    return page.events[0]
