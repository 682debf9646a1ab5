"""Whether events and alerts are going out."""

from typing import Any

from tellwhy_services.delivery.status import sink_status
from tellwhy_services.queries.views import Moment, Sink
from tellwhy_services.settings import Settings
from tellwhy_services.store import Store
from tellwhy_services.times import from_iso


def list_sinks(settings: Settings, store: Store) -> list[Sink]:
    return [_sink(sink_status(store, section).as_json()) for section in settings.analytics.sinks]


def _sink(status: dict[str, Any]) -> Sink:
    times: dict[str, Any] = {
        name: Moment(from_iso(at)) for name, at in status.items() if at and name.endswith("_at")
    }
    return Sink(**status | times)
