"""Passes an upstream's answer to the caller as it comes, for as long as it is a good one."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import aiohttp

from tellwhy import Cause, Diagnosis, Reason, Rule, Scope
from tellwhy._internal import Completion, ResponseReader, Work
from tellwhy_services.gateway.downstream import PIECE_BYTES, Downstream
from tellwhy_services.gateway.headers import headers_down
from tellwhy_services.gateway.request import ClientRequest, RawHeaders
from tellwhy_services.gateway.upstream import TRANSPORT_ERRORS, Upstream
from tellwhy_services.internals.aiohttp_client import Splice, read_joined, wake_if_garbled

STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-store"),
    # Or else nginx in front of the gateway holds events back.
    (b"x-accel-buffering", b"no"),
)
_ERROR_BODY_WAIT_S = 5
_CHECK_S = 3
# An answer that is kept, such as a list of models, is parsed whole on the event loop.
_MAX_KEPT_OBJECTS = 200_000
# The body's end follows its last event closely. Once it is read, the socket can be used again.
_LINGER_S = 0.1


@dataclass(slots=True)
class AdmittedRequest:
    """An admitted request: what stays the same from one try to the next."""

    context: Work
    request: ClientRequest
    downstream: Downstream
    rules: Sequence[Rule]
    timeout_s: float
    own_key: str | None = None
    is_forwarded: bool = False


class Observer(Protocol):
    async def on_answer(self, upstream: Upstream, completion: Completion) -> None:
        """Awaited before the caller sees an answer's start, and again before its end."""

    def on_output(self, upstream: Upstream) -> None:
        """Called at a stream's first output."""


