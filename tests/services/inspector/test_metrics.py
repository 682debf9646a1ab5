"""The metrics, and the alert rules that we ship for them, as Prometheus's own tool reads both."""

import contextlib
import json
import re
import shutil
import subprocess
import time
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tellwhy._internal import Call, CapExhausted, Evidence, judge
from tellwhy.testing import Reply
from tellwhy_services.alerts.incident import Incident
from tellwhy_services.settings import Settings
from tellwhy_services.store import call_metrics
from tellwhy_services.store.incidents import write_incidents
from tellwhy_services.store.opening import open_sqlite
from tellwhy_services.store.writes import append_events
from tests.support.otlp import Trace, export_request
from tests.support.processes import eventually, free_port
from tests.support.records import record_request

RULES = Path(__file__).parents[3] / "docs" / "examples" / "prometheus-alerts.yml"
HEALTHY = {
    'tellwhy_store_up{job="tellwhy"}': "1+0x30",
    "tellwhy_store_full": "0+0x30",
    "tellwhy_dark_accounts": "40+0x30",
    'tellwhy_open_incidents{connection="main",kind="errors"}': "0+0x30",
    'tellwhy_requests_total{code="ok"}': "0+100x30",
    'tellwhy_requests_total{code="upstream_unavailable"}': "0+1x30",
    'tellwhy_calls_total{connection="main",fault="operator"}': "4+0x30",
    'tellwhy_calls_total{connection="main",fault="customer"}': "0+50x30",
    'tellwhy_sink_backlog_age_seconds{sink="slack"}': "5+0x30",
    'tellwhy_ingest_lag_seconds{service="shop"}': "6+0x30",
    'tellwhy_telemetry_dropped_total{signal="spans",reason="flood"}': "0+9x30",
}
LOST = 'tellwhy_telemetry_dropped_total{signal="spans",reason="store_backlog"}'
SLOW = 'tellwhy_open_incidents{connection="main",model="m",kind="slow"}'
DEAD_KEY = {"operator": "4+0x10 5+20x20", "upstream_unavailable": "0+0x10 0+20x20"}
# The one alert that must be firing after 30 minutes, and the series that differ from HEALTHY.
TROUBLES = [
    (None, {}),
    ("TellwhyBlind", {"store_up": "1+0x10 0+0x20"}),
    ("TellwhyBlind", {"store_up": "1+0x10"}),
    ("TellwhyIncident", {"errors": "0+0x12 1+0x18", **DEAD_KEY}),
    ("TellwhyIncident", {"errors": "0+0x12 1+0x16 stale"}),
    (None, {"errors": "0+0x12 1+0x10 0+0x8"}),
    ("TellwhySlow", {SLOW: "_x25 1+0x5"}),
    ("TellwhyCallsFailOnOurSide", {"operator": "4+0x20 5+0x10"}),
    ("TellwhyManyRequestsFail", {"upstream_unavailable": "0+20x30"}),
    ("TellwhySinkStuck", {"sink": "0+60x30"}),
    ("TellwhyStoreFull", {"store_full": "0+0x25 1+0x5"}),
    ("TellwhySpansLate", {"lag": "3700+0x30"}),
    ("TellwhyTelemetryLost", {LOST: "_x25 7+0x5"}),
]


