"""The one upstream attempt of a request, under its own span."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import aiohttp
from opentelemetry import propagate, trace
from opentelemetry.trace import Span, SpanKind

from tellwhy import Diagnosis, Reason, Rule, diagnose, scrub
from tellwhy._internal import RequestRecord, StreamReader, attributes, upstream_request_id
from tellwhy_services.gateway import completion
from tellwhy_services.gateway.body import Order
from tellwhy_services.gateway.caller import Caller
from tellwhy_services.gateway.relay import relay
from tellwhy_services.gateway.upstream import (
    TRANSPORT_ERRORS,
    Upstream,
    diagnose_transport,
    read_up_to,
)

MAX_ERROR_BYTES = 256 << 10
MAX_ANSWER_BYTES = 256 << 20
_OPERATIONS = {"chat/completions": "chat", "embeddings": "embeddings"}
_tracer = trace.get_tracer("tellwhy")


def start_span(upstream: Upstream, path: str, record: RequestRecord) -> Span:
    """Our own, because an instrumentation's span ends at the headers and misses a broken stream."""
    operation = _OPERATIONS.get(path)
    known = {
        "http.request.method": "POST" if operation else "GET",
        "url.full": upstream.shown_urls[path],
        "server.address": upstream.host,
        "server.port": upstream.port,
        attributes.REQUEST_ID: record.id,
        attributes.ACCOUNT_ID: record.account_id or "",
        attributes.CONNECTION: upstream.name,
    }
    if operation:
        known["gen_ai.operation.name"] = operation
        known["gen_ai.provider.name"] = upstream.name
        known["gen_ai.request.model"] = record.model or ""
        known["gen_ai.request.stream"] = record.stream
    name = f"{operation} {record.model}" if operation else "GET"
    return _tracer.start_span(name, kind=SpanKind.CLIENT, attributes=known)


@dataclass(slots=True)
class Call:
    """`make` gives a success to the caller, or gives back a diagnosis. It fills in the record."""

    session: aiohttp.ClientSession
    upstream: Upstream
    own_key: str | None
    path: str
    order: Order
    caller: Caller
    record: RequestRecord
    span: Span
    rules: Sequence[Rule]
    timeout_s: float
    on_first_data: Callable[[], None]
    source: str = "transport"

    async def make(self) -> Diagnosis | None:
        try:
            deadline = asyncio.get_running_loop().time() + self.timeout_s
            async with asyncio.timeout_at(deadline):
                response = await self._request()
            async with response:
                self._note_headers(response)
                if self._is_stream(response):
                    return await self._relay(response)
                return await self._pass_on(response, deadline)
        except TRANSPORT_ERRORS as error:
            diagnosis, self.record.transport_code = diagnose_transport(error, self.timeout_s)
            return diagnosis

    async def _request(self) -> aiohttp.ClientResponse:
        headers: dict[str, str] = {}
        if self.upstream.section.propagate:
            propagate.inject(headers, trace.set_span_in_context(self.span))
            headers["x-request-id"] = self.record.id
        body = self.order.body
        return await self.upstream.send(self.session, self.path, body, self.own_key, headers)

    def _note_headers(self, response: aiohttp.ClientResponse) -> None:
        self.record.upstream_status = response.status
        self.span.set_attribute("http.response.status_code", response.status)
        if theirs := upstream_request_id(response.headers):
            self.record.upstream_request_id = scrub(theirs)
            self.span.set_attribute(attributes.UPSTREAM_REQUEST_ID, theirs)

    def _is_stream(self, response: aiohttp.ClientResponse) -> bool:
        kind = response.headers.get("content-type", "").lower()
        mislabelled = self.order.stream and "json" not in kind and "html" not in kind
        return 200 <= response.status < 300 and ("event-stream" in kind or mislabelled)

    async def _relay(self, response: aiohttp.ClientResponse) -> Diagnosis | None:
        self.source = "stream"
        reader = StreamReader(response.headers, rules=self.rules, request=self.order.body)
        try:
            await relay(response.content, reader, self.caller, self.timeout_s, self._first_data)
        finally:
            self._note(completion.of_stream(reader))
        return reader.failure

    def _first_data(self) -> None:
        waited_s = time.time() - self.record.time
        self.span.set_attribute("gen_ai.response.time_to_first_chunk", waited_s)
        self.on_first_data()

    async def _pass_on(self, response: aiohttp.ClientResponse, deadline: float) -> Diagnosis | None:
        if 200 <= response.status < 300:
            async with asyncio.timeout_at(deadline):
                body = await read_up_to(response, MAX_ANSWER_BYTES)
        else:
            body = await _error_body(response, deadline)
        self.source = "response"
        if len(body) > MAX_ANSWER_BYTES:
            return _unusable(f"the answer is over {MAX_ANSWER_BYTES >> 20} MiB")
        verdict = diagnose(
            response.status, body, response.headers, rules=self.rules, request=self.order.body
        )
        if verdict:
            return verdict
        if self.caller.status:
            return _unusable("a stream was asked for, and a plain answer came after it had begun")
        self._note(completion.of_body(body))
        kind = response.headers.get("content-type", "application/json")
        await self.caller.send_whole(response.status, kind.encode("ascii", "ignore"), body)
        return None

    def _note(self, answer: completion.Completion) -> None:
        self.span.set_attributes(answer.attributes())
        self.record.input_tokens = answer.input_tokens
        self.record.output_tokens = answer.output_tokens


async def _error_body(response: aiohttp.ClientResponse, deadline: float) -> bytes:
    """An error whose body is cut or never ends keeps its status."""
    with contextlib.suppress(*TRANSPORT_ERRORS):
        async with asyncio.timeout_at(deadline):
            return (await read_up_to(response, MAX_ERROR_BYTES))[:MAX_ERROR_BYTES]
    return b""


def _unusable(detail: str) -> Diagnosis:
    reason = Reason.UNUSABLE_RESPONSE
    return Diagnosis(reason.cause, reason, reason.scope, None, detail, "gateway")
