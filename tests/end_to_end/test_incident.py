"""The main job, through real processes."""

import json
import subprocess
import sys

import httpx2
import openai
import pytest

from tellwhy import Code, Failure
from tellwhy._errors.failure import render_sentence
from tellwhy.testing import Reply
from tellwhy_services.worker import Client
from tests.support.gateway import CHAT, keep_for_audit
from tests.support.processes import eventually

OWN_KEY = "fake-own-upstream-key-0002"


def test_a_capped_key_tells_one_story_everywhere(serve, cli, upstream):
    gateway = serve(audited=True)
    own = ("--limit-usd", 30, "--connection", "main", "--upstream-key-env", "OWN")
    account = cli.json("accounts", "add", "Zebedee Ltd", *own, env={"OWN": OWN_KEY})
    worker = gateway.worker_env(account["key"]) | {
        "OTEL_EXPORTER_OTLP_ENDPOINT": gateway.inspector_url
    }
    upstream.script(Reply.capped_key())

    asked = cli("worker", "ask", "Hi", "--json", env=worker)

    keep_for_audit("worker.log", asked.stderr)
    error = json.loads(asked.stdout)["error"]
    parts = [error[name] for name in ("message", "action", "url", "request_id")]
    sentence, request_id = render_sentence(*parts), error["request_id"]
    assert (asked.returncode, error["code"], len(upstream.requests)) == (
        1,
        "allowance_exhausted",
        1,
    )
    assert "$30" in sentence
    assert not any(word in asked.stdout + asked.stderr for word in ("exceeded", "provider.example"))
    (logged,) = map(json.loads, asked.stderr.splitlines())
    (served,) = gateway.log(request_id)
    assert (logged["level"], logged["message"]) == ("ERROR", sentence)
    assert (served["level"], served["message"]) == ("WARNING", sentence)

    warning = cli("health", env=worker)
    hook = json.loads(cli("hook", "session-start", env=worker).stdout)
    assert warning.returncode == 1
    for shown in (
        warning.stdout,
        hook["systemMessage"],
        hook["hookSpecificOutput"]["additionalContext"],
    ):
        assert all(part in shown for part in parts)

    story = eventually(lambda: len((found := gateway.explain(sentence))["spans"]) == 4 and found)
    assert (story["cause"], story["status"], story["account_id"]) == ("quota", 402, account["id"])
    assert "Key limit exceeded" in story["detail"]
    assert [span["depth"] for span in story["spans"]] == [0, 1, 2, 3]
    for span in story["spans"]:
        assert span["trace_id"] == story["trace_id"]
        assert span["attributes"]["tellwhy.request_id"] == request_id
        assert span["attributes"]["tellwhy.error.code"] == "allowance_exhausted"
    assert "raise its key's limit" in cli("explain", request_id[:8].upper()).stdout

    (line,) = cli("events", "--json").stdout.splitlines()
    event = json.loads(line)
    assert (event["event"], event["request_id"]) == ("pro_inference_cap_exhausted", request_id)
    assert event["properties"] == {"limit_usd": 30, "trialing": False}
    assert not any(private in line for private in ("Zebedee", OWN_KEY, account["key"]))
    assert [dark["account_id"] for dark in cli.json("dark", "--for", "0")] == [account["id"]]
    assert [failure["request_id"] for failure in cli.json("failures")] == [request_id]

    upstream.script()
    assert cli("worker", "ask", "--stream", "Hi", env=worker).stdout == "Hello there.\n"
    assert cli("health", env=worker).returncode == 0
    eventually(lambda: cli.json("dark", "--for", "0") == [])


