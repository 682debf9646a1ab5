"""The same views behind each door for HTTP."""

import asyncio
import json
import sys
from types import ModuleType

import django
import flask
import httpx2
import openai
import pytest
from django.conf import settings
from django.core.handlers.asgi import ASGIHandler
from django.core.handlers.wsgi import WSGIHandler
from django.http import HttpResponse, StreamingHttpResponse
from django.urls import path
from django.utils.decorators import async_only_middleware
from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import Response, StreamingResponse
from werkzeug.test import Client, create_environ

import tellwhy
from tellwhy.testing import Reply

KEY = "correct-horse-battery-staple"
TEXT = Reply.chunk("Hello")
CAP_EVENT = f"data: {Reply.capped_key().body}\n\n"
EVENTS = "text/event-stream"


def capped_call():
    transport = httpx2.MockTransport(lambda _: httpx2.Response(403, text=Reply.capped_key().body))
    sdk = openai.OpenAI(
        base_url="http://provider.test/v1",
        api_key="k",
        http_client=httpx2.Client(transport=transport),
    )
    sdk.chat.completions.create(model="small", messages=[])


def view(what):
    """A text, an iterator of events, or the door's own response."""
    tellwhy.set_account("customer-17", own_key=True, limit_usd=30)

    def events():
        yield f"data: {tellwhy.request_id()}\n\n"
        if what == "broken":
            capped_call()

    match what:
        case "refuse":
            raise tellwhy.Failure("bad_request", "Too long.", "Ask for less.")
        case "return":
            return tellwhy.error_response("rate_limited")
        case "crash":
            raise KeyError(KEY)
        case "capped":
            capped_call()
        case "stream" | "broken":
            return events()
        case "guarded":
            return tellwhy.guard_stream([TEXT, CAP_EVENT])
        case "early":
            return tellwhy.guard_stream([CAP_EVENT])
    return tellwhy.request_id()


def respond(what, plain, streaming):
    answer = view(what)
    if isinstance(answer, str):
        return plain(answer)
    return streaming(answer) if hasattr(answer, "__next__") else answer


def fastapi_app(add_ours, cors_first):
    app = FastAPI()

    @app.get("/do/{what}")
    def do(what: str):
        return respond(what, Response, lambda it: StreamingResponse(it, media_type=EVENTS))

    if cors_first:
        app.add_middleware(CORSMiddleware, allow_origins=["*"])
    wrapped = add_ours(app)
    if not cors_first:
        app.add_middleware(CORSMiddleware, allow_origins=["*"])
    return over_asgi(wrapped or app)


def flask_app(add_ours):
    app = flask.Flask(__name__)

    @app.get("/do/<what>")
    def do(what):
        return respond(what, flask.Response, lambda it: flask.Response(it, mimetype=EVENTS))

    @app.after_request
    def allow(response):
        response.headers["access-control-allow-origin"] = "*"
        return response

    return over_wsgi(add_ours(app))


def django_cors(get_response):
    def allow(request):
        response = get_response(request)
        response["access-control-allow-origin"] = "*"
        return response

    return allow


@async_only_middleware
def django_async_cors(get_response):
    async def allow(request):
        response = await get_response(request)
        response["access-control-allow-origin"] = "*"
        return response

    return allow


def django_view(request, what):
    async def as_async(chunks):
        for chunk in chunks:
            yield chunk

    def streaming(chunks):
        is_asgi = hasattr(request, "scope")
        return StreamingHttpResponse(as_async(chunks) if is_asgi else chunks, content_type=EVENTS)

    return respond(what, HttpResponse, streaming)


def django_app(handler, cors="django_site.cors"):
    if not settings.configured:
        site = sys.modules["django_site"] = ModuleType("django_site")
        site.urlpatterns, site.cors = [path("do/<what>", django_view)], django_cors
        site.async_cors = django_async_cors
        settings.configure(
            ROOT_URLCONF="django_site",
            ALLOWED_HOSTS=["*"],
            LOGGING_CONFIG=None,
        )
        django.setup()
    settings.MIDDLEWARE = ["tellwhy.DjangoMiddleware", cors]
    return handler()


HEADERS = {"origin": "https://shop.example", "x-api-key": KEY}


def over_asgi(app):
    async def get(what):
        async with httpx2.AsyncClient(transport=httpx2.ASGITransport(app)) as client:
            answer = await client.get(f"http://shop.test/do/{what}", headers=HEADERS)
            return answer.status_code, answer.headers, answer.text

    return lambda what: asyncio.run(get(what))


def over_wsgi(app):
    def get(what):
        with Client(app).get(f"/do/{what}", headers=HEADERS) as answer:
            return answer.status_code, answer.headers, answer.text

    return get


