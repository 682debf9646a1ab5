"""Watches an app's response, so that a failure can still be answered with the envelope."""

import json
import re
from collections.abc import Callable

from starlette.types import Message, Send

from tellwhy._asgi.response import answerable, envelope_bytes, error_response
from tellwhy._context import RequestContext
from tellwhy._errors.failure import Failure

_ID_HEADERS = (b"x-request-id", b"request-id")
_PARAMETER = re.compile(r"[\w.-]{1,64}", re.ASCII)


class Responder:
    """`status` is the one that went out, if any has."""

    def __init__(self, send: Send, request: RequestContext, before_end: Callable[[], None]) -> None:
        self._before_end = before_end
        self.status: int | None = None
        self._send = send
        self._request = request
        self._held: list[Message] = []
        self._is_event_stream = False
        self._complete = False

    async def send(self, message: Message) -> None:
        # A framework inside us answers a crash with its own 500 before it lets us see the
        # exception, and a validation error with a 422 that echoes the input.
        if message["type"] == "http.response.start" and message["status"] in (422, 500):
            self._held.append(message)
        elif not self._held:
            await self._forward(message)
        elif self._held[0]["status"] == 422 and (invalid := _validation_failure(message)):
            await self.fail(invalid)
        else:
            self._held.append(message)
            if self._held[0]["status"] == 422 or message.get("more_body"):
                await self.release()

    async def release(self) -> None:
        """Let through a response that turned out to be the app's own."""
        held, self._held = self._held, []
        for message in held:
            await self._forward(message)

    async def fail(self, failure: Failure) -> None:
        """Answer with the envelope, as far as what has gone out allows."""
        self._held.clear()
        if self.status is None:
            response = error_response(failure)
            start = {"status": response.status_code, "headers": response.raw_headers}
            await self._forward({"type": "http.response.start", **start})
            await self._forward({"type": "http.response.body", "body": response.body})
            return
        self._request.failure = failure = answerable(failure)
        # Any other half-sent body is left unfinished, so that the server cuts the connection.
        if self._is_event_stream and not self._complete:
            event = b"data: %b\n\n" % envelope_bytes(failure)
            await self._forward({"type": "http.response.body", "body": event})

    async def _forward(self, message: Message) -> None:
        if self._complete and message["type"] == "http.response.body":
            return
        if message["type"] == "http.response.start":
            message = self._started(message)
        else:
            self._complete = not message.get("more_body")
            if self._complete:
                self._before_end()
        await self._send(message)

    def _started(self, start: Message) -> Message:
        self.status = start["status"]
        if start["status"] < 400:
            # The app made an error response, and then found a way to succeed.
            self._request.failure = None
        headers = [pair for pair in start.get("headers", ()) if pair[0] not in _ID_HEADERS]
        self._is_event_stream = any(value.startswith(b"text/event-stream") for _, value in headers)
        request_id = self._request.id.encode()
        return {**start, "headers": [*headers, *((name, request_id) for name in _ID_HEADERS)]}


def _validation_failure(message: Message) -> Failure | None:
    """Read FastAPI's list of problems. Its `input` and `msg` can quote the caller's data."""
    try:
        problem = json.loads(message.get("body", b""))["detail"][0]
        kind, (source, *path) = problem["type"], problem["loc"]
    except (ValueError, LookupError, TypeError, RecursionError):
        return None
    if kind == "json_invalid":
        return Failure.from_catalogue("unparseable", {"problem": "it is not valid JSON"})
    name = ".".join(map(str, path)) or str(source)
    parameter = name if _PARAMETER.fullmatch(name) else None
    return Failure.from_catalogue(
        "invalid_parameter", {"parameter": parameter}, detail=f"{source} {parameter or ''}: {kind}"
    )
