"""A service that calls a provider itself, with the library and no gateway of ours."""

import json

import anthropic
import httpx
import httpx2
import openai
import pytest
from fastapi import FastAPI, Request
from fastapi.responses import StreamingResponse
from fastapi.testclient import TestClient
from opentelemetry.trace import SpanKind

import tellwhy
from tellwhy.testing import Reply
from tests.support.gateway import CHAT
from tests.support.processes import free_port

TEXT = Reply.chunk("Hello")
CAP_EVENT = f"data: {Reply.capped_key().body}\n\n"


def by_openai(url, stream=False):
    sdk = openai.OpenAI(base_url=url, api_key="k", max_retries=0)
    list(sdk.chat.completions.create(**CHAT, stream=stream))


def by_anthropic(url, stream=False):
    sdk = anthropic.Anthropic(base_url=url.removesuffix("/v1"), api_key="k", max_retries=0)
    list(sdk.messages.create(**CHAT, max_tokens=9, stream=stream))


def by_httpx(url, stream=False):
    httpx.post(f"{url}/chat/completions", json=CHAT, trust_env=False).raise_for_status()


def by_hand(url, stream=False):
    answer = httpx2.post(f"{url}/chat/completions", json=CHAT, trust_env=False)
    raise tellwhy.failure_from_upstream(answer.status_code, answer.content, answer.headers)


def serve(handler, path="/v1/chat/completions", wrapped=False, **account):
    app = FastAPI()

    @app.post(path)
    def route(request: Request):
        tellwhy.set_account("customer-17", **account)
        return handler()

    if wrapped:
        return TestClient(tellwhy.Middleware(app)).post(path)
    app.add_middleware(tellwhy.Middleware)
    return TestClient(app).post(path)


def told(response):
    return response.status_code, response.json()["error"]["message"][:32]


@pytest.mark.parametrize("call", [by_openai, by_anthropic, by_httpx, by_hand])
def test_a_providers_error_is_told_as_our_gateway_tells_it(upstream, recorded, call):
    upstream.script(Reply.capped_key(), Reply.capped_key(), Reply.context_too_long(), Reply(404))

    own = serve(lambda: call(upstream.url), own_key=True, limit_usd=30)
    shared, too_long, wrong_path = (serve(lambda: call(upstream.url)) for _ in range(3))
    refused = serve(lambda: call(f"http://127.0.0.1:{free_port()}/v1"), wrapped=True)

    assert told(own) == (402, "You have used your $30 allowance")
    assert told(shared) == told(wrong_path) == (503, "Your request cannot be served be")
    assert told(too_long) == (400, "The prompt is too long for the m")
    assert told(refused) == (503, "The service is temporarily unava")
    (event,) = recorded.events
    assert (event["account_id"], event["request_id"], event["properties"]) == (
        "customer-17",
        own.headers["x-request-id"],
        {"limit_usd": 30, "trialing": False},
    )
    lines = [line for line in recorded.logs if "code" in line]
    assert "ECONNREFUSED" in lines[-1]["detail"]
    assert (len(lines), any("exception" in line for line in lines)) == (5, False)


@pytest.mark.parametrize("call", [by_openai, by_anthropic])
def test_an_error_that_an_sdk_raises_inside_a_stream_is_diagnosed(upstream, call):
    upstream.script(Reply.stream(f"event: error\n{CAP_EVENT}"))

    response = serve(lambda: call(upstream.url, stream=True), own_key=True, trialing=True)

    assert told(response) == (402, "You have used your trial allowan")


def test_a_failure_that_is_not_answered_with_emits_nothing(recorded):
    def falls_back():
        assert tellwhy.failure_from_upstream(403, Reply.capped_key().body)
        return tellwhy.failure_from_upstream(200, Reply.completion().body)

    assert (serve(falls_back, own_key=True).json(), recorded.events) == (None, [])


def guarded(pieces, is_async):
    def chunks():
        for piece in pieces:
            if isinstance(piece, Exception):
                raise piece
            yield piece

    async def async_chunks():
        for piece in chunks():
            yield piece.encode()

    events = tellwhy.guard_stream(async_chunks() if is_async else chunks())
    return StreamingResponse(events, media_type="text/event-stream")


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    ("pieces", "code"),
    [
        ([TEXT, CAP_EVENT[:20], CAP_EVENT[20:], TEXT], "allowance_exhausted"),
        ([TEXT, TEXT[:30]], "upstream_unavailable"),
        ([TEXT, httpx2.ReadError("")], "upstream_unavailable"),
    ],
)
def test_a_guarded_stream_ends_with_our_envelope(recorded, pieces, code, is_async):
    response = serve(lambda: guarded(pieces, is_async), own_key=True)

    first, last = response.text.removesuffix("\n\n").split("\n\n")
    assert (first + "\n\n", json.loads(last[6:])["error"]["code"]) == (TEXT, code)
    assert "provider.example" not in response.text
    (span,) = (span for span in recorded.spans if span.kind is SpanKind.SERVER)
    assert span.attributes["tellwhy.error.code"] == code
    assert len(recorded.events) == (code == "allowance_exhausted")


@pytest.mark.parametrize("is_async", [False, True])
def test_a_guarded_stream_passes_unchanged_and_an_early_error_gets_its_status(recorded, is_async):
    good = Reply.streamed_completion().body

    assert serve(lambda: guarded(good, is_async)).text == "".join(good)
    early = serve(lambda: guarded([": wait\n\n", CAP_EVENT], is_async), own_key=True)
    assert (told(early)[0], len(recorded.events)) == (402, 1)


def test_a_guarded_stream_fails_in_its_own_protocol_with_or_without_the_middleware():
    begun = Reply.streamed_completion(route="/v1/messages").body[:3]

    bare = b"".join(tellwhy.guard_stream(begun)).decode()
    served = serve(lambda: guarded(begun, True), path="/claude").text

    for text in (bare, served):
        assert text.removeprefix("".join(begun)).startswith('event: error\ndata: {"type":"error"')
