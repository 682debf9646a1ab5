"""Model calls that an app makes through httpx, and whose errors it catches itself."""

import asyncio
import contextlib
import gzip
import json

import anthropic
import httpx
import httpx2
import openai
import pytest
from fastapi import BackgroundTasks, FastAPI, HTTPException
from fastapi.responses import StreamingResponse
from fastapi.testclient import TestClient

import tellwhy
from tellwhy.testing import Reply
from tests.support.processes import free_port

CHAT = {"model": "small", "messages": [{"role": "user", "content": "Hi"}]}
QUOTA = {"error": {"message": "You exceeded your current quota.", "code": "insufficient_quota"}}
NO_QUOTA = Reply.json(429, QUOTA)
QUOTA_EVENT = f"event: error\ndata: {json.dumps(QUOTA)}\n\n"
TEXT = Reply.chunk("Hello")


def ask(url, **options):
    with openai.OpenAI(base_url=url, api_key="provider-key-0001", max_retries=0) as sdk:
        answer = sdk.chat.completions.create(**CHAT | options)
        return list(answer) if options.get("stream") else answer


def calls_in(recorded):
    return [span.attributes for span in recorded.spans if "tellwhy.call.outcome" in span.attributes]


def work_in(recorded):
    (span,) = (span for span in recorded.spans if "tellwhy.work" in span.attributes)
    return span.attributes


def serve(view):
    app = tellwhy.instrument(FastAPI())

    @app.post("/summary")
    def summary(tasks: BackgroundTasks):
        tellwhy.set_account("customer-17", own_key=True, limit_usd=30)
        return view(tasks)

    return TestClient(app).post("/summary")


def test_a_caught_error_fails_the_request_whatever_went_out(recorded, upstream):
    def view(_):
        try:
            ask(upstream.url)
        except openai.APIError:
            raise HTTPException(502, "Bad gateway") from None

    upstream.script(NO_QUOTA)
    assert serve(view).json() == {"detail": "Bad gateway"}
    work, (call,) = work_in(recorded), calls_in(recorded)
    for span in (work, call):
        assert (span["tellwhy.error.code"], span["tellwhy.error.cause"]) == (
            "allowance_exhausted",
            "quota",
        )
        assert (span["tellwhy.account_id"], span["tellwhy.limit_usd"]) == ("customer-17", 30)
    assert (work["http.response.status_code"], call["http.response.status_code"]) == (502, 429)
    assert (call["gen_ai.request.model"], call["server.address"]) == ("small", "127.0.0.1")
    assert [event["event"] for event in recorded.events] == ["pro_inference_cap_exhausted"]
    assert work["tellwhy.error.caught"] is True


def test_an_error_that_escapes_is_answered_with_its_sentence(recorded, upstream):
    upstream.script(NO_QUOTA)
    error, work = serve(lambda _: ask(upstream.url)).json()["error"], work_in(recorded)
    assert work["tellwhy.error.sentence"].startswith(error["message"])
    assert "tellwhy.error.caught" not in work


def test_an_error_that_the_app_catches_inside_its_stream_fails_the_request(recorded, upstream):
    def events():
        try:
            ask(upstream.url, stream=True)
        except openai.APIError:
            yield "data: sorry\n\n"

    upstream.script(Reply.stream(TEXT, QUOTA_EVENT))
    response = serve(lambda _: StreamingResponse(events(), media_type="text/event-stream"))
    work, (call,) = work_in(recorded), calls_in(recorded)
    assert (response.text, work["http.response.status_code"]) == ("data: sorry\n\n", 200)
    assert (work["tellwhy.error.cause"], call["tellwhy.error.source"]) == ("quota", "stream")
    assert call["gen_ai.response.time_to_first_chunk"] > 0


@pytest.mark.parametrize("is_caught", [False, True])
def test_an_error_in_a_background_task_is_reported_once(recorded, upstream, is_caught):
    def task():
        with contextlib.suppress(*[openai.APIError] * is_caught):
            ask(upstream.url)

    upstream.script(NO_QUOTA)
    assert serve(lambda tasks: tasks.add_task(task)).status_code == 200
    (call,), (event,) = calls_in(recorded), recorded.events
    assert call["tellwhy.error.code"] == "allowance_exhausted"
    assert event["request_id"] == call["tellwhy.request_id"]
    assert [line["code"] for line in recorded.logs if "code" in line] == ["allowance_exhausted"]


