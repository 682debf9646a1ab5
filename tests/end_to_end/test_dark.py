"""Incidents and who is dark, through a real server and its real clients."""

import json
import random
import time
from collections import Counter

import pytest

from tellwhy.testing import Reply, ScriptedUpstream
from tellwhy_services.settings import load_settings
from tellwhy_services.store import open_store
from tellwhy_services.store.call_counts import read_judged_minute
from tests.support.gateway import CHAT, add_account, config, connection
from tests.support.processes import eventually

OWN_KEY = "fake-own-upstream-key-0002"
ALERTS = '[alerts]\ndark_after = "1s"\nrecovered_after = "0"'
STEPPED_CLOCK = """
import pathlib, time
time.time = lambda: float(pathlib.Path(__file__).with_name("clock").read_text())
"""


@pytest.fixture
def spare():
    with ScriptedUpstream() as server:
        yield server


def api(gateway, path):
    return gateway.http.get(f"{gateway.inspector_url}/api/{path}").json()


def page(gateway, path):
    return gateway.http.get(f"{gateway.inspector_url}/{path}").text


def alerts(gateway):
    """Each as its name, and whom it is about."""
    return [
        (event["event"], event["account_id"] or event["properties"]["connection"])
        for event in api(gateway, "events")["events"]
        if event["event"].endswith(("_dark", "_recovered"))
    ]


def states(gateway):
    return {one["name"]: one["state"] for one in api(gateway, "connections")}


def wait_until_stored(gateway, response):
    path = f"{gateway.inspector_url}/api/requests/{response.headers['x-request-id']}"
    eventually(lambda: gateway.http.get(path).status_code == 200)


def test_only_the_cap_is_dark_whatever_else_succeeds_or_fails(serve, cli, upstream, spare):
    connections = connection("main", upstream.url, 'models = ["test-*"]')
    connections += connection("free", spare.url, 'models = ["free-*"]')
    gateway = serve(config(connections, rest=ALERTS))
    capped, key = gateway.add_account("Capped", upstream_key=OWN_KEY, allow_shared_keys=True)
    settings = load_settings(cli.folder / "tellwhy.toml")
    with open_store(settings) as store:
        clumsy = [add_account(settings, store)[1] for _ in range(55)]
    assert {gateway.chat(one, model="typo").status_code for one in clumsy} == {400}

    def slow_then_capped(request):
        if len(upstream.requests) > 1:
            return Reply.capped_key()
        eventually(lambda: api(gateway, "failures?code=allowance_exhausted")["failures"])
        return Reply.completion()

    upstream.script(slow_then_capped)
    job = {"method": "POST", "url": "/v1/chat/completions", "body": CHAT}
    lines = [json.dumps(job | {"custom_id": name}) for name in "ab"]
    (cli.folder / "jobs.jsonl").write_text("\n".join(lines))
    run = ("worker", "run", "jobs.jsonl", "--out", "out.jsonl", "--concurrency", 2, "--json")
    assert json.loads(cli(*run, env=gateway.worker_env(key)).stdout)["succeeded"] == 1
    eventually(lambda: states(gateway)["main"] == "ok")
    eventually(lambda: alerts(gateway))
    assert [one["account_id"] for one in api(gateway, "dark")] == [capped.id]

    refused = [gateway.chat(key) for _ in range(39)][-1]
    on_the_shared_key = gateway.chat(key, model="free-model")
    assert (refused.status_code, on_the_shared_key.status_code) == (402, 200)
    wait_until_stored(gateway, on_the_shared_key)

    story = api(gateway, f"requests/{refused.headers['x-request-id']}")
    assert (story["served_again_at"], story["reply"] is not None) == (None, True)
    (listed,) = cli.json("dark")
    assert (listed["account_id"], listed["failures"]) == (capped.id, 40)
    assert api(gateway, "dark") == api(gateway, "overview")["dark"] == [listed]
    assert ("Capped" in page(gateway, ""), "Customer " in page(gateway, "")) == (True, False)
    assert "tellwhy_dark_accounts 1.0" in page(gateway, "metrics")
    assert alerts(gateway) == [("account_dark", capped.id)]
    assert "Called them" in cli("dark", "ack", "Capped", "--note", "Called them").stdout
    assert api(gateway, "dark")[0]["acknowledged"]["note"] == "Called them"

    upstream.script()
    gateway.chat(key)
    eventually(lambda: alerts(gateway)[1:] == [("account_recovered", capped.id)])
    assert api(gateway, f"requests/{story['request_id']}")["served_again_at"]


def test_partial_errors_open_one_incident_within_three_minutes(serve, cli, upstream):
    """The server is real, but its clock moves only when the test moves it: a second a request."""
    (cli.folder / "sitecustomize.py").write_text(STEPPED_CLOCK)
    start, chance = int(time.time() - 3600) // 60 * 60, random.Random(1)
    trouble = start + 75

    def set_clock(now):
        (cli.folder / "clock.new").write_text(str(now))
        (cli.folder / "clock.new").replace(cli.folder / "clock")

    set_clock(start)
    gateway = serve(env={"PYTHONPATH": str(cli.folder)})
    accounts = [gateway.add_account(f"Customer {number}") for number in range(4)]
    eventually(lambda: gateway.chat(accounts[-1][1]).status_code == 200)
    failed = Counter()
    with open_store(load_settings(cli.folder / "tellwhy.toml")) as store:

        def judged_minute():
            with store.read() as db:
                return read_judged_minute(db)

        for now in range(start, trouble + 180):
            set_clock(now)
            fails = now >= trouble and chance.random() < 0.35
            upstream.script(Reply.error(529, "Overloaded") if fails else Reply.completion())
            account, key = chance.choice(accounts)
            response = gateway.chat(key)
            assert response.status_code == (503 if fails else 200)
            failed[account.id] += fails and now < start + 240
            if now % 60 == 59:
                wait_until_stored(gateway, response)
            if now % 60 == 10:
                eventually(lambda now=now: judged_minute() == now - 10)

    (opened,) = [one for one in api(gateway, "events")["events"] if "incident" in one["event"]]
    told = {"kind": "errors", "connection": "main", "model": CHAT["model"], "reason": "overloaded"}
    assert opened["event"] == "incident_opened"
    assert told.items() <= opened["properties"].items()
    (listed,), (replayed,) = cli.json("incidents"), cli.json("incidents", "replay")
    assert listed["id"] == replayed["id"] == opened["properties"]["incident_id"]
    assert (listed["requests"], listed["resolved_at"]) == (failed.total(), None)
    assert states(gateway) == {"main": "failing"}

    acknowledged = cli("incidents", "ack", listed["id"], "--note", "Ana is [b]on it").stdout
    assert ("Ana is [b]on it" in acknowledged, "overloaded" in acknowledged) == (True, True)
    report = cli.json("incidents", "show", listed["id"])
    assert {one["account_id"]: one["requests"] for one in report["harmed"]} == failed
    assert report["acknowledged"]["note"] == "Ana is [b]on it"
    assert "Customer 0" in cli("incidents", "show", listed["id"]).stdout
    unknown = cli("incidents", "show", "inc_000000000000")
    assert (unknown.returncode, "No incident has the id" in unknown.stderr) == (2, True)
