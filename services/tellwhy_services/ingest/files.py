"""Finds the requests in an OTLP/JSON file: one, one a line, or several that are indented."""

import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from typing import IO, NamedTuple

from tellwhy_services.ingest.limits import MAX_BYTES, check_bytes

_OPENS_REQUEST = re.compile(rb'\{\s*"resource(?:Spans|Logs|Metrics)"')


class Document(NamedTuple):
    line: int
    data: bytes


def documents(stream: IO[bytes]) -> Iterator[Document]:
    """Each goes to `read_json`. One that is broken or cut short does not take the next with it.

    Raises `TooLarge`, and then the rest of the file is not read.
    """
    data = bytearray()
    start = number = 0
    expects_value = is_whole = False
    while line := stream.readline(MAX_BYTES + 1):
        number += 1
        # Files that were joined have a mark at the start of each.
        line = line.removeprefix(BOM_UTF8)
        if not (text := line.strip()):
            continue
        opens = _OPENS_REQUEST.match(line) or (text.startswith(b"{") and not expects_value)
        if data and (opens or is_whole):
            yield Document(start, bytes(data))
            data.clear()
        is_whole = not data and _looks_whole(text)
        start = start if data else number
        data += line
        check_bytes(len(data))
        # Within JSON, an object can follow only these.
        expects_value = text.endswith((b"[", b",", b":"))
    if data:
        yield Document(start, bytes(data))


def _looks_whole(line: bytes) -> bool:
    """A one-line request ends with its line, whatever follows: a Collector's own log, say."""
    return line.startswith(b"{") and line.endswith(b"}]}")
