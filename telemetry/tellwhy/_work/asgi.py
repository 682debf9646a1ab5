"""The door for ASGI apps."""

import asyncio
import copy
import json
import re
import sys
import time
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

from tellwhy._diagnosis.describe import class_names
from tellwhy._errors.failure import Failure
from tellwhy._protocols import PROTOCOLS
from tellwhy._protocols.json_text import UNDECODABLE
from tellwhy._runtime.export import flush
from tellwhy._work.envelope import ID_HEADERS, envelope_parts, error_event, protocol_of
from tellwhy._work.http import WORK_KEY, HttpDoor
from tellwhy._work.lifecycle import Lifecycle
from tellwhy._work.work import Work

Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

_ID_HEADERS = tuple(map(str.encode, ID_HEADERS))
_BODY_MESSAGES = ("http.response.body", "http.response.pathsend", "http.response.zerocopysend")
_PARAMETER = re.compile(r"[\w.-]{1,64}", re.ASCII)
# A framework raises a crash again as soon as it has sent its own 500.
_CRASH_FOLLOWS_WITHIN_S = 0.05
_MAX_LAYERS = 64


class Middleware(HttpDoor):
    """Wrap an ASGI app, or pass this class to `add_middleware`.

    Every response gets `x-request-id`. A raised `Failure`, the error of a model call, a crash and
    FastAPI's validation error become the envelope and one log line; other responses are left
    alone. Only a service behind another one should `trust_request_id`. Paths in `untraced`, such
    as health checks, get no span and, short of a crash, no log line.
    """

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self.app(scope, receive, _flushing_at_shutdown(send))
            return
        if scope["type"] != "http" or WORK_KEY in scope:
            await self.app(scope, receive, send)
            return
        scheme, headers = scope.get("scheme", "http"), dict(scope["headers"])
        lifecycle = self._begin(scope["method"], scope["path"], scheme, headers)
        scope[WORK_KEY] = lifecycle.work
        # Without this, a FastAPI app inside us starts a second server span in a trace of its own.
        scope.setdefault("fastapi.telemetry", None)
        responder = _Responder(self.app, scope, send, lifecycle)

        async def watching_receive() -> Message:
            message = await receive()
            lifecycle.is_cancelled |= message["type"] == "http.disconnect"
            return message

        with lifecycle:
            try:
                await self.app(scope, watching_receive, responder.send)
                await responder.release()
            except asyncio.CancelledError:
                lifecycle.is_cancelled = True
                raise
            except Exception as error:
                if not isinstance(error, Failure) and _is_disconnect(error):
                    lifecycle.is_cancelled = True
                else:
                    await responder.fail(lifecycle.caught(error))
                if isinstance(error, Failure):
                    # The work keeps its failure, and these would keep every frame and body with it.
                    error.__traceback__ = error.__context__ = None
            finally:
                responder.finish()
                lifecycle.end()


