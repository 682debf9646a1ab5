"""An ASGI app on a socket."""

import asyncio
import contextlib
import errno
import socket
import sys
from collections.abc import Iterator

import uvicorn
from starlette.types import ASGIApp

from tellwhy_services.errors import SetupError
from tellwhy_services.serving.protocol import impatient_protocol
from tellwhy_services.settings.base import Address
from tellwhy_services.settings.gateway import GatewaySection

_BACKLOG = 4096
# Longer than clients and load balancers keep an idle connection, so that they close it first.
_KEEP_ALIVE_S = 75


def new_event_loop() -> asyncio.AbstractEventLoop:
    if sys.platform == "win32":
        return asyncio.new_event_loop()
    import uvloop

    return uvloop.new_event_loop()


def listen(section: str, address: Address, client_timeout_s: float) -> socket.socket:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except OSError as error:
        in_use = error.errno == errno.EADDRINUSE
        problem = "is already in use. Stop what uses it, or" if in_use else "cannot be used:"
        why = "" if in_use else f" {str(error.strerror).partition(' (')[0]}. Then"
        raise SetupError(
            f"{section}.listen: {address} {problem}{why} choose another address or port."
        ) from None
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        # The kernel drops a client that has stopped reading. Accepted sockets inherit this.
        timeout_ms = int(client_timeout_s * 1000)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, timeout_ms)
    return listener


def url_of(listener: socket.socket) -> str:
    return f"http://{Address(*listener.getsockname()[:2])}"


class HttpServer(uvicorn.Server):
    def __init__(
        self, name: str, app: ASGIApp, listener: socket.socket, limits: GatewaySection
    ) -> None:
        config = uvicorn.Config(
            app,
            interface="asgi3",
            http=impatient_protocol(limits.client_timeout_s),
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,
            server_header=False,
            proxy_headers=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_S,
            timeout_graceful_shutdown=round(limits.grace_s),
        )
        super().__init__(config)
        self.name = name
        self.url = url_of(listener)
        self._listener = listener

    async def run_until_stopped(self) -> None:
        await self.serve([self._listener])
        # uvicorn cancels what outlasts the grace period, and does not wait for its last words.
        if late := self.server_state.tasks:
            await asyncio.wait(late, timeout=1)

    def stop(self) -> None:
        """Let requests in flight finish. A second call does not wait for them."""
        self.force_exit = self.should_exit
        self.should_exit = True

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn would raise the signal again at the end, before the last writes."""
        yield
