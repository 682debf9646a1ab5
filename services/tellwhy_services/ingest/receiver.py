"""The OTLP/HTTP routes. A 200 means that the records are committed."""

import asyncio
from functools import partial
from typing import Any, NamedTuple

from google.protobuf.message import Message
from opentelemetry.proto.collector.logs.v1 import logs_service_pb2 as logs
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2 as metrics
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as traces
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from tellwhy._internal import count_drop
from tellwhy_services.background import Outage
from tellwhy_services.errors import StoreUnavailable
from tellwhy_services.ingest.compression import ENCODINGS, decompress
from tellwhy_services.ingest.limits import MAX_BYTES, check_bytes
from tellwhy_services.ingest.loading import load
from tellwhy_services.ingest.reader import read_json, read_protobuf
from tellwhy_services.ingest.records import TooLarge, Undecodable
from tellwhy_services.ingest.responses import (
    JSON,
    PROTOBUF,
    media_type,
    respond,
    status_response,
)
from tellwhy_services.store import Store

_MAX_BYTES_HELD = 2 * MAX_BYTES
_BODY_ARRIVES_WITHIN_S = 60
# An exporter has ten seconds for all its attempts, and gives up at once if told to wait longer.
_WAIT_FOR_TURN_S = 4
_RETRY_SOON = {"Retry-After": "1"}


class _Signal(NamedTuple):
    name: str
    request: type[Message]
    response: Any
    rejected_field: str


_SIGNALS = {
    "/v1/traces": _Signal(
        "spans",
        traces.ExportTraceServiceRequest,
        traces.ExportTraceServiceResponse,
        "rejected_spans",
    ),
    "/v1/logs": _Signal(
        "logs",
        logs.ExportLogsServiceRequest,
        logs.ExportLogsServiceResponse,
        "rejected_log_records",
    ),
    "/v1/metrics": _Signal(
        "metrics",
        metrics.ExportMetricsServiceRequest,
        metrics.ExportMetricsServiceResponse,
        "rejected_data_points",
    ),
}


class _Busy(Exception):
    pass


def routes(store: Store) -> list[Route]:
    receiver = _Receiver(store)
    return [
        Route(path, partial(receiver.export, signal), methods=["POST"], name=signal.name)
        for path, signal in _SIGNALS.items()
    ]


class _Receiver:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._bytes_held = 0
        # One batch at a time bounds memory, and leaves the store's lock free in between.
        self._turn = asyncio.Lock()
        self._outage = Outage("Storing received telemetry")

    async def export(self, signal: _Signal, request: Request) -> Response:
        refuse = partial(status_response, request)
        if media_type(request) not in (JSON, PROTOBUF):
            return refuse(415, f"Set Content-Type to {PROTOBUF} or {JSON}.")
        if _encoding(request) not in ENCODINGS:
            return refuse(415, "Set Content-Encoding to gzip or deflate, or leave it out.")
        try:
            return respond(request, await self._receive(signal, request))
        except Undecodable as error:
            status = 413 if isinstance(error, TooLarge) else 400
            return refuse(status, f"The request was not stored. {error}")
        except (TimeoutError, ClientDisconnect):
            return refuse(408, f"The body did not arrive within {_BODY_ARRIVES_WITHIN_S} seconds.")
        except _Busy:
            return refuse(503, "The receiver is busy. Send it again.", _RETRY_SOON)
        except StoreUnavailable as error:
            self._outage.began(error)
            return refuse(503, "The store is busy or away. Send it again.", _RETRY_SOON)

    async def _receive(self, signal: _Signal, request: Request) -> Message:
        check_bytes(int(request.headers.get("content-length", 0)))
        body = bytearray()
        try:
            await self._read_into(body, request)
            try:
                await asyncio.wait_for(self._turn.acquire(), _WAIT_FOR_TURN_S)
            except TimeoutError:
                raise _Busy from None
            try:
                return await asyncio.to_thread(self._load, signal, request, body)
            finally:
                self._turn.release()
        finally:
            self._bytes_held -= len(body)

    async def _read_into(self, body: bytearray, request: Request) -> None:
        async with asyncio.timeout(_BODY_ARRIVES_WITHIN_S):
            async for chunk in request.stream():
                body += chunk
                self._bytes_held += len(chunk)
                check_bytes(len(body))
                if self._bytes_held > _MAX_BYTES_HELD:
                    raise _Busy

    def _load(self, signal: _Signal, request: Request, body: bytearray) -> Message:
        data = decompress(bytes(body), _encoding(request))
        is_json = media_type(request) == JSON
        batch = read_json(data or b"{}") if is_json else read_protobuf(data, signal.request)
        if others := [name for name in batch.signals if name != signal.name]:
            return _partial(signal, 0, f"Nothing was stored: send {others[0]} to their own path.")
        loaded = load(self._store, batch)
        if loaded.spans or loaded.logs:
            self._outage.ended()
        if loaded.rejected:
            count_drop(signal.name, "invalid", loaded.rejected.total())
            return _partial(signal, loaded.rejected.total(), loaded.why_rejected())
        if batch.metric_points:
            return _partial(signal, batch.metric_points, "tellwhy stores no metrics.")
        if not batch.signals and b'"resource_' in data:
            return _partial(signal, 0, "Nothing was stored: write the keys in lowerCamelCase.")
        response: Message = signal.response()
        return response


def _partial(signal: _Signal, rejected: int, why: str) -> Message:
    outcome = {signal.rejected_field: rejected, "error_message": why}
    response: Message = signal.response(partial_success=outcome)
    return response


def _encoding(request: Request) -> str:
    return request.headers.get("content-encoding", "").strip().lower() or "identity"
