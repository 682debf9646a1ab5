"""OTLP over gRPC. Each call goes to the inspector's HTTP route for its signal, in process.

So tokens, limits and partial success have one home, and a reload reaches both.
"""

import asyncio
import socket
from collections.abc import Callable
from functools import partial
from typing import Any

from google.rpc.status_pb2 import Status
from loguru import logger
from starlette.types import ASGIApp, Message

from tellwhy_services.errors import SetupError, missing_extra
from tellwhy_services.ingest.otlp import MAX_BYTES
from tellwhy_services.settings.base import Address, is_loopback

_KEY = "inspector.grpc_listen"
_PATHS = {
    "opentelemetry.proto.collector.trace.v1.TraceService": "/v1/traces",
    "opentelemetry.proto.collector.logs.v1.LogsService": "/v1/logs",
    "opentelemetry.proto.collector.metrics.v1.MetricsService": "/v1/metrics",
}
_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_BYTES),
    # Otherwise a second inspector would share the port in silence.
    ("grpc.so_reuseport", 0),
]
# gRPC hands over a message only when it is whole, so this bounds the memory of those under way.
_CALLS_AT_ONCE = 8
_WAIT_FOR_SLOT_S = 4
_GRACE_S = 5


class GrpcReceiver:
    """Raises `SetupError` if the extra is not installed, or the address cannot be used."""

    def __init__(self, address: Address, inspector: ASGIApp) -> None:
        try:
            import grpc
        except ImportError:
            raise missing_extra(_KEY, "grpc") from None
        self._grpc: Any = grpc
        self._address, self._inspector = address, inspector
        self._codes = {code.value[0]: code for code in grpc.StatusCode}
        self._slots = asyncio.Semaphore(_CALLS_AT_ONCE)
        # gRPC binds only inside the event loop, and would not say why it failed.
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        try:
            socket.create_server(address, family=family).close()
        except OSError as error:
            why = str(error.strerror).partition(" (")[0]
            raise SetupError(f"{_KEY}: {address} cannot be used: {why}. Choose another.") from None

    async def run(self) -> None:
        """Until it is cancelled."""
        grpc = self._grpc
        # Declared as streaming, which looks the same on the wire, so that a caller without the
        # token is refused before its message is read.
        handler: Callable[..., object] = grpc.stream_unary_rpc_method_handler
        services = [
            grpc.method_handlers_generic_handler(
                name, {"Export": handler(partial(self._export, path))}
            )
            for name, path in _PATHS.items()
        ]
        server = grpc.aio.server(handlers=services, options=_OPTIONS)
        port = server.add_insecure_port(str(self._address))
        await server.start()
        logger.info("The gRPC receiver is at {}", Address(self._address.host, port))
        try:
            await asyncio.Event().wait()
        finally:
            await server.stop(_GRACE_S)

    async def _export(self, path: str, _: object, context: Any) -> bytes:
        try:
            await asyncio.wait_for(self._slots.acquire(), _WAIT_FOR_SLOT_S)
        except TimeoutError:
            await context.abort(self._grpc.StatusCode.UNAVAILABLE, "The receiver is busy.")
        try:
            status, body = await self._post(path, context)
        finally:
            self._slots.release()
        if status != 200:
            refusal = Status.FromString(body)
            await context.abort(self._codes[refusal.code], refusal.message)
        return body

    async def _post(self, path: str, context: Any) -> tuple[int, bytes]:
        headers = {"host": "localhost", "content-type": "application/x-protobuf"}
        headers |= {key: value for key, value in context.invocation_metadata() if _is_passed(key)}
        if not is_loopback(self._address.host):
            # The inspector then asks for a token, even if its own address is on loopback.
            headers["forwarded"] = "for=unknown"
        scope = {
            "type": "http",
            "http_version": "2",
            "method": "POST",
            "path": path,
            "query_string": b"",
            "headers": [(key.encode(), value.encode()) for key, value in headers.items()],
        }
        sent: list[Message] = []

        async def receive() -> Message:
            body = await context.read()
            is_whole = isinstance(body, bytes)
            return (
                {"type": "http.request", "body": body} if is_whole else {"type": "http.disconnect"}
            )

        async def send(message: Message) -> None:
            sent.append(message)

        await self._inspector(scope, receive, send)
        return sent[0]["status"], b"".join(message["body"] for message in sent[1:])


def _is_passed(key: str) -> bool:
    """The token, and what shows that a proxy stands in front."""
    is_text = not key.endswith("-bin")
    return is_text and (key in ("authorization", "forwarded", "via") or key.startswith("x-"))
