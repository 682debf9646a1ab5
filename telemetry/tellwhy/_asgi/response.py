"""The one way in which an error leaves a service: as a response, or as a stream's last event."""

import asyncio
import copy
import json
import re
import time
import uuid
from collections.abc import Callable

from starlette.responses import Response
from starlette.types import Message, Send

from tellwhy._context import RequestContext, current_request
from tellwhy._errors.codes import Cause, Code
from tellwhy._errors.context import request_id
from tellwhy._errors.failure import Failure, wait_seconds
from tellwhy._protocols import PROTOCOLS
from tellwhy._protocols.protocol import UNDECODABLE, Document, Protocol
from tellwhy._scrubbing import scrub

_ID_HEADERS = (b"x-request-id", b"request-id")
_BODY_MESSAGES = ("http.response.body", "http.response.pathsend", "http.response.zerocopysend")
_PARAMETER = re.compile(r"[\w.-]{1,64}", re.ASCII)
# A framework raises a crash again as soon as it has sent its own 500.
_CRASH_FOLLOWS_WITHIN_S = 0.05
_ENTRY_OF_CAUSE = {
    Cause.QUOTA: "upstream_refused",
    Cause.CREDENTIAL: "upstream_refused",
    Cause.RATE: "rate_limited",
    Cause.REQUEST: "bad_request",
    Cause.OUTAGE: "upstream_unavailable",
}


def error_response(
    failure: Failure | Code | str,
    message: str | None = None,
    action: str | None = None,
    url: str | None = None,
) -> Response:
    """The envelope for a failure, or for a code and its words, with its status and headers.

    Returning it under `Middleware` does the same as raising the failure.
    """
    if not isinstance(failure, Failure):
        failure = Failure(failure, message, action, url)
    failure = answerable(failure)
    code = failure.code or Code.UPSTREAM_UNAVAILABLE
    headers = {
        "cache-control": "private, no-store",
        "x-should-retry": "true" if failure.should_retry else "false",
    }
    if code is Code.RATE_LIMITED:
        headers["retry-after"] = str(wait_seconds(failure.retry_after))
    if request := current_request.get():
        request.failure = failure
    else:
        headers["x-request-id"] = headers["request-id"] = str(failure.request_id)
    return Response(
        json.dumps(_error_body(failure, request), separators=(",", ":")),
        code.status,
        headers,
        "application/json",
    )


def answerable(failure: Failure) -> Failure:
    """The failure as a caller may see it: with a code, a request id and no provider's words."""
    if failure.code is None:
        failure = Failure.from_catalogue(
            _ENTRY_OF_CAUSE[failure.cause or Cause.OUTAGE],
            retry_after=failure.retry_after,
            should_retry=failure.should_retry,
            cause=failure.cause,
            detail=failure.detail or failure.message,
        )
    if failure.request_id is None:
        # A copy, because a failure made at import time is raised by many requests.
        failure = copy.copy(failure)
        failure.request_id = request_id() or str(uuid.uuid4())
    return failure


def error_event(failure: Failure, request: RequestContext) -> bytes:
    """The last event of a stream that has failed."""
    body, last_event = _error_body(failure, request), request.stream and request.stream.last_event()
    protocol = _protocol_of(request) or PROTOCOLS["other"]
    return protocol.error_event(body, failure, last_event or {})


def _error_body(failure: Failure, request: RequestContext | None) -> Document:
    envelope = failure.envelope(fold_message=bool(request and request.fold_message))
    for words in ("message", "action", "url"):
        if text := envelope["error"].get(words):
            envelope["error"][words] = scrub(text)
    protocol = request and _protocol_of(request)
    return protocol.error_body(envelope, failure) if protocol else envelope


def _protocol_of(request: RequestContext) -> Protocol | None:
    """On a route of the service's own, a relayed stream still shows what its client speaks."""
    return request.protocol or (request.stream.protocol if request.stream else None)


class Responder:
    """Watches an app's response, so that a failure can still be answered with the envelope.

    It holds back a 500 or a 422 that a framework may have made of a crash or a validation error.
    It also holds a guarded stream's headers until the first event, and keeps that stream alive.
    """

    def __init__(self, send: Send, request: RequestContext, before_end: Callable[[], None]) -> None:
        self.complete = False
        self._send = send
        self._request = request
        self._before_end = before_end
        self._held: list[Message] = []
        self._timer: asyncio.Task[None] | None = None
        self._is_event_stream = self._has_body = False

    async def send(self, message: Message) -> None:
        self._has_body = self._has_body or bool(message.get("body"))
        if self._is_event_stream and message.get("more_body") and not self.complete:
            self._request.written_at = time.monotonic()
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
        self.close()
        self._held.clear()
        if self._request.status is None:
            response = error_response(failure)
            start = {"status": response.status_code, "headers": response.raw_headers}
            await self._forward({"type": "http.response.start", **start})
            await self._forward({"type": "http.response.body", "body": response.body})
            return
        self._request.failure = failure = answerable(failure)
        # Any other half-sent body is left unfinished, so that the server cuts the connection.
        if self._is_event_stream and not self._request.is_inside_event:
            event = error_event(failure, self._request)
            await self._forward({"type": "http.response.body", "body": event})

    def close(self) -> None:
        if self._timer and self._timer is not asyncio.current_task():
            self._timer.cancel()
        self._timer = None

    async def _start(self, start: Message) -> None:
        request = self._request
        if start["status"] < 400:
            # The app made an error response, and then found a way to succeed.
            request.failure = None
        if request.keep_alive_s and start["status"] < 300 and _is_event_stream(start):
            # Later headers replace earlier ones, unless a keep-alive has taken those out.
            self._held = [start] if request.status is None else []
            self._timer = self._timer or asyncio.create_task(self._keep_alive(request.keep_alive_s))
            return
        self.close()
        self._held = [start]
        if start["status"] not in (422, 500):
            await self.release()

    async def _decide(self, body: Message) -> None:
        status = self._held[0]["status"]
        failure = _validation_failure(body) if status == 422 else None
        if failure := failure or (self._request.failure if status < 300 else None):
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
        self._request.written_at = time.monotonic()
        while True:
            await asyncio.sleep(self._request.written_at + interval_s - time.monotonic())
            if self._request.is_inside_event:
                self._request.written_at = time.monotonic()
            elif time.monotonic() >= self._request.written_at + interval_s:
                await self.release()
                beat = _keep_alive_bytes(self._request, after_an_event=self._has_body)
                self._request.written_at = time.monotonic()
                await self._forward({"type": "http.response.body", "body": beat, "more_body": True})

    async def _forward(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._request.status = message["status"]
            self._is_event_stream = _is_event_stream(message)
            self._request.written_at = time.monotonic()
            headers = [pair for pair in message.get("headers", ()) if pair[0] not in _ID_HEADERS]
            request_id = self._request.id.encode()
            headers += [(name, request_id) for name in _ID_HEADERS]
            message = {**message, "headers": headers}
        elif message["type"] in _BODY_MESSAGES:
            if self.complete:
                return
            if not message.get("more_body"):
                self.complete = True
                self.close()
                self._before_end()
        await self._send(message)


def _is_event_stream(start: Message) -> bool:
    return any(
        name.lower() == b"content-type" and value.startswith(b"text/event-stream")
        for name, value in start.get("headers", ())
    )


def _keep_alive_bytes(request: RequestContext, *, after_an_event: bool) -> bytes:
    """The first event may have been read, and still be waiting to go out."""
    stream = request.stream
    protocol = _protocol_of(request) or PROTOCOLS["other"]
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
