import json

from tellwhy.testing import Reply
from tests.support.gateway import SECRET, SHARED_KEY, config, connection
from tests.support.processes import free_port


def examine(cli, toml, **env):
    (cli.folder / "tellwhy.toml").write_text(toml)
    result = cli("doctor", "--json", env={"UPSTREAM_KEY": SHARED_KEY, **env})
    return result.returncode, {check["name"]: check for check in json.loads(result.stdout)}


def test_a_sound_set_up_passes_without_a_prompt_being_sent(cli, upstream):
    sink = '[[analytics.sinks]]\ntype = "jsonl"\nname = "file"\npath = "events.jsonl"'

    code, checks = examine(cli, config(connection("main", upstream.url), rest=sink))

    assert code == 0
    assert {name: check["state"] for name, check in checks.items()} == {
        "config": "ok",
        "store": "ok",
        "accounts": "warning",
        "connection main": "ok",
        "sink file": "ok",
    }
    assert [request.body for request in upstream.requests] == [b"", b"{}"]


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
