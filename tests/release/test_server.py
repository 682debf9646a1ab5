"""The fields, attributes, metrics and routes that release 234a4a4's manual shows are there."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tellwhy.testing import ScriptedUpstream
from tests.release.scenario import FOREIGN_TRACE, Deployment, play, read_lines
from tests.support.processes import Cli

EVENT_PROPERTIES = {
    "pro_inference_cap_exhausted": "limit_usd trialing",
    "account_dark": "code failures since",
    "account_recovered": "dark_for_s",
    "connection_dark": "connection cause since",
    "connection_recovered": "connection dark_for_s",
    "sink_test": "sink",
}
ATTRIBUTES = """request_id client_request_id upstream_request_id account_id connection own_key
    error.code error.kind error.cause error.reason error.basis error.sentence error.detail"""
METRICS = {
    "tellwhy_requests": ("counter", {"code"}),
    "tellwhy_failures": ("counter", {"connection", "cause"}),
    "tellwhy_request_duration_seconds": ("histogram", {"le"}),
    "tellwhy_dark_accounts": ("gauge", set()),
    "tellwhy_connection_up": ("gauge", {"connection"}),
    "tellwhy_connection_dark": ("gauge", {"connection"}),
    "tellwhy_connection_failing_models": ("gauge", {"connection"}),
    "tellwhy_connection_backoff_level": ("gauge", {"connection"}),
    "tellwhy_connection_cooldown_seconds": ("gauge", {"connection"}),
    "tellwhy_sink_up": ("gauge", {"sink"}),
    "tellwhy_sink_backlog": ("gauge", {"sink"}),
    "tellwhy_sink_backlog_age_seconds": ("gauge", {"sink"}),
    "tellwhy_telemetry_dropped": ("counter", set()),
    "tellwhy_store_up": ("gauge", set()),
}


@pytest.fixture(scope="module")
def day(tmp_path_factory):
    cli = Cli(tmp_path_factory.mktemp("day"))
    with ScriptedUpstream() as upstream, Deployment(cli, upstream).serving() as site:
        yield site, play(site)


def test_the_documented_fields_are_there(day):
    site, seen = day
    ids = seen["request ids"]

    def api(method, path, **options):
        return site.inspector(method, f"/api/{path}", **options).json()

    plan = {"status": "active", "connection": "main", "upstream_key": "k" * 24, "limit_usd": 30}
    log = read_lines(site.folder / "serve.log")
    stories = [site.json("explain", one) for one in ids.values()]
    attributes = {name for one in stories for span in one["spans"] for name in span["attributes"]}
    documents = [
        (seen["envelope"][1]["error"], "code message action url request_id"),
        (seen["results file"][0], "id custom_id response error"),
        (site.events()[0], "id event time account_id request_id properties"),
        (
            next(line for line in log if line.get("request_id") == ids["capped"]),
            "time level message request_id trace_id span_id account_id code detail",
        ),
        (attributes, " ".join(["error.type", *(f"tellwhy.{one}" for one in ATTRIBUTES.split())])),
        (api("GET", "failures?code=key_invalid&since=2h"), "failures total next previous"),
        (api("GET", "events?after=0"), "events cursor"),
        (api("POST", "accounts", json={"name": "Ann", "status": "trialing"}), "id key"),
        (api("PATCH", "accounts/Ann", json=plan), "status connection limit_usd"),
        (api("GET", "accounts/Ann"), "registered name status created_at"),
        (api("GET", "requests/unknown"), "detail"),
    ]
    schemas = site.json("events", "schema")
    for event, names in EVENT_PROPERTIES.items():
        documents.append((schemas[event]["properties"]["properties"]["properties"], names))
    assert [name for one, names in documents for name in names.split() if name not in one] == []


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
