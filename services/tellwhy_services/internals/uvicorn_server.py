"""uvicorn's HTTP protocol, mended for real clients, bounded for bad ones, and made cheaper.

It subclasses private classes, so importing it or `self_check` may fail with another uvicorn.
"""

import asyncio
import math
import socket
from collections import deque
from collections.abc import Callable
from email.utils import formatdate

import httptools
import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import (
    STATUS_LINE,
    HttpToolsProtocol,
    RequestResponseCycle,
)
from uvicorn.server import ServerState

from tellwhy import Code, Failure, error_response
from tellwhy_services.network import HANG_UP, MAX_HEAD_BYTES, WRITE_CHUNK

_MAX_HEADERS = 4096
# Past either, an unfinished head counts as large, and only so many of those are kept at once.
_USUAL_HEAD_BYTES, _USUAL_HEADERS = 16 << 10, 128
_MAX_LARGE_HEADS = 64
# Pipelined requests that are parsed ahead of their turn, give or take those in one slice.
_MAX_READ_AHEAD = 4
_MIN_SLICE_BYTES = 256

_NOT_HTTP = "The request is not valid HTTP/1.1.", "Check the URL's scheme, and the headers."
_TOO_LARGE = (
    f"The request's headers are over {MAX_HEAD_BYTES >> 10} KiB, or more than {_MAX_HEADERS}.",
    "Send fewer headers.",
)


