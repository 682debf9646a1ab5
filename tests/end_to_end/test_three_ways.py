"""One provider's answer gets one verdict: through our gateway, our library, or stock spans."""

import json
import secrets
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
from sqlalchemy import select

from tellwhy.testing import Reply, ScriptedUpstream
from tellwhy_services.settings import load_settings
from tellwhy_services.store import open_store, schema
from tellwhy_services.store.requests import read_requests
from tests.support.gateway import SECRET, SHARED_KEY, Served, add_account, connection
from tests.support.processes import Cli, free_port

PROGRAM = Path(__file__).parent / "programs" / "assistant.py"
WAYS = ("gateway", "library", "spans")


class Case(NamedTuple):
    """`verdict` is the code, the reason, whose fault it is, and whether it lasts."""

    reply: Reply | None
    verdict: tuple
    own_key: bool = False
    stream: bool = False
    api: str = "chat"


def error(status, message, code=None):
    return Reply.json(status, {"error": {"message": message, "type": code, "code": code}})


def after_a_word(reply):
    return Reply.stream(Reply.chunk("Hello"), f"data: {reply.body}\n\n")


def ours(reason):
    return "upstream_unavailable", reason, "operator", True


def theirs(reason):
    return "upstream_unavailable", reason, "upstream", False


def callers(reason):
    return "bad_request", reason, "customer", False


SERVED = (None, None, None, False)
CAPPED = ("allowance_exhausted", "key_cap", "customer", True)
NO_QUOTA = error(
    429,
    "You exceeded your current quota, please check your plan and billing details. For more "
    "information on this error, read the docs: "
    "https://platform.openai.com/docs/guides/error-codes/api-errors.",
    "insufficient_quota",
)
RETIRED = error(
    404, "The model `old` does not exist or you do not have access to it.", "model_not_found"
)
TOO_MANY = error(400, "The maximum tokens asked for exceeds the model limit of 2048")
CASES = {
    "served": Case(Reply.completion(), SERVED),
    "served-stream": Case(Reply.streamed_completion(), SERVED, stream=True),
    "no-quota": Case(NO_QUOTA, ours("no_balance")),
    "no-quota-responses": Case(NO_QUOTA, ours("no_balance"), api="responses"),
    "no-quota-in-a-stream": Case(after_a_word(NO_QUOTA), ours("no_balance"), stream=True),
    "no-credit": Case(Reply.no_credit(), ours("no_balance")),
    "capped-shared-key": Case(Reply.capped_key(), ours("key_cap")),
    "capped-own-key": Case(Reply.capped_key(), CAPPED, own_key=True),
    "capped-in-a-stream": Case(after_a_word(Reply.capped_key()), CAPPED, True, stream=True),
    "dead-key": Case(Reply.dead_key(), ours("bad_key")),
    "dead-own-key": Case(Reply.dead_key(), ours("bad_key"), own_key=True),
    "throttled": Case(Reply.throttled(7), ("rate_limited", "throttled", "upstream", False)),
    "busy": Case(Reply.overloaded(), theirs("overloaded")),
    "full-disk": Case(error(500, "Disk quota exceeded"), theirs("server_error"), own_key=True),
    "proxy-page": Case(Reply(502, "<html>Bad Gateway</html>"), theirs("server_error")),
    "refused": Case(None, theirs("unreachable")),
    "bare-404": Case(Reply(404), ours("wrong_path")),
    "retired": Case(RETIRED, callers("unknown_model")),
    "too-long": Case(Reply.context_too_long(), callers("context_too_long")),
    "too-many": Case(TOO_MANY, callers("invalid_parameter")),
    "too-many-in-a-stream": Case(after_a_word(TOO_MANY), callers("invalid_parameter"), stream=True),
}


def through_the_gateway(served, store, settings, name, case):
    own = {"upstream_key": secrets.token_hex(16), "connection": name} if case.own_key else {}
    _, key = add_account(settings, store, **own)
    if case.api == "responses":
        asked, headers = {"model": name, "input": "Say hello."}, {"authorization": f"Bearer {key}"}
        served.http.post(f"{served.url}/v1/responses", json=asked, headers=headers)
    else:
        served.chat(key, model=name, stream=case.stream)


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    """By way and case. Each case has its own connection, so that none cools another's."""
    cli = Cli(tmp_path_factory.mktemp("ways"))
    cli.env |= {"UPSTREAM_KEY": SHARED_KEY, "TELLWHY_SECRET_KEY": SECRET}
    with ScriptedUpstream() as upstream, pytest.MonkeyPatch.context() as patch:
        patch.setenv("TELLWHY_SECRET_KEY", SECRET)
        upstream.script(lambda request: CASES[request.json()["model"]].reply)
        closed = f"http://127.0.0.1:{free_port()}/v1"
        urls = {name: upstream.url if case.reply else closed for name, case in CASES.items()}
        (cli.folder / "tellwhy.toml").write_text(
            'gateway.listen = "127.0.0.1:0"\ninspector.listen = "127.0.0.1:0"\n'
            + "".join(connection(name, url, f'models = ["{name}"]') for name, url in urls.items())
        )
        settings, served = load_settings(cli.folder / "tellwhy.toml"), Served(cli)
        with open_store(settings) as store:
            try:
                for name, case in CASES.items():
                    through_the_gateway(served, store, settings, name, case)
                calls = [
                    case._asdict() | {"model": name, "url": urls[name], "reply": None}
                    for name, case in CASES.items()
                ]
                env = cli.env | {"OTEL_EXPORTER_OTLP_ENDPOINT": served.inspector_url}
                sent = json.dumps(calls).encode()
                subprocess.run([sys.executable, PROGRAM], input=sent, env=env, check=True)
            finally:
                served.stop()
            with store.read() as db:
                stored = read_requests(db, db.scalars(select(schema.requests.c.id)).all()).values()
    assert len(stored) == len(WAYS) * len(CASES)
    ways = {None: "gateway", "assistant": "library"}
    return {(ways.get(one.service, "spans"), one.model): one for one in stored}


@pytest.mark.parametrize("name", CASES)
def test_each_way_in_gives_the_same_verdict(records, name):
    gateway, library, spans = found = [records[way, name] for way in WAYS]
    assert [(one.code, one.reason, one.fault, one.lasting) for one in found] == [
        CASES[name].verdict
    ] * 3
    for record in (library, spans):
        (call,) = record.calls
        assert (record.cause, record.scope) == (gateway.cause, gateway.scope)
        assert record.should_retry == gateway.should_retry
        assert (call.outcome, call.operation) == (gateway.calls[-1].outcome, "chat")
    if gateway.code:
        assert library.sentence.replace(library.id, gateway.id) == gateway.sentence