def test_a_fallback_makes_up_for_a_call_which_still_counts(recorded, upstream):
    def view(_):
        with contextlib.suppress(openai.APIError):
            ask(upstream.url)
        ask(upstream.url, model="large")

    upstream.script(NO_QUOTA, Reply.completion())
    serve(view)
    assert [(c["gen_ai.request.model"], c["tellwhy.call.outcome"]) for c in calls_in(recorded)] == [
        ("small", "failed"),
        ("large", "served"),
    ]
    assert "tellwhy.error.code" not in work_in(recorded)
    assert recorded.events == recorded.logs == []


def test_an_embedding_does_not_make_up_for_a_chat(recorded, upstream):
    def view(_):
        with contextlib.suppress(openai.APIError):
            ask(upstream.url)
        httpx.post(f"{upstream.url}/embeddings", json={"model": "small", "input": "Hi"})

    upstream.script(NO_QUOTA, Reply.completion(route="/v1/embeddings"))
    serve(view)
    assert [call["tellwhy.call.outcome"] for call in calls_in(recorded)] == ["failed", "served"]
    assert work_in(recorded)["tellwhy.error.code"] == "allowance_exhausted"


def raises(error):
    raise error


@pytest.mark.parametrize(
    ("reply", "view", "reason", "fault"),
    [
        (None, lambda url: raises(TypeError("unsupported operand type")), "crash", "operator"),
        (None, lambda url: raises(PermissionError("Access denied")), "crash", "operator"),
        (Reply.completion(), lambda url: ask(url).none_such, "crash", "operator"),
        # This 403 is no provider's, whatever it says.
        (
            Reply.capped_key(),
            lambda url: httpx.post(f"{url}/messages", json={"to": "Ann"}).raise_for_status(),
            "crash",
            "operator",
        ),
        (Reply(404), ask, "wrong_path", "operator"),
        (
            Reply.capped_key(),
            lambda url: httpx2.post(f"{url}/chat/completions", json=CHAT).json()["choices"],
            "key_cap",
            "customer",
        ),
    ],
)
def test_an_exception_is_a_crash_unless_a_model_call_caused_it(
    recorded, upstream, reply, view, reason, fault
):
    upstream.script(reply or Reply(200))
    serve(lambda _: view(upstream.url))
    work = work_in(recorded)
    assert (work["tellwhy.error.reason"], work["tellwhy.error.fault"]) == (reason, fault)


def test_the_apps_own_refusal_is_no_failure(recorded):
    response = serve(lambda _: raises(HTTPException(403, "Only an admin may do this")))
    assert response.status_code == 403 and "error.type" not in work_in(recorded)


def gzipped(status, body, kind="application/json"):
    headers = {"content-encoding": "gzip", "content-type": kind}
    return Reply(status, gzip.compress(body.encode()), headers)


WHOLE_STREAM = "".join(Reply.streamed_completion().body)
ANSWERS = [
    (Reply.completion(), "served", None),
    (Reply.streamed_completion(), "served", None),
    (gzipped(200, WHOLE_STREAM, "text/event-stream"), "served", None),
    (NO_QUOTA, "failed", "quota"),
    (Reply.json(200, QUOTA), "failed", "quota"),
    (gzipped(429, json.dumps(QUOTA)), "failed", "quota"),
    (Reply.stream(TEXT, QUOTA_EVENT, TEXT), "failed", "quota"),
    (gzipped(200, TEXT + QUOTA_EVENT, "text/event-stream"), "failed", "quota"),
    (Reply.stream(TEXT), "failed", "outage"),
    (Reply.stream(TEXT, ending="cut"), "failed", "outage"),
]


