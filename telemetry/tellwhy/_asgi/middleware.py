"""The request id, the server span and the one error boundary of an ASGI app."""

import asyncio
import re
import time
import traceback
import uuid
from collections.abc import Collection, Mapping
from typing import Literal

from opentelemetry import context, propagate, trace
from opentelemetry.trace import INVALID_SPAN, Span, SpanKind, StatusCode
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tellwhy import _attributes as attributes
from tellwhy._asgi.record import Arrival, make_record, span_attributes
from tellwhy._asgi.response import Responder
from tellwhy._asgi.upstream import failure_from_exception
from tellwhy._context import RequestContext, current_request
from tellwhy._diagnosis.describe import describe_failure
from tellwhy._errors.catalogue import DEFAULT_CATALOGUE, Catalogue
from tellwhy._errors.codes import Code
from tellwhy._errors.failure import Failure
from tellwhy._errors.reasons import GatewayReason
from tellwhy._protocols import find_route, protocol_of_caller
from tellwhy._runtime.configure import flush
from tellwhy._runtime.events import CapExhausted, emit
from tellwhy._runtime.logs import log_failure
from tellwhy._scrubbing import scrub, scrubbed_excerpt

_USABLE_ID = re.compile(rb"[A-Za-z0-9][A-Za-z0-9_.:-]{0,127}")
_KEY_HEADERS = (b"authorization", b"x-api-key", b"api-key", b"x-litellm-api-key")
# Anything shorter could be an ordinary word.
_MIN_SECRET_LENGTH = 12
_MAX_HEADER_BYTES = 8192
_SDK_AGENT = re.compile(rb"ai-sdk/|^(?:Async)?(?:Azure)?(?:OpenAI|Anthropic)/")
_METHODS = {"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "CONNECT", "TRACE"}
_tracer = trace.get_tracer("tellwhy")


class Middleware:
    """Wrap an ASGI app, or pass this class to `add_middleware`.

    Every response gets `x-request-id`. A raised `Failure`, an error of httpx or of a provider's
    SDK, a crash and FastAPI's validation error become the envelope and one log line; other
    responses are left alone. Only a service behind another one should `trust_request_id`. Paths in
    `untraced`, such as health checks, get no span and, short of a crash, no log line.
    """

    def __init__(
        self,
        app: ASGIApp,
        *,
        trust_request_id: bool = False,
        catalogue: Catalogue = DEFAULT_CATALOGUE,
        fold_message: Literal["sdk", "always", "never"] = "sdk",
        untraced: Collection[str] = (),
    ) -> None:
        self.app = app
        self._trust_request_id = trust_request_id
        self._catalogue = catalogue
        self._fold_message = fold_message
        self._untraced = frozenset(untraced)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self.app(scope, receive, _flushing_at_shutdown(send))
        if scope["type"] != "http" or "tellwhy.request" in scope:
            return await self.app(scope, receive, send)
        headers = dict(scope["headers"])
        request = scope["tellwhy.request"] = self._begin(headers)
        token = current_request.set(request)
        try:
            exchange = _Exchange(scope, request, self._arrive(scope, headers, request), send)
            if scope["path"] not in self._untraced:
                exchange.open_span(headers)
            await exchange.serve(self.app, receive)
        finally:
            request.finished = True
            # A thread or a task that outlives the request must not keep its bodies in memory.
            request.stream = None
            current_request.reset(token)

    def _begin(self, headers: dict[bytes, bytes]) -> RequestContext:
        incoming = headers.get(b"x-request-id", b"")
        adopt = self._trust_request_id and _USABLE_ID.fullmatch(incoming)
        presented = [
            word.decode("latin-1")
            for name in _KEY_HEADERS
            if name in headers
            for word in headers[name][:_MAX_HEADER_BYTES].split(maxsplit=4)[:4]
            if len(word) >= _MIN_SECRET_LENGTH
        ]
        request_id = incoming.decode() if adopt else str(uuid.uuid4())
        return RequestContext(request_id, self._catalogue, secrets=tuple(presented))

    def _arrive(
        self, scope: Scope, headers: dict[bytes, bytes], request: RequestContext
    ) -> Arrival:
        # A service may serve a protocol below a prefix of its own.
        path = scope["path"][max(scope["path"].find("/v1/"), 0) :]
        route, _ = find_route(scope["method"], path)
        protocol = request.protocol = protocol_of_caller(route, headers)
        request.fold_message = self._fold_message == "always" or (
            self._fold_message == "sdk"
            and (bool(protocol and protocol.always_folds) or _is_stock_sdk(headers))
        )
        callers_id = headers.get(b"x-request-id", b"").decode("latin-1")
        attempt = headers.get(b"x-stainless-retry-count", b"")
        return Arrival(
            time.time(),
            route.path if route else None,
            bool(route and route.operation),
            scrubbed_excerpt(callers_id) if callers_id and callers_id != request.id else None,
            int(attempt) if len(attempt) < 4 and attempt.isdigit() else None,
        )


class _Exchange:
    """One request, from its span's start to its record."""

    def __init__(self, scope: Scope, request: RequestContext, arrival: Arrival, send: Send) -> None:
        self._scope = scope
        self._request = request
        self._arrival = arrival
        # Before the last byte, because that is when a framework ends a server span of its own.
        self._responder = Responder(send, request, before_end=self._finish)
        self._span: Span = INVALID_SPAN
        self._is_traced = self._is_finished = self._is_cancelled = False
        self._attached: object = None
        self._crash: Exception | None = None

    def open_span(self, headers: Mapping[bytes, bytes]) -> None:
        scope, self._is_traced = self._scope, True
        known = {attributes.REQUEST_ID: self._request.id}
        if self._arrival.client_request_id:
            known[attributes.CLIENT_REQUEST_ID] = self._arrival.client_request_id
        if _opened_by_other_instrumentation(outer := trace.get_current_span()):
            self._span = outer
            outer.set_attributes(known)
            return
        # Without this, a FastAPI app inside us starts a second server span in a trace of its own.
        scope.setdefault("fastapi.telemetry", None)
        parent = None
        if b"traceparent" in headers or b"baggage" in headers:
            carrier = {
                name.decode("latin-1"): text.decode("latin-1")
                for name, text in headers.items()
                if len(text) <= _MAX_HEADER_BYTES
            }
            parent = propagate.extract(carrier)
        path = scope["path"]
        method = known["http.request.method"] = _method(scope)
        known["url.scheme"] = scope.get("scheme", "http")
        known["url.path"] = path if path == self._arrival.route else scrubbed_excerpt(path)
        name = method.replace("_OTHER", "HTTP")
        self._span = _tracer.start_span(name, parent, SpanKind.SERVER, known)
        self._attached = context.attach(trace.set_span_in_context(self._span, parent))

    async def serve(self, app: ASGIApp, receive: Receive) -> None:
        responder = self._responder

        async def watching_receive() -> Message:
            message = await receive()
            self._is_cancelled |= message["type"] == "http.disconnect"
            return message

        try:
            await app(self._scope, watching_receive, responder.send)
            await responder.release()
        except asyncio.CancelledError:
            self._is_cancelled = True
            raise
        except Exception as raised:
            await self._fail(_only_member(raised))
        finally:
            responder.close()
            self._finish()
            if self._attached:
                context.detach(self._attached)  # type: ignore[arg-type]
                self._span.end()
            # The responder refers back to us, and a collection would come too late for a body.
            del self._responder
            self._crash = None

    async def _fail(self, error: Exception) -> None:
        if isinstance(error, ClientDisconnect):
            self._is_cancelled = True
            return
        failure = error if isinstance(error, Failure) else failure_from_exception(error)
        crash = None if failure else error
        if self._responder.complete:
            # A background task failed. The caller has had the answer, so the record stands.
            log_failure(failure or failure_of_crash(error), crash)
            return
        self._crash = crash
        await self._responder.fail(failure or failure_of_crash(error))
        if error is failure:
            # The request keeps its failure, and these would keep every frame and body with it.
            error.__traceback__ = error.__context__ = None

    def _finish(self) -> None:
        if self._is_finished:
            return
        self._is_finished = True
        request, span = self._request, self._span
        failure, plan = request.failure, request.plan
        trace_id = span.get_span_context().trace_id
        # A caller may close as soon as it has a stream's end mark.
        is_whole = (
            request.stream and request.stream.completion.ended and not request.is_inside_event
        )
        cancelled = self._is_cancelled and not is_whole
        record = make_record(request, self._arrival, trace_id, time.time(), cancelled=cancelled)
        if span.is_recording():
            if route := getattr(self._scope.get("route"), "path", None):
                span.update_name(f"{_method(self._scope)} {route}")
                span.set_attribute("http.route", route)
            span.set_attributes(span_attributes(record))
            self._mark_failure(record.status)
        if failure and (self._crash or self._is_traced):
            log_failure(failure, self._crash)
        if failure and failure.code is Code.ALLOWANCE_EXHAUSTED and plan:
            emit(CapExhausted(limit_usd=plan.limit_usd, trialing=plan.trialing))
        if request.on_record:
            request.on_record(record)

    def _mark_failure(self, status: int | None) -> None:
        span, failure = self._span, self._request.failure
        if failure is None:
            if status and status >= 500:
                span.set_attribute(attributes.ERROR_TYPE, str(status))
                span.set_status(StatusCode.ERROR)
            return
        attributes.record_failure(span, failure)
        if self._crash:
            # Scrubbed here, because the host may export this span with no `configure` of ours.
            whole = "".join(traceback.format_exception(self._crash))
            said = describe_failure(self._crash, "no message", 400)
            texts = {"exception.message": said, "exception.stacktrace": scrub(whole)}
            span.record_exception(self._crash, texts)
        # A 4xx is the caller's state, unless a 200 had already promised more.
        if not status or not 400 <= status < 500:
            span.set_status(StatusCode.ERROR, failure.code)


def failure_of_crash(error: BaseException) -> Failure:
    detail = describe_failure(error, "no message", 400)
    failure = Failure(Code.UPSTREAM_UNAVAILABLE, detail=f"{type(error).__name__}: {detail}")
    failure.reason = GatewayReason.CRASH
    return failure


def _is_stock_sdk(headers: Mapping[bytes, bytes]) -> bool:
    agent = headers.get(b"user-agent", b"")[:300]
    return b"x-stainless-lang" in headers or _SDK_AGENT.search(agent) is not None


def _method(scope: Scope) -> str:
    method: str = scope["method"]
    return method if method in _METHODS else "_OTHER"


def _only_member(error: Exception) -> Exception:
    """Task groups wrap what a handler raised."""
    while isinstance(error, ExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    return error


def _opened_by_other_instrumentation(span: Span) -> bool:
    return (
        span.is_recording()
        and getattr(span, "kind", None) is SpanKind.SERVER
        and attributes.REQUEST_ID not in getattr(span, "attributes", ())
    )


def _flushing_at_shutdown(send: Send) -> Send:
    # uvicorn raises SIGTERM again when it has stopped, so exit handlers never run.
    async def flushing_send(message: Message) -> None:
        if message["type"].startswith("lifespan.shutdown."):
            await asyncio.to_thread(flush)
        await send(message)

    return flushing_send
