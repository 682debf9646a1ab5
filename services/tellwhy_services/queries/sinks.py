"""Whether events and alerts are going out."""

import time

from yarl import URL

from tellwhy_services.queries.views import Moment, SetAsideEvent, Sink
from tellwhy_services.settings import Settings
from tellwhy_services.settings.analytics import ALERT_EVENTS, Lane, SinkSection
from tellwhy_services.store import Store, set_aside
from tellwhy_services.store.events import EventBacklog, Selection, backlog
from tellwhy_services.store.sinks import read_cursor

_MAX_SET_ASIDE_SHOWN = 20


def list_sinks(settings: Settings, store: Store) -> list[Sink]:
    return [sink_status(store, section) for section in settings.analytics.sinks]


def sink_status(store: Store, section: SinkSection) -> Sink:
    """Its lanes, seen as one."""
    positions = [read_cursor(store, lane) for lane in section.lanes]
    backlogs = [
        _backlog(store, lane, position.cursor)
        for lane, position in zip(section.lanes, positions, strict=True)
    ]
    worst = max(positions, key=lambda one: (one.attempts > 0, one.last_error_at or 0))
    waiting = sum(one.size for one in backlogs)
    is_waiting = waiting and (worst.next_attempt_at or 0) > time.time()
    oldest = min((one.oldest_at for one in backlogs if one.size and one.oldest_at), default=None)
    refused = set_aside.read(store, section.lane_names, _MAX_SET_ASIDE_SHOWN)
    sink = Sink(
        name=section.id,
        type=section.type,
        destination=_destination(section),
        state="behind" if waiting else "up_to_date",
        backlog=waiting,
        attempts=worst.attempts,
        last_error=worst.last_error,
        oldest_waiting_at=Moment.of(oldest),
        last_delivered_at=Moment.of(max(one.last_delivered_at or 0 for one in positions) or None),
        last_error_at=Moment.of(worst.last_error_at),
        next_attempt_at=Moment.of(worst.next_attempt_at if is_waiting else None),
        set_aside=set_aside.count(store, section.lane_names) if refused else 0,
        set_aside_events=[
            SetAsideEvent(one.event["id"], one.event["event"], one.error, Moment(one.refused_at))
            for one in refused
        ],
    )
    if any(position.stopped for position in positions):
        sink.state = "stopped"
    elif worst.attempts and (waiting or refused):
        sink.state = "failing"
    return sink


def _backlog(store: Store, lane: Lane, cursor: int) -> EventBacklog:
    waiting = backlog(store, cursor, Selection(lane.events))
    if lane.events:
        return waiting
    return waiting._replace(
        size=waiting.size - backlog(store, cursor, Selection(ALERT_EVENTS)).size
    )


def _destination(section: SinkSection) -> str:
    """Without a URL's path and query, which may be secret."""
    if section.url:
        return str(URL(section.url).origin())
    return f"${section.url_env}" if section.url_env else str(section.path or "PagerDuty")
