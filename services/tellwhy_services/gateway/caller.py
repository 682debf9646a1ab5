"""The caller's end of a call: the answer, keep-alives while it is late, and a hang-up."""

import asyncio
from types import TracebackType
from typing import Self

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Send

KEEP_ALIVE_S = 15.0
_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-store"),
    # Or else nginx in front of the gateway holds events back.
    (b"x-accel-buffering", b"no"),
)


class Caller:
    """Inside `with`, a hang-up interrupts whatever is awaited, and raises `ClientDisconnect`.

    `status` is the one that has gone out, if any.
    """

    def __init__(self, receive: Receive, send: Send, *, keep_alive_s: float | None) -> None:
        self.status: int | None = None
        self._receive = receive
        self._send = send
        self._keep_alive_s = keep_alive_s
        self._hung_up = False
        self._loop = asyncio.get_running_loop()
        self._last_write = self._loop.time()

    def __enter__(self) -> Self:
        self._task = asyncio.current_task()
        self._helpers = [self._loop.create_task(self._watch())]
        if self._keep_alive_s:
            self._helpers.append(self._loop.create_task(self._keep_alive(self._keep_alive_s)))
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        self._stop_helpers()
        interrupted = self._hung_up and kind is asyncio.CancelledError
        if interrupted and self._task and self._task.uncancel() == 0:
            raise ClientDisconnect from None

    async def send_whole(self, status: int, content_type: bytes, body: bytes) -> None:
        self._stop_helpers()
        self.status = status
        headers = [(b"content-type", content_type), (b"content-length", b"%d" % len(body))]
        await self._send({"type": "http.response.start", "status": status, "headers": headers})
        await self._send({"type": "http.response.body", "body": body})

    async def send_events(self, events: bytes, *, last: bool = False) -> None:
        if last:
            # A caller may close as soon as it has the end, and that is no hang-up.
            self._stop_helpers()
        self._last_write = self._loop.time()
        if self.status is None:
            self.status = 200
            start = {"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS}
            await self._send(start)
        await self._send({"type": "http.response.body", "body": events, "more_body": not last})

    async def _watch(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self._hung_up = True
        if self._task:
            self._task.cancel()

    async def _keep_alive(self, interval_s: float) -> None:
        while True:
            await asyncio.sleep(self._last_write + interval_s - self._loop.time())
            if self._loop.time() >= self._last_write + interval_s:
                await self.send_events(b": keep-alive\n\n")

    def _stop_helpers(self) -> None:
        while self._helpers:
            self._helpers.pop().cancel()