class Connections:
    """The open connections of one server.

    A client that takes longer than `timeout_s` over anything that no app is reading is dropped.
    `on_request` is given the path of each request, and says whether the connection may be kept.
    """

    def __init__(
        self, config: uvicorn.Config, timeout_s: float, on_request: Callable[[str], bool]
    ) -> None:
        config.load()
        self.config = config
        self.timeout_s = timeout_s
        self.on_request = on_request
        self.state = ServerState()
        # The oldest first.
        self.large_heads: dict[_HttpProtocol, None] = {}
        self._open: set[_HttpProtocol] = self.state.connections  # type: ignore[assignment]

    def __len__(self) -> int:
        return len(self._open)

    @property
    def requests(self) -> set[asyncio.Task[None]]:
        return self.state.tasks

    async def add(self, client: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        try:
            await loop.connect_accepted_socket(lambda: _HttpProtocol(self), client)
        except OSError:
            client.close()

    def refresh_date_header(self) -> None:
        self.state.default_headers = [(b"date", formatdate(usegmt=True).encode())]

    def close_idle(self, idle_s: float) -> None:
        for connection in list(self._open):
            if connection.is_idle_for(idle_s):
                connection.transport.close()

    def close_after_responses(self) -> None:
        for connection in list(self._open):
            connection.shutdown()


async def self_check(make_config: Callable[[ASGIApp], uvicorn.Config]) -> None:
    """Raises unless an upgrade offer, pipelining, a direct write and a hang-up all work."""
    hung_up = asyncio.Event()

    async def echo(scope: Scope, receive: Receive, send: Send) -> None:
        body = (await receive())["body"]
        await send({"type": "http.response.start", "status": 200})
        scope[WRITE_CHUNK](body)
        if body == b"z":
            await scope[HANG_UP]
            hung_up.set()
        await send({"type": "http.response.body"})

    start = b"POST / HTTP/1.1\r\ncontent-length: 1\r\n"
    offer = start + b"connection: upgrade\r\nupgrade: h2c\r\n\r\na"
    sent = offer * 4 * _MAX_READ_AHEAD + start + b"\r\nz"
    answer = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n1\r\n%b\r\n"
    expected = (answer % b"a" + b"0\r\n\r\n") * 4 * _MAX_READ_AHEAD + answer % b"z"

    connections = Connections(make_config(echo), 60, lambda _: True)
    ours, theirs = socket.socketpair()
    reader, writer = await asyncio.open_connection(sock=theirs)
    async with asyncio.timeout(30):
        try:
            await connections.add(ours)
            writer.write(sent)
            if await reader.readexactly(len(expected)) != expected:
                raise RuntimeError("a test request got another answer than expected")
            connections.close_idle(0)
            connections.close_after_responses()
        finally:
            writer.close()
        await hung_up.wait()


class _Flow(FlowControl):
    """uvicorn resumes reading after every response, however many requests are still waiting."""

    is_held = False

    def resume_reading(self) -> None:
        if self.read_paused and not self.is_held:
            super().resume_reading()


class _HttpProtocol(HttpToolsProtocol):
    flow: _Flow

    def __init__(self, owner: Connections) -> None:
        super().__init__(config=owner.config, server_state=owner.state, app_state={})
        self._owner = owner
        self._timer: asyncio.TimerHandle | None = None
        self._idle_since = math.inf
        self._head_bytes = 0
        self._head_without_upgrade = b""
        self._declined: list[tuple[bytes, bytes]] = []
        self._unanswered: deque[RequestResponseCycle] = deque()
        self._unparsed = b""

    def is_idle_for(self, seconds: float) -> bool:
        return not self._unanswered and self.loop.time() - self._idle_since >= seconds

    def write_chunk(self, data: bytes) -> bool:
        """Part of the response under way, past ASGI. False if the client is slow or gone."""
        cycle = self._unanswered[0]
        if not cycle.chunked_encoding or self.flow.write_paused or cycle.disconnected:
            return False
        cycle.transport.write(b"%x\r\n%b\r\n" % (len(data), data))
        return True

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = _Flow(transport)
        self._idle_since = self.loop.time()
        self._timer = self.loop.call_later(self._owner.timeout_s, transport.abort)

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        self._owner.large_heads.pop(self, None)
        # uvicorn tells only the latest request, which with pipelining is not the one under way.
        for cycle in self._unanswered:
            cycle.disconnected = True
            cycle.message_event.set()
            cycle.scope.pop(WRITE_CHUNK)  # type: ignore[misc]
            cycle.scope[HANG_UP].set_result(None)  # type: ignore[literal-required]
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        at = 0
        try:
            # In slices that end where a head does: one read can hold ten thousand requests.
            while at < len(data) and len(self._unanswered) <= _MAX_READ_AHEAD:
                # A JSON body has no CR, and searching for one byte is many times as quick.
                if (end := data.find(b"\r", at + _MIN_SLICE_BYTES)) > 0:
                    end = data.find(b"\r\n\r\n", end)
                piece = data[at : end + 4] if end > 0 else data[at:]
                at += len(piece)
                # The parser's callbacks reset this, so it counts an unfinished head or trailers.
                self._head_bytes += len(piece)
                while piece:
                    piece = self._parse(piece)
        except httptools.HttpParserError:
            self._refuse(*(_TOO_LARGE if len(self.headers or ()) > _MAX_HEADERS else _NOT_HTTP))
            return
        if at < len(data):
            self._unparsed += data[at:]
            self.flow.is_held = True
            self.flow.pause_reading()
        if self._head_bytes:
            self._limit_unfinished_head()
        if not (self._timer or self._unanswered):
            self._timer = self.loop.call_later(self._owner.timeout_s, self.transport.abort)

    def _limit_unfinished_head(self) -> None:
        count, large = len(self.headers or ()), self._owner.large_heads
        if self._head_bytes > MAX_HEAD_BYTES or count > _MAX_HEADERS:
            self._refuse(*_TOO_LARGE)
        elif self._head_bytes > _USUAL_HEAD_BYTES or count > _USUAL_HEADERS:
            large[self] = None
            if len(large) > _MAX_LARGE_HEADS:
                del large[oldest := next(iter(large))]
                oldest.transport.abort()

    def _parse(self, data: bytes) -> bytes:
        """Gives what must be parsed again.

        The parser takes all that follows `Upgrade: h2c` for HTTP/2, the body included. A server may
        decline the offer, so the request is read once more without it.
        """
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            head, self._head_without_upgrade = self._head_without_upgrade, b""
            self.parser = httptools.HttpRequestParser(self)
            self.parser.set_dangerous_leniencies(lenient_data_after_close=True)
            return head + data[upgrade.args[0] :]
        return b""

    def on_headers_complete(self) -> None:
        if len(self.headers) > _MAX_HEADERS:
            raise ValueError("too many headers")
        if self.parser.should_upgrade() and any(name == b"upgrade" for name, _ in self.headers):
            version = self.parser.get_http_version().encode()
            lines = [b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, version)]
            lines += [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
            self._head_without_upgrade = b"\r\n".join([*lines, b"", b""])
            self._declined = [header for header in self.headers if header[0] == b"upgrade"]
            return
        if self._declined:
            # The app may answer an offer with 426.
            self.headers += self._declined
            self._declined = []
        self._end_head()
        self._stop_timer()
        if self.expect_100_continue and not self._unanswered:
            # Even if the request will be refused: Java 17's client hangs on any other first answer.
            self.expect_100_continue = False
            if self.parser.get_http_version() == "1.1":
                self.transport.write(STATUS_LINE[100] + b"\r\n")
        self.scope[HANG_UP] = self.loop.create_future()  # type: ignore[literal-required]
        self.scope[WRITE_CHUNK] = self.write_chunk  # type: ignore[literal-required]
        super().on_headers_complete()
        self._unanswered.append(cycle := self.cycle)
        cycle.keep_alive &= self._owner.on_request(self.scope["path"])
        if not cycle.keep_alive:
            cycle.transport = _LingeringTransport(self.transport)  # type: ignore[assignment]

    def on_body(self, body: bytes) -> None:
        self._end_head()
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self._head_without_upgrade:
            return
        self._end_head()
        super().on_message_complete()
        cycle = self.cycle
        if cycle.response_complete and cycle.transport is not self.transport:
            self.transport.close()
        cycle.transport = self.transport
        if not cycle.response_started:
            cycle.transport = _CorkedTransport(self.transport, self.loop)  # type: ignore[assignment]
        # A large body or a pipelined request has paused reading, and only reading shows a hang-up.
        if len(self._unanswered) <= _MAX_READ_AHEAD:
            self.flow.resume_reading()

    def on_response_complete(self) -> None:
        # The scope must not refer back to us, or only the garbage collector could free it.
        self._unanswered.popleft().scope.pop(WRITE_CHUNK)  # type: ignore[misc]
        self._idle_since = self.loop.time()
        super().on_response_complete()
        if self._unparsed and not self.transport.is_closing():
            unparsed, self._unparsed = self._unparsed, b""
            self.data_received(unparsed)
            if not self._unparsed:
                self.flow.is_held = False
                self.flow.resume_reading()

    def _end_head(self) -> None:
        self._head_bytes = 0
        if self._owner.large_heads:
            self._owner.large_heads.pop(self, None)

    def _refuse(self, message: str, action: str) -> None:
        if not (self._unanswered and self._unanswered[0].response_started):
            response = error_response(Failure(Code.BAD_REQUEST, message, action))
            headers = [*response.raw_headers, (b"connection", b"close")]
            lines = [STATUS_LINE[response.status_code], *(b"%s: %s\r\n" % one for one in headers)]
            self.transport.write(b"".join([*lines, b"\r\n", response.body]))
        self.transport.close()

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None


class _LingeringTransport:
    """Stands in for the transport while a request's body is still arriving.

    Closing a socket that has unread bytes resets it, and the client then sees a broken pipe in
    place of our refusal. So this only ends our side, and the rest of the body is read and dropped.
    """

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self.write = transport.write
        self.is_closing = transport.is_closing

    def close(self) -> None:
        if not self.is_closing():
            self._transport.write_eof()


class _CorkedTransport:
    """Sends a response's head in one packet with its first bytes, if those follow at once.

    uvicorn writes the two apart, and each write costs a system call and wakes the client.
    """

    def __init__(self, transport: asyncio.Transport, loop: asyncio.AbstractEventLoop) -> None:
        self._transport = transport
        self._loop = loop
        self._head: bytes | None = None
        self.is_closing = transport.is_closing

    def write(self, data: bytes) -> None:
        if self._head is None:
            self._head = data
            self._loop.call_soon(self._uncork)
        else:
            self._uncork(data)

    def close(self) -> None:
        self._uncork()
        self._transport.close()

    def _uncork(self, data: bytes = b"") -> None:
        head, self._head = self._head or b"", b""
        if (head or data) and not self.is_closing():
            self._transport.write(head + data)
            # Later writes come straight here.
            self.write = self._transport.write  # type: ignore[method-assign]