class Relay:
    """A success's last bytes are left in `unsent`, because sending them makes the request's record.

    Without an `observer`, all of the answer is left there.
    """

    def __init__(
        self, admitted: AdmittedRequest, upstream: Upstream, observer: Observer | None
    ) -> None:
        self.watchdog = _Watchdog(admitted.timeout_s)
        self.uses_internals = False
        self.reader: ResponseReader | None = None
        # Where a failure would have shown.
        self.source = "transport"
        self.started_at = time.monotonic()
        self.first_output_s: float | None = None
        # A part of the answer has been passed on.
        self.has_started = False
        self.unsent = b""
        self._admitted = admitted
        self._upstream = upstream
        self._observer = observer

    def silent_s(self) -> float | None:
        """For how long no output has come. None while it is the caller that we wait for."""
        if self.first_output_s is None:
            return time.monotonic() - self.started_at
        return None if self.watchdog.is_paused else time.monotonic() - self.watchdog.fed_at

    def unsent_document(self) -> dict[str, Any]:
        """The answer that is left in `unsent`, or nothing if that is no JSON object."""
        return next(self.reader.documents(self.unsent), {}) if self.reader else {}

    async def run(self, response: aiohttp.ClientResponse) -> Diagnosis | None:
        admitted, read = self._admitted, response.content.readany
        if self.uses_internals:
            self.watchdog.response, read = response, partial(read_joined, response.content)
        request, is_ok = admitted.request, 200 <= response.status < 300
        reader = self.reader = ResponseReader(
            response.status,
            response.headers,
            route=request.route,
            rules=admitted.rules,
            request=request.body,
        )
        if reader.is_opaque:
            await self._relay_opaque(response)
            return None
        if not is_ok:
            self.watchdog.shorten(_ERROR_BODY_WAIT_S)
        size, good = 0, b""
        while not (good or reader.done) and (piece := await read()):
            good = reader.feed(piece)
            if reader.is_stream:
                self.source = "stream"
            elif (size := size + len(piece)) > PIECE_BYTES:
                admitted.downstream.hold(len(piece))
        if good and self._observer:
            return self._unasked_stream() or await self._relay_stream(response, reader, good)
        whole = good + reader.close()
        self.source = "stream" if reader.is_stream and is_ok else "response"
        if failure := reader.failure or (reader.is_stream and self._unasked_stream()):
            return failure
        self.first_output_s, self.watchdog.is_paused = time.monotonic() - self.started_at, True
        if not self._observer:
            if whole.count(b"{") + whole.count(b"[") > _MAX_KEPT_OBJECTS:
                return _unusable(
                    f"the answer has over {_MAX_KEPT_OBJECTS:,} objects", Scope.REQUEST
                )
            self.unsent = whole
        elif reader.is_stream:
            await self._start_stream(response, reader)
            await self._end_stream(reader, whole)
        else:
            await self._observer.on_answer(self._upstream, reader.completion)
            return await self._begin_plain(response, whole)
        return None

    def _unasked_stream(self) -> Diagnosis | None:
        """A caller that expects JSON cannot read events, whatever their label says."""
        request = self._admitted.request
        if request.stream or not request.route.names_model:
            return None
        if any(name == b"accept" and b"event-stream" in value for name, value in request.headers):
            return None
        return _unusable("the upstream sent an event stream, and none was asked for", Scope.MODEL)

    async def _begin_plain(self, response: aiohttp.ClientResponse, body: bytes) -> Diagnosis | None:
        if self._admitted.context.status:
            detail = "a stream was asked for, and a plain answer came after it had begun"
            return _unusable(detail, Scope.REQUEST)
        headers = self._headers(response)
        if not any(name == b"content-type" for name, _ in headers):
            headers.append((b"content-type", b"application/json"))
        self.unsent = await self._admitted.downstream.begin_plain(response.status, headers, body)
        return None

    async def _relay_stream(
        self, response: aiohttp.ClientResponse, reader: ResponseReader, good: bytes
    ) -> Diagnosis | None:
        send, events = self._admitted.downstream.send, 0
        self._note_output(reader)
        await self._start_stream(response, reader)
        with self._reading(response, reader) as read:
            while not reader.completion.ended:
                # A slow caller is not counted against the upstream.
                self.watchdog.is_paused = True
                if len(good) > PIECE_BYTES:
                    await self._send_large(good)
                elif good:
                    await send({"type": "http.response.body", "body": good, "more_body": True})
                self.watchdog.is_paused = False
                # Comments and pings do not reset the timeout.
                if events != reader.events:
                    self.watchdog.feed()
                if reader.done or not (piece := await read()):
                    good = reader.close()
                    break
                events = reader.events
                good = reader.feed(piece)
                self._note_output(reader)
        if reader.failure:
            return reader.failure
        self.watchdog.is_paused = True
        await self._end_stream(reader, good, response.content)
        return None

    @contextlib.contextmanager
    def _reading(
        self, response: aiohttp.ClientResponse, reader: ResponseReader
    ) -> Iterator[Callable[[], Awaitable[bytes]]]:
        """Reads the rest of a stream, except for the routine events that are spliced past it."""
        context, is_routine = self._admitted.context, reader.is_routine
        write, watchdog = self._admitted.downstream.write_chunk, self.watchdog
        if not (write and self.uses_internals):
            yield response.content.readany
            return

        def forward(event: bytes) -> bool:
            if is_routine(event) and write(event):
                watchdog.fed_at = context.written_at = time.monotonic()
                return True
            return False

        with Splice(response, forward) as splice:
            yield splice.read

    def _note_output(self, reader: ResponseReader) -> None:
        """An opening event proves nothing: a server sends it before its model has begun."""
        is_query = not self._admitted.request.route.operation
        if self.first_output_s is None and (reader.completion.is_answer or is_query):
            self.first_output_s = time.monotonic() - self.started_at
            if self._observer:
                self._observer.on_output(self._upstream)

    async def _start_stream(self, response: aiohttp.ClientResponse, reader: ResponseReader) -> None:
        self._admitted.context.stream, self.has_started = reader, True
        if self._observer:
            await self._observer.on_answer(self._upstream, reader.completion)
        ours = dict(STREAM_HEADERS)
        theirs = (pair for pair in self._headers(response) if pair[0] not in ours)
        headers: RawHeaders = [*STREAM_HEADERS, *theirs]
        start = {"type": "http.response.start", "status": 200, "headers": headers}
        await self._admitted.downstream.send(start)

    async def _end_stream(
        self, reader: ResponseReader, last: bytes, rest: aiohttp.StreamReader | None = None
    ) -> None:
        downstream = self._admitted.downstream
        if self._observer:
            await self._observer.on_answer(self._upstream, reader.completion)
        if len(last) > PIECE_BYTES:
            await self._send_large(last[:-1])
            last = last[-1:]
        downstream.stop_watching()
        if rest and not (rest.at_eof() or reader.done):
            await downstream.send({"type": "http.response.body", "body": last, "more_body": True})
            last = b""
            with contextlib.suppress(*TRANSPORT_ERRORS):
                async with asyncio.timeout(_LINGER_S):
                    while len(last) < PIECE_BYTES and (piece := await rest.readany()):
                        last += reader.feed(piece)
        self.unsent = last + reader.close()

    async def _relay_opaque(self, response: aiohttp.ClientResponse) -> None:
        """Audio or a file, which holds no error that we could read."""
        downstream, self.has_started, self.source = self._admitted.downstream, True, "response"
        self.first_output_s = time.monotonic() - self.started_at
        start = {"status": response.status, "headers": self._headers(response)}
        await downstream.send({"type": "http.response.start", **start})
        while piece := await response.content.readany():
            self.watchdog.is_paused = True
            await downstream.send_in_pieces(piece)
            self.watchdog.is_paused = False
            self.watchdog.feed()

    async def _send_large(self, events: bytes) -> None:
        downstream, context = self._admitted.downstream, self._admitted.context
        downstream.hold(len(events))
        context.is_inside_event = True
        await downstream.send_in_pieces(events)
        context.is_inside_event = False
        downstream.free(len(events))

    def _headers(self, response: aiohttp.ClientResponse) -> list[tuple[bytes, bytes]]:
        admitted = self._admitted
        return headers_down(
            response.raw_headers,
            admitted.request.route.protocol,
            own_key=bool(admitted.own_key) and not self._upstream.section.shared_balance,
            forwarded=admitted.is_forwarded,
        )


