import asyncio

import pytest

from tellwhy import Failure, Kind
from tellwhy.testing import Reply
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
