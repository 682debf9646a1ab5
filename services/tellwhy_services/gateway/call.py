"""One try at one upstream, under its own span. A success is passed to the caller as it comes."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

import aiohttp
from opentelemetry import propagate, trace
from opentelemetry.trace import SpanKind, StatusCode

from tellwhy import Cause, Diagnosis, Failure, Reason, Rule, Scope, scrub
from tellwhy._internal import (
    Completion,
    ConnectionFailure,
    RequestContext,
    ResponseReader,
    UpstreamCall,
    attributes,
    upstream_request_id,
)
from tellwhy_services.gateway.downstream import PIECE_BYTES, Downstream
from tellwhy_services.gateway.request import ClientRequest, RawHeaders
from tellwhy_services.gateway.splice import Splice
from tellwhy_services.gateway.upstream import (
    CONNECT_ERRORS,
    TRANSPORT_ERRORS,
    Upstream,
    diagnose_aiohttp,
    forget_frames,
    wake_if_garbled,
    watch_new_sockets,
)

STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-store"),
    # Or else nginx in front of the gateway holds events back.
    (b"x-accel-buffering", b"no"),
)
_ERROR_BODY_WAIT_S = 5
_CHECK_S = 3
# The body's end follows its last event closely. Once it is read, the socket can be used again.
_LINGER_S = 0.1
# A socket that was closed before we wrote to it fails within one round trip.
_DEAD_SOCKET_FAILS_WITHIN_S = 1
_tracer = trace.get_tracer("tellwhy")

OnAnswer = Callable[[Completion], Awaitable[None]]


@dataclass(slots=True)
class AdmittedRequest:
    """An admitted request: what stays the same from one try to the next."""

    context: RequestContext
    request: ClientRequest
    downstream: Downstream
    rules: Sequence[Rule]
    timeout_s: float
    own_key: str | None = None
    is_forwarded: bool = False


class ProxyCall:
    """`make` gives a success to the caller, or gives back a diagnosis. Then `end` it.

    A success's last bytes are left in `unsent`, because sending them makes the request's record.
    `on_answer` is awaited before the caller sees an answer's start, and again before its end.
    Without it, all of the answer is left there. `on_output` is called at a stream's first output.
    """

    def __init__(
        self,
        admitted: AdmittedRequest,
        upstream: Upstream,
        on_answer: OnAnswer | None = None,
        on_output: Callable[[], None] = lambda: None,
    ) -> None:
        self.source = "transport"
        self.status: int | None = None
        self.transport_code: str | None = None
        self.unsent = b""
        # No upstream took the request, so it may be sent again.
        self.was_refused = self.met_dead_socket = False
        self.has_answer = False
        self._admitted = admitted
        self._upstream = upstream
        self._on_answer = on_answer
        self._on_output = on_output
        self._upstream_request_id: str | None = None
        self._reader: ResponseReader | None = None
        self._started_at = time.monotonic()
        self._span = _start_span(admitted, upstream)

    async def make(self, session: aiohttp.ClientSession) -> Diagnosis | None:
        admitted, new_sockets = self._admitted, watch_new_sockets()
        try:
            async with asyncio.timeout(None) as timeout:
                with _Watchdog(timeout, admitted.timeout_s) as watchdog:
                    async with await self._send(session) as response:
                        watchdog.response = response
                        return await self._relay(response, watchdog)
        except TRANSPORT_ERRORS as error:
            forget_frames(error)
            if self._reader and not 200 <= self._reader.status < 300:
                # An error whose body is cut or never ends keeps its status.
                self._reader.close()
                self.source = "response"
                return self._reader.failure
            diagnosis, self.transport_code = diagnose_aiohttp(error, admitted.timeout_s)
            self.was_refused = isinstance(error, CONNECT_ERRORS)
            self.met_dead_socket = (
                not (new_sockets or self._reader or self.was_refused)
                and isinstance(error, aiohttp.ClientConnectionError)
                and time.monotonic() - self._started_at < _DEAD_SOCKET_FAILS_WITHIN_S
            )
            return diagnosis

    def end(
        self,
        outcome: Failure | Diagnosis | None = None,
        held_against: ConnectionFailure | None = None,
        *,
        cancelled: bool = False,
    ) -> None:
        """The outcome is a diagnosis where another try follows, so the caller is not told of it."""
        span, waited_s = self._span, time.monotonic() - self._started_at
        completion = self._reader.completion if self._reader else Completion()
        known: dict[str, Any] = {
            "http.response.status_code": self.status,
            attributes.UPSTREAM_REQUEST_ID: self._upstream_request_id,
            attributes.CANCELLED: cancelled or None,
            "gen_ai.response.id": completion.id,
            "gen_ai.response.model": completion.model,
            "gen_ai.response.finish_reasons": completion.finish_reasons or None,
            "gen_ai.usage.input_tokens": completion.input_tokens,
            "gen_ai.usage.output_tokens": completion.output_tokens,
        }
        if isinstance(outcome, Failure):
            attributes.record_failure(span, outcome)
        elif outcome:
            known[attributes.ERROR_CAUSE] = outcome.cause.value
            known[attributes.ERROR_REASON] = known[attributes.ERROR_TYPE] = outcome.reason.value
            known[attributes.ERROR_DETAIL] = outcome.detail
        if outcome:
            span.set_status(StatusCode.ERROR, outcome.reason and outcome.reason.value)
        span.set_attributes({name: value for name, value in known.items() if value is not None})
        span.end()
        self._admitted.context.calls.append(
            UpstreamCall(
                self._upstream.name,
                self.source,
                self.status,
                self._upstream_request_id and scrub(self._upstream_request_id),
                self.transport_code,
                completion.input_tokens,
                completion.output_tokens,
                waited_s if cancelled and not self.has_answer else None,
                held_against,
            )
        )

    async def _send(self, session: aiohttp.ClientSession) -> aiohttp.ClientResponse:
        admitted = self._admitted
        headers: dict[str, str] = {}
        if self._upstream.section.propagate:
            propagate.inject(headers, trace.set_span_in_context(self._span))
            headers["x-request-id"] = admitted.context.id
        response = await self._upstream.send(
            session,
            admitted.request,
            admitted.own_key,
            forwarded=admitted.is_forwarded,
            trace_headers=headers,
        )
        self.status = response.status
        self._upstream_request_id = upstream_request_id(response.headers)
        return response

    async def _relay(
        self, response: aiohttp.ClientResponse, watchdog: "_Watchdog"
    ) -> Diagnosis | None:
        admitted, read = self._admitted, response.content.readany
        request, is_ok = admitted.request, 200 <= response.status < 300
        reader = self._reader = ResponseReader(
            response.status,
            response.headers,
            route=request.route,
            rules=admitted.rules,
            request=request.body,
        )
        if reader.is_opaque:
            await self._relay_opaque(response, watchdog)
            return None
        if not is_ok:
            watchdog.shorten(_ERROR_BODY_WAIT_S)
        size, good = 0, b""
        while not (good or reader.done) and (piece := await read()):
            good = reader.feed(piece)
            if reader.is_stream:
                self.source = "stream"
            elif (size := size + len(piece)) > PIECE_BYTES:
                admitted.downstream.hold(len(piece))
        if good and self._on_answer:
            return await self._relay_stream(response, reader, good, watchdog)
        whole = good + reader.close()
        self.source = "stream" if reader.is_stream and is_ok else "response"
        if reader.failure:
            return reader.failure
        self.has_answer = watchdog.is_paused = True
        if not self._on_answer:
            self.unsent = whole
        elif reader.is_stream:
            await self._start_stream(response, reader)
            await self._end_stream(reader, whole)
        else:
            await self._on_answer(reader.completion)
            return await self._begin_plain(response, whole)
        return None

    async def _begin_plain(self, response: aiohttp.ClientResponse, body: bytes) -> Diagnosis | None:
        if self._admitted.context.status:
            detail = "a stream was asked for, and a plain answer came after it had begun"
            reason = Reason.UNUSABLE_RESPONSE
            return Diagnosis(Cause.OUTAGE, reason, Scope.REQUEST, None, detail, "gateway")
        headers = self._headers(response)
        if not any(name == b"content-type" for name, _ in headers):
            headers.append((b"content-type", b"application/json"))
        self.unsent = await self._admitted.downstream.begin_plain(response.status, headers, body)
        return None

    async def _relay_stream(
        self,
        response: aiohttp.ClientResponse,
        reader: ResponseReader,
        good: bytes,
        watchdog: "_Watchdog",
    ) -> Diagnosis | None:
        admitted, send, events = self._admitted, self._admitted.downstream.send, 0
        self._note_output(reader)
        await self._start_stream(response, reader)
        with Splice(
            response.content, reader, admitted.downstream.servers_send, admitted.context, watchdog
        ) as source:
            while not reader.completion.ended:
                # A slow caller is not counted against the upstream.
                watchdog.is_paused = True
                if len(good) > PIECE_BYTES:
                    await self._send_large(good)
                elif good:
                    await send({"type": "http.response.body", "body": good, "more_body": True})
                watchdog.is_paused = False
                # Comments and pings alone are a stall.
                if events != reader.events:
                    watchdog.feed()
                if reader.done or not (piece := await source.read()):
                    good = reader.close()
                    break
                events = reader.events
                good = reader.feed(piece)
                self._note_output(reader)
        if reader.failure:
            return reader.failure
        watchdog.is_paused = True
        await self._end_stream(reader, good, response.content)
        return None

    def _note_output(self, reader: ResponseReader) -> None:
        """An opening event proves nothing: a server sends it before its model has begun."""
        is_query = not self._admitted.request.route.operation
        if not self.has_answer and (reader.completion.is_answer or is_query):
            self.has_answer = True
            self._on_output()

    async def _start_stream(self, response: aiohttp.ClientResponse, reader: ResponseReader) -> None:
        self._admitted.context.stream = reader
        waited_s = time.monotonic() - self._started_at
        self._span.set_attribute("gen_ai.response.time_to_first_chunk", waited_s)
        if self._on_answer:
            await self._on_answer(reader.completion)
        ours = dict(STREAM_HEADERS)
        theirs = (pair for pair in self._headers(response) if pair[0] not in ours)
        headers: RawHeaders = [*STREAM_HEADERS, *theirs]
        start = {"type": "http.response.start", "status": 200, "headers": headers}
        await self._admitted.downstream.send(start)

    async def _end_stream(
        self, reader: ResponseReader, last: bytes, rest: aiohttp.StreamReader | None = None
    ) -> None:
        downstream = self._admitted.downstream
        if self._on_answer:
            await self._on_answer(reader.completion)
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

    async def _relay_opaque(self, response: aiohttp.ClientResponse, watchdog: "_Watchdog") -> None:
        """Audio or a file, which holds no error that we could read."""
        downstream, self.has_answer, self.source = self._admitted.downstream, True, "response"
        start = {"status": response.status, "headers": self._headers(response)}
        await downstream.send({"type": "http.response.start", **start})
        while piece := await response.content.readany():
            watchdog.is_paused = True
            await downstream.send_in_pieces(piece)
            watchdog.is_paused = False
            watchdog.feed()

    async def _send_large(self, events: bytes) -> None:
        downstream, context = self._admitted.downstream, self._admitted.context
        downstream.hold(len(events))
        context.is_inside_event = True
        await downstream.send_in_pieces(events)
        context.is_inside_event = False
        downstream.let_go(len(events))

    def _headers(self, response: aiohttp.ClientResponse) -> list[tuple[bytes, bytes]]:
        admitted = self._admitted
        return self._upstream.headers_down(
            response,
            admitted.request.route.protocol,
            own_key=bool(admitted.own_key),
            forwarded=admitted.is_forwarded,
        )


class _Watchdog:
    """One timer for a whole call. It expires `timeout` once nothing has fed it for `limit_s`."""

    def __init__(self, timeout: asyncio.Timeout, limit_s: float) -> None:
        self._loop = asyncio.get_running_loop()
        self.fed_at = time.monotonic()
        self.is_paused = False
        self.response: aiohttp.ClientResponse | None = None
        self._timeout = timeout
        self._limit_s = limit_s

    def __enter__(self) -> "_Watchdog":
        self._timer = self._loop.call_later(min(self._limit_s, _CHECK_S), self._check)
        return self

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


def _start_span(admitted: AdmittedRequest, upstream: Upstream) -> trace.Span:
    """Our own, because an instrumentation's span ends at the headers and misses a broken stream."""
    route, payload = admitted.request.route, admitted.context.payload
    known: dict[str, Any] = {
        "http.request.method": route.method,
        "url.full": upstream.shown_url + route.path.removeprefix("/v1"),
        "server.address": upstream.host,
        "server.port": upstream.port,
        attributes.REQUEST_ID: admitted.context.id,
        attributes.CONNECTION: upstream.name,
    }
    if admitted.context.account_id:
        known[attributes.ACCOUNT_ID] = admitted.context.account_id
    if admitted.context.calls and route.names_model:
        known["http.request.resend_count"] = len(admitted.context.calls)
    name = route.method
    if route.operation and payload:
        name = f"{route.operation} {payload.model}"
        known["gen_ai.operation.name"] = route.operation
        known["gen_ai.provider.name"] = upstream.name
        known["gen_ai.request.model"] = payload.model
        known["gen_ai.request.stream"] = payload.stream
    return _tracer.start_span(name, kind=SpanKind.CLIENT, attributes=known)
