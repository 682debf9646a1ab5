"""The event stream: by cursor for programs, and the latest first for people."""

from typing import NamedTuple

from sqlalchemy import func, select

from tellwhy._internal import printable
from tellwhy_services.alerts.events import ALERT_NAMES
from tellwhy_services.queries.names import names_of
from tellwhy_services.queries.paging import Cursor, Page, newest_first
from tellwhy_services.queries.requests import Record
from tellwhy_services.queries.views import Event, EventPage, Moment, view_of
from tellwhy_services.store import Store
from tellwhy_services.store.events import Selection, read_page
from tellwhy_services.store.schema import events
from tellwhy_services.times import from_iso

# The filter value that selects every alert event.
ALERTS = "alerts"


class LatestEvents(NamedTuple):
    """`counts` is by the event's name, over the whole stream."""

    events: list[Event]
    page: Page
    counts: dict[str, int]
    account_names: dict[str, str]


def events_after(store: Store, after: int, limit: int, name: str | None) -> EventPage:
    page = read_page(store, after, limit, Selection([printable(name)] if name else []))
    for wire in page.events:
        wire["time"] = Moment(from_iso(wire["time"]))
    return EventPage([Event(**wire) for wire in page.events], page.cursor, page.more)


def latest_events(store: Store, name: str | None, limit: int, cursor: Cursor) -> LatestEvents:
    names = ALERT_NAMES if name == ALERTS else [printable(name or "")]
    conditions = [events.c.event.in_(names)] if name else []
    by_name = select(events.c.event, func.count()).group_by(events.c.event).order_by("event")
    with store.read() as db:
        page = newest_first(db, select(events), conditions, [events.c.seq], cursor, limit)
        counts = {event: count for event, count in db.execute(by_name)}  # noqa: C416
        return LatestEvents(
            list(map(event_of, page.rows)),
            page,
            {ALERTS: sum(counts.get(alert, 0) for alert in ALERT_NAMES), **counts},
            names_of(db, {row.account_id for row in page.rows}),
        )


def event_of(row: Record) -> Event:
    return view_of(Event, row._asdict())
