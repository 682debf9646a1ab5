"""An ASGI app on a socket: which connections it takes, and how it stops."""

import asyncio
import contextlib
import errno
import math
import socket
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

import uvicorn
from loguru import logger
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tellwhy import describe_failure
from tellwhy_services.background import Outage
from tellwhy_services.errors import SetupError
from tellwhy_services.network import KEEP_ALIVE_OPTIONS, MAX_HEAD_BYTES, PROBE_OF_ALIAS
from tellwhy_services.serving.workers import WorkerStatus
from tellwhy_services.settings.base import Address
from tellwhy_services.settings.gateway import GatewaySection

if TYPE_CHECKING:
    from tellwhy_services.internals.uvicorn_server import Connections

_BACKLOG = 4096
# Longer than clients and load balancers keep an idle connection, so that they close it first.
_KEEP_ALIVE_S = 75
_MAX_ACCEPTS_AT_ONCE = 64
_WAIT_FOR_PEER_S = 0.005
_WAIT_FOR_ROOM_S = 0.05
# A connection that was used a moment ago is likely to be used again just as we close it.
_IDLE_S = 2
_PROBES_ARE_RECENT_S = 60
_TICK_S = 0.1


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


class HttpServer:
    """It runs on our own protocol if that passes its check, and otherwise on plain uvicorn."""

    def __init__(
        self,
        name: str,
        app: ASGIApp,
        listener: socket.socket,
        limits: GatewaySection,
        max_connections: float = math.inf,
        status: WorkerStatus | None = None,
    ) -> None:
        self.name = name
        self.url = url_of(listener)
        self.limits = limits
        self._app = app
        self._listener = listener
        self._max_connections = max_connections
        self._status = status or WorkerStatus.alone()
        self._requests: set[asyncio.Task[None]] = set()
        self._draining_since: float | None = None
        # When the requests under way are cancelled. It is finite once `stop` has been called.
        self._deadline = math.inf
        self._stopped = asyncio.Event()

    async def run_until_stopped(self) -> None:
        try:
            from tellwhy_services.internals import uvicorn_server

            await uvicorn_server.self_check(_config)
        except Exception as error:
            logger.warning(
                "The {} runs on plain uvicorn, which is slower and limits clients less, because "
                "uvicorn {} is not as expected: {}",
                *(self.name, uvicorn.__version__, describe_failure(error, type(error).__name__)),
            )
            await self._run_plain()
        else:
            config, timeout_s = _config(self._app), self.limits.client_timeout_s
            await self._run_own(uvicorn_server.Connections(config, timeout_s, self._on_request))
        if late := list(self._requests):
            for task in late:
                task.cancel()
            # Each still sends its caller an error.
            await asyncio.wait(late, timeout=1)

    async def drain(self) -> None:
        """Go on serving for `gateway.drain_s`, while load balancers learn that we are stopping.

        It ends early if no request is under way and nothing has asked for `/readyz` lately.
        """
        self._draining_since = time.monotonic()
        until = self._draining_since + min(self.limits.drain_s, self.limits.grace_s)
        while self._deadline == math.inf and (left_s := until - time.monotonic()) > 0:
            await asyncio.sleep(min(left_s, _TICK_S))
            if not (self._requests or self._status.was_probed(_PROBES_ARE_RECENT_S)):
                break

    def stop(self, *, at_once: bool = False) -> None:
        """Close the port. Requests under way get what is left of `gateway.grace_s`."""
        deadline = (self._draining_since or time.monotonic()) + self.limits.grace_s
        self._deadline = 0 if at_once else min(deadline, self._deadline)
        # `at_once` comes from a signal handler, which must not touch the event loop.
        if not at_once:
            self._stopped.set()

    async def _run_own(self, connections: "Connections") -> None:
        self._requests = connections.requests
        connections.refresh_date_header()
        acceptor = _Acceptor(
            self.name, self._listener, connections, self._max_connections, self._status
        )
        stopped = asyncio.create_task(self._stopped.wait())
        while self._deadline == math.inf:
            self._status.report(acceptor.count())
            await asyncio.wait([stopped], timeout=_TICK_S if self._status.has_peers else 1)
            connections.refresh_date_header()
        stopped.cancel()
        await acceptor.close()
        connections.close_after_responses()
        while (len(connections) or self._requests) and time.monotonic() < self._deadline:
            await asyncio.sleep(_TICK_S / 5)

    async def _run_plain(self) -> None:
        server = _PlainServer(_config(self._serve_plainly))
        serving = asyncio.create_task(server.serve([self._listener]))
        while not serving.done():
            self._status.report(0)
            server.should_exit = self._deadline < math.inf
            server.force_exit = time.monotonic() >= self._deadline
            await asyncio.wait([serving], timeout=_TICK_S)
        serving.result()

    async def _serve_plainly(self, scope: Scope, receive: Receive, send: Send) -> None:
        may_keep_alive = self._on_request(scope["path"])

        async def send_and_close(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), (b"connection", b"close")]
            await send(message)

        if task := asyncio.current_task():
            self._requests.add(task)
            task.add_done_callback(self._requests.discard)
        await self._app(scope, receive, send if may_keep_alive else send_and_close)

    def _on_request(self, path: str) -> bool:
        """Whether the client may keep its connection after this request."""
        if PROBE_OF_ALIAS.get(path, path) == "/readyz":
            self._status.note_probe()
        is_nearly_full = self._status.connections > 0.9 * self._max_connections
        return not (is_nearly_full or self._draining_since)