@pytest.fixture
def promtool():
    if not (program := shutil.which("promtool")):
        pytest.skip("promtool is not installed")

    def run(*arguments, stdin=""):
        done = subprocess.run([program, *arguments], input=stdin, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    return run


@pytest.fixture
def settings(settings):
    sinks = [{"type": "jsonl", "name": "file", "path": "events.jsonl"}]
    return Settings(connections=settings.connections, analytics={"sinks": sinks})


def test_failures_dark_accounts_and_backlogs_are_counted(client, store, promtool):
    hour_ago, capped = time.time() - 3600, {"cause": "quota", "connection": "provider"}
    for account in ("acct_1", "acct_1", "acct_2"):
        record_request(store, hour_ago, "allowance_exhausted", account_id=account, **capped)
    record_request(store, hour_ago, "key_invalid")
    record_request(store, time.time(), "rate_limited", service="s", cause="rate", connection="a\n")
    event = CapExhausted(limit_usd=None, trialing=False)
    with store.write() as db:
        append_events(db, [event.to_wire(account_id=None, request_id=None) for _ in range(4)])

    text = client.get("/metrics").text

    promtool("check", "metrics", stdin=text)
    assert {
        'tellwhy_failures_total{cause="quota",connection="provider"} 3.0',
        'tellwhy_failures_total{cause="outage",connection="provider"} 0.0',
        'tellwhy_failures_total{cause="",connection=""} 1.0',
        'tellwhy_failures_total{cause="rate",connection=""} 1.0',
        "tellwhy_dark_accounts 2.0",
        'tellwhy_sink_backlog{sink="file"} 4.0',
    } <= set(text.splitlines())
    exported = set(re.findall(r"# TYPE (\w+)", text))
    assert set(re.findall(r"tellwhy_\w+", RULES.read_text())) <= exported


def test_calls_are_counted_by_connection_and_model_and_nobody_can_add_series_without_end(
    client, store, promtool, monkeypatch
):
    monkeypatch.setattr(call_metrics, "MAX_PAIRS", 4)
    now = time.time()

    def call(model, reason=None, connection="provider", **fields):
        verdict = reason and judge(Evidence("service", reason=reason))
        outcome = "failed" if reason else "served"
        return Call(now, 1, outcome, connection, model, "chat", verdict=verdict, **fields)

    covered = call("big", "overloaded"), call('sm"all', first_output_s=0.7)
    record_request(store, now, calls=covered)
    record_request(store, now, "bad_request", calls=(call("typo", "unknown_model"),))
    record_request(store, now, service="old", imported=True, calls=(call("history"),))
    for n in range(20):
        record_request(store, now, calls=(call(f"m{n}"),))
        record_request(store, now - 4000, service="late", calls=(call("m", connection=f"host{n}"),))

    text = client.get("/metrics").text

    promtool("check", "metrics", stdin=text)
    samples = [one for family in text_string_to_metric_families(text) for one in family.samples]
    assert {
        tuple(one.labels[name] for name in ("connection", "model", "outcome", "fault")): one.value
        for one in samples
        if one.name == "tellwhy_calls_total" and one.value
    } == {
        ("provider", "big", "failed", "upstream"): 1,
        ("provider", 'sm"all', "served", ""): 1,
        ("provider", "other", "failed", "customer"): 1,
        ("provider", "m0", "served", ""): 1,
        ("provider", "other", "served", ""): 19,
        ("other", "other", "served", ""): 20,
    }
    quick = [one for one in samples if one.labels.get("model") == 'sm"all' and "le" in one.labels]
    assert [one.labels["le"] for one in quick if not one.value] == ["0.25", "0.5"]
    lags = {one.labels["service"]: one.value for one in samples if "service" in one.labels}
    assert lags == {"late": pytest.approx(4000, abs=120)}


def test_prometheus_and_alertmanager_page_once_for_an_incident_that_two_inspectors_report(
    serve, cli, upstream, tmp_path
):
    programs = shutil.which("prometheus"), shutil.which("prometheus-alertmanager")
    if not all(programs):
        pytest.skip("Prometheus or its Alertmanager is not installed")
    inspector = serve(None, "--only", "inspector").inspector_url.removeprefix("http://")
    now = time.time()
    incident = Incident(
        id="i",
        kind="errors",
        connection="main",
        models=["m"],
        started_at=now,
        opened_at=now,
        last_harm_at=now,
    )
    with open_sqlite(cli.folder / ".tellwhy/tellwhy.db") as store, store.write() as db:
        write_incidents(db, [incident])
    manager = f"127.0.0.1:{free_port()}"
    targets = [{"targets": [inspector], "labels": {"replica": name}} for name in "ab"]
    configs = (
        {
            "global": {"scrape_interval": "2s", "evaluation_interval": "1s"},
            "rule_files": [str(RULES)],
            "scrape_configs": [{"job_name": "tellwhy", "static_configs": targets}],
            "alerting": {"alertmanagers": [{"static_configs": [{"targets": [manager]}]}]},
        },
        {
            "route": {"receiver": "pager", "group_wait": "0s"},
            "receivers": [{"name": "pager", "webhook_configs": [{"url": upstream.url}]}],
        },
    )
    options = (
        [
            "--web.listen-address=127.0.0.1:0",
            "--storage.tsdb.path=data",
            "--rules.alert.resend-delay=1s",
        ],
        [f"--web.listen-address={manager}", "--storage.path=.", "--cluster.listen-address="],
    )
    upstream.script(Reply(200))
    with contextlib.ExitStack() as running:
        for program, config, more in zip(programs, configs, options, strict=True):
            (path := tmp_path / f"{Path(program).name}.yml").write_text(json.dumps(config))
            command = [program, f"--config.file={path}", *more]
            running.callback(running.enter_context(subprocess.Popen(command, cwd=tmp_path)).kill)
        (alert,) = eventually(lambda: upstream.requests, 120)[0].json()["alerts"]
    assert alert["labels"] == {
        "alertname": "TellwhyIncident",
        "connection": "main",
        "severity": "critical",
    }
    assert alert["annotations"]["summary"].startswith("Calls to main fail")


def test_a_trace_in_pieces_is_counted_once_and_no_counter_ever_falls(client):
    def send(*spans):
        client.post("/v1/traces", json=export_request(*spans)).raise_for_status()

    def scrape():
        text = client.get("/metrics").text
        by_code = re.findall(r'tellwhy_requests_total{code="(\w+)"} ([1-9]\d*)', text)
        timed = re.search(r"duration_seconds_count (\d+)", text)[1]
        return {code: int(count) for code, count in by_code}, int(timed)

    def retried():
        """Two tries of an inner service fail, and its caller's request succeeds all the same."""
        trace = Trace()
        outer = trace.server(200)
        return [trace.server(503, parent=outer, service="inner", at=n) for n in (0, 1)], outer

    for _ in range(3):
        tries, outer = retried()
        send(*tries)
        send(outer)
    assert scrape() == ({"ok": 3}, 3)

    tries, outer = retried()
    send(*tries)
    assert scrape() == ({"ok": 3, "upstream_unavailable": 2}, 5)
    send(outer)
    assert scrape() == ({"ok": 4, "upstream_unavailable": 2}, 5)
    send(*(Trace().server(503) for _ in range(3)))
    assert scrape() == ({"ok": 4, "upstream_unavailable": 3}, 7)


def test_each_rule_fires_for_its_trouble_and_for_no_other(promtool, tmp_path):
    def case(alert, changes):
        series = HEALTHY | {
            next((name for name in HEALTHY if part in name), part): values
            for part, values in changes.items()
        }
        firing = [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else []
        expr = 'count by (alertname) (ALERTS{alertstate="firing"})'
        return {
            "interval": "1m",
            "input_series": [{"series": name, "values": one} for name, one in series.items()],
            "promql_expr_test": [{"expr": expr, "eval_time": "30m", "exp_samples": firing}],
        }

    tests = {"rule_files": [str(RULES)], "tests": [case(*trouble) for trouble in TROUBLES]}
    (tmp_path / "tests.yml").write_text(json.dumps(tests))
    promtool("check", "rules", RULES)
    promtool("test", "rules", tmp_path / "tests.yml")
    assert set(re.findall(r"alert: (\w+)", RULES.read_text())) == {
        one for one, _ in TROUBLES if one
    }
