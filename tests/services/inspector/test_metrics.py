"""The metrics, and the alert rules that we ship for them, as Prometheus's own tool reads both."""

import json
import re
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from tellwhy._internal import CapExhausted, to_wire
from tellwhy_services.settings import Settings
from tellwhy_services.store.writes import append_events
from tests.support.otlp import Trace, export_request
from tests.support.records import record_request

RULES = Path(__file__).parents[3] / "docs" / "examples" / "prometheus-alerts.yml"
HEALTHY = {
    'tellwhy_store_up{job="tellwhy"}': "1+0x30",
    'tellwhy_connection_dark{connection="main"}': "0+0x30",
    "tellwhy_dark_accounts": "0+0x30",
    'tellwhy_requests_total{code="ok"}': "0+100x30",
    'tellwhy_requests_total{code="upstream_unavailable"}': "0+1x30",
    'tellwhy_failures_total{connection="main",cause="credential"}': "4+0x30",
    'tellwhy_sink_backlog_age_seconds{sink="slack"}': "5+0x30",
    'tellwhy_telemetry_dropped_total{signal="spans",reason="flood"}': "0+9x30",
}
LOST = 'tellwhy_telemetry_dropped_total{signal="spans",reason="store_backlog"}'
TROUBLES = [
    (None, None, None),
    ("TellwhyBlind", "store_up", "1+0x10 0+0x20"),
    ("TellwhyBlind", "store_up", "1+0x10"),
    ("TellwhyConnectionDark", "connection_dark", "0+0x25 1+0x5"),
    ("TellwhyAccountsDark", "dark_accounts", "0+0x25 6+0x5"),
    ("TellwhyManyRequestsFail", "upstream_unavailable", "0+20x30"),
    ("TellwhyUpstreamKeyRefused", "credential", "4+0x25 5+0x5"),
    ("TellwhySinkStuck", "sink", "0+60x30"),
    ("TellwhyTelemetryLost", LOST, "_x25 7+0x5"),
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
        append_events(db, [to_wire(event, account_id=None, request_id=None) for _ in range(4)])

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
    def case(alert, part, values):
        changed = next((name for name in HEALTHY if part and part in name), part)
        series = HEALTHY | ({changed: values} if alert else {})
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
    assert set(re.findall(r"alert: (\w+)", RULES.read_text())) == {one[0] for one in TROUBLES[1:]}
