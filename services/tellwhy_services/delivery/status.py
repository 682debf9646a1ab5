"""How each sink is doing, from the store alone."""

import time
from dataclasses import dataclass
from typing import Literal

from yarl import URL

from tellwhy_services.delivery.places import Place, read_place
from tellwhy_services.settings.analytics import SinkSection
from tellwhy_services.store import Store
from tellwhy_services.store.events import Backlog, Selection, backlog
from tellwhy_services.times import iso

State = Literal["up_to_date", "behind", "failing", "stopped"]


@dataclass(frozen=True)
class SinkStatus:
    section: SinkSection
    place: Place
    backlog: Backlog

    @property
    def state(self) -> State:
        if self.place.stopped:
            return "stopped"
        if not self.backlog.size:
            return "up_to_date"
        return "failing" if self.place.attempts else "behind"

    @property
    def destination(self) -> str:
        """Without a URL's path and query, which may be secret."""
        if self.section.url:
            return str(URL(self.section.url).origin())
        return str(self.section.path or f"${self.section.url_env}")

    @property
    def next_attempt_at(self) -> float | None:
        at = self.place.next_attempt_at
        return at if at and at > time.time() and self.backlog.size else None

    def as_json(self) -> dict[str, object]:
        times = {
            "oldest_waiting_at": self.backlog.oldest_at,
            "last_delivered_at": self.place.last_delivered_at,
            "last_error_at": self.place.last_error_at,
            "next_attempt_at": self.next_attempt_at,
        }
        return {
            "name": self.section.id,
            "type": self.section.type,
            "destination": self.destination,
            "state": self.state,
            "backlog": self.backlog.size,
            "attempts": self.place.attempts,
            "last_error": self.place.last_error,
            **{name: None if at is None else iso(at) for name, at in times.items()},
        }


def sink_status(store: Store, section: SinkSection) -> SinkStatus:
    place = read_place(store, section.id)
    waiting = backlog(store, place.cursor, Selection(section.wanted_events))
    return SinkStatus(section, place, waiting)
