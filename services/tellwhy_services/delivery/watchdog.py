"""Tells the sinks that the store cannot be written. Every other event goes through that store."""

import os
import socket
import threading
import time
from datetime import UTC, datetime
from typing import NamedTuple
from weakref import WeakKeyDictionary

from tellwhy import Event
from tellwhy_services.background import Outage
from tellwhy_services.delivery.opening import open_sink
from tellwhy_services.delivery.sink import SinkError, send
from tellwhy_services.settings import Settings
from tellwhy_services.settings.analytics import SinkSection
from tellwhy_services.store import Store
from tellwhy_services.store.events import WireEvent

# A failover or a restart of the database is over sooner.
BLIND_AFTER_S = 45.0
_POLL_S = 1
_RETRY_S = 10


class StoreUnavailable(Event, name="store_unavailable"):
    """A server cannot write to its store, so it raises no alert. This event is never stored."""

    server: str
    since: datetime
    fault: str = "operator"


class StoreRecovered(Event, name="store_recovered"):
    """That server can write to its store again. This event is never stored."""

    server: str
    since: datetime
    blind_for_s: float
    fault: str = "operator"


class _Announcement(NamedTuple):
    """`blind` is None once the store works again. `started` is by the monotonic clock."""

    blind: StoreUnavailable | None
    started: float
    unsent: list[WireEvent]


# By sink. Kept beside the store and not in the job, because a reload makes a new job.
_announcements: WeakKeyDictionary[Store, dict[str, _Announcement]] = WeakKeyDictionary()


def watch_store(
    settings: Settings, store: Store, section: SinkSection, stop: threading.Event
) -> None:
    announcements = _announcements.setdefault(store, {})
    outage = Outage(f"Telling {section.id} of the store", "WARNING")
    while not stop.wait(_POLL_S):
        blind, started, unsent = announcements.get(section.id) or (None, 0, [])
        blind_for_s, event = store.unwritable_for_s(), None
        if blind is None and blind_for_s >= BLIND_AFTER_S:
            started = time.monotonic() - blind_for_s
            since = datetime.fromtimestamp(time.time() - blind_for_s, UTC)
            blind = StoreUnavailable(f"{socket.gethostname()}:{os.getpid()}", since)
            event = blind.to_wire()
        elif blind and not blind_for_s:
            lasted_s = round(time.monotonic() - started, 3)
            event = StoreRecovered(blind.server, blind.since, lasted_s).to_wire()
            blind = None
        if event and section.wants(event):
            unsent.append(event)
        announcements[section.id] = _Announcement(blind, started, unsent)
        if not unsent:
            continue
        try:
            with open_sink(settings, section) as sink:
                send(sink, unsent[:1])
        except SinkError as failure:
            outage.began(failure)
            stop.wait(_RETRY_S)
        else:
            outage.ended()
            del unsent[0]
