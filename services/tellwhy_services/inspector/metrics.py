"""`/metrics` for Prometheus. The counts come from the store, so they cover every process.

Each label is a word of our own or a connection's name in the config. Callers choose none.
"""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import accumulate

from prometheus_client import CollectorRegistry
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString
from sqlalchemy import select
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tellwhy import Code
from tellwhy_services.errors import StoreUnavailable
from tellwhy_services.settings import Settings
from tellwhy_services.store import Store, schema, tally
from tellwhy_services.store.health import WHOLE_CONNECTION, Health, read_health, troubles_of


def routes(store: Store, settings: Settings) -> list[Route]:
    registry = CollectorRegistry()
    registry.register(_FromStore(store, [connection.name for connection in settings.connections]))

    def metrics(request: Request) -> Response:
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(registry), headers={"Content-Type": content_type})

    return [Route("/metrics", metrics)]


class _FromStore(Collector):
    def __init__(self, store: Store, connections: list[str]) -> None:
        self._store = store
        self._connections = connections

    def collect(self) -> Iterator[Metric]:
        totals: defaultdict[str, dict[str, float]] = defaultdict(dict)
        try:
            health = read_health(self._store)
            with self._store.read() as db:
                for metric, label, value in db.execute(select(schema.totals)):
                    totals[metric][label] = value
        except StoreUnavailable:
            # No counters at all, because zeros would be read as a reset.
            yield _store_up(False)
            return
        yield _store_up(True)
        yield _requests(totals[tally.REQUESTS])
        yield _durations(totals[tally.DURATION_BUCKET], totals[tally.DURATION_SUM].get("", 0))
        yield from _connections({name: troubles_of(name, health) for name in self._connections})
        yield _dropped(totals[tally.DROPPED])


def _store_up(is_up: bool) -> Metric:
    return GaugeMetricFamily("tellwhy_store_up", "Whether the store can be read.", value=is_up)


def _requests(counts: Mapping[str, float]) -> Metric:
    family = CounterMetricFamily(
        "tellwhy_requests", "Gateway requests, by error code, ok or cancelled.", labels=["code"]
    )
    # A series that starts at zero lets `increase()` see the first failure.
    for code in ("ok", "cancelled", *map(str, Code)):
        family.add_metric([code], counts.get(code, 0))
    return family


def _durations(counts: Mapping[str, float], total_s: float) -> Metric:
    bounds = tally.DURATION_BOUNDS_S
    running = accumulate(counts.get(str(bound), 0) for bound in bounds)
    return HistogramMetricFamily(
        "tellwhy_request_duration_seconds",
        "Time from a request's arrival to the end of its response.",
        buckets=list(zip(map(floatToGoString, bounds), running, strict=True)),
        sum_value=total_s,
    )


def _connections(troubles: Mapping[str, list[Health]]) -> list[Metric]:
    def gauge(name: str, meaning: str) -> GaugeMetricFamily:
        return GaugeMetricFamily(f"tellwhy_connection_{name}", meaning, labels=["connection"])

    up = gauge("up", "0 from a failure of the whole connection until its next success.")
    models = gauge("failing_models", "How many models fail on their own.")
    level = gauge("backoff_level", "The highest backoff level of the connection or its models.")
    cooldown = gauge("cooldown_seconds", "What is left of the longest cooldown.")
    for name, found in troubles.items():
        of_models = sum(health.model != WHOLE_CONNECTION for health in found)
        until = max((health.cooldown_until or 0 for health in found), default=0)
        up.add_metric([name], len(found) == of_models)
        models.add_metric([name], of_models)
        level.add_metric([name], max((health.backoff_level for health in found), default=0))
        cooldown.add_metric([name], max(until - time.time(), 0))
    return [up, models, level, cooldown]


def _dropped(counts: Mapping[str, float]) -> Metric:
    family = CounterMetricFamily(
        "tellwhy_telemetry_dropped", "Telemetry that was lost.", labels=["signal", "reason"]
    )
    for label, count in sorted(counts.items()):
        family.add_metric(label.split(" ", 1), count)
    return family
