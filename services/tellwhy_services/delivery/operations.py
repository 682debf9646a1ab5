"""What an operator does to a sink from a command: test, replay and skip."""

import time
from collections.abc import Iterator
from typing import NamedTuple

from tellwhy import Event
from tellwhy_services.delivery.sink import Sink, SinkError, send
from tellwhy_services.delivery.worker import backoff_s
from tellwhy_services.errors import Conflict
from tellwhy_services.settings.analytics import SinkSection
from tellwhy_services.store import Store, set_aside
from tellwhy_services.store.events import PAGE_SIZE, Selection, WireEvent, read_pages
from tellwhy_services.store.sinks import Lease, read_cursor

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
    event = SinkTest(section.id).to_wire()
    try:
        if refusal := send(sink, [event]).get(event["id"]):
            return SinkResult(section.id, False, refusal.problem, "Check the receiver's log.")
    except SinkError as failure:
        return SinkResult(section.id, False, failure.problem, failure.advice)
    return SinkResult(section.id, True, f"It took the test event {event['id']}.")


def stored_pages(
    store: Store, section: SinkSection, since: float, until: float, size: int
) -> Iterator[list[WireEvent]]:
    selection = Selection(section.wanted_events, since=since, until=until)
    for page in read_pages(store, 0, selection, max(size, PAGE_SIZE)):
        yield list(filter(section.wants, page.events))


def set_aside_pages(store: Store, section: SinkSection) -> Iterator[list[WireEvent]]:
    after = 0
    while entries := set_aside.read(store, section.lane_names, PAGE_SIZE, after):
        yield [entry.event for entry in entries]
        after = entries[-1].seq


def replay(
    store: Store, section: SinkSection, sink: Sink, pages: Iterator[list[WireEvent]]
) -> Iterator[int]:
    """Send events again, under their own ids, and yield how many of each batch arrived.

    The sink's cursors are not touched. Raises `SinkError`, for a refusal only at the end.
    """
    refusals: list[SinkError] = []
    for page in pages:
        for start in range(0, len(page), sink.batch_size):
            time.sleep(min(sink.pause_s(), 1))
            for arrived in _send_patiently(sink, page[start : start + sink.batch_size], refusals):
                set_aside.remove(store, section.lane_names, [event["id"] for event in arrived])
                yield len(arrived)
    if refusals:
        raise SinkError(refusals[-1].problem, "Check the receiver's log.")


def _send_patiently(
    sink: Sink, events: list[WireEvent], refusals: list[SinkError]
) -> Iterator[list[WireEvent]]:
    for attempt in range(1, _REPLAY_ATTEMPTS + 1):
        try:
            refused = send(sink, events)
        except SinkError as failure:
            yield events[: failure.delivered]
            events = events[failure.delivered :]
            # Only a sink that asks for a wait gets one: someone is watching this command.
            if failure.wait_s is None or attempt == _REPLAY_ATTEMPTS:
                raise
            time.sleep(min(backoff_s(attempt, failure.wait_s), _MAX_REPLAY_WAIT_S))
        else:
            refusals += refused.values()
            yield [event for event in events if event["id"] not in refused]
            return


def skip_stuck_event(store: Store, section: SinkSection) -> WireEvent:
    """Set aside the event that a sink keeps failing on, as if the sink had refused it."""
    for lane in section.lanes:
        if not read_cursor(store, lane).attempts:
            continue
        lease = Lease(store, lane.name)
        if not (position := lease.take()):
            raise Conflict(f"{section.id} is being served just now. Try again in a few seconds.")
        for page in read_pages(store, position.cursor, Selection(lane.events)):
            for number, event in zip(page.numbers, page.events, strict=True):
                if lane.carries(event):
                    skipped = set_aside.Refused(number, event, "It was skipped", time.time(), True)
                    set_aside.put(store, lane.name, [skipped])
                    lease.release(cursor=number, attempts=0, next_attempt_at=None)
                    return event
        lease.release()
    raise Conflict(f"{section.id} is not failing on any event, so none was skipped.")