def seen_by_app(module, url, way):
    """The status and the bytes, or the class of the error."""

    async def read_async():
        async with module.AsyncClient() as client, client.stream("POST", url, json=CHAT) as answer:
            return answer.status_code, b"".join([chunk async for chunk in answer.aiter_bytes()])

    try:
        if way == "async":
            return asyncio.run(read_async())
        with module.Client() as client:
            answer = client.send(client.build_request("POST", url, json=CHAT), stream=way == "raw")
            body = b"".join(answer.iter_raw()) if way == "raw" else answer.content
            assert answer.elapsed
            return answer.status_code, body
    except module.HTTPError as error:
        return type(error)


@pytest.mark.parametrize("module", [httpx, httpx2])
@pytest.mark.parametrize("way", ["whole", "raw", "async"])
def test_each_answer_is_judged_and_the_app_sees_it_unchanged(upstream, module, way, monkeypatch):
    # Each client would otherwise load every certificate.
    monkeypatch.setattr("ssl.SSLContext.load_verify_locations", lambda *_, **__: None)
    url = f"{upstream.url}/chat/completions"
    for reply, outcome, cause in ANSWERS:
        upstream.script(reply)
        unwatched = seen_by_app(module, url, way)
        with tellwhy.testing.record() as recorded:
            assert seen_by_app(module, url, way) == unwatched
        (call,) = calls_in(recorded)
        assert (call["tellwhy.call.outcome"], call.get("tellwhy.error.cause")) == (outcome, cause)
        assert len(recorded.spans) == 1


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    ("reply", "cause"), [(NO_QUOTA, "quota"), (Reply(429, ["{"], ending="stall"), "rate")]
)
def test_an_error_that_the_app_closes_unread_is_read_if_it_is_there(
    recorded, upstream, is_async, reply, cause
):
    url = f"{upstream.url}/chat/completions"

    async def close_async():
        async with httpx2.AsyncClient(timeout=None) as one, one.stream("POST", url, json=CHAT):
            pass

    upstream.script(reply)
    if is_async:
        asyncio.run(close_async())
    else:
        with httpx2.stream("POST", url, json=CHAT, timeout=None):
            pass
    assert [call["tellwhy.error.cause"] for call in calls_in(recorded)] == [cause]


@pytest.mark.parametrize("is_async", [False, True])
def test_an_error_keeps_its_cause_when_a_response_hook_raises(recorded, upstream, is_async):
    url = f"{upstream.url}/chat/completions"

    async def check(response):
        response.raise_for_status()

    async def post_async():
        async with httpx2.AsyncClient(event_hooks={"response": [check]}) as client:
            await client.post(url, json=CHAT)

    def post():
        with httpx.Client(event_hooks={"response": [httpx.Response.raise_for_status]}) as client:
            client.post(url, json=CHAT)

    upstream.script(NO_QUOTA)
    with pytest.raises((httpx.HTTPStatusError, httpx2.HTTPStatusError)), tellwhy.job("digest"):
        asyncio.run(post_async()) if is_async else post()
    assert [call["tellwhy.error.cause"] for call in calls_in(recorded)] == ["quota"]
    assert work_in(recorded)["tellwhy.error.cause"] == "quota"


def test_an_auth_flows_second_attempt_makes_up_for_its_first(recorded, upstream):
    class Refreshing(httpx.Auth):
        def auth_flow(self, request):
            if (yield request).status_code == 401:
                yield request

    upstream.script(Reply.dead_key(), Reply.completion())
    with (
        httpx.Client(auth=Refreshing(), event_hooks={"response": [id]}) as client,
        tellwhy.job("a"),
    ):
        assert client.post(f"{upstream.url}/chat/completions", json=CHAT).json()["choices"]
    assert [call["tellwhy.call.outcome"] for call in calls_in(recorded)] == ["failed", "served"]
    assert "tellwhy.error.code" not in work_in(recorded)


