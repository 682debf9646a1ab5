"""Undoing a request's Content-Encoding, up to the size limit and no further."""

import gzip
import io
import zlib
from collections.abc import Callable

from tellwhy_services.inspector.otlp.records import TooLarge, Undecodable

LARGEST_BATCH = 64 << 20
TOO_LARGE = "It is larger than 64 MiB. Send smaller batches."


def _gunzip(data: bytes) -> bytes:
    return gzip.GzipFile(fileobj=io.BytesIO(data)).read(LARGEST_BATCH + 1)


def _inflate(data: bytes) -> bytes:
    stream = zlib.decompressobj()
    plain = stream.decompress(data, LARGEST_BATCH + 1)
    if len(plain) <= LARGEST_BATCH and not stream.eof:
        raise EOFError
    return plain


ENCODINGS: dict[str, Callable[[bytes], bytes]] = {
    "identity": bytes,
    "gzip": _gunzip,
    "deflate": _inflate,
}


def decompress(data: bytes, encoding: str) -> bytes:
    try:
        plain = ENCODINGS[encoding](data)
    except (OSError, EOFError, zlib.error):
        raise Undecodable(f"It is not whole {encoding} data, as Content-Encoding says.") from None
    if len(plain) > LARGEST_BATCH:
        raise TooLarge(TOO_LARGE)
    return plain
