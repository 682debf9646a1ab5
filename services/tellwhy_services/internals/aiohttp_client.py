"""All that the gateway does with the insides of aiohttp, and the check that it still works.

A release of aiohttp may change any of this. So `self_check` tries it on loopback at start-up, and
if that fails the gateway uses only aiohttp's documented interface.
"""

import asyncio
from collections.abc import Callable
from functools import partial
from itertools import repeat
from typing import Any, Self

import aiohttp

_CHECK_TIMEOUT_S = 5


def abort_on_close(connector: aiohttp.TCPConnector) -> None:
    """A plain close waits until all is sent. If the upstream has stopped reading, that would keep
    an abandoned request in memory, and deliver it when nobody wants the answer any more.
    """
    factory: Any = connector._factory
    handler = type("AbortingHandler", (factory.func,), {"close": factory.func.abort})
    connector._factory = partial(handler, *factory.args, **factory.keywords)


def wake_if_garbled(response: aiohttp.ClientResponse) -> None:
    """aiohttp drops a connection whose chunks it cannot parse, and lets the reader wait on."""
    protocol = response.connection.protocol if response.connection else None
    error, body = None if protocol is None else protocol.exception(), response.content
    if error and not (body.is_eof() or body.exception()):
        body.set_exception(error)


async def read_joined(content: aiohttp.StreamReader) -> bytes:
    """`readany`, which would take a burst's chunks from the buffer one by one, at some cost."""
    if isinstance(content, aiohttp.streams.EmptyStreamReader):
        return b""
    while not (content._buffer or content.is_eof() or content.exception()):
        await content._wait("readany")
    if len(buffer := content._buffer) > 1 and not content._buffer_offset:
        joined = b"".join(buffer)
        buffer.clear()
        buffer.append(joined)
    return await content.readany()


class Splice(asyncio.Protocol):
    """Passes a stream's routine events from one socket to the other, inside the read callback.

    A model sends each token in a packet of its own. Carrying one through aiohttp's parser, the
    request's task and ASGI costs more CPU than all else that we do with it. So inside `with`, this
    stands between the socket and aiohttp. While the task waits in `read`, a packet of whole HTTP
    chunks is offered to `forward`, and aiohttp never sees one for which that returns True.
    """

    def __init__(self, response: aiohttp.ClientResponse, forward: Callable[[bytes], bool]) -> None:
        self._response = response
        self._content = response.content
        self._forward = forward
        self._transport: asyncio.Transport | None = None
        self._is_waiting = self._is_between_chunks = False

    def __enter__(self) -> Self:
        connection, headers = self._response.connection, self._response.headers
        is_plain = "transfer-encoding" in headers and "content-encoding" not in headers
        if is_plain and connection and (transport := connection.transport):
            if not transport.is_closing():
                self._aiohttp: Any = transport.get_protocol()
                self._transport = transport
                transport.set_protocol(self)
        return self

    def __exit__(self, *_: object) -> None:
        if transport := self._transport:
            self._transport = None
            if not transport.is_closing():
                transport.set_protocol(self._aiohttp)

    async def read(self) -> bytes:
        # Nothing may be spliced ahead of bytes that are still buffered.
        self._is_waiting = not self._content._buffer
        try:
            return await read_joined(self._content)
        finally:
            self._is_waiting = False

    def data_received(self, data: bytes) -> None:
        head, _, rest = data.partition(b"\r\n")
        events = rest[:-2]
        if head != b"%x" % len(events) or rest[-2:] != b"\r\n":
            events = _payloads(data)
        if events and self._is_waiting and self._is_between_chunks and self._forward(events):
            return
        # Nothing may overtake what is now buffered.
        self._is_waiting = False
        parsed = self._content.total_bytes
        self._aiohttp.data_received(data)
        # If the parser took just the payloads out of it, it too saw only whole chunks.
        self._is_between_chunks = 0 < self._content.total_bytes - parsed == len(events)
        if self._content.is_eof():
            # The socket is back in the pool.
            self.__exit__()

    def eof_received(self) -> Any:
        return self._aiohttp.eof_received()

    def connection_lost(self, error: Exception | None) -> None:
        self._transport = None
        self._aiohttp.connection_lost(error)

    def pause_writing(self) -> None:
        self._aiohttp.pause_writing()

    def resume_writing(self) -> None:
        self._aiohttp.resume_writing()


def _payloads(packet: bytes) -> bytes:
    """Of a packet that is whole chunks, and else nothing. Sizes and payloads alternate in it."""
    *parts, tail = packet.split(b"\r\n")
    sizes, payloads = parts[::2], parts[1::2]
    try:
        are_whole = [*map(int, sizes, repeat(16))] == [*map(len, payloads)]
    except ValueError:
        return b""
    return b"".join(payloads) if are_whole and all(payloads) and not tail else b""


async def self_check() -> str | None:
    """What does not work with this release of aiohttp, or None if everything does."""
    try:
        async with asyncio.timeout(_CHECK_TIMEOUT_S):
            received = await _splice_one_stream()
    except Exception as error:
        return repr(error)
    expected = [b"first", b"parsed", b"spliced: routine", b"last", b""]
    return None if received == expected else f"a stream arrived as {received}"


async def _splice_one_stream() -> list[bytes]:
    received: list[bytes] = []
    may_send = asyncio.Semaphore(0)
    two_chunks = b"2\r\nfi\r\n3\r\nrst\r\n"

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            await reader.readuntil(b"\r\n\r\n")
            writer.write(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n" + two_chunks)
            for payload in (b"parsed", b"routine", b"last", b""):
                await may_send.acquire()
                writer.write(b"%x\r\n%b\r\n" % (len(payload), payload))
        finally:
            writer.close()

    def note(piece: bytes) -> bytes:
        received.append(piece)
        may_send.release()
        return piece

    def forward(payload: bytes) -> bool:
        return payload == b"routine" and bool(note(b"spliced: " + payload))

    server = await asyncio.start_server(serve, "127.0.0.1", 0)
    try:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        async with aiohttp.ClientSession() as session:
            abort_on_close(session.connector)  # type: ignore[arg-type]
            async with session.get(url) as response:
                with Splice(response, forward) as splice:
                    while note(await splice.read()):
                        wake_if_garbled(response)
    finally:
        server.close()
    return received
