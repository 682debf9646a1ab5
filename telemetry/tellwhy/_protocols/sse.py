"""Server-sent events: where one ends, and what it holds. Lines end in LF, CRLF or CR."""

import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from typing import NamedTuple

# Generous, because a generated image arrives in one event.
MAX_EVENT_BYTES = 16 << 20

BLANK_LINE = re.compile(rb"\n\n|\n\r\n?|\r\r\n?")
# How nearly every event is written: an optional name, and one line of data.
PLAIN_EVENT = re.compile(rb"(?:event: (?!error\n)[\w.]++\n)?data: ?(.*+)\n\n")


class StreamEvent(NamedTuple):
    """`data` is None for a comment."""

    data: bytes | None
    name: bytes | None
    has_id: bool


def parse_event(raw: bytes) -> StreamEvent:
    data = []
    name, has_id = None, False
    for line in raw.removeprefix(BOM_UTF8).splitlines():
        field, _, value = line.partition(b":")
        if field == b"data":
            data.append(value.removeprefix(b" "))
        elif field == b"event":
            name = value.strip()
        elif field == b"id":
            has_id = True
    return StreamEvent(b"\n".join(data).strip() or None, name, has_id)


def parse_events(whole_events: bytes) -> Iterator[StreamEvent]:
    return map(parse_event, BLANK_LINE.split(whole_events))
