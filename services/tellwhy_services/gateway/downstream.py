"""The caller's end of a request: its answer, and a hang-up."""

import asyncio
import json
from collections.abc import Callable
from types import TracebackType
from typing import Self

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from tellwhy_services.gateway.capacity import Reservation
from tellwhy_services.gateway.request import RawHeaders
from tellwhy_services.network import HANG_UP, WRITE_CHUNK

# An answer larger than this is sent in pieces, and counts against its account until it has left.
PIECE_BYTES = 256 << 10
_JSON = ((b"content-type", b"application/json"),)


class Downstream:
    """Use it in a `with` block, which releases the reservation.

    After `watch`, a hang-up interrupts whatever is awaited, and raises `ClientDisconnect`.
    `write_chunk` sends part of a stream with no `await`, or gives False if it cannot do so now.
    """

    def __init__(
        self, scope: Scope, receive: Receive, send: Send, reservation: Reservation
    ) -> None:
        self.send = send
        self._receive = receive
        self._reservation = reservation
        self.hold, self.free = reservation.hold, reservation.free
        self.write_chunk: Callable[[bytes], bool] | None = scope.get(WRITE_CHUNK)
        self._hang_up: asyncio.Future[None] | None = scope.get(HANG_UP)
        self._watched: asyncio.Task[object] | None = None
        self._hung_up = False

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        self.stop_watching()
        self._reservation.release()
        if self._hung_up and kind is asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.uncancel() == 0:
                raise ClientDisconnect from None

    def watch(self) -> None:
        """Call it once the body has been read."""
        self._watched = asyncio.current_task()
        self._hang_up = self._hang_up or asyncio.create_task(self._until_disconnect())
        self._hang_up.add_done_callback(self._interrupt)

    def stop_watching(self) -> None:
        """A caller may close as soon as it has the end of its answer, and that is no hang-up."""
        if self._hang_up:
            self._hang_up.remove_done_callback(self._interrupt)
        if isinstance(self._hang_up, asyncio.Task):
            self._hang_up.cancel()
        self._watched = None

    async def send_json(self, document: object) -> None:
        await self.finish(await self.begin_plain(200, _JSON, json.dumps(document).encode()))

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
            # A write to a caller that has gone returns at once, so yield to see the hang-up.
            await asyncio.sleep(0)

    def _interrupt(self, _: object) -> None:
        if self._watched:
            self._hung_up = True
            self._watched.cancel()

    async def _until_disconnect(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
