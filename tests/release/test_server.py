"""Programs that read release 0714d3e's JSON, spans, metrics and events find every field."""

import json
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tellwhy.testing import ScriptedUpstream
from tests.release.scenario import FOREIGN_TRACE, Deployment, fields, play, report
from tests.support.processes import Cli

# Span attributes are listed under `explain`, and events' properties under `events schema`.
FIELDS = json.loads((Path(__file__).parent / "fixtures" / "fields.json").read_text())
METRICS = {
    "tellwhy_requests": ("counter", {"code"}),
    "tellwhy_request_duration_seconds": ("histogram", {"le"}),
    "tellwhy_connection_up": ("gauge", {"connection"}),
    "tellwhy_connection_failing_models": ("gauge", {"connection"}),
    "tellwhy_connection_backoff_level": ("gauge", {"connection"}),
    "tellwhy_connection_cooldown_seconds": ("gauge", {"connection"}),
    "tellwhy_telemetry_dropped": ("counter", set()),
    "tellwhy_store_up": ("gauge", set()),
}


@pytest.fixture(scope="module")
def day(tmp_path_factory):
    cli = Cli(tmp_path_factory.mktemp("day"))
    with ScriptedUpstream() as upstream, Deployment(cli, upstream).serving() as site:
        yield site, report(site, play(site))


def test_every_released_field_is_there_with_its_type(day):
    _, seen = day
    gone = {surface: set(listed) - fields(seen[surface]) for surface, listed in FIELDS.items()}
    assert {surface: sorted(names) for surface, names in gone.items() if names} == {}


def test_metrics_keep_their_names_types_and_labels(day):
    site, _ = day
    text = site.inspector("GET", "/metrics").text
    families = {family.name: family for family in text_string_to_metric_families(text)}
    for name, (kind, labels) in METRICS.items():
        assert families[name].type == kind
        assert labels <= {label for sample in families[name].samples for label in sample.labels}


def test_every_released_route_answers(day):
    site, seen = day
    account, request = seen["accounts add"][1], seen["request ids"]["capped"]
    pages = [
        *("/", "/failures", "/accounts", "/connections", "/events", "/openapi.json"),
        *(f"/search?q={request}", f"/requests/{request}", f"/accounts/{account['id']}"),
    ]
    site.upstream.script()
    responses = [
        *(site.inspector("GET", page, follow_redirects=True) for page in pages),
        site.inspector("POST", "/v1/traces", json=FOREIGN_TRACE),
        site.inspector("POST", "/v1/logs", json={"resourceLogs": []}),
        site.gateway("GET", "/healthz", account["key"]),
        site.gateway("GET", "/v1/models", account["key"]),
        site.gateway("POST", "/v1/embeddings", account["key"], {"model": "small", "input": "a"}),
        site.chat(account["key"], stream=True),
    ]
    assert [str(one.url) for one in responses if one.status_code != 200] == []


def test_a_failure_keeps_its_headers(day):
    site, _ = day
    response = site.chat("not-a-key")
    assert response.status_code == 401
    assert response.headers["x-request-id"] == response.json()["error"]["request_id"]
    assert response.headers["x-should-retry"] == "false"
    assert response.headers["cache-control"] == "private, no-store"
