"""Reading the stream of events. A cursor is the number of the last event that a reader has seen.

Numbers become visible in order (see `schema.sequences`), so a reader misses none.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Row, func, select

from tellwhy_services.store.database import Store
from tellwhy_services.store.schema import events
from tellwhy_services.times import iso

WireEvent = dict[str, Any]
PAGE_SIZE = 500
_HIGHEST_CURSOR = 2**63 - 1


@dataclass(frozen=True)
class Selection:
    """Which events are wanted. `since` is included and `until` is not."""

    names: Collection[str] = ()
    account_id: str | None = None
    since: float | None = None
    until: float | None = None

    def conditions(self) -> Iterator[ColumnElement[bool]]:
        if self.names:
            yield events.c.event.in_(self.names)
        if self.account_id is not None:
            yield events.c.account_id == self.account_id
        if self.since is not None:
            yield events.c.time >= self.since
        if self.until is not None:
            yield events.c.time < self.until


EVERYTHING = Selection()


class EventBatch(NamedTuple):
    """`numbers[i]` is the cursor just after `events[i]`. The next page starts after `cursor`."""

    events: list[WireEvent]
    numbers: list[int]
    cursor: int
    more: bool


class EventBacklog(NamedTuple):
    size: int
    oldest_at: float | None


def read_page(
    store: Store, after: int = 0, limit: int = PAGE_SIZE, selection: Selection = EVERYTHING
) -> EventBatch:
    """The next events in their wire form, oldest first."""
    after = min(after, _HIGHEST_CURSOR)
    with store.read() as db:
        # Read the end first, so that the cursor skips only filtered events, never a newer one.
        end = _last_number(db)
        wanted = (events.c.seq > after, events.c.seq <= end, *selection.conditions())
        query = select(events).where(*wanted).order_by(events.c.seq).limit(limit + 1)
        rows = db.execute(query).all() if end > after else []
    more, rows = len(rows) > limit, rows[:limit]
    numbers = [row.seq for row in rows]
    cursor = max(numbers, default=after) if more else max(end, after)
    return EventBatch(list(map(wire_form, rows)), numbers, cursor, more)


def read_pages(
    store: Store, after: int = 0, selection: Selection = EVERYTHING, size: int = PAGE_SIZE
) -> Iterator[EventBatch]:
    """Pages up to the end of the stream: at least one, which may be empty."""
    more = True
    while more:
        yield (page := read_page(store, after, size, selection))
        after, more = page.cursor, page.more


def wire_form(row: Row[Any]) -> WireEvent:
    return {
        "id": row.id,
        "event": row.event,
        "time": iso(row.time),
        "account_id": row.account_id,
        "request_id": row.request_id,
        "properties": row.properties,
    }


def cursor_of(store: Store, event_id: str) -> int | None:
    with store.read() as db:
        cursor: int | None = db.scalar(select(events.c.seq).where(events.c.id == event_id))
    return cursor


def cursor_before_last(store: Store, count: int, selection: Selection = EVERYTHING) -> int:
    """The cursor after which only the newest `count` events come."""
    newest_first = select(events.c.seq).where(*selection.conditions()).order_by(events.c.seq.desc())
    with store.read() as db:
        return db.scalar(newest_first.offset(min(count, _HIGHEST_CURSOR)).limit(1)) or 0


def backlog(store: Store, after: int, selection: Selection = EVERYTHING) -> EventBacklog:
    query = select(func.count(), func.min(events.c.time))
    with store.read() as db:
        return EventBacklog(
            *db.execute(query.where(events.c.seq > after, *selection.conditions())).one()
        )


def _last_number(db: Connection) -> int:
    return db.scalar(select(func.max(events.c.seq))) or 0
