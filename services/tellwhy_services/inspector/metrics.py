"""`/metrics` for Prometheus. The counts come from the store, so they cover every process.

Labels are bounded. Those that callers and senders can name are limited in number.
"""

import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import accumulate, product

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
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tellwhy import Cause, Code
from tellwhy_services.alerts.incident import Incident
from tellwhy_services.errors import StoreUnavailable
from tellwhy_services.queries.connections import list_connections
from tellwhy_services.queries.dark import dark_accounts
from tellwhy_services.queries.sinks import list_sinks
from tellwhy_services.queries.views import Connection, Sink
from tellwhy_services.settings import Settings
from tellwhy_services.store import Store, call_metrics, tally
from tellwhy_services.store.incidents import read_incidents
from tellwhy_services.store.requests import ingest_lags
from tellwhy_services.store.retention import read_pressure

_Totals = Mapping[str, Mapping[str, float]]
_OUTCOMES = (
    ("served", ""),
    ("abandoned", ""),
    *(("failed", fault) for fault in ("customer", "operator", "upstream")),
)


def routes(store: Store, settings: Settings) -> list[Route]:
    registry = CollectorRegistry()
    registry.register(_FromStore(store, settings))

    def metrics(request: Request) -> Response:
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(registry), headers={"Content-Type": content_type})

    return [Route("/metrics", metrics)]


class _FromStore(Collector):
    def __init__(self, store: Store, settings: Settings) -> None:
        self._store = store
        self._settings = settings

    def collect(self) -> Iterator[Metric]:
        try:
            connections = list_connections(self._settings, self._store)
            dark = dark_accounts(self._settings, self._store, time.time(), limit=0).total
            sinks = list_sinks(self._settings, self._store)
            is_up = self._publish() and self._store.can_be_written()
            with self._store.read() as db:
                totals = tally.read_totals(db, published=True)
                incidents = read_incidents(db, only_open=True)
                lags, pressure = ingest_lags(db, time.time()), read_pressure(db)
        except StoreUnavailable:
            # No counters at all, because zeros would be read as a reset.
            yield _store_up(False)
            return
        yield _store_up(is_up)
        yield GaugeMetricFamily(
            "tellwhy_store_full",
            "1 if the store is over retention.max_size, or has removed failures early.",
            value=bool(pressure.over_size or pressure.failures_since),
        )
        configured = [one.name for one in self._settings.connections]
        yield _requests(totals[tally.REQUESTS])
        yield _failures(totals[tally.FAILURES], configured)
        yield _durations(totals[tally.DURATION_BUCKET], totals[tally.DURATION_SUM].get("", 0))
        yield from _calls(totals)
        yield _incidents(incidents, configured, call_metrics.pairs_in(totals).values())
        yield _lags(lags)
        yield from _connections(connections)
        yield GaugeMetricFamily("tellwhy_dark_accounts", "How many accounts are dark.", value=dark)
        yield from _sinks(sinks)
        yield _dropped(totals[tally.DROPPED])

    def _publish(self) -> bool:
        try:
            with self._store.write() as db:
                tally.publish_totals(db)
        except StoreUnavailable:
            return False
        return True


def _store_up(is_up: bool) -> Metric:
    meaning = "Whether the store can be read and written."
    return GaugeMetricFamily("tellwhy_store_up", meaning, value=is_up)


def _requests(counts: Mapping[str, float]) -> Metric:
    family = CounterMetricFamily(
        "tellwhy_requests", "Requests, by error code, ok or cancelled.", labels=["code"]
    )
    # A series that starts at zero lets `increase()` see the first failure.
    for code in ("ok", "cancelled", *map(str, Code)):
        family.add_metric([code], counts.get(code, 0))
    return family


def _failures(counts: Mapping[str, float], connections: list[str]) -> Metric:
    family = CounterMetricFamily(
        "tellwhy_failures",
        "Failed requests. A label is empty where no connection was called, or no cause is known.",
        labels=["connection", "cause"],
    )
    for connection, cause in product([*connections, ""], [*map(str, Cause), ""]):
        family.add_metric([connection, cause], counts.get(f"{cause} {connection}", 0))
    return family


def _durations(counts: Mapping[str, float], total_s: float) -> Metric:
    bounds = tally.DURATION_BOUNDS_S
    return HistogramMetricFamily(
        "tellwhy_request_duration_seconds",
        "Time from a request's arrival to the end of its response.",
        buckets=_buckets(bounds, (counts.get(str(bound), 0) for bound in bounds)),
        sum_value=total_s,
    )


