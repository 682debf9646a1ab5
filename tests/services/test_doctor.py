import json

import pytest

from tellwhy.testing import Reply
from tellwhy_services.doctor.connections import check_connections
from tellwhy_services.doctor.setup import check_store
from tellwhy_services.settings import Settings
from tellwhy_services.store import open_store
from tellwhy_services.store.accounts import Accounts
from tests.support.gateway import SECRET, SHARED_KEY, config, connection
from tests.support.processes import free_port

MISSING = Reply.error(400, "'messages' is required")
NOT_FOUND = Reply.json(404, {"detail": "Not Found"})
LISTING = Reply.json(200, {"object": "list", "data": [{"id": "small"}]})
UNKNOWN_KEY = Reply.error(401, "Invalid API Key")
UNKNOWN_TO_LITELLM = Reply.json(
    401, {"error": {"message": "Authentication Error", "type": "token_not_found_in_db"}}
)
ROUTES = ("chat/completions", "embeddings", "responses", "messages")


def examine(cli, toml, **env):
    (cli.folder / "tellwhy.toml").write_text(toml)
    result = cli("doctor", "--json", env={"UPSTREAM_KEY": SHARED_KEY, **env})
    return result.returncode, {check["name"]: check for check in json.loads(result.stdout)}


@pytest.fixture
def probe(upstream, monkeypatch):
    """Checks a connection to a server that answers each path with its reply."""
    monkeypatch.setenv("UPSTREAM_KEY", SHARED_KEY)

    def probe(replies, otherwise=NOT_FOUND, **keys):
        upstream.script(lambda request: replies.get(request.path.removeprefix("/v1/"), otherwise))
        settings = Settings(connections=[{"name": "main", "base_url": upstream.url, **keys}])
        checks = check_connections(settings)
        return {check.name.removeprefix("connection main").strip(": "): check for check in checks}

    return probe


def test_a_sound_set_up_passes_without_a_prompt_being_sent(cli, upstream):
    sink = '[[analytics.sinks]]\ntype = "jsonl"\nname = "file"\npath = "events.jsonl"'

    code, checks = examine(cli, config(connection("main", upstream.url), rest=sink))

    assert code == 0
    assert {name: check["state"] for name, check in checks.items()} == {
        "config": "ok",
        "store": "ok",
        "accounts": "warning",
        "connection main": "ok",
        "connection main: protocols": "ok",
        "sink file": "ok",
    }
    assert {request.body for request in upstream.requests} == {b"", b"{}"}


def test_an_inspector_alone_needs_no_connection_and_no_account(cli):
    code, checks = examine(cli, '[inspector]\nlisten = "127.0.0.1:0"')
    assert (code, {check["state"] for check in checks.values()}) == (0, {"ok"})


def test_forwarded_keys_that_would_now_buy_the_shared_key_are_counted(upstream, tmp_path):
    main = {"name": "main", "base_url": upstream.url}
    settings = Settings(data_dir=tmp_path, connections=[main])
    with open_store(settings) as store:
        accounts = Accounts(store, settings)
        made = [accounts.add_forwarded(digit * 64) for digit in "123"]
        accounts.change(made[0].id, name="Ann")

    def faults(settings):
        return [check.found for check in check_store(settings) if check.state == "fault"]

    assert [found[-3:] for found in faults(settings)] == [": 2"]
    assert faults(Settings(data_dir=tmp_path, connections=[main | {"forward_keys": True}])) == []


def test_protocols_are_told_from_how_an_empty_request_is_refused(probe):
    replies = {
        "models": LISTING,
        "chat/completions": Reply.error(404, "model '' not found"),
        "messages": Reply.error(500, "'messages' is required"),
        "embeddings": Reply.error(501, "This server does not support embeddings."),
    }

    unsaid = probe(replies)["protocols"]

    assert unsaid.state == "warning"
    assert unsaid.found == "it speaks chat, messages; it does not speak embeddings, responses"
    assert 'protocols = ["chat", "messages"]' in unsaid.what_to_do
    assert probe(replies, protocols=["chat", "messages"])["protocols"].state == "ok"
    assert probe(replies, protocols=["chat", "responses"])["protocols"].state == "fault"


