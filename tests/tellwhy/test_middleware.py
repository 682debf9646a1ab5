"""The library inside someone else's FastAPI app."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
from fastapi import FastAPI, HTTPException
from fastapi.testclient import TestClient
from loguru import logger
from opentelemetry.instrumentation.fastapi import FastAPIInstrumentor
from opentelemetry.trace import SpanKind
from starlette.background import BackgroundTask
from starlette.responses import PlainTextResponse

import tellwhy
from tellwhy._runtime.state import DROPS

KEY = "sk-" + "a1B2c3D4" * 6


class Exported(tellwhy.Event, name="test_exported"):
    title: str


@pytest.fixture(params=["added", "wrapped", "instrumented"])
def client(request, recorded):
    app = FastAPI()

    @app.get("/ids")
    async def ids():
        async def in_a_task():
            return tellwhy.request_id()

        with ThreadPoolExecutor() as pool:
            return [
                await asyncio.create_task(in_a_task()),
                pool.submit(tellwhy.request_id).result(),
            ]

    @app.get("/do/{what}")
    def do(what: str, count: int = 0):
        tellwhy.emit(Exported(title=f"for ann@example.com with {KEY}"))
        logger.info("their header was correct-horse-battery")
        raise {
            "refuse": tellwhy.Failure("rate_limited", retry_after=500, detail="private"),
            "crash": KeyError(f"private {KEY}"),
            "own": HTTPException(418, "Tea."),
        }[what]

    if request.param == "wrapped":
        return TestClient(tellwhy.Middleware(app))
    app.add_middleware(tellwhy.Middleware)
    if request.param == "instrumented":
        FastAPIInstrumentor.instrument_app(app)
    return TestClient(app)


@pytest.mark.parametrize(
    ("path", "code", "level"),
    [
        ("/do/refuse", "rate_limited", "WARNING"),
        ("/do/crash", "upstream_unavailable", "ERROR"),
        ("/do/own?count=private", "bad_request", "WARNING"),
    ],
)
def test_a_failure_is_one_envelope_one_line_and_one_span(client, recorded, path, code, level):
    response = client.get(path)
    error, request_id = response.json()["error"], response.headers["x-request-id"]
    assert (response.status_code, error["code"], error["request_id"]) == (
        tellwhy.Code(code).status,
        code,
        request_id,
    )
    assert "private" not in response.text
    (line,) = (line for line in recorded.logs if line["level"] != "INFO")
    (span,) = (span for span in recorded.spans if span.kind is SpanKind.SERVER)
    assert (line["level"], line["request_id"]) == (level, request_id)
    assert span.attributes["tellwhy.error.sentence"] == line["message"]
    recorded.assert_no_secrets(KEY)


def test_the_apps_own_responses_are_left_alone(client):
    response = client.get("/do/own")
    assert (response.status_code, response.json()) == (418, {"detail": "Tea."})


def test_the_id_is_minted_and_follows_tasks_and_threads(client):
    response = client.get("/ids", headers={"x-request-id": "theirs"})
    assert response.json() == [response.headers["x-request-id"]] * 2 != ["theirs"] * 2
    assert tellwhy.request_id() is None


def test_a_callers_key_is_scrubbed_in_its_own_request_only(client, recorded):
    client.get("/do/own", headers={"authorization": "Bearer correct-horse-battery"})
    client.get("/do/own")
    said = [line["message"] for line in recorded.logs if "their header" in line["message"]]
    assert said == ["their header was [redacted]", "their header was correct-horse-battery"]
    with pytest.raises(AssertionError, match=r"logs\["):
        recorded.assert_no_secrets("correct-horse-battery")


def test_an_event_holds_no_address_or_key(client, recorded):
    request_id = client.get("/do/own").headers["x-request-id"]
    (event,) = recorded.events
    assert (event["request_id"], event["properties"]) == (
        request_id,
        {"title": "for [redacted] with [redacted]"},
    )
    with pytest.raises(TypeError):
        Exported(title="", undeclared=1)


def test_what_cannot_be_scrubbed_is_dropped_and_counted(recorded):
    class Unprintable:
        def __str__(self):
            raise ValueError(KEY)

    before = DROPS.totals().get(("logs", "scrub_failed"), 0)
    logger.bind(value=Unprintable()).info("the record")
    assert DROPS.totals()["logs", "scrub_failed"] == before + 1
    assert "the record" not in [line["message"] for line in recorded.logs]


def test_a_key_in_an_apps_own_words_does_not_leave():
    assert KEY.encode() not in tellwhy.error_response("key_invalid", f"{KEY} is refused.").body


def test_a_body_follows_an_early_hint_or_a_templates_debug_message():
    async def app(scope, receive, send):
        await send({"type": "http.response.early_hint", "links": []})
        await send({"type": "http.response.debug", "info": {"template": "", "context": {}}})
        await PlainTextResponse("The page.")(scope, receive, send)

    assert TestClient(tellwhy.Middleware(app)).get("/").text == "The page."


@pytest.mark.parametrize("status", [200, 500])
def test_a_response_does_not_wait_for_its_background_task_and_outlives_its_crash(recorded, status):
    async def run():
        has_body = asyncio.Event()

        async def task():
            await asyncio.wait_for(has_body.wait(), 30)
            raise KeyError("afterwards")

        async def send(message):
            if message.get("body") == b"Its own.":
                has_body.set()

        app = PlainTextResponse("Its own.", status, background=BackgroundTask(task))
        scope = {"type": "http", "method": "GET", "path": "/", "headers": []}
        await tellwhy.Middleware(app)(scope, asyncio.Event().wait, send)

    asyncio.run(run())

    (span,) = (span for span in recorded.spans if span.kind is SpanKind.SERVER)
    (line,) = recorded.logs
    assert "tellwhy.error.code" not in span.attributes
    assert "KeyError: 'afterwards'" in line["exception"]
