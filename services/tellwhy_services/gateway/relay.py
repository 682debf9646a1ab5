"""Forwards an upstream's event stream, whole event by whole event."""

import asyncio
import contextlib
from collections.abc import Callable

import aiohttp

from tellwhy._internal import StreamReader
from tellwhy_services.gateway.caller import Caller
from tellwhy_services.gateway.upstream import TRANSPORT_ERRORS

_MAX_HELD_BYTES = 64 << 10
_LINGER_S = 0.1


async def relay(
    source: aiohttp.StreamReader,
    reader: StreamReader,
    caller: Caller,
    timeout_s: float,
    on_first_data: Callable[[], None],
) -> None:
    """If `reader.failure` is set afterwards, the response is left open for the envelope.

    Raises `TimeoutError` after `timeout_s` without data; comments alone are a stall.
    """
    loop = asyncio.get_running_loop()
    deadline = loop.time() + timeout_s
    flowing = False
    # Comments before the first data event wait with the headers.
    unsent = bytearray()
    while True:
        async with asyncio.timeout_at(deadline):
            piece = await source.readany()
        events = reader.feed(piece) if piece else reader.close()
        has_data = any(event.data is not None for event in events)
        if has_data and not flowing:
            flowing = True
            on_first_data()
        unsent += b"".join(event.raw for event in events)
        complete = not reader.failure and (reader.done or not piece)
        if complete or (unsent and (flowing or len(unsent) > _MAX_HELD_BYTES)):
            await caller.send_events(bytes(unsent), last=complete)
            unsent.clear()
        if complete:
            return await _linger(source)
        if reader.failure:
            return None
        if has_data:
            # From now, so that a slow caller is not counted against the upstream.
            deadline = loop.time() + timeout_s


async def _linger(source: aiohttp.StreamReader) -> None:
    """The body's end follows `[DONE]` closely. Once it is read, the connection can be reused."""
    if not source.at_eof():
        with contextlib.suppress(*TRANSPORT_ERRORS):
            async with asyncio.timeout(_LINGER_S):
                await source.readany()