def test_what_every_path_gets_alike_shows_no_protocol(probe):
    busy = probe({"models": LISTING, "chat/completions": MISSING}, Reply.error(400, "No route"))
    assert busy["protocols"].found == (
        "it speaks chat; it does not say if it speaks embeddings, messages, responses"
    )
    for reply in (Reply(200, "<html>Welcome</html>"), Reply.error(400, "No"), Reply.overloaded()):
        assert [check.state for check in probe({}, reply).values()] == ["fault"]


def test_probes_carry_the_connections_key_and_headers_as_requests_would(probe, upstream):
    keys = {"auth": "x-api-key", "headers": {"x-title": "Acme"}, "protocols": ["messages"]}

    checks = probe({"messages": MISSING}, api_key_env="UPSTREAM_KEY", **keys)

    assert [check.state for check in checks.values()] == ["ok", "ok"]
    for request in upstream.requests:
        assert (request.headers["x-api-key"], request.headers["x-title"]) == (SHARED_KEY, "Acme")
        assert "authorization" not in request.headers


@pytest.mark.parametrize(
    ("reply", "router", "states"),
    [
        (UNKNOWN_TO_LITELLM, True, {"forwarded keys": "ok"}),
        (UNKNOWN_TO_LITELLM, False, {"forwarded keys": "ok", "router": "fault"}),
        (UNKNOWN_KEY, False, {"forwarded keys": "ok"}),
        (MISSING, True, {"forwarded keys": "fault"}),
        (Reply.overloaded(), True, {"forwarded keys": "warning"}),
    ],
)
def test_a_gateway_behind_us_must_refuse_a_made_up_key(probe, upstream, reply, router, states):
    replies = dict.fromkeys(ROUTES, reply) | {"models": LISTING}

    checks = probe(replies, forward_keys=True, router=router)

    assert {name: one.state for name, one in checks.items()} == {
        "": "ok",
        "protocols": "ok",
    } | states
    assert all(request.key.startswith("sk-tellwhy-doctor-") for request in upstream.requests)


def test_each_fault_is_named_with_what_to_do(cli, upstream):
    def answer(request):
        if request.path.startswith("/wrong-path"):
            return Reply(404, "Not Found")
        if request.path.endswith("/models"):
            return Reply.json(200, {"data": []})
        return Reply.error(401, f"Incorrect API key provided: {request.key}")

    upstream.script(answer)
    closed = f"http://127.0.0.1:{free_port()}"
    connections = (
        connection("port", f"{closed}/v1")
        + connection("key", upstream.url)
        + connection("path", upstream.url.replace("/v1", "/wrong-path"))
        + connection("unset", upstream.url).replace("UPSTREAM_KEY", "UNSET_KEY")
    )
    sink = f'[[analytics.sinks]]\ntype = "slack"\nname = "chat"\nurl = "{closed}/hook"'
    (cli.folder / "taken").touch()

    code, checks = examine(cli, config(connections, top='data_dir = "taken"', rest=sink))

    assert code == 1
    for name, told in {
        "store": "Choose another folder",
        "connection port": "Check the port",
        "connection key": "api_key_env",
        "connection path": "ending in /v1",
        "connection unset": "export UNSET_KEY",
        "sink chat": "ECONNREFUSED",
    }.items():
        assert checks[name]["state"] == "fault"
        assert told in str(checks[name])
    assert SHARED_KEY not in str(checks)


def test_an_upstream_key_that_cannot_be_decrypted_is_found(cli, upstream):
    toml = config(connection("main", upstream.url))
    (cli.folder / "tellwhy.toml").write_text(toml)
    env = {"TELLWHY_SECRET_KEY": SECRET, "THEIRS": "fake-own-upstream-key-0002"}
    own_key = ("--connection", "main", "--upstream-key-env", "THEIRS")
    account = cli.json("accounts", "add", "A", *own_key, env=env)

    code, checks = examine(cli, toml, TELLWHY_SECRET_KEY="fake-other-secret")

    assert code == 1
    assert account["id"] in checks["accounts"]["found"]
    assert "Restore that secret" in checks["accounts"]["found"]
