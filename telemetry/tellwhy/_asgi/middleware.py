"""The request id, the server span and the one error boundary of an ASGI app."""

import asyncio
import re
import uuid
from collections.abc import Collection
from typing import Literal

from opentelemetry.trace import Span, StatusCode
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tellwhy import _attributes as attributes
from tellwhy._asgi.responder import Responder
from tellwhy._asgi.server_span import name_after_route, server_span
from tellwhy._context import RequestContext, current_request
from tellwhy._errors.catalogue import DEFAULT_CATALOGUE, Catalogue
from tellwhy._errors.codes import Code
from tellwhy._errors.describe import describe_failure
from tellwhy._errors.failure import Failure
from tellwhy._runtime.configure import flush
from tellwhy._runtime.logs import log_failure

_USABLE_ID = re.compile(rb"[A-Za-z0-9][A-Za-z0-9_.:-]{0,127}")
_KEY_HEADERS = (b"authorization", b"x-api-key", b"api-key")
# Anything shorter could be an ordinary word.
_SHORTEST_SECRET = 12


class Middleware:
    """Wrap an ASGI app, or pass this class to `add_middleware`.

    Every response gets `x-request-id`. A raised `Failure`, a crash and FastAPI's validation error
    become the envelope and one log line; other responses are left alone. Only a service behind
    another one should `trust_request_id`. Paths in `untraced`, such as health checks, get no span
    and, short of a crash, no log line.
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
            traced = scope["path"] not in self._untraced
            with server_span(scope, headers, request.id, traced=traced) as span:
                await self._serve(scope, receive, send, request, span)
        finally:
            current_request.reset(token)

    def _begin(self, headers: dict[bytes, bytes]) -> RequestContext:
        incoming = headers.get(b"x-request-id", b"")
        adopt = self._trust_request_id and _USABLE_ID.fullmatch(incoming)
        from_sdk = self._fold_message == "sdk" and b"x-stainless-lang" in headers
        presented = (word for name in _KEY_HEADERS for word in headers.get(name, b"").split()[:4])
        return RequestContext(
            incoming.decode() if adopt else str(uuid.uuid4()),
            self._catalogue,
            from_sdk or self._fold_message == "always",
            tuple(key.decode("latin-1") for key in presented if len(key) >= _SHORTEST_SECRET),
        )

    async def _serve(
        self,
        scope: Scope,
        receive: Receive,
        send: Send,
        request: RequestContext,
        span: Span,
    ) -> None:
        crash: Exception | None = None
        marked = False

        def mark_span() -> None:
            nonlocal marked
            marked = True
            if span.is_recording():
                name_after_route(span, scope)
                _mark(span, request, responder.status, crash)

        # Before the last byte, because that is when a framework ends a server span of its own.
        responder = Responder(send, request, before_end=mark_span)
        try:
            await self.app(scope, receive, responder.send)
            await responder.release()
        except asyncio.CancelledError:
            span.set_attribute(attributes.CANCELLED, True)
            raise
        except Exception as raised:
            error = _only_member(raised)
            if isinstance(error, ClientDisconnect):
                span.set_attribute(attributes.CANCELLED, True)
            else:
                crash, marked = None if isinstance(error, Failure) else error, False
                await responder.fail(
                    error if isinstance(error, Failure) else failure_of_crash(error)
                )
        finally:
            if not marked:
                mark_span()
            if request.failure and (crash or scope["path"] not in self._untraced):
                log_failure(request.failure, crash)


def failure_of_crash(error: BaseException) -> Failure:
    detail = describe_failure(error, "no message", 400)
    return Failure(Code.UPSTREAM_UNAVAILABLE, detail=f"{type(error).__name__}: {detail}")


def _only_member(error: Exception) -> Exception:
    """Task groups wrap what a handler raised."""
    while isinstance(error, ExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    return error


def _mark(span: Span, request: RequestContext, status: int | None, crash: Exception | None) -> None:
    if status:
        span.set_attribute("http.response.status_code", status)
    if request.account_id:
        span.set_attribute(attributes.ACCOUNT_ID, request.account_id)
    failure = request.failure
    if failure is None:
        if status and status >= 500:
            span.set_attribute(attributes.ERROR_TYPE, str(status))
            span.set_status(StatusCode.ERROR)
        return
    attributes.record_failure(span, failure)
    if crash:
        span.record_exception(crash)
    # A 4xx is the caller's state, unless a 200 had already promised more.
    if not status or not 400 <= status < 500:
        span.set_status(StatusCode.ERROR, failure.code)


def _flushing_at_shutdown(send: Send) -> Send:
    # uvicorn raises SIGTERM again when it has stopped, so exit handlers never run.
    async def flushing_send(message: Message) -> None:
        if message["type"].startswith("lifespan.shutdown."):
            await asyncio.to_thread(flush)
        await send(message)

    return flushing_send
