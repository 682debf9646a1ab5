"""Events reach their consumers."""

import json
import signal
from contextlib import ExitStack

import jsonschema
import pytest
from standardwebhooks import Webhook

from tellwhy.testing import Reply, ScriptedUpstream
from tests.support.gateway import config, connection
from tests.support.processes import eventually

SECRET = "whsec_" + "QUJD" * 8
SECRETS = {"webhook": 'secret_env = "HOOK"', "posthog": 'secret_env = "POSTHOG"', "slack": ""}


@pytest.fixture
def capped(serve, cli, upstream):
    """Starts a gateway with a consumer for each `name=(type, reply)`, and hits a cap once."""
    cli.env |= {"HOOK": SECRET, "POSTHOG": "phc_project_token_0001"}
    with ExitStack() as stack:

        def start(more="", account=None, **sinks):
            consumers = {name: stack.enter_context(ScriptedUpstream()) for name in sinks}
            for name, (kind, reply) in sinks.items():
                consumers[name].script(reply)
                url = consumers[name].url.removesuffix("/v1")
                keys = f'name = "{name}"\ntype = "{kind}"\nurl = "{url}"\n{SECRETS[kind]}'
                more += f"\n[[analytics.sinks]]\n{keys}"
            gateway = serve(config(connection("main", upstream.url), rest=more))
            upstream.script(Reply.capped_key())
            gateway.account, gateway.key = gateway.add_account(
                account, upstream_key="fake-own-key-02", limit_usd=5
            )
            assert gateway.chat(gateway.key).status_code == 402
            return gateway, *consumers.values()

        yield start


def status(cli):
    return {sink["name"]: sink for sink in cli.json("sinks")}


def test_an_event_outlives_kill_9_and_arrives_signed(capped, serve, cli):
    gateway, consumer = capped(hook=("webhook", Reply(503, "", {"retry-after": "3000"})))
    eventually(lambda: status(cli)["hook"]["state"] == "failing")
    gateway.stop(signal.SIGKILL)
    consumer.script(Reply(204))
    serve()
    eventually(lambda: status(cli)["hook"]["backlog"] == 0)

    refused, *_, accepted = consumer.requests
    event = Webhook(SECRET).verify(accepted.body, accepted.headers)
    assert event["id"] == refused.headers["webhook-id"] == accepted.headers["webhook-id"]
    jsonschema.validate(event, cli.json("events", "schema", event["event"]))

    assert cli("sinks", "replay", "hook", "--since", "1h").returncode == 0
    assert cli("sinks", "test").returncode == 0
    replayed, test = (request.json() for request in consumer.requests[-2:])
    assert (replayed, test["event"]) == (event, "sink_test")


def test_bad_sinks_lose_nothing_and_hold_up_no_other(capped, cli):
    file = '[[analytics.sinks]]\nname = "file"\ntype = "jsonl"\npath = "events.jsonl"'
    _, silent, gone, moved = capped(
        file,
        silent=("webhook", Reply.silent()),
        gone=("webhook", Reply(410)),
        moved=("webhook", Reply(307, "", {"location": "/elsewhere"})),
    )
    eventually(
        lambda: status(cli)["gone"]["state"] == "stopped" and silent.requests and moved.requests
    )
    eventually(lambda: status(cli)["file"]["backlog"] == 0)
    assert json.loads((cli.folder / "events.jsonl").read_text())["properties"]["limit_usd"] == 5
    assert [status(cli)[name]["backlog"] for name in ("silent", "gone", "moved")] == [1, 1, 1]
    assert ({request.path for request in moved.requests}, len(gone.requests)) == ({"/"}, 1)

    gone.script(Reply(200))
    assert cli("sinks", "resume", "gone").returncode == 0
    eventually(lambda: status(cli)["gone"]["backlog"] == 0)


def test_the_real_posthog_client_delivers(capped, cli):
    def accept(request):
        return Reply.json(
            200, {"results": {one["uuid"]: {"result": "ok"} for one in request.json()["batch"]}}
        )

    gateway, posthog = capped(hog=("posthog", accept))
    eventually(lambda: posthog.requests and status(cli)["hog"]["backlog"] == 0)
    (request,) = posthog.requests
    (event,) = request.json()["batch"]
    assert (request.path, request.key) == ("/i/v1/analytics/events", "phc_project_token_0001")
    assert (event["distinct_id"], event["options"]["process_person_profile"]) == (
        gateway.account.id,
        False,
    )
    assert event["uuid"] == json.loads(cli("events", "--json").stdout)["id"]


def test_slack_hears_once_of_the_dark_and_once_of_the_recovery(capped, upstream):
    alerts = '[alerts]\ndark_after = "0"\nrecovered_after = "0"'
    gateway, slack = capped(alerts, "<!channel> & Co", chat=("slack", Reply(200, "ok")))
    eventually(lambda: slack.requests)
    gateway.chat(gateway.key)
    upstream.script()
    gateway.chat(gateway.key)
    eventually(lambda: len(slack.requests) > 1, 90)
    dark, recovered = (request.json()["text"] for request in slack.requests)
    assert gateway.account.id in dark
    assert gateway.account.id in recovered
    assert "<!channel>" not in dark + recovered


def test_a_sink_elsewhere_needs_tls(cli):
    sink = '[[analytics.sinks]]\ntype = "slack"\nurl = "http://chat.example/hook"'
    (cli.folder / "tellwhy.toml").write_text(sink)
    refused = cli("sinks")
    assert (refused.returncode, "needs https://" in refused.stderr) == (2, True)
