"""Reads and decompresses a request's body, within the room that its account has."""

import asyncio
import sys
import zlib
from collections.abc import Iterator, Mapping

from starlette.requests import ClientDisconnect
from starlette.types import Receive

from tellwhy import Failure, Reason
from tellwhy._internal import GatewayReason
from tellwhy_services.gateway.capacity import Reservation
from tellwhy_services.gateway.refusal import refusal
from tellwhy_services.gateway.request import unparseable

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_REQUEST_BYTES = 32 << 20
# Decompressing this much, in or out, holds the event loop for well under a millisecond.
_STEP_BYTES = 128 << 10
# JSON shrinks by less. A body that grows by more costs us far more than it cost its sender.
_USUAL_RATIO = 16
_INCOMPLETE = "it is not one whole compressed stream"


async def read_body(
    receive: Receive, headers: Mapping[bytes, bytes], reservation: Reservation, timeout_s: float
) -> bytes:
    """The size limit applies both before and after decompression."""
    if int(headers.get(b"content-length", 0)) > MAX_REQUEST_BYTES:
        raise _too_large()
    deadline = asyncio.timeout(timeout_s)
    reservation.begin_upload(lambda: None if deadline.expired() else deadline.reschedule(0))
    try:
        async with deadline:
            body = await _receive_all(receive, reservation)
            encoding = headers.get(b"content-encoding", b"").strip().lower()
            # Some clients put the charset here.
            if body and encoding not in (b"", b"identity", b"utf-8"):
                body = await _decompress(body, encoding, reservation)
    except TimeoutError:
        reservation.raise_if_evicted()
        detail = f"the request stopped after about {reservation.held} bytes"
        problem = f"it did not arrive within {timeout_s:g} seconds"
        raise refusal(GatewayReason.SLOW_CLIENT, detail, problem=problem) from None
    finally:
        reservation.end_upload()
    return body


async def _receive_all(receive: Receive, reservation: Reservation) -> bytes:
    # One buffer, because a list of one-byte pieces would take 40 times the room that is counted.
    body = bytearray()
    while True:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        piece: bytes = message.get("body", b"")
        if len(body) + len(piece) > MAX_REQUEST_BYTES:
            raise _too_large()
        reservation.hold(len(piece))
        if not message.get("more_body"):
            return b"".join((body, piece)) if body else piece
        body += piece


async def _decompress(body: bytes, encoding: bytes, reservation: Reservation) -> bytes:
    """In steps on the event loop, so that it takes no thread, and no memory that is not counted.

    An account's bodies that grow unusually are decompressed one at a time. One that waits for its
    turn starts again, because a zstd decoder would keep a window of megabytes meanwhile.
    """
    if encoding not in (b"gzip", b"x-gzip", b"deflate", b"zstd"):
        raise unparseable("its Content-Encoding is none of gzip, deflate and zstd")
    decode = _unzstd if encoding == b"zstd" else _inflate
    usual_size = min(_STEP_BYTES + _USUAL_RATIO * len(body), MAX_REQUEST_BYTES)
    whole = await _join_up_to(usual_size, decode(body), reservation)
    if whole is None:
        async with reservation.decompression_lock():
            whole = await _join_up_to(MAX_REQUEST_BYTES, decode(body), reservation)
    if whole is None:
        raise _too_large()
    reservation.raise_if_evicted()
    reservation.free(len(body))
    return whole


async def _join_up_to(limit: int, steps: Iterator[bytes], reservation: Reservation) -> bytes | None:
    """Past the limit it gives None, and holds nothing any more."""
    pieces, size = [], 0
    try:
        for piece in steps:
            reservation.hold(len(piece))
            if (size := size + len(piece)) > limit:
                reservation.free(size)
                return None
            pieces.append(piece)
            await asyncio.sleep(0)
    except (zlib.error, zstd.ZstdError):
        raise unparseable("it is not compressed as its Content-Encoding says") from None
    return b"".join(pieces)


def _inflate(body: bytes) -> Iterator[bytes]:
    # This window size accepts both gzip's header and zlib's.
    decoder = zlib.decompressobj(zlib.MAX_WBITS | 32)
    for start in range(0, len(body), _STEP_BYTES):
        yield (piece := decoder.decompress(body[start : start + _STEP_BYTES], _STEP_BYTES))
        while len(piece) == _STEP_BYTES and not decoder.eof:
            yield (piece := decoder.decompress(decoder.unconsumed_tail, _STEP_BYTES))
        if decoder.eof:
            return _check_end(decoder.unused_data + body[start + _STEP_BYTES :])
    raise unparseable(_INCOMPLETE)


def _unzstd(body: bytes) -> Iterator[bytes]:
    decoder = zstd.ZstdDecompressor()
    for start in range(0, len(body), _STEP_BYTES):
        yield decoder.decompress(body[start : start + _STEP_BYTES], _STEP_BYTES)
        while not (decoder.needs_input or decoder.eof):
            yield decoder.decompress(b"", _STEP_BYTES)
        if decoder.eof:
            return _check_end(decoder.unused_data + body[start + _STEP_BYTES :])
    raise unparseable(_INCOMPLETE)


def _check_end(rest: bytes) -> None:
    if rest.count(0) != len(rest):
        raise unparseable(_INCOMPLETE)


def _too_large() -> Failure:
    limit = f"{MAX_REQUEST_BYTES >> 20} MiB"
    return refusal(Reason.TOO_LARGE, f"the body is over {limit}", limit=limit)
