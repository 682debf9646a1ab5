"""One call to one upstream: sending it, its span, its record, and the evidence of its failure."""

import asyncio
import time
from functools import partial
from typing import Any, Literal

import aiohttp
from opentelemetry import propagate, trace
from opentelemetry.trace import StatusCode

from tellwhy import Diagnosis, Failure, Reason, scrub
from tellwhy._internal import Call, Completion, Evidence, Verdict, attributes
from tellwhy_services.gateway.relay import AdmittedRequest, Observer, Relay
from tellwhy_services.gateway.sockets import SocketWatch
from tellwhy_services.gateway.tracer import start_client_span
from tellwhy_services.gateway.upstream import (
    CONNECT_ERRORS,
    TRANSPORT_ERRORS,
    Sessions,
    Upstream,
    diagnose_aiohttp,
    forget_frames,
)


class ProxyCall:
    """`make` relays a success, or gives a diagnosis back. Then call `served` or `failed`."""

    def __init__(
        self, admitted: AdmittedRequest, upstream: Upstream, observer: Observer | None = None
    ) -> None:
        self.upstream = upstream
        self.relay = Relay(admitted, upstream, observer)
        self.status: int | None = None
        self.never_connected = False
        self._admitted = admitted
        self._time = time.time()
        self._span = _start_span(admitted, upstream)

    @property
    def completion(self) -> Completion:
        return self.relay.reader.completion if self.relay.reader else Completion()

    async def make(self, sessions: Sessions) -> Diagnosis | None:
        """If it raises, the call has been recorded already."""
        relay = self.relay
        relay.uses_internals = sessions.uses_internals
        try:
            async with asyncio.timeout(None) as timeout:
                with relay.watchdog.guarding(timeout):
                    async with await self._send(sessions) as response:
                        return await relay.run(response)
        except TRANSPORT_ERRORS as error:
            forget_frames(error)
            if relay.reader and not 200 <= relay.reader.status < 300:
                # An error whose body is cut or never ends keeps its status.
                relay.reader.close()
                relay.source = "response"
                return relay.reader.failure
            self.never_connected = isinstance(error, CONNECT_ERRORS)
            return diagnose_aiohttp(error, self._admitted.timeout_s)
        except BaseException as error:
            # The caller hung up or the gateway gave up, and the provider had not failed.
            is_hang_up = isinstance(error, asyncio.CancelledError)
            self._end("abandoned", silent_s=relay.silent_s() if is_hang_up else None)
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
        self._span.set_status(StatusCode.ERROR, verdict and verdict.reason and str(verdict.reason))
        self._end(
            "failed",
            told,
            verdict=verdict,
            source=self.relay.source,
            transport_code=diagnosis.transport_code,
            detail=scrub(diagnosis.detail),
        )

    def _end(
        self,
        outcome: Literal["served", "failed", "abandoned"],
        told: Failure | None = None,
        **more: Any,
    ) -> None:
        admitted, relay, completion = self._admitted, self.relay, self.completion
        request_id = relay.reader.request_id if relay.reader else None
        call = Call(
            self._time,
            time.monotonic() - relay.started_at,
            outcome,
            self.upstream.name,
            admitted.context.model or None,
            admitted.request.route.operation,
            admitted.is_forwarded or bool(admitted.own_key),
            admitted.request.stream,
            relay.first_output_s if relay.reader and relay.reader.is_stream else None,
            status=self.status,
            request_id=request_id and scrub(request_id),
            input_tokens=completion.input_tokens,
            output_tokens=completion.output_tokens,
            **more,
        )
        admitted.context.calls.append(call)
        known = attributes.call_attributes(call, told)
        if completion.id:
            known["gen_ai.response.id"] = completion.id
        if completion.model:
            known["gen_ai.response.model"] = completion.model
        if completion.finish_reasons:
            known["gen_ai.response.finish_reasons"] = tuple(completion.finish_reasons)
        self._span.set_attributes(known)
        self._span.end()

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
        response = None
        with SocketWatch() as watch:
            try:
                response = await send(sessions.pooled)
            except aiohttp.ClientConnectionError as error:
                if not watch.was_already_dead(error):
                    raise
                forget_frames(error)
        if response is None:
            self._span.set_attribute("http.request.resend_count", len(admitted.context.calls) + 1)
            response = await send(sessions.fresh)
        self.status = response.status
        return response


def _start_span(admitted: AdmittedRequest, upstream: Upstream) -> trace.Span:
    """Our own, because an instrumentation's span ends at the headers and misses a broken stream."""
    route, model = admitted.request.route, admitted.context.model
    known: dict[str, Any] = {
        "http.request.method": route.method,
        "url.full": upstream.url_of(route.path.removeprefix("/v1/")),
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
    if route.operation:
        name = f"{route.operation} {model or ''}".rstrip()
        known["gen_ai.operation.name"] = route.operation
        known["gen_ai.provider.name"] = upstream.name
        if model:
            known["gen_ai.request.model"] = model
        known["gen_ai.request.stream"] = admitted.context.asks_for_stream
    return start_client_span(name, known)