class _Acceptor:
    """Accepts connections itself, because the event loop would take every one that it sees.

    Those past `max_connections`, and those that a less busy worker should have, stay in the
    kernel's queue, where they cost no file.
    """

    def __init__(
        self,
        name: str,
        listener: socket.socket,
        connections: "Connections",
        max_connections: float,
        status: WorkerStatus,
    ) -> None:
        self._listener = listener
        self._connections = connections
        self._max_connections = max_connections
        self._status = status
        self._loop = asyncio.get_running_loop()
        self._opening: set[asyncio.Task[None]] = set()
        self._outage = Outage(f"Accepting connections to the {name}")
        self._is_closed = False
        listener.setblocking(False)
        self._resume()

    def count(self) -> int:
        return len(self._connections) + len(self._opening)

    async def close(self) -> None:
        self._is_closed = True
        self._loop.remove_reader(self._listener.fileno())
        self._listener.close()
        await asyncio.gather(*self._opening)

    def _resume(self) -> None:
        if not self._is_closed:
            self._loop.add_reader(self._listener.fileno(), self._accept)

    def _pause(self, seconds: float) -> None:
        self._loop.remove_reader(self._listener.fileno())
        self._loop.call_later(seconds, self._resume)

    def _accept(self) -> None:
        for _ in range(_MAX_ACCEPTS_AT_ONCE):
            self._status.report(count := self.count())
            if count >= self._max_connections:
                return self._make_room()
            if self._status.has_more_than_its_share():
                return self._pause(_WAIT_FOR_PEER_S)
            try:
                client = self._listener.accept()[0]
            except (BlockingIOError, ConnectionAbortedError):
                return None
            except OSError as error:
                self._outage.began(SetupError(f"{error.strerror}."))
                return self._make_room()
            self._outage.ended()
            self._opening.add(task := asyncio.create_task(self._connections.add(client)))
            task.add_done_callback(self._opening.discard)
        return None

    def _make_room(self) -> None:
        self._connections.close_idle(_IDLE_S)
        self._pause(_WAIT_FOR_ROOM_S)


class _PlainServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn would raise the signal again at the end, before the last writes."""
        yield


def _config(app: ASGIApp) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        interface="asgi3",
        # For the plain path. uvicorn's other parser loses the body after `Upgrade: h2c`, and reads
        # pipelined requests ahead without limit.
        http="h11",
        h11_max_incomplete_event_size=MAX_HEAD_BYTES,
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="error",
        access_log=False,
        server_header=False,
        proxy_headers=False,
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_S,
    )
