"""What an operator does to a sink from a command: check, test, replay and skip."""

import time
from collections.abc import Iterator
from typing import NamedTuple

from tellwhy import Event
from tellwhy._internal import to_wire
from tellwhy_services.delivery.courier import backoff_s
from tellwhy_services.delivery.places import Lease
from tellwhy_services.delivery.sink import Sink, SinkFault, send
from tellwhy_services.errors import SetupError
from tellwhy_services.settings.analytics import SinkSection
from tellwhy_services.store import Store
from tellwhy_services.store.events import PAGE_SIZE, Selection, WireEvent, read_page, read_pages

_REPLAY_ATTEMPTS = 3
_LONGEST_REPLAY_WAIT_S = 60


class SinkTest(Event, name="sink_test"):
    """Someone ran `tellwhy sinks test`. It is sent to the sink alone, and never stored."""

    sink: str


class Outcome(NamedTuple):
    """`advice` says what to do, and is None when all is well."""

    name: str
    ok: bool
    detail: str
    advice: str | None = None


def send_test_event(section: SinkSection, sink: Sink) -> Outcome:
    event = to_wire(SinkTest(section.id))
    try:
        send(sink, [event])
    except SinkFault as fault:
        return Outcome(section.id, False, fault.problem, fault.advice)
    return Outcome(section.id, True, f"It took the test event {event['id']}.")


def replay(store: Store, sink: Sink, selection: Selection) -> Iterator[list[WireEvent]]:
    """Send stored events again, under their own ids, and yield those that arrived.

    The sink's place in the stream is not touched. Raises `SinkFault`.
    """
    for page in read_pages(store, 0, selection, max(sink.batch_size, PAGE_SIZE)):
        for start in range(0, len(page.events), sink.batch_size):
            time.sleep(min(sink.pause_s(), 1))
            yield from _send_patiently(sink, page.events[start : start + sink.batch_size])


def _send_patiently(sink: Sink, events: list[WireEvent]) -> Iterator[list[WireEvent]]:
    for attempt in range(1, _REPLAY_ATTEMPTS + 1):
        try:
            send(sink, events)
        except SinkFault as fault:
            yield events[: fault.delivered]
            events = events[fault.delivered :]
            # Only a sink that asks for a wait gets one: someone is watching this command.
            if fault.wait_s is None or attempt == _REPLAY_ATTEMPTS:
                raise
            time.sleep(min(backoff_s(attempt, fault.wait_s), _LONGEST_REPLAY_WAIT_S))
        else:
            yield events
            return


def skip_stuck_event(store: Store, section: SinkSection) -> WireEvent:
    """Move a failing sink past the event that it fails on. The event stays in the store."""
    lease = Lease(store, section.id)
    if not (place := lease.take()):
        raise SetupError(f"{section.id} is being served just now. Try again in a few seconds.")
    page = read_page(store, place.cursor, 1, Selection(section.wanted_events))
    if not (place.attempts and page.events):
        lease.release()
        raise SetupError(f"{section.id} is not failing on any event, so none was skipped.")
    lease.release(cursor=page.numbers[0], attempts=0, next_attempt_at=None)
    return page.events[0]
