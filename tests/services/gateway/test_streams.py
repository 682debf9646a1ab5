import json
import socket
import threading

import openai
import pytest

from tellwhy.testing import Reply
from tests.support.gateway import CHAT
from tests.support.processes import eventually

TEXT, STOP, DONE = Reply.chunk("Hello"), Reply.chunk("", "stop"), "data: [DONE]\n\n"
ERROR = 'data: {"error": {"message": "Engine seven fell over", "code": 502}}\n\n'
BROKEN = {
    "an error after text": Reply.stream(TEXT, ERROR),
    "an error with its event line": Reply.stream(TEXT, f"event: error\n{ERROR}"),
    "an error split across writes": Reply.stream(TEXT, ERROR[:9], 0.02, ERROR[9:-1], 0.02, "\n"),
    "an error with CRLF": Reply.stream((TEXT + ERROR).replace("\n", "\r\n")),
    "an error with no blank line": Reply.stream(TEXT, ERROR.strip()),
    "half an event": Reply.stream(TEXT, TEXT[:40]),
    "a cut": Reply.stream(TEXT, 0.2, ending="cut"),
    "a cut right behind the text": Reply.stream(TEXT, ending="cut"),
    "a quiet end": Reply.stream(TEXT),
    "a stall": Reply.stream(TEXT, ending="stall"),
    "a stall behind comments": Reply.stream(TEXT, *[": busy\n\n", 0.2] * 200),
    "an event with no end": Reply.stream(TEXT, "data: ", *["x" * 2**20] * 80, ending="stall"),
}


@pytest.mark.parametrize("case", BROKEN)
def test_a_broken_stream_is_a_failure_everywhere(start, upstream, case):
    gateway = start(gateway=f"timeout_s = {1 if 'stall' in case else 60}")
    upstream.script(BROKEN[case])
    texts = []

    with pytest.raises(openai.APIError) as raised:
        for chunk in gateway.sdk().chat.completions.create(**CHAT, stream=True):
            texts.append(chunk.choices[0].delta.content)

    record, spans, (line,) = gateway.story()
    assert texts == ["Hello"]
    assert raised.value.code == record.code == "upstream_unavailable"
    assert str(raised.value) == record.sentence == line.message
    assert "seven" not in str(raised.value.body)
    assert (record.status, line.level) == (200, "ERROR")
    assert [span.status for span in spans.values()] == ["error", "error"]
    assert spans["server"].attributes["tellwhy.error.code"] == "upstream_unavailable"
    assert gateway.troubles()[0].last_error_source == "stream"
    assert len(upstream.requests) == 1


@pytest.mark.parametrize(
    "pieces",
    [
        (": warming up\n\n", TEXT[:20], 0.02, TEXT[20:], STOP, DONE),
        ((TEXT + STOP + DONE).replace("\n", "\r\n"),),
        (TEXT, STOP),
        (TEXT, DONE),
        (Reply.chunk('{"error": "quota exceeded"}'), STOP, DONE),
    ],
)
def test_a_good_stream_arrives_unchanged(gateway, upstream, pieces):
    upstream.script(Reply.stream(*pieces))

    response = gateway.chat(gateway.key, stream=True)

    assert response.text == "".join(piece for piece in pieces if isinstance(piece, str))
    assert response.headers["content-type"].startswith("text/event-stream")
    assert gateway.story()[0].code is None


def test_an_early_error_gets_its_real_status(gateway, upstream):
    upstream.script(Reply.stream(": thinking\n\n", 0.05, f"data: {Reply.throttled().body}\n\n"))

    response = gateway.chat(gateway.key, stream=True)

    assert (response.status_code, response.json()["error"]["code"]) == (429, "rate_limited")


def test_late_headers_go_out_anyway_and_keep_alives_follow(start, upstream):
    gateway = start(keep_alive_s=0.05)
    may_answer = threading.Event()
    upstream.script(lambda _: may_answer.wait(30) and Reply.overloaded())

    with gateway.sdk().chat.completions.with_streaming_response.create(
        **CHAT, stream=True
    ) as response:
        lines = filter(None, response.iter_lines())
        assert [next(lines), next(lines)] == [": keep-alive"] * 2
        may_answer.set()
        *_, last = lines

    assert last.startswith('data: {"error":{"code":"upstream_unavailable"')


def test_an_event_is_forwarded_at_once_and_a_hang_up_blames_nobody(gateway, upstream):
    upstream.script(Reply.stream(TEXT, ending="stall"))

    with gateway.sdk().chat.completions.create(**CHAT, stream=True) as stream:
        assert next(iter(stream)).choices[0].delta.content == "Hello"

    assert_cancelled(gateway, upstream)


@pytest.mark.parametrize("size", [1, 100_000])
def test_a_hang_up_before_the_answer_blames_nobody(gateway, upstream, size):
    upstream.script(Reply.silent())

    with pytest.raises(openai.APITimeoutError):
        gateway.sdk(timeout=2, max_retries=0).chat.completions.create(**CHAT, user="x" * size)

    assert_cancelled(gateway, upstream)


def test_a_hang_up_with_a_pipelined_request_waiting_blames_nobody(gateway, upstream):
    upstream.script(Reply.stream(*[TEXT, 0.02] * 1000))
    body = json.dumps(CHAT | {"stream": True})
    head = f"host: x\r\nx-api-key: {gateway.key}\r\ncontent-length: {len(body)}"
    request = f"POST /v1/chat/completions HTTP/1.1\r\n{head}\r\n\r\n{body}".encode()

    with socket.create_connection(("127.0.0.1", int(gateway.url.rpartition(":")[2]))) as caller:
        caller.sendall(request * 2)
        assert caller.recv(100).startswith(b"HTTP/1.1 200")

    assert_cancelled(gateway, upstream)


def assert_cancelled(gateway, upstream):
    eventually(lambda: upstream.abandoned)
    record, spans, lines = gateway.story()
    assert (record.cancelled, record.code, lines, gateway.troubles()) == (True, None, [], [])
    for span in spans.values():
        assert (span.status, span.attributes["tellwhy.cancelled"]) == ("unset", True)
