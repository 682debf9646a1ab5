"""Whether events and alerts are going out."""

import time

from yarl import URL

from tellwhy_services.queries.views import Moment, Sink
from tellwhy_services.settings import Settings
from tellwhy_services.settings.analytics import SinkSection
from tellwhy_services.store import Store
from tellwhy_services.store.events import Selection, backlog
from tellwhy_services.store.sinks import read_cursor


def list_sinks(settings: Settings, store: Store) -> list[Sink]:
    return [sink_status(store, section) for section in settings.analytics.sinks]


def sink_status(store: Store, section: SinkSection) -> Sink:
    position = read_cursor(store, section.id)
    waiting = backlog(store, position.cursor, Selection(section.wanted_events))
    is_waiting = waiting.size and (position.next_attempt_at or 0) > time.time()
    sink = Sink(
        name=section.id,
        type=section.type,
        destination=_destination(section),
        state="up_to_date",
        backlog=waiting.size,
        attempts=position.attempts,
        last_error=position.last_error,
        oldest_waiting_at=Moment.of(waiting.oldest_at),
        last_delivered_at=Moment.of(position.last_delivered_at),
        last_error_at=Moment.of(position.last_error_at),
        next_attempt_at=Moment.of(position.next_attempt_at if is_waiting else None),
    )
    if position.stopped:
        sink.state = "stopped"
    elif waiting.size:
        sink.state = "failing" if position.attempts else "behind"
    return sink


def _destination(section: SinkSection) -> str:
    """Without a URL's path and query, which may be secret."""
    if section.url:
        return str(URL(section.url).origin())
    return str(section.path or f"${section.url_env}")
