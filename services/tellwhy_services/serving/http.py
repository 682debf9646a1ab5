"""An ASGI app on a socket: which connections it takes, and how it stops."""

import asyncio
import contextlib
import errno
import math
import socket
import sys
import time
from collections.abc import Iterator

import uvicorn
from starlette.types import ASGIApp

from tellwhy_services.background import Outage
from tellwhy_services.errors import SetupError
from tellwhy_services.network import KEEP_ALIVE_OPTIONS
from tellwhy_services.serving.protocol import HttpProtocol
from tellwhy_services.serving.workers import WorkerStatus
from tellwhy_services.settings.base import Address
from tellwhy_services.settings.gateway import GatewaySection

_BACKLOG = 4096
# Longer than clients and load balancers keep an idle connection, so that they close it first.
_KEEP_ALIVE_S = 75
_MAX_ACCEPTS_AT_ONCE = 64
_WAIT_FOR_PEER_S = 0.005
_WAIT_FOR_ROOM_S = 0.05
# A connection that was used a moment ago is likely to be used again just as we close it.
_IDLE_S = 2
_PROBES_ARE_RECENT_S = 60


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
    # Accepted sockets inherit these.
    options = [(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1), *KEEP_ALIVE_OPTIONS]
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        # The kernel drops a client that has stopped reading.
        options.append((socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(client_timeout_s * 1000)))
    for option in options:
        listener.setsockopt(*option)
    return listener


def url_of(listener: socket.socket) -> str:
    return f"http://{Address(*listener.getsockname()[:2])}"


class HttpServer(uvicorn.Server):
    """It accepts connections itself, because the event loop would take every one that it sees.

    Those past `max_connections`, and those that a less busy worker should have, stay in the
    kernel's queue, where they cost no file.
    """

    def __init__(
        self,
        name: str,
        app: ASGIApp,
        listener: socket.socket,
        limits: GatewaySection,
        max_connections: float = math.inf,
        status: WorkerStatus | None = None,
    ) -> None:
        config = uvicorn.Config(
            app,
            interface="asgi3",
            http=HttpProtocol,
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_keep_alive=_KEEP_ALIVE_S,
        )
        super().__init__(config)
        self.name = name
        self.url = url_of(listener)
        self._listener = listener
        self._limits = limits
        self._max_connections = max_connections
        self._status = status or WorkerStatus.alone()
        self._opening: set[asyncio.Task[None]] = set()
        self._accepting = Outage(f"Accepting connections to the {name}")
        self._draining_since: float | None = None

    async def run_until_stopped(self) -> None:
        await self.serve(sockets=[])
        # uvicorn does not wait for the last words of what it cancels, nor cancel on Ctrl-C.
        if late := self.server_state.tasks:
            for task in late:
                if not task.cancelling():
                    task.cancel()
            await asyncio.wait(late, timeout=1)

    async def drain(self) -> None:
        """Go on serving for `gateway.drain_s`, while load balancers learn that we are stopping.

        With no request under way and nobody who asks `/readyz`, there is nobody to wait for.
        """
        self._draining_since = time.monotonic()
        until = self._draining_since + min(self._limits.drain_s, self._limits.grace_s)
        while not self.should_exit and (left_s := until - time.monotonic()) > 0:
            await asyncio.sleep(min(left_s, 0.1))
            if not (self.server_state.tasks or self._status.was_probed(_PROBES_ARE_RECENT_S)):
                break

    def stop(self, *, at_once: bool = False) -> None:
        """Close the port. Requests under way get what is left of `gateway.grace_s`."""
        spent_s = time.monotonic() - self._draining_since if self._draining_since else 0
        self.config.timeout_graceful_shutdown = max(self._limits.grace_s - spent_s, 0)  # type: ignore[assignment]
        self.force_exit |= at_once
        self.should_exit = True

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._listener.setblocking(False)
        self._watch_listener()

    async def on_tick(self, counter: int) -> bool:
        self._status.report(self._connection_count())
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().remove_reader(self._listener.fileno())
        self._listener.close()
        await asyncio.gather(*self._opening)
        await super().shutdown(sockets)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn would raise the signal again at the end, before the last writes."""
        yield

    def _watch_listener(self) -> None:
        if not self.should_exit:
            asyncio.get_running_loop().add_reader(self._listener.fileno(), self._accept)

    def _pause_accepting(self, seconds: float) -> None:
        loop = asyncio.get_running_loop()
        loop.remove_reader(self._listener.fileno())
        loop.call_later(seconds, self._watch_listener)

    def _accept(self) -> None:
        for _ in range(_MAX_ACCEPTS_AT_ONCE):
            self._status.report(count := self._connection_count())
            if count >= self._max_connections:
                self._close_idle_connections()
                self._pause_accepting(_WAIT_FOR_ROOM_S)
                return
            if self._status.has_more_than_its_share():
                self._pause_accepting(_WAIT_FOR_PEER_S)
                return
            try:
                client = self._listener.accept()[0]
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError as error:
                self._accepting.began(SetupError(f"{error.strerror}."))
                self._close_idle_connections()
                self._pause_accepting(_WAIT_FOR_ROOM_S)
                return
            self._accepting.ended()
            self._opening.add(task := asyncio.create_task(self._open(client)))
            task.add_done_callback(self._opening.discard)

    async def _open(self, client: socket.socket) -> None:
        try:
            await asyncio.get_running_loop().connect_accepted_socket(self._new_protocol, client)
        except OSError:
            client.close()

    def _new_protocol(self) -> HttpProtocol:
        return HttpProtocol(
            self._limits.client_timeout_s,
            self._on_request,
            config=self.config,
            server_state=self.server_state,
            app_state={},
        )

    def _on_request(self, path: str) -> bool:
        """Whether the client may keep its connection after this request."""
        if path == "/readyz":
            self._status.note_probe()
        is_nearly_full = self._connection_count() > 0.9 * self._max_connections
        return not (is_nearly_full or self._draining_since)

    def _connection_count(self) -> int:
        return len(self.server_state.connections) + len(self._opening)

    def _close_idle_connections(self) -> None:
        for connection in list(self.server_state.connections):
            if isinstance(connection, HttpProtocol) and connection.is_idle_for(_IDLE_S):
                connection.transport.close()
