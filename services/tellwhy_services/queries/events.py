"""The event stream, by cursor."""

from tellwhy._internal import printable
from tellwhy_services.queries.views import Event, EventPage, Moment
from tellwhy_services.store import Store
from tellwhy_services.store.events import Selection, cursor_before_last, read_page
from tellwhy_services.times import from_iso


def events_after(store: Store, after: int, limit: int, name: str | None) -> EventPage:
    page = read_page(store, after, limit, _named(name))
    for wire in page.events:
        wire["time"] = Moment(from_iso(wire["time"]))
    return EventPage([Event(**wire) for wire in page.events], page.cursor, page.more)


def latest_events(store: Store, limit: int, name: str | None) -> list[Event]:
    start = cursor_before_last(store, limit, _named(name))
    return events_after(store, start, limit, name).events[::-1]


def _named(name: str | None) -> Selection:
    return Selection([printable(name)] if name else [])
