"""The caller's end of a request: its body, its answer, a hang-up, and the room that they take."""

import asyncio
import zlib
from collections.abc import Mapping
from types import TracebackType
from typing import Self

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from tellwhy import Failure, Reason
from tellwhy._internal import GatewayReason, refusal
from tellwhy_services.gateway.request import RawHeaders, unparseable

MAX_REQUEST_BYTES = 32 << 20
# An answer larger than this is sent in pieces, and counts against its account until it has left.
PIECE_BYTES = 256 << 10
# Where the scope keeps the `send` that no middleware has wrapped.
SERVERS_SEND = "tellwhy.send"
# Where our server puts a future that ends if the caller hangs up. ASGI's own way takes a task.
HANG_UP = "tellwhy.hang_up"


class Capacity:
    """What a gateway holds at once. An account may hold no more than is still free: alone, half."""

    def __init__(self, what: str, total: int) -> None:
        self._what = what
        self._free = total
        self._held: dict[str, int] = {}

    def take(self, account_id: str, amount: int) -> None:
        """Raises a `Failure`. It asks the account to slow down only if the account holds a part."""
        held = self._held.get(account_id, 0)
        if held + amount > self._free:
            detail = f"too many {self._what}: this account has {held}, and {self._free} are free"
            told = GatewayReason.ACCOUNT_RATE_LIMIT if held else GatewayReason.OVER_CAPACITY
            failure = refusal(told, detail, retry_after=1)
            failure.reason = GatewayReason.OVER_CAPACITY
            raise failure
        self._free -= amount
        self._held[account_id] = held + amount

    def give_back(self, account_id: str, amount: int) -> None:
        self._free += amount
        if left := self._held.pop(account_id, 0) - amount:
            self._held[account_id] = left


class Downstream:
    """Use it in a `with` block, which gives back the bytes that it held.

    After `watch`, a hang-up interrupts whatever is awaited, and raises `ClientDisconnect`.
    """

    def __init__(
        self,
        scope: Scope,
        receive: Receive,
        send: Send,
        servers_send: Send,
        room: Capacity,
        account_id: str,
    ) -> None:
        self.send = send
        self.servers_send = servers_send
        self._hang_up: asyncio.Future[None] = scope[HANG_UP]
        self._receive = receive
        self._room = room
        self._account_id = account_id
        self._held = 0
        self._watched: asyncio.Task[object] | None = None
        self._hung_up = False

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        self.stop_watching()
        self.let_go(self._held)
        if self._hung_up and kind is asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.uncancel() == 0:
                raise ClientDisconnect from None

    def hold(self, size: int) -> None:
        self._room.take(self._account_id, size)
        self._held += size

    def let_go(self, size: int) -> None:
        self._room.give_back(self._account_id, size)
        self._held -= size

    def watch(self) -> None:
        self._watched = asyncio.current_task()
        self._hang_up.add_done_callback(self._interrupt)

    def stop_watching(self) -> None:
        """A caller may close as soon as it has the end of its answer, and that is no hang-up."""
        self._hang_up.remove_done_callback(self._interrupt)
        self._watched = None

    async def read_body(self, headers: Mapping[bytes, bytes], timeout_s: float) -> bytes:
        """Unpacked, if it came compressed. The limit counts both before and after."""
        if int(headers.get(b"content-length", 0)) > MAX_REQUEST_BYTES:
            raise _too_large()
        pieces: list[bytes] = []
        more = True
        try:
            async with asyncio.timeout(timeout_s):
                while more:
                    message = await self._receive()
                    if message["type"] == "http.disconnect":
                        raise ClientDisconnect
                    piece, more = message.get("body", b""), message.get("more_body", False)
                    if self._held + len(piece) > MAX_REQUEST_BYTES:
                        raise _too_large()
                    self.hold(len(piece))
                    pieces.append(piece)
        except TimeoutError:
            detail = f"the body stopped after {self._held} bytes"
            problem = f"it did not arrive within {timeout_s:g} seconds"
            raise refusal(GatewayReason.SLOW_CLIENT, detail, problem=problem) from None
        body = b"".join(pieces)
        encoding = headers.get(b"content-encoding", b"").strip().lower()
        if body and encoding not in (b"", b"identity", b"utf-8"):
            body = await asyncio.to_thread(_unpack, body, encoding)
            self.let_go(self._held)
            self.hold(len(body))
        return body

    async def begin_plain(self, status: int, headers: RawHeaders, body: bytes) -> bytes:
        """Gives what is left for `finish`."""
        headers = [*headers, (b"content-length", b"%d" % len(body))] if status != 204 else headers
        await self.send({"type": "http.response.start", "status": status, "headers": headers})
        if len(body) > PIECE_BYTES:
            # All but a last byte, after which the caller may close at any moment.
            await self.send_in_pieces(memoryview(body)[:-1])
            return body[-1:]
        return body

    async def finish(self, last: bytes) -> None:
        self.stop_watching()
        await self.send({"type": "http.response.body", "body": last})

    async def send_in_pieces(self, data: bytes | memoryview) -> None:
        """The server waits for a slow caller only between writes, and buffers any one write."""
        for start in (*range(0, len(data), PIECE_BYTES), len(data)):
            piece = bytes(data[start : start + PIECE_BYTES])
            await self.send({"type": "http.response.body", "body": piece, "more_body": True})
            # A write to a caller that has gone returns at once, so the hang-up needs a turn.
            await asyncio.sleep(0)

    def _interrupt(self, _: object) -> None:
        if self._watched:
            self._hung_up = True
            self._watched.cancel()


def _unpack(body: bytes, encoding: bytes) -> bytes:
    if encoding not in (b"gzip", b"x-gzip", b"deflate"):
        raise unparseable("its Content-Encoding is neither gzip nor deflate")
    # This window size takes either header.
    unpacker = zlib.decompressobj(zlib.MAX_WBITS | 32)
    try:
        unpacked = unpacker.decompress(body, MAX_REQUEST_BYTES + 1)
    except zlib.error:
        raise unparseable("it is not packed as its Content-Encoding says") from None
    if len(unpacked) > MAX_REQUEST_BYTES:
        raise _too_large()
    if not unpacker.eof or unpacker.unused_data.strip(b"\0"):
        raise unparseable("it is not one whole packed stream")
    return unpacked


def _too_large() -> Failure:
    limit = f"{MAX_REQUEST_BYTES >> 20} MiB"
    return refusal(Reason.TOO_LARGE, f"the body is over {limit}", limit=limit)
