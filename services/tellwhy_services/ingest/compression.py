"""Undoing a request's Content-Encoding, up to the size limit and no further."""

import gzip
import io
import zlib
from collections.abc import Callable

from tellwhy_services.ingest.limits import MAX_BYTES, check_bytes
from tellwhy_services.ingest.records import Undecodable


def _gunzip(data: bytes) -> bytes:
    return gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_BYTES + 1)


def _inflate(data: bytes) -> bytes:
    stream = zlib.decompressobj()
    plain = stream.decompress(data, MAX_BYTES + 1)
    if len(plain) <= MAX_BYTES and not stream.eof:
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
    check_bytes(len(plain))
    return plain