def test_each_code_gets_its_number_of_attempts(serve, upstream, tmp_path):
    gateway = serve(audited=True)
    own = gateway.add_account(upstream_key=OWN_KEY)[1]
    unpaid = gateway.add_account(status="past_due")[1]
    cases = [
        (Code.ALLOWANCE_EXHAUSTED, own, Reply.capped_key(), 1, 1),
        (Code.KEY_INVALID, "tw_not_a_key_of_ours", None, 1, 0),
        (Code.SUBSCRIPTION_INACTIVE, unpaid, None, 1, 0),
        (Code.RATE_LIMITED, own, Reply.throttled(1), 3, 3),
        (Code.UPSTREAM_UNAVAILABLE, own, Reply.error(502, "Bad gateway"), 3, 3),
        (Code.UPSTREAM_UNAVAILABLE, own, Reply.dead_key(), 1, 1),
        (Code.BAD_REQUEST, own, Reply.context_too_long(), 1, 1),
    ]
    for code, key, reply, attempts, upstream_calls in cases:
        upstream.script(*filter(None, [reply]))
        upstream.requests.clear()
        waits, responses, url = [], [], f"{gateway.url}/v1"
        with pytest.raises(Failure) as ours:
            Client(url, key, "test-model", tmp_path, sleep=waits.append).chat("Hi")
        http = httpx2.Client(trust_env=False, event_hooks={"response": [responses.append]})
        with pytest.raises(openai.APIStatusError) as theirs:
            openai.OpenAI(base_url=url, api_key=key, http_client=http).chat.completions.create(
                **CHAT
            )

        assert (ours.value.code, theirs.value.code, theirs.value.status_code) == (
            code,
            code,
            code.status,
        )
        assert (len(waits) + 1, len(responses)) == (attempts, attempts)
        assert len(upstream.requests) == 2 * upstream_calls
        headers = responses[-1].headers
        assert headers["x-should-retry"] == json.dumps(attempts > 1)
        assert headers["cache-control"] == "private, no-store"
        assert headers.get("retry-after") == ("1" if code is Code.RATE_LIMITED else None)
        sentence = ours.value.sentence.replace(ours.value.request_id, headers["x-request-id"])
        assert sentence in str(theirs.value)
        if attempts > 1:
            assert len(gateway.explain(headers["x-request-id"])["attempts"]) == attempts


def test_connections_says_what_to_check_until_it_is_reset(serve, cli, upstream):
    gateway = serve(audited=True)
    key, other = (gateway.add_account()[1] for _ in range(2))
    upstream.script(Reply.dead_key(), Reply.dead_key(), Reply.completion())
    assert [gateway.chat(one).status_code for one in (key, other, key)] == [503] * 3

    (main,) = eventually(lambda: [one for one in cli.json("connections") if one["cooldown_until"]])
    assert (main["last_error_type"], main["backoff_level"]) == ("credential", 1)
    assert "api_key_env" in cli("connections").stdout
    assert cli("connections", "reset", "main").returncode == 0
    eventually(lambda: gateway.chat(key).status_code == 200)


def test_the_demo_agrees_with_itself_and_leaves_nothing(cli):
    temporary = cli.folder / "tmp"
    temporary.mkdir()
    played = cli("demo", env={"TMPDIR": str(temporary)})
    assert (played.returncode, played.stderr) == (0, "")
    assert "ECONNREFUSED" in played.stdout
    assert set(cli.folder.rglob("*")) == {temporary, cli.home}


def test_the_demo_fails_if_a_surface_disagrees(cli):
    cut_short = "from tellwhy_services.worker import warning\nwarning._MAX_PART_LENGTH = 20"
    (cli.folder / "sitecustomize.py").write_text(cut_short)
    played = cli("demo", env={"PYTHONPATH": str(cli.folder)})
    assert (played.returncode, "not true that the warning" in played.stdout) == (1, True)


@pytest.mark.parametrize("arguments", [["--help"], ["health"], ["hook", "session-start"]])
def test_short_commands_load_nothing_heavy(cli, arguments):
    command = [sys.executable, "-X", "importtime", "-m", "tellwhy_services", *arguments]
    imports = subprocess.run(
        command, env=cli.env, capture_output=True, text=True, check=True
    ).stderr
    loaded = {line.rpartition("|")[2].strip().partition(".")[0] for line in imports.splitlines()}
    assert "click" in loaded
    assert not loaded & {
        "opentelemetry",
        "sqlalchemy",
        "starlette",
        "pydantic",
        "loguru",
        "aiohttp",
    }