class _Responder:
    """Watches an app's response, so that a failure can still be answered with the envelope.

    It holds back a 500 or a 422 that a framework may have made of a crash or a validation error.
    It also holds a guarded stream's headers until the first event, and keeps that stream alive.
    """

    def __init__(self, app: object, scope: Scope, send: Send, lifecycle: Lifecycle) -> None:
        self._app = app
        self._scope = scope
        self._send = send
        self._lifecycle = lifecycle
        self._work = lifecycle.work
        self._held: list[Message] = []
        self._timer: asyncio.Task[None] | None = None
        self._is_event_stream = self._has_body = self._is_complete = False

    async def send(self, message: Message) -> None:
        self._has_body = self._has_body or bool(message.get("body"))
        if self._is_event_stream and message.get("more_body") and not self._is_complete:
            self._work.written_at = time.monotonic()
            await self._send(message)
        elif message["type"] == "http.response.start":
            await self._start(message)
        elif not self._held or message["type"] not in _BODY_MESSAGES:
            await self._forward(message)
        else:
            await self._decide(message)

    async def release(self) -> None:
        """Let through a response that turned out to be the app's own."""
        held, self._held = self._held, []
        for message in held:
            await self._forward(message)

    async def fail(self, failure: Failure) -> None:
        """Answer with the envelope, as far as what has gone out allows."""
        self._stop_timer()
        self._held.clear()
        if self._is_complete:
            return
        self._work.failure = failure
        if self._work.status is None:
            await self._send_envelope(failure)
        # Any other half-sent body is left unfinished, so that the server cuts the connection.
        elif self._is_event_stream and not self._work.is_inside_event:
            event = error_event(failure, self._work)
            await self._forward({"type": "http.response.body", "body": event})

    def finish(self) -> None:
        self._stop_timer()
        self._lifecycle.http_route = getattr(self._scope.get("route"), "path", None)
        self._lifecycle.finish()

    async def _send_envelope(self, failure: Failure) -> None:
        body, status, headers = envelope_parts(failure, self._work)

        async def envelope(_scope: Scope, _receive: object, send: Send) -> None:
            raw = [(name.encode(), value.encode()) for name, value in headers.items()]
            await send({"type": "http.response.start", "status": status, "headers": raw})
            await send({"type": "http.response.body", "body": body})

        await _behind_cors_of(self._app, envelope)(self._scope, None, self._forward)

    def _stop_timer(self) -> None:
        if self._timer and self._timer is not asyncio.current_task():
            self._timer.cancel()
        self._timer = None

    async def _start(self, start: Message) -> None:
        work = self._work
        if start["status"] < 400:
            # The app made an error response, and then found a way to succeed.
            work.failure = None
        if work.keep_alive_s and start["status"] < 300 and _is_event_stream(start):
            # Later headers replace earlier ones, unless a keep-alive has taken those out.
            self._held = [start] if work.status is None else []
            self._timer = self._timer or asyncio.create_task(self._keep_alive(work.keep_alive_s))
            return
        self._stop_timer()
        self._held = [start]
        if start["status"] not in (422, 500):
            await self.release()

    async def _decide(self, body: Message) -> None:
        status = self._held[0]["status"]
        if status == 500 and self._work.unhandled:
            return await self.fail(self._lifecycle.caught(self._work.unhandled))
        failure = _validation_failure(body) if status == 422 else None
        if failure := failure or (self._work.failure if status < 300 else None):
            return await self.fail(failure)
        self._held.append(body)
        if status == 500 and not body.get("more_body"):
            self._timer = asyncio.create_task(self._release_unless_it_crashed())
            return None
        return await self.release()

    async def _release_unless_it_crashed(self) -> None:
        await asyncio.sleep(_CRASH_FOLLOWS_WITHIN_S)
        self._timer = None
        await self.release()

    async def _keep_alive(self, interval_s: float) -> None:
        self._work.written_at = time.monotonic()
        while True:
            await asyncio.sleep(self._work.written_at + interval_s - time.monotonic())
            if self._work.is_inside_event:
                self._work.written_at = time.monotonic()
            elif time.monotonic() >= self._work.written_at + interval_s:
                await self.release()
                beat = _keep_alive_bytes(self._work, after_an_event=self._has_body)
                self._work.written_at = time.monotonic()
                await self._forward({"type": "http.response.body", "body": beat, "more_body": True})

    async def _forward(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._work.status = message["status"]
            self._is_event_stream = _is_event_stream(message)
            self._work.written_at = time.monotonic()
            headers = [pair for pair in message.get("headers", ()) if pair[0] not in _ID_HEADERS]
            request_id = self._work.id.encode()
            headers += [(name, request_id) for name in _ID_HEADERS]
            message = {**message, "headers": headers}
        elif message["type"] in _BODY_MESSAGES:
            if self._is_complete:
                return
            if not message.get("more_body"):
                self._is_complete = True
                # Before the last byte, at which a framework ends a server span of its own.
                self.finish()
        await self._send(message)


def _behind_cors_of(app: Any, envelope: Any) -> Any:
    """An exception bypasses an inner `CORSMiddleware`, so the envelope is sent through a copy."""
    if cors := sys.modules.get("starlette.middleware.cors"):
        for _ in range(_MAX_LAYERS):
            if isinstance(app, cors.CORSMiddleware):
                layer = copy.copy(app)
                layer.app = envelope
                return layer
            if not (app := getattr(app, "middleware_stack", None) or getattr(app, "app", None)):
                break
    return envelope


def _is_event_stream(start: Message) -> bool:
    for name, value in start.get("headers", ()):
        if value.startswith(b"text/event-stream") and name.lower() == b"content-type":
            return True
    return False


def _keep_alive_bytes(work: Work, *, after_an_event: bool) -> bytes:
    """The first event may have been read, and still be waiting to go out."""
    stream = work.stream
    protocol = protocol_of(work) or PROTOCOLS["other"]
    if event := protocol.keep_alive(stream.last_event() if stream and after_an_event else {}):
        return event
    # Once an event has had an id, OpenAI's SDK takes a blank line for an event with no data.
    return b": keep-alive\n" if stream and stream.has_event_ids else b": keep-alive\n\n"


def _validation_failure(message: Message) -> Failure | None:
    """Read FastAPI's list of problems. Its `input` and `msg` can quote the caller's data."""
    try:
        problem = json.loads(message.get("body", b""))["detail"][0]
        kind, (source, *path) = problem["type"], problem["loc"]
    except (*UNDECODABLE, LookupError, TypeError):
        return None
    if kind == "json_invalid":
        return Failure.from_catalogue("unparseable", {"problem": "it is not valid JSON"})
    name = ".".join(map(str, path)) or str(source)
    parameter = name if _PARAMETER.fullmatch(name) else None
    return Failure.from_catalogue(
        "invalid_parameter", {"parameter": parameter}, detail=f"{source} {parameter or ''}: {kind}"
    )


def _is_disconnect(error: Exception) -> bool:
    if isinstance(error, ExceptionGroup):
        return all(map(_is_disconnect, error.exceptions))
    return "ClientDisconnect" in class_names(error)


def _flushing_at_shutdown(send: Send) -> Send:
    # uvicorn raises SIGTERM again when it has stopped, so exit handlers never run.
    async def flushing_send(message: Message) -> None:
        if message["type"].startswith("lifespan.shutdown."):
            await asyncio.to_thread(flush)
        await send(message)

    return flushing_send