DOORS = {
    "instrument FastAPI, CORS first": lambda: fastapi_app(tellwhy.instrument, True),
    "instrument FastAPI, CORS last": lambda: fastapi_app(tellwhy.instrument, False),
    "added, CORS first": lambda: fastapi_app(lambda a: a.add_middleware(tellwhy.Middleware), True),
    "wrapped, CORS inside": lambda: fastapi_app(tellwhy.Middleware, True),
    "instrument Flask": lambda: flask_app(tellwhy.instrument),
    "wrapped Flask": lambda: flask_app(tellwhy.WSGIMiddleware),
    "Django on WSGI": lambda: over_wsgi(django_app(WSGIHandler)),
    "Django on ASGI, in a thread": lambda: over_asgi(django_app(ASGIHandler)),
    "Django on ASGI": lambda: over_asgi(django_app(ASGIHandler, "django_site.async_cors")),
}


@pytest.fixture(params=DOORS)
def get(request, recorded):
    return DOORS[request.param]()


def work_span(recorded):
    (span,) = (span for span in recorded.spans if "tellwhy.work" in span.attributes)
    return span


@pytest.mark.parametrize("what", ["plain", "stream"])
def test_a_view_and_its_stream_know_the_request(get, recorded, what):
    status, headers, text = get(what)
    span = work_span(recorded)
    assert status == 200 and headers["x-request-id"] in text
    assert span.name in ("GET /do/{what}", "GET /do/<what>")
    assert span.attributes["tellwhy.account_id"] == "customer-17"
    assert not {"error.type", "tellwhy.cancelled"} & set(span.attributes)
    assert tellwhy.request_id() is None


@pytest.mark.parametrize(
    ("what", "status", "code", "reason"),
    [
        ("refuse", 400, "bad_request", None),
        ("return", 429, "rate_limited", None),
        ("crash", 503, "upstream_unavailable", None),
        ("capped", 402, "allowance_exhausted", "key_cap"),
        ("early", 402, "allowance_exhausted", "key_cap"),
        ("broken", 200, "allowance_exhausted", "key_cap"),
        ("guarded", 200, "allowance_exhausted", "key_cap"),
    ],
)
def test_a_failure_is_one_envelope_one_line_and_one_span(get, recorded, what, status, code, reason):
    answered, headers, text = get(what)
    error = json.loads(text.rpartition("data: ")[2])["error"]
    assert (answered, error["code"], error.get("reason")) == (status, code, reason)
    assert error["request_id"] == headers["x-request-id"]
    assert headers["access-control-allow-origin"] == "*"
    (line,) = (line for line in recorded.logs if "code" in line or "exception" in line)
    known = work_span(recorded).attributes
    assert (known["tellwhy.error.sentence"], known["http.response.status_code"]) == (
        line["message"],
        status,
    )
    assert ("KeyError" in line.get("exception", "")) == (what == "crash")
    assert len(recorded.events) == (code == "allowance_exhausted")
    recorded.assert_no_secrets(KEY)


def test_a_wsgi_stream_that_its_caller_leaves_is_cancelled_and_closed(recorded):
    closed_in = []

    def app(environ, start_response):
        start_response("200 OK", [("content-type", EVENTS)])
        try:
            while True:
                yield b"data: more\n\n"
        finally:
            closed_in.append(tellwhy.request_id())

    body = tellwhy.WSGIMiddleware(app)(create_environ(), lambda *_: None)
    assert next(body) == next(body)
    body.close()
    known = work_span(recorded).attributes
    assert (known["tellwhy.cancelled"], [known["tellwhy.request_id"]]) == (True, closed_in)


def test_a_wsgi_server_may_stop_at_the_announced_length(recorded):
    def app(environ, start_response):
        start_response("200 OK", [("Content-Length", "2")])
        yield from (b"a", b"b")

    body = tellwhy.WSGIMiddleware(app)(create_environ(), lambda *_: None)
    assert next(body) + next(body) == b"ab"
    body.close()
    assert "tellwhy.cancelled" not in work_span(recorded).attributes


def test_a_wsgi_download_that_breaks_is_left_for_the_server_to_cut(recorded):
    def app(environ, start_response):
        start_response("200 OK", [("content-type", "text/csv")])
        yield b"a,b\n"
        raise OSError("The disk is gone")

    body = tellwhy.WSGIMiddleware(app)(create_environ(), lambda *_: None)
    with pytest.raises(OSError, match="disk"):
        list(body)
    assert work_span(recorded).attributes["tellwhy.error.reason"] == "crash"


def test_instrument_says_which_door_another_app_needs():
    with pytest.raises(TypeError, match="WSGIMiddleware"):
        tellwhy.instrument(lambda environ, start_response: [])


WITHOUT_STARLETTE = """
import sys
sys.modules["starlette"] = None
import flask, tellwhy

app = tellwhy.instrument(flask.Flask("shop"))
app.get("/")(lambda: tellwhy.error_response("key_invalid"))
assert app.test_client().get("/").json["error"]["code"] == "key_invalid"
with tellwhy.job("digest"):
    tellwhy.set_account("customer-17")
tellwhy.set_account("customer-17")
tellwhy.set_account("customer-17")
"""


def test_flask_and_jobs_need_no_starlette_and_a_stray_account_is_named_once(host):
    said = host(WITHOUT_STARLETTE, OTEL_TRACES_EXPORTER="console")
    assert '"service.name": "shop"' in said
    assert said.count("outside a request or a job") == 1