@pytest.mark.parametrize("reply", [Reply.silent(), Reply.stream(TEXT, ending="stall")])
def test_a_call_that_the_app_gives_up_on_is_abandoned_after_its_silence(recorded, upstream, reply):
    async def give_up():
        async def read():
            async with openai.AsyncOpenAI(base_url=upstream.url, api_key="k") as sdk:
                async for _ in await sdk.chat.completions.create(**CHAT, stream=True):
                    pass

        task = asyncio.create_task(read())
        while not upstream.requests:
            await asyncio.sleep(0.01)
        await asyncio.wait([task], timeout=0.2)
        task.cancel()
        await asyncio.wait([task])

    upstream.script(reply)
    asyncio.run(give_up())
    (call,) = calls_in(recorded)
    assert (call["tellwhy.call.outcome"], call["tellwhy.cancelled"]) == ("abandoned", True)
    assert call["tellwhy.silent_s"] > 0


def test_a_stream_of_json_lines_that_the_app_leaves_was_not_silent(recorded, upstream):
    lines = ['{"message": {"content": "Hi"}}\n']
    upstream.script(Reply(200, lines, {"content-type": "application/x-ndjson"}, ending="stall"))
    with httpx2.stream("POST", f"{upstream.url}/api/chat", json=CHAT) as answer:
        next(answer.iter_lines())
    (call,) = calls_in(recorded)
    assert (call["tellwhy.call.outcome"], call["tellwhy.silent_s"]) == ("abandoned", 0)


def test_anthropics_calls_and_refused_connections_are_seen(recorded, upstream):
    upstream.script(Reply.streamed_completion(route="/v1/messages"))
    for url in (upstream.url.removesuffix("/v1"), f"http://127.0.0.1:{free_port()}"):
        sdk = anthropic.Anthropic(base_url=url, api_key="k", max_retries=0)
        with sdk, contextlib.suppress(anthropic.APIConnectionError):
            list(sdk.messages.create(**CHAT, max_tokens=9, stream=True))
    served, refused = calls_in(recorded)
    assert (served["tellwhy.call.outcome"], served["gen_ai.usage.output_tokens"]) == ("served", 3)
    assert refused["tellwhy.error.transport_code"] == "ECONNREFUSED"


@pytest.mark.parametrize(
    ("path", "body", "seen"),
    [
        ("/openai/deployments/prod/chat/completions", {}, ("chat", "prod")),
        ("/v1beta/models/flash:streamGenerateContent", {}, ("generate_content", "flash")),
        ("/model/claude-v2:1/converse", {}, ("chat", "claude-v2:1")),
        ("/api/chat", {"model": "llama"}, ("chat", "llama")),
        ("/v1/embeddings", {"model": "tiny"}, ("embeddings", "tiny")),
        ("/v1/messages", {"to": "+15550100"}, None),
        ("/v1/cars", {"model": "Golf"}, None),
        ("/v1/messages/count_tokens", {"model": "small"}, None),
    ],
)
def test_a_model_call_is_known_by_its_path_and_model_on_any_transport(recorded, path, body, seen):
    transport = httpx.MockTransport(lambda _: httpx.Response(429, json=QUOTA))
    httpx.Client(transport=transport).post(f"http://provider.test{path}?key=abc", json=body)
    calls = calls_in(recorded)
    assert [(c["gen_ai.operation.name"], c["gen_ai.request.model"]) for c in calls] == [
        *filter(None, [seen])
    ]
    assert all(call["url.full"] == f"http://provider.test{path}" for call in calls)


def test_the_key_that_a_provider_quotes_is_scrubbed(recorded, upstream):
    upstream.script(Reply.error(401, "We do not know provider-key-0001"))
    assert serve(lambda _: ask(upstream.url)).status_code == 503
    recorded.assert_no_secrets("provider-key-0001")


def test_only_a_listed_host_is_told_the_request_id_even_after_a_redirect(recorded, upstream):
    elsewhere = upstream.url.replace("127.0.0.1", "localhost")
    upstream.script(Reply(307, headers={"location": f"{elsewhere}/stock"}), Reply(200))
    tellwhy.configure("shop", forward_request_id_to=["127.0.0.1"])
    with tellwhy.job("order", request_id="order-1"):
        httpx2.get(f"{upstream.url}/stock", follow_redirects=True)
    assert [one.headers.get("x-request-id") for one in upstream.requests] == ["order-1", None]
    assert all("traceparent" in one.headers for one in upstream.requests)
    assert [span.name for span in recorded.spans] == ["GET", "GET", "order"]
