"""The OTLP/HTTP routes. A 200 means that the records are committed."""

import asyncio
import gzip
import io
import threading
import time
import zlib
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

from google.protobuf.json_format import MessageToJson
from google.protobuf.message import Message
from google.rpc import code_pb2
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.logs.v1 import logs_service_pb2 as logs
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2 as metrics
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as traces
from starlette.requests import ClientDisconnect, HTTPConnection, Request
from starlette.responses import Response
from starlette.routing import Route

from tellwhy._internal import DROPS
from tellwhy_services.background import Outage
from tellwhy_services.errors import StoreUnavailable
from tellwhy_services.ingest.lag import LagWatch
from tellwhy_services.ingest.loading import Loader
from tellwhy_services.ingest.otlp import (
    MAX_BYTES,
    TooLarge,
    Undecodable,
    check_bytes,
    read_json,
    read_protobuf,
)
from tellwhy_services.settings import Settings
from tellwhy_services.store import Store

_JSON = "application/json"
_PROTOBUF = "application/x-protobuf"
_RPC_CODES = {
    401: code_pb2.UNAUTHENTICATED,
    403: code_pb2.PERMISSION_DENIED,
    404: code_pb2.NOT_FOUND,
    408: code_pb2.DEADLINE_EXCEEDED,
    413: code_pb2.RESOURCE_EXHAUSTED,
    429: code_pb2.RESOURCE_EXHAUSTED,
    500: code_pb2.INTERNAL,
    503: code_pb2.UNAVAILABLE,
}
_MAX_BYTES_HELD = 2 * MAX_BYTES
BODY_ARRIVES_WITHIN_S = 60
# One is decoded while another is written, and one that waits for a lock stalls no other.
_BATCHES_AT_ONCE = 3
# Decoding takes many times a batch's size, so larger ones go one at a time.
_LARGE_BYTES = 4 << 20
# An exporter has ten seconds for all its attempts, and gives up at once if told to wait longer.
_WAIT_FOR_SLOT_S = 4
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


def routes(settings: Settings, store: Store) -> list[Route]:
    receiver = _Receiver(Loader(settings, store))
    return [
        Route(path, partial(receiver.export, signal), methods=["POST"], name=signal.name)
        for path, signal in _SIGNALS.items()
    ]


class _Receiver:
    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._bytes_held = 0
        self._slots = asyncio.Semaphore(_BATCHES_AT_ONCE)
        self._large_batch = threading.Lock()
        self._lag = LagWatch()
        self._outage = Outage("Storing received telemetry")

    async def export(self, signal: _Signal, request: Request) -> Response:
        refuse = partial(status_response, request)
        if _media_type(request) not in (_JSON, _PROTOBUF):
            return refuse(415, f"Set Content-Type to {_PROTOBUF} or {_JSON}.")
        if _encoding(request) not in _ENCODINGS:
            return refuse(415, "Set Content-Encoding to gzip or deflate, or leave it out.")
        try:
            return _respond(request, await self._receive(signal, request))
        except Undecodable as error:
            status = 413 if isinstance(error, TooLarge) else 400
            return refuse(status, f"The request was not stored. {error}")
        except (TimeoutError, ClientDisconnect):
            return refuse(408, f"The body did not arrive within {BODY_ARRIVES_WITHIN_S} seconds.")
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
                await asyncio.wait_for(self._slots.acquire(), _WAIT_FOR_SLOT_S)
            except TimeoutError:
                raise _Busy from None
            try:
                return await asyncio.to_thread(self._load, signal, request, body)
            finally:
                self._slots.release()
        finally:
            self._bytes_held -= len(body)

    async def _read_into(self, body: bytearray, request: Request) -> None:
        async with asyncio.timeout(BODY_ARRIVES_WITHIN_S):
            async for chunk in request.stream():
                body += chunk
                self._bytes_held += len(chunk)
                check_bytes(len(body))
                if self._bytes_held > _MAX_BYTES_HELD:
                    raise _Busy

    def _load(self, signal: _Signal, request: Request, body: bytearray) -> Message:
        data = _decompress(bytes(body), _encoding(request))
        with self._large_batch if len(data) > _LARGE_BYTES else nullcontext():
            return self._store(signal, data, is_json=_media_type(request) == _JSON)

    def _store(self, signal: _Signal, data: bytes, *, is_json: bool) -> Message:
        batch = read_json(data or b"{}") if is_json else read_protobuf(data, signal.request)
        if others := [name for name in batch.signals if name != signal.name]:
            return _partial(signal, 0, f"Nothing was stored: send {others[0]} to their own path.")
        loaded = self._loader.load(batch)
        if loaded.spans or loaded.logs:
            self._outage.ended()
        if loaded.rejected:
            DROPS.add(signal.name, "invalid", loaded.rejected.total())
        if remarks := loaded.problems() + self._lag.check(loaded.latest, time.time()):
            return _partial(signal, loaded.rejected.total(), " ".join(remarks))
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


def _media_type(request: HTTPConnection) -> str:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower()


def _respond(
    request: HTTPConnection,
    message: Message,
    status: int = 200,
    headers: Mapping[str, str] | None = None,
) -> Response:
    if _media_type(request) == _PROTOBUF:
        return Response(message.SerializeToString(), status, headers, _PROTOBUF)
    return Response(MessageToJson(message, indent=None), status, headers, _JSON)


def status_response(
    request: HTTPConnection, status: int, message: str, headers: Mapping[str, str] | None = None
) -> Response:
    """A refusal as exporters expect it: a `google.rpc.Status`, and not our envelope."""
    code = _RPC_CODES.get(status, code_pb2.INVALID_ARGUMENT)
    return _respond(request, Status(code=code, message=message), status, headers)


def _gunzip(data: bytes) -> bytes:
    return gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_BYTES + 1)


def _inflate(data: bytes) -> bytes:
    stream = zlib.decompressobj()
    plain = stream.decompress(data, MAX_BYTES + 1)
    if len(plain) <= MAX_BYTES and not stream.eof:
        raise EOFError
    return plain


_ENCODINGS: dict[str, Callable[[bytes], bytes]] = {
    "identity": bytes,
    "gzip": _gunzip,
    "deflate": _inflate,
}


def _decompress(data: bytes, encoding: str) -> bytes:
    try:
        plain = _ENCODINGS[encoding](data)
    except (OSError, EOFError, zlib.error):
        raise Undecodable(f"It is not whole {encoding} data, as Content-Encoding says.") from None
    check_bytes(len(plain))
    return plain
