import asyncio
import json
import socket
from urllib.parse import urlsplit

import psutil
import pytest

from tellwhy import Failure, Kind
from tellwhy.testing import Reply, ScriptedUpstream
from tellwhy_services.worker import AsyncClient, Client, with_warning

KEY = "fake-worker-key-0001"


@pytest.fixture(params=["sync", "async"])
def ask(request, upstream, tmp_path):
    """Gives the text. `ask.waits` lists the pauses between attempts."""
    settings = (upstream.url, KEY, "test-model", tmp_path)

    async def note(seconds):
        ask.waits.append(seconds)

    async def ask_async(stream):
        async with AsyncClient(*settings, sleep=note) as client:
            return (
                [part async for part in client.chat_stream("Hi")]
                if stream
                else [await client.chat("Hi")]
            )

    def ask(stream=False):
        if request.param == "async":
            return "".join(part.text for part in asyncio.run(ask_async(stream)))
        with Client(*settings, sleep=ask.waits.append) as client:
            return "".join(
                part.text for part in (client.chat_stream("Hi") if stream else [client.chat("Hi")])
            )

    ask.waits = []
    return ask


@pytest.mark.parametrize(
    ("reply", "kind", "attempts"),
    [
        (Reply.capped_key(), Kind.QUOTA_EXHAUSTED, 1),
        (Reply.dead_key(), Kind.AUTH_INVALID, 1),
        (Reply.context_too_long(), Kind.UNRECOVERABLE, 1),
        (Reply.throttled(121), Kind.RATE_LIMIT, 1),
        (Reply.error(503, "Down", {"x-should-retry": "false"}), Kind.TRANSIENT, 1),
        (Reply.overloaded(), Kind.TRANSIENT, 3),
        (Reply(None, ending="cut"), Kind.TRANSIENT, 3),
        (Reply(200, ""), Kind.TRANSIENT, 3),
        (Reply.completion(""), Kind.TRANSIENT, 3),
    ],
)
def test_only_what_can_pass_is_retried_and_one_error_is_logged(
    ask, upstream, recorded, reply, kind, attempts
):
    upstream.script(
        Reply(
            reply.status,
            str(reply.body).replace('"completion_tokens": 3', '"x": 0'),
            reply.headers,
            reply.ending,
        )
    )
    with pytest.raises(Failure) as raised:
        ask()
    assert (raised.value.kind, len(upstream.requests)) == (kind, attempts)
    assert [line["level"] for line in recorded.logs] == ["WARNING"] * (attempts - 1) + ["ERROR"]
    assert (recorded.logs[-1]["message"], "exception" in recorded.logs[-1]) == (
        str(raised.value),
        False,
    )
    recorded.assert_no_secrets(KEY)


def test_it_waits_as_told_or_else_a_minute_and_backs_off_otherwise(ask, upstream):
    upstream.script(
        Reply.throttled(7),
        Reply(429),
        Reply.completion(),
        Reply(500),
        Reply(500),
        Reply.completion(),
    )
    assert ask() == ask() == "Hello there."
    told, untold, first, second = ask.waits
    assert (told, untold) == (7, 60)
    assert 0 < first < second < 2


@pytest.mark.parametrize("end", [[], [f"data: {Reply.overloaded().body}\n\n"], ["data: {"]])
def test_a_broken_stream_raises_and_is_not_repeated(ask, upstream, tmp_path, end):
    upstream.script(Reply.stream(Reply.chunk("Hel"), *end))
    for count in (1, 2, 3):
        assert with_warning(home=tmp_path) == ""
        with pytest.raises(Failure):
            ask(stream=True)
        assert len(upstream.requests) == count
    assert with_warning("Welcome", home=tmp_path).startswith("Welcome\n\ntellwhy: calls to")
    upstream.script()
    assert (ask(stream=True), with_warning(home=tmp_path)) == ("Hello there.", "")


def test_a_silent_call_is_kept_alive_by_tcp(ask, upstream):
    kept = []

    def look(_):
        port = urlsplit(upstream.url).port
        for one in psutil.Process().net_connections("tcp"):
            if one.raddr and one.raddr.port == port:
                with socket.fromfd(one.fd, one.family, one.type) as ours:
                    kept.append(bool(ours.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)))
        return Reply.completion()

    upstream.script(look)
    assert (ask(), kept) == ("Hello there.", [True])


def test_a_providers_error_that_uses_one_of_our_codes_is_diagnosed_and_scrubbed(cli, upstream):
    other = "sk-" + "a1B2c3D4" * 6
    said = f"Insufficient credits for {KEY} and {other} of ann@customer.example"
    upstream.script(Reply.json(402, {"error": {"code": "bad_request", "message": said}}))
    env = {"TELLWHY_BASE_URL": upstream.url, "TELLWHY_API_KEY": KEY, "TELLWHY_MODEL": "m"}
    asked = cli("worker", "ask", "Hi", "--json", env=env)
    error = json.loads(asked.stdout)["error"]
    assert (asked.returncode, error["code"]) == (1, None)
    assert error["message"].startswith("Upstream quota exhausted (status 402): Insufficient")
    assert not any(one in asked.stdout + asked.stderr for one in (KEY, other, "ann@"))


@pytest.mark.parametrize("status", [303, 307, 308])
def test_a_redirect_is_followed_only_within_the_server(ask, upstream, status):
    upstream.script(Reply(status, "", {"location": "/later"}), Reply.completion("Hi."))
    assert (ask(), ask.waits, upstream.requests[-1].key) == ("Hi.", [], KEY)

    with ScriptedUpstream() as other:
        for location in (other.url, "/again"):
            upstream.script(Reply(status, "", {"location": location}))
            with pytest.raises(Failure, match=str(status)):
                ask()
        assert other.requests == []


@pytest.mark.parametrize("filler", [": working\n\n", 'data: {"type": "ping"}\n\n', "\n"])
def test_keep_alives_do_not_put_off_the_timeout(upstream, tmp_path, filler):
    upstream.script(Reply(200, [filler, 0.02] * 10_000, {"content-type": "text/event-stream"}))
    client = Client(upstream.url, KEY, "test-model", tmp_path, timeout=0.2, sleep=lambda _: None)
    with client, pytest.raises(Failure, match="ETIMEDOUT"):
        list(client.chat_stream("Hi"))
    assert [one.headers["x-stainless-retry-count"] for one in upstream.requests] == ["0", "1", "2"]
