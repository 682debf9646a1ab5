"""One try at one upstream, under its own span. A success is passed to the caller as it comes."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Protocol

import aiohttp
from opentelemetry import propagate, trace
from opentelemetry.trace import SpanKind, StatusCode

from tellwhy import Cause, Diagnosis, Failure, Reason, Rule, Scope, scrub
from tellwhy._internal import (
    Call,
    Completion,
    Evidence,
    RequestContext,
    ResponseReader,
    Verdict,
    attributes,
    upstream_request_id,
)
from tellwhy_services.gateway.downstream import PIECE_BYTES, Downstream
from tellwhy_services.gateway.headers import headers_down
from tellwhy_services.gateway.request import ClientRequest, RawHeaders
from tellwhy_services.gateway.upstream import (
    CONNECT_ERRORS,
    TRANSPORT_ERRORS,
    Sessions,
    SocketUse,
    Upstream,
    diagnose_aiohttp,
    forget_frames,
    socket_use,
)
from tellwhy_services.internals.aiohttp_client import Splice, wake_if_garbled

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
_tracer = trace.get_tracer("tellwhy")


class Observer(Protocol):
    async def on_answer(self, upstream: Upstream, completion: Completion) -> None:
        """Awaited before the caller sees an answer's start, and again before its end."""

    def on_output(self, upstream: Upstream) -> None:
        """Called at a stream's first output."""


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
    """`make` gives a success to the caller, or a diagnosis back. Then call `served` or `failed`.

    A success's last bytes are left in `unsent`, because sending them makes the request's record.
    Without an `observer`, all of the answer is left there.
    """

    def __init__(
        self, admitted: AdmittedRequest, upstream: Upstream, observer: Observer | None = None
    ) -> None:
        self.upstream = upstream
        self.source = "transport"
        self.status: int | None = None
        self.unsent = b""
        self.never_connected = False
        # A part of the answer has been passed on.
        self.has_started = False
        self._admitted = admitted
        self._observer = observer
        self._upstream_request_id: str | None = None
        self._reader: ResponseReader | None = None
        self._uses_internals = False
        self._time = time.time()
        self._started_at = time.monotonic()
        self._first_output_s: float | None = None
        self._span = _start_span(admitted, upstream)

    @property
    def completion(self) -> Completion:
        return self._reader.completion if self._reader else Completion()

    @property
    def has_output(self) -> bool:
        return self._first_output_s is not None

    async def make(self, sessions: Sessions) -> Diagnosis | None:
        """If it raises, the call has been recorded already."""
        admitted, self._uses_internals = self._admitted, sessions.uses_internals
        watchdog = _Watchdog(admitted.timeout_s)
        try:
            async with asyncio.timeout(None) as timeout:
                with watchdog.guarding(timeout):
                    async with await self._send(sessions) as response:
                        watchdog.response = response if self._uses_internals else None
                        return await self._relay(response, watchdog)
        except TRANSPORT_ERRORS as error:
            forget_frames(error)
            if self._reader and not 200 <= self._reader.status < 300:
                # An error whose body is cut or never ends keeps its status.
                self._reader.close()
                self.source = "response"
                return self._reader.failure
            self.never_connected = isinstance(error, CONNECT_ERRORS)
            return diagnose_aiohttp(error, admitted.timeout_s)
        except BaseException as error:
            self._abandoned(watchdog, error)
            raise

    def evidence(self, diagnosis: Diagnosis) -> Evidence:
        """What this call alone tells of its failure."""
        admitted, section = self._admitted, self.upstream.section
        request = admitted.request
        # A request that names a model as well may have got its 404 for the model.
        names_stored = "{id}" in request.route.path or (
            bool(request.references.ids) and diagnosis.reason is not Reason.UNKNOWN_MODEL
        )
        return Evidence(
            "provider",
            diagnosis,
            self.status,
            "forwarded" if admitted.is_forwarded else "own" if admitted.own_key else "shared",
            router=section.router,
            shared_balance=section.shared_balance,
            names_stored=names_stored,
            # On a route that we only pass through, the caller chose the path.
            route_works=not request.route.protocol.routes,
        )

    def served(self) -> None:
        self._end("served")

    def failed(
        self, diagnosis: Diagnosis, verdict: Verdict | None, told: Failure | None = None
    ) -> None:
        """`told` is what the caller reads, where no other call follows."""
        reason = verdict and verdict.reason and str(verdict.reason)
        if told:
            attributes.record_failure(self._span, told)
        elif verdict:
            known = {
                attributes.ERROR_CAUSE: verdict.cause and verdict.cause.value,
                attributes.ERROR_REASON: reason,
                attributes.ERROR_TYPE: reason,
                attributes.ERROR_DETAIL: diagnosis.detail,
            }
            self._span.set_attributes({name: value for name, value in known.items() if value})
        self._span.set_status(StatusCode.ERROR, reason)
        self._end(
            "failed",
            verdict=verdict,
            source=self.source,
            transport_code=diagnosis.transport_code,
            detail=scrub(diagnosis.detail),
        )

    def _abandoned(self, watchdog: "_Watchdog", error: BaseException) -> None:
        """The caller hung up, or the gateway gave up, and the provider had not failed."""
        silent_s = None
        if isinstance(error, asyncio.CancelledError):
            self._span.set_attribute(attributes.CANCELLED, True)
            heard_at = watchdog.fed_at if self.has_output else self._started_at
            # While we wait for a slow caller, the silence is not the provider's.
            silent_s = (
                None if watchdog.is_paused and self.has_output else time.monotonic() - heard_at
            )
        elif isinstance(error, Failure):
            attributes.record_failure(self._span, error)
            self._span.set_status(StatusCode.ERROR, error.reason and error.reason.value)
        self._end("abandoned", silent_s=silent_s)

    def _end(self, outcome: Literal["served", "failed", "abandoned"], **more: Any) -> None:
        admitted, completion = self._admitted, self.completion
        known: dict[str, Any] = {
            "http.response.status_code": self.status,
            attributes.UPSTREAM_REQUEST_ID: self._upstream_request_id,
            "gen_ai.response.id": completion.id,
            "gen_ai.response.model": completion.model,
            "gen_ai.response.finish_reasons": completion.finish_reasons or None,
            "gen_ai.usage.input_tokens": completion.input_tokens,
            "gen_ai.usage.output_tokens": completion.output_tokens,
        }
        is_stream = bool(self._reader and self._reader.is_stream)
        if is_stream:
            known["gen_ai.response.time_to_first_chunk"] = self._first_output_s
        self._span.set_attributes({name: one for name, one in known.items() if one is not None})
        self._span.end()
        payload = admitted.context.payload
        call = Call(
            self._time,
            time.monotonic() - self._started_at,
            outcome,
            self.upstream.name,
            (payload and payload.model) or None,
            admitted.request.route.operation,
            admitted.is_forwarded or bool(admitted.own_key),
            admitted.request.stream,
            self._first_output_s if is_stream else None,
            status=self.status,
            request_id=self._upstream_request_id and scrub(self._upstream_request_id),
            input_tokens=completion.input_tokens,
            output_tokens=completion.output_tokens,
            **more,
        )
        admitted.context.calls.append(call)

    async def _send(self, sessions: Sessions) -> aiohttp.ClientResponse:
        admitted = self._admitted
        headers: dict[str, str] = {}
        if self.upstream.section.propagate:
            propagate.inject(headers, trace.set_span_in_context(self._span))
            headers["x-request-id"] = admitted.context.id
        send = partial(
            self.upstream.send,
            request=admitted.request,
            own_key=admitted.own_key,
            forwarded=admitted.is_forwarded,
            trace_headers=headers,
        )
        socket_use.set(used := SocketUse())
        try:
            response = await send(sessions.pooled)
        except aiohttp.ClientConnectionError as error:
            if isinstance(error, CONNECT_ERRORS) or not used.was_already_dead():
                raise
            forget_frames(error)
            self._span.set_attribute("http.request.resend_count", len(admitted.context.calls) + 1)
            response = await send(sessions.fresh)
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
        if good and self._observer:
            return self._unasked_stream() or await self._relay_stream(
                response, reader, good, watchdog
            )
        whole = good + reader.close()
        self.source = "stream" if reader.is_stream and is_ok else "response"
        if failure := reader.failure or (reader.is_stream and self._unasked_stream()):
            return failure
        self._first_output_s, watchdog.is_paused = time.monotonic() - self._started_at, True
        if not self._observer:
            self.unsent = whole
        elif reader.is_stream:
            await self._start_stream(response, reader)
            await self._end_stream(reader, whole)
        else:
            await self._observer.on_answer(self.upstream, reader.completion)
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
        self,
        response: aiohttp.ClientResponse,
        reader: ResponseReader,
        good: bytes,
        watchdog: "_Watchdog",
    ) -> Diagnosis | None:
        send, events = self._admitted.downstream.send, 0
        self._note_output(reader)
        await self._start_stream(response, reader)
        with self._reading(response, reader, watchdog) as read:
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
                if reader.done or not (piece := await read()):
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

    @contextlib.contextmanager
    def _reading(
        self, response: aiohttp.ClientResponse, reader: ResponseReader, watchdog: "_Watchdog"
    ) -> Iterator[Callable[[], Awaitable[bytes]]]:
        """Reads the rest of a stream, except for the routine events that are spliced past it."""
        context, is_routine = self._admitted.context, reader.is_routine
        write = self._admitted.downstream.write_chunk
        if not (write and self._uses_internals):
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
        if self._first_output_s is None and (reader.completion.is_answer or is_query):
            self._first_output_s = time.monotonic() - self._started_at
            if self._observer:
                self._observer.on_output(self.upstream)

    async def _start_stream(self, response: aiohttp.ClientResponse, reader: ResponseReader) -> None:
        self._admitted.context.stream, self.has_started = reader, True
        if self._observer:
            await self._observer.on_answer(self.upstream, reader.completion)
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
            await self._observer.on_answer(self.upstream, reader.completion)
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
        downstream, self.has_started, self.source = self._admitted.downstream, True, "response"
        self._first_output_s = time.monotonic() - self._started_at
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
        return headers_down(
            response.raw_headers,
            admitted.request.route.protocol,
            own_key=bool(admitted.own_key) and not self.upstream.section.shared_balance,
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
        name = f"{route.operation} {payload.model or ''}".rstrip()
        known["gen_ai.operation.name"] = route.operation
        known["gen_ai.provider.name"] = upstream.name
        if payload.model:
            known["gen_ai.request.model"] = payload.model
        known["gen_ai.request.stream"] = payload.stream
    return _tracer.start_span(name, kind=SpanKind.CLIENT, attributes=known)
