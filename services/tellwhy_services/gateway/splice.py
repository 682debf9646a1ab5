"""Passes a stream's routine events from one socket to the other, inside the reading callback.

A model sends each token in a packet of its own. Carrying one through aiohttp's buffer, the
request's task and ASGI costs more CPU than all else that we do with it. So while that task waits,
an event that changes nothing goes straight out. That takes knowing the insides of aiohttp and
uvicorn. Where those are not as expected, every event takes the usual way.
"""

from time import monotonic
from typing import Protocol, Self

import aiohttp
from starlette.types import Send
from uvicorn.protocols.http.httptools_impl import RequestResponseCycle

from tellwhy._internal import RequestContext, ResponseReader

# Events that follow each other this closely came in one read. The task sends them in one write.
_BURST_S = 0.0005


class Timer(Protocol):
    fed_at: float


class Splice:
    """Inside `with`, use `read` in place of `source.readany`. `send` is the server's own."""

    __slots__ = ("context", "cycle", "is_routine", "is_waiting", "source", "timer")

    def __init__(
        self,
        source: aiohttp.StreamReader,
        reader: ResponseReader,
        send: Send,
        context: RequestContext,
        timer: Timer,
    ) -> None:
        self.source = source
        self.is_routine = reader.is_routine
        self.cycle: RequestResponseCycle = getattr(send, "__self__", None)  # type: ignore[assignment]
        self.context = context
        self.timer = timer
        self.is_waiting = False

    def __enter__(self) -> Self:
        if type(self.source) is aiohttp.StreamReader and type(self.cycle) is RequestResponseCycle:
            _splices[self.source] = self
            self.source.__class__ = _SplicedReader
        return self

    def __exit__(self, *_: object) -> None:
        _splices.pop(self.source, None)

    async def read(self) -> bytes:
        # Emptying the buffer can feed it again, and those bytes come after the ones just read.
        if buffered := self.source.read_nowait():
            return buffered
        self.is_waiting = True
        try:
            return await self.source.readany()
        finally:
            self.is_waiting = False


_splices: dict[aiohttp.StreamReader, Splice] = {}


class _SplicedReader(aiohttp.StreamReader):
    __slots__ = ()

    def feed_data(self, data: bytes, size: int = 0) -> bool:
        if (splice := _splices.get(self)) and splice.is_waiting:
            cycle, now = splice.cycle, monotonic()
            # A caller that is slow, or gone, is the task's business.
            is_open = cycle.chunked_encoding and not (cycle.flow.write_paused or cycle.disconnected)
            if is_open and now - splice.timer.fed_at > _BURST_S and splice.is_routine(data):
                cycle.transport.write(b"%x\r\n%b\r\n" % (len(data), data))
                splice.timer.fed_at = splice.context.written_at = now
                return False
            # Nothing may overtake what is now buffered.
            splice.is_waiting = False
        return super().feed_data(data, size)

    # We never ask where HTTP's chunks lie, and a built-in does nothing faster than a method can.
    begin_http_chunk_receiving = end_http_chunk_receiving = tuple  # type: ignore[assignment]
