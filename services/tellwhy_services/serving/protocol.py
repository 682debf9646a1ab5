"""One client's connection: uvicorn's protocol, mended for real clients and bounded for bad ones."""

import asyncio
import math
from collections import deque
from collections.abc import Callable
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import (
    STATUS_LINE,
    HttpToolsProtocol,
    RequestResponseCycle,
)

from tellwhy import Code, Failure, error_response
from tellwhy_services.gateway.downstream import HANG_UP

MAX_HEAD_BYTES = 256 << 10
_MAX_READ_AHEAD = 8

_NOT_HTTP = "The request is not valid HTTP/1.1.", "Check the URL's scheme, and the headers."
_TOO_LARGE = f"The request's headers are over {MAX_HEAD_BYTES >> 10} KiB.", "Send fewer headers."


class HttpProtocol(HttpToolsProtocol):
    """Drops a client that takes longer than `timeout_s` over anything that no app is reading.

    `on_request` is given the path of each request, and says whether the connection may be kept.
    """

    def __init__(
        self, timeout_s: float, on_request: Callable[[str], bool], **arguments: Any
    ) -> None:
        super().__init__(**arguments)
        self._timeout_s = timeout_s
        self._on_request = on_request
        self._timer: asyncio.TimerHandle | None = None
        self._free_since = math.inf
        self._head_bytes = 0
        self._head_without_upgrade = b""
        self._declined: list[tuple[bytes, bytes]] = []
        self._unanswered: deque[RequestResponseCycle] = deque()

    def is_idle_for(self, seconds: float) -> bool:
        return self._has_no_request() and self.loop.time() - self._free_since >= seconds

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._free_since = self.loop.time()
        self._timer = self.loop.call_later(self._timeout_s, transport.abort)

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        # uvicorn tells only the latest request, which with pipelining is not the one under way.
        for cycle in self._unanswered:
            cycle.disconnected = True
            cycle.message_event.set()
            cycle.scope[HANG_UP].set_result(None)  # type: ignore[literal-required]
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        # The parser's callbacks set this back, so it counts a head or trailers that do not end.
        self._head_bytes += len(data)
        try:
            while data:
                data = self._parse(data)
        except httptools.HttpParserError:
            self._refuse(*_NOT_HTTP)
            return
        if self._head_bytes > MAX_HEAD_BYTES:
            self._refuse(*_TOO_LARGE)
        elif not self._timer and self._has_no_request():
            self._timer = self.loop.call_later(self._timeout_s, self.transport.abort)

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
        if self.parser.should_upgrade() and any(name == b"upgrade" for name, _ in self.headers):
            version = self.parser.get_http_version().encode()
            lines = [b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, version)]
            lines += [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
            self._head_without_upgrade = b"\r\n".join([*lines, b"", b""])
            self._declined = [header for header in self.headers if header[0] == b"upgrade"]
            return
        self.headers += self._declined
        self._declined = []
        self._head_bytes = 0
        self._stop_timer()
        if self.expect_100_continue and self._has_no_request():
            # Even if the request will be refused: Java 17's client hangs on any other first answer.
            self.expect_100_continue = False
            if self.parser.get_http_version() == "1.1":
                self.transport.write(STATUS_LINE[100] + b"\r\n")
        self.scope[HANG_UP] = self.loop.create_future()  # type: ignore[literal-required]
        super().on_headers_complete()
        self._unanswered.append(cycle := self.cycle)
        cycle.keep_alive &= self._on_request(self.scope["path"])
        if not cycle.keep_alive:
            cycle.transport = _LingeringTransport(self.transport)  # type: ignore[assignment]

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self._head_without_upgrade:
            return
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
        self._unanswered.popleft()
        self._free_since = self.loop.time()
        super().on_response_complete()

    def _has_no_request(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    def _refuse(self, message: str, action: str) -> None:
        if self._has_no_request() or not self.cycle.response_started:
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