def _buckets(bounds: Iterable[float], counts: Iterable[float]) -> list[tuple[str, float]]:
    return list(zip(map(floatToGoString, bounds), accumulate(counts), strict=True))


def _calls(totals: _Totals) -> list[Metric]:
    calls = CounterMetricFamily(
        "tellwhy_calls",
        "Model calls, also those that a retry or a backup made up for. Failed ones have a fault.",
        labels=["connection", "model", "outcome", "fault"],
    )
    first_output = HistogramMetricFamily(
        "tellwhy_call_first_output_seconds",
        "Time from the start of a model call to its first output.",
        labels=["connection", "model"],
    )
    for label, pair in call_metrics.pairs_in(totals).items():
        for outcome, fault in _OUTCOMES:
            metric = call_metrics.CALLS.format(outcome=outcome, fault=fault)
            calls.add_metric([*pair, outcome, fault], totals[metric].get(label, 0))
        counts = (totals[metric].get(label, 0) for metric in call_metrics.FIRST_OUTPUT_BUCKETS)
        buckets = _buckets(call_metrics.FIRST_OUTPUT_BOUNDS_S, counts)
        first_output.add_metric(pair, buckets, totals[call_metrics.FIRST_OUTPUT_SUM].get(label, 0))
    return [calls, first_output]


def _incidents(
    incidents: list[Incident], configured: list[str], pairs: Collection[call_metrics.Pair]
) -> Metric:
    family = GaugeMetricFamily(
        "tellwhy_open_incidents",
        "Open incidents. The model is empty where one has reached several.",
        labels=["connection", "model", "kind"],
    )
    connections = {*configured, *(connection for connection, _ in pairs)}
    counts = Counter({(name, "", "errors"): 0 for name in configured})
    for one in incidents:
        connection = one.connection if one.connection in connections else call_metrics.OTHER
        is_named = one.model is None or (connection, one.model) in pairs
        counts[connection, (one.model or "") if is_named else call_metrics.OTHER, one.kind] += 1
    for labels, count in sorted(counts.items()):
        family.add_metric(labels, count)
    return family


def _lags(lags: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(
        "tellwhy_ingest_lag_seconds",
        "How long after their end a service's latest requests arrived.",
        labels=["service"],
    )
    for service, lag_s in sorted(lags.items()):
        family.add_metric([service], lag_s)
    return family


def _connections(connections: list[Connection]) -> list[Metric]:
    def gauge(name: str, meaning: str) -> GaugeMetricFamily:
        return GaugeMetricFamily(f"tellwhy_connection_{name}", meaning, labels=["connection"])

    up = gauge("up", "0 from a failure of the whole connection until its next success.")
    dark = gauge("dark", "1 while it is dark.")
    models = gauge("failing_models", "How many models fail on their own.")
    level = gauge("backoff_level", "The highest backoff level of the connection or its models.")
    cooldown = gauge("cooldown_seconds", "What is left of the longest cooldown.")
    for connection in connections:
        name, found = connection.name, connection.troubles
        until = max((trouble.cooldown_until or 0 for trouble in found), default=0)
        up.add_metric([name], connection.since is None)
        dark.add_metric([name], connection.state == "dark")
        models.add_metric([name], sum(trouble.model is not None for trouble in found))
        level.add_metric([name], max((trouble.backoff_level for trouble in found), default=0))
        cooldown.add_metric([name], max(until - time.time(), 0))
    return [up, dark, models, level, cooldown]


def _sinks(sinks: list[Sink]) -> list[Metric]:
    def gauge(name: str, meaning: str) -> GaugeMetricFamily:
        return GaugeMetricFamily(f"tellwhy_sink_{name}", meaning, labels=["sink"])

    up = gauge("up", "0 while its deliveries fail, or have been stopped.")
    backlog = gauge("backlog", "How many events wait for it.")
    age = gauge("backlog_age_seconds", "How long the oldest of them has waited.")
    now = time.time()
    for sink in sinks:
        up.add_metric([sink.name], not sink.is_failing)
        backlog.add_metric([sink.name], sink.backlog)
        age.add_metric([sink.name], max(now - (sink.oldest_waiting_at or now), 0))
    return [up, backlog, age]


def _dropped(counts: Mapping[str, float]) -> Metric:
    family = CounterMetricFamily(
        "tellwhy_telemetry_dropped", "Telemetry that was lost.", labels=["signal", "reason"]
    )
    for label, count in sorted(counts.items()):
        family.add_metric(label.split(" ", 1), count)
    return family
