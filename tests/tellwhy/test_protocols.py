"""What a success is in each protocol, with or without a route to go by."""

import json
import shutil
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tellwhy
from tellwhy import Cause, Code, diagnose, failure_from_response
from tellwhy._diagnosis.response import ResponseReader
from tellwhy._protocols import PROTOCOLS
from tellwhy.testing import Reply

STREAMED = ["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"]
ROUTES = [route for protocol in PROTOCOLS.values() for route in protocol.routes]


def sse(*events):
    return "".join(
        f"data: {one if isinstance(one, str) else json.dumps(one)}\n\n" for one in events
    )


def choice(**fields):
    return {"choices": [fields]}


@pytest.mark.parametrize("route", ROUTES, ids=lambda route: f"{route.method} {route.path}")
def test_every_routes_success_is_known_without_its_route(route):
    body = json.dumps(route.protocol.sample_body(route, "Quota exceeded, says the story."))

    assert diagnose(200, body) is ResponseReader(200, route=route).read(body).failure is None


@pytest.mark.parametrize("path", ["/v1/responses", "/v1/messages"])
def test_a_stream_gives_its_tokens_and_text_and_needs_its_end_mark(path):
    events = Reply.streamed_completion("one two three", route=path).body
    reader = ResponseReader(200)

    good = reader.feed("".join(events).encode()) + reader.close()

    assert (reader.failure, good.decode()) == (None, "".join(events))
    assert (reader.completion.input_tokens, reader.completion.output_tokens) == (5, 3)
    assert "".join(map(reader.protocol.text, reader.documents(good))) == "one two three"
    for ending in ("", "data: [DONE]\n\n"):
        assert diagnose(200, "".join(events[:-1]) + ending).reason == "broken_stream"


EMPTY = [
    choice(message={"role": "assistant", "content": ""}, finish_reason="stop"),
    choice(message={"content": None, "tool_calls": [], "extra": {"x": None}}, finish_reason="stop")
    | {"usage": {"completion_tokens": 0}},
    choice(message={"role": "assistant"}, finish_reason="tool_calls"),
    {"choices": []},
    {"type": "message", "content": [{"type": "text", "text": ""}], "stop_reason": "end_turn"},
    {"object": "response", "status": "completed", "output": [], "usage": {"output_tokens": 0}},
    {"object": "list", "data": [{"embedding": []}]},
    sse(choice(delta={"role": "assistant"}), choice(delta={}, finish_reason="stop"), "[DONE]"),
    sse(choice(delta={"content": ""}, finish_reason="stop")),
    sse("[DONE]"),
    sse(
        {"type": "message_start", "message": {"usage": {"output_tokens": 1}}},
        {"type": "message_stop"},
    ),
    sse({"type": "response.completed", "response": {"status": "completed", "output": []}}),
]
EXPLAINED = [
    choice(finish_reason="content_filter: PROHIBITED_CONTENT"),
    choice(message={"content": ""}, finish_reason="length"),
    choice(message={"content": None, "refusal": "No."}, finish_reason="stop"),
    choice(message={"content": "", "reasoning_content": "Hm."}, finish_reason="stop"),
    choice(message={"content": ""}, finish_reason="stop") | {"usage": {"completion_tokens": 1}},
    {"type": "message", "content": [], "stop_reason": "refusal"},
    {"type": "message", "content": [], "stop_reason": "end_turn", "usage": {"output_tokens": 2}},
    {"object": "response", "status": "queued", "output": []},
    {"object": "response", "status": "incomplete", "output": [], "error": None},
    sse(choice(delta={}, finish_reason="content_filter"), "[DONE]"),
    sse(choice(finish_reason="stop"), {"choices": [], "usage": {"completion_tokens": 1}}, "[DONE]"),
    sse({"type": "response.incomplete", "response": {"output": []}}),
]


@pytest.mark.parametrize("answer", EMPTY + EXPLAINED)
def test_an_empty_answer_passes_only_if_it_says_why(answer):
    body = answer if isinstance(answer, str) else json.dumps(answer)

    found = diagnose(200, body)

    assert (found and found.cause) == (Cause.OUTAGE if answer in EMPTY else None)
    assert (failure_from_response(200, body) is None) == (found is None)


def test_a_failed_response_is_judged_by_its_error_and_not_by_the_prompt_that_it_repeats():
    error = {"code": "rate_limit_exceeded", "message": "Rate limit reached."}
    failed = {"status": "failed", "output": [], "description": "Zebedee", "error": error}

    for body in (json.dumps(failed), sse({"type": "response.failed", "response": failed})):
        assert diagnose(200, body).cause is Cause.RATE
        assert "Zebedee" not in diagnose(200, body).detail