def _unusable(detail: str, scope: Scope) -> Diagnosis:
    return Diagnosis(Cause.OUTAGE, Reason.UNUSABLE_RESPONSE, scope, None, detail, "gateway")


class _Watchdog:
    """One timer for a whole call. It expires `timeout` once nothing has fed it for `limit_s`."""

    def __init__(self, limit_s: float) -> None:
        self._loop = asyncio.get_running_loop()
        self.fed_at = time.monotonic()
        self.is_paused = False
        self.response: aiohttp.ClientResponse | None = None
        self._limit_s = limit_s

    def guarding(self, timeout: asyncio.Timeout) -> "_Watchdog":
        self._timeout = timeout
        return self

    def __enter__(self) -> None:
        self._timer = self._loop.call_later(min(self._limit_s, _CHECK_S), self._check)

    def __exit__(self, *_: object) -> None:
        self._timer.cancel()

    def feed(self) -> None:
        self.fed_at = time.monotonic()

    def shorten(self, limit_s: float) -> None:
        self._limit_s, self.fed_at = min(limit_s, self._limit_s), time.monotonic()

    def _check(self) -> None:
        if self.response:
            wake_if_garbled(self.response)
        left_s = self._limit_s if self.is_paused else self.fed_at + self._limit_s - time.monotonic()
        if left_s > 0:
            self._timer = self._loop.call_later(min(left_s, _CHECK_S), self._check)
        else:
            self._timeout.reschedule(0)
