"""Never a false all-clear: who is dark, through a real server and its real clients."""

import contextlib
import json
import time
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest

from tellwhy.testing import Reply, ScriptedUpstream
from tellwhy_services.settings import load_settings
from tellwhy_services.store import open_store
from tests.support.gateway import CHAT, add_account, config, connection
from tests.support.processes import eventually

OWN_KEY = "fake-own-upstream-key-0002"
ALERTS = '[alerts]\ndark_after = "1s"\nrecovered_after = "{}"'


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
    gateway = serve(config(connections, rest=ALERTS.format("0")))
    capped, key = gateway.add_account("Capped", upstream_key=OWN_KEY)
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

    upstream.script()
    gateway.chat(key)
    eventually(lambda: alerts(gateway)[1:] == [("account_recovered", capped.id)])
    assert api(gateway, f"requests/{story['request_id']}")["served_again_at"]


def test_an_upstream_that_never_answers_goes_dark_with_its_callers(serve, cli, upstream, spare):
    connections = connection("main", upstream.url) + connection("spare", spare.url)
    gateway = serve(config(connections, rest=ALERTS.format("0")))
    (patient, key), (other, other_key) = gateway.add_account(), gateway.add_account()
    upstream.script(Reply.silent())

    def give_up(key):
        headers, url = {"authorization": f"Bearer {key}"}, f"{gateway.url}/v1/chat/completions"
        with httpx2.Client(trust_env=False) as http, contextlib.suppress(httpx2.ReadTimeout):
            http.post(url, json=CHAT, headers=headers, timeout=6.5)

    with ThreadPoolExecutor() as pool:
        list(pool.map(give_up, [key, key, other_key]))

    wanted = {("connection_dark", "main"), ("account_dark", patient.id), ("account_dark", other.id)}
    eventually(lambda: set(alerts(gateway)) == wanted)
    assert {one["code"] for one in api(gateway, "dark")} == {"upstream_unavailable"}
    overview = api(gateway, "overview")
    assert (overview["cancelled"], sum(period["ok"] for period in overview["periods"])) == (3, 0)
    assert "not answering" in cli("connections").stdout
    assert "not answering" in page(gateway, "connections")
    assert 'tellwhy_connection_up{connection="main"} 0.0' in page(gateway, "metrics")

    assert (gateway.chat(key).status_code, len(spare.requests)) == (200, 1)
    eventually(lambda: ("account_recovered", patient.id) in alerts(gateway))
    assert [one["account_id"] for one in api(gateway, "dark")] == [other.id]
    assert cli.json("connections", "reset", "main")["state"] == "no_success"


def test_refusals_strays_and_relapses(serve, cli, upstream, spare):
    connections = connection("main", upstream.url, 'models = ["test-*"]')
    connections += connection("backup", spare.url, 'models = ["rare-*"]')
    gateway = serve(config(connections, rest=ALERTS.format("5s")))
    (rotated, old_key), (lost, lost_key), (shaky, shaky_key), (_, key) = [
        gateway.add_account(**values) for values in ({}, {}, {"upstream_key": OWN_KEY}, {})
    ]

    spare.script(Reply.error(500, "Oops"))
    assert gateway.chat(key, model="rare-model").status_code == 503
    upstream.script(Reply.capped_key(), key=OWN_KEY)
    assert gateway.chat(shaky_key).status_code == 402
    cli.json("accounts", "rotate", rotated.id)
    eventually(lambda: gateway.chat(old_key).status_code == 401)
    for _ in range(3):
        headers = {"authorization": f"Bearer {lost_key}"}
        gateway.http.post(f"{gateway.url}/v1/audio/speech", headers=headers)
    dark = {("account_dark", account.id) for account in (rotated, lost, shaky)}
    eventually(lambda: set(alerts(gateway)) == dark)
    codes = {one["account_id"]: one["code"] for one in api(gateway, "dark")}
    assert (codes[rotated.id], codes[lost.id]) == ("key_invalid", "bad_request")

    # A success, a relapse, and then for good.
    upstream.script(Reply.completion(), Reply.capped_key(), Reply.completion(), key=OWN_KEY)
    assert gateway.chat(shaky_key).status_code == 200
    time.sleep(2.5)
    assert gateway.chat(shaky_key).status_code == 402
    well_from = time.time()
    assert gateway.chat(shaky_key).status_code == 200
    eventually(lambda: ("account_recovered", shaky.id) in alerts(gateway))
    assert time.time() >= well_from + 5

    assert states(gateway)["backup"] == "untried"
    assert "untried since" in cli("connections").stdout
    spare.script(Reply.error(500, "Oops"), Reply.error(500, "Oops"), Reply.completion())
    blip = [gateway.chat(key, model="rare-model").status_code for _ in range(3)]
    assert blip == [503, 503, 200]
    eventually(lambda: states(gateway)["backup"] == "ok")
    assert ("connection_dark", "backup") not in alerts(gateway)