@pytest.mark.parametrize("code", Code)
@pytest.mark.parametrize("status", [200, 400, 402, 429])
def test_a_providers_error_that_uses_one_of_our_codes_is_diagnosed(status, code):
    key = "sk-" + "a1B2c3D4" * 6
    body = {"error": {"code": code, "message": f"Insufficient credits on {key}"}}

    failure = failure_from_response(status, json.dumps(body))

    assert (failure.code, key in str(failure)) == (None, False)


ODD_EVENTS = [
    ": comment\n\n",
    "id: 7\ndata: {}\n\n",
    "event: ping\ndata: plain text\n\n",
    'event: ping\ndata: {"type": "ping"}\n\n',
    'event: error\ndata: {"type": "content_block_delta", "choices": []}\n\n',
    'data: {"choices": [], "type": "response.output_text.delta", "\\u0065rror": {"code": 429}}\n\n',
    'data: {"choices": [{"delta": {"content": "\\ud83c"}, "finish_reason": null}], "x": NaN}\n\n',
    'data: {"choices": [{"finish_reason": "error"}]}\n\n',
    'data: {"choices": [], "usage": {"completion_tokens": 9}, "id": "late"}\n\n',
    'data: {"choices": [], "object": "error"}\n\n',
    'data: {"choices": [], "code": 500, "message": "No."}\n\n',
    'data: {"choices": [],\rdata: "error": "Overloaded"}\n\n',
    'data: {"choices": [],\r"x": 1}\n\n',
    'data: {"type": "response.output_text.delta", "status": "failed"}\n\n',
    'data: {"type": "content_block_delta", "base_resp": {"status_code": 1}}\n\n',
    'data: {"choices": [{"delta": {"content": "cut\n\n',
    "data:[DONE]\n\n",
    "data: null\n\n",
    "\n",
]


def outcome(reader, pieces, spliced=False):
    passed = (one if spliced and reader.is_routine(one) else reader.feed(one) for one in pieces)
    good = b"".join(passed) + reader.close()
    # What is passed on before a failure may lack the comments that wait for the first data.
    sent = good if reader.events else None
    return sent, reader.failure, reader.completion, reader.events, reader.last_event()


@given(st.sampled_from(STREAMED), st.data())
def test_the_quick_path_and_the_full_one_agree_wherever_a_stream_splits(path, data):
    route = PROTOCOLS.find_route("POST", path)[0]
    events = list(Reply.streamed_completion("a b c d e", route=path).body)
    for odd in data.draw(st.lists(st.sampled_from(ODD_EVENTS), max_size=3)):
        events.insert(data.draw(st.integers(0, len(events))), odd)
    whole, size = "".join(events).encode(), data.draw(st.integers(1, 400))
    full = ResponseReader(200, route=route)
    full._skip_routine_events = lambda events, start: start
    expected = outcome(full, [whole])

    for pieces in (
        [whole],
        [event.encode() for event in events],
        [whole[at : at + size] for at in range(0, len(whole), size)],
    ):
        for spliced in (False, True):
            assert outcome(ResponseReader(200, route=route), pieces, spliced) == expected


@pytest.mark.parametrize("path", STREAMED)
def test_text_takes_the_quick_path(path, monkeypatch):
    route, read = PROTOCOLS.find_route("POST", path)[0], []
    real = type(route.protocol).read
    monkeypatch.setattr(type(route.protocol), "read", lambda *args: read.append(real(*args)))
    body = "".join(Reply.streamed_completion("word " * 100, route=path).body)

    assert ResponseReader(200, route=route).read(body).failure is None
    assert len(read) < 10


TOY = """
from tellwhy._protocols.protocol import Protocol

class Rerank(Protocol):
    name = "rerank"
    paths = (("POST", "/v1/rerank", "rerank"),)
    telling_keys = frozenset({"results"})

    def read(self, document, completion):
        completion.is_answer = bool(document.get("results"))

PROTOCOL = Rerank()
"""


def test_a_further_protocol_is_one_new_file(tmp_path):

    shutil.copytree(tellwhy.__path__[0], tmp_path / "tellwhy")
    (tmp_path / "tellwhy/_protocols/rerank.py").write_text(TOY)
    check = (
        "import tellwhy; from tellwhy_services.settings.gateway import ConnectionSection as C;"
        "print(tellwhy.diagnose(200, '{\"results\": [1]}'), C(name='a', base_url='http://a').protocols)"
    )

    shown = subprocess.check_output([sys.executable, "-c", check], cwd=tmp_path, text=True)

    assert shown.startswith("None (") and "'rerank'" in shown
