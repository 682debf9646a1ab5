"""Splits bytes into server-sent events, keeping each event's exact bytes."""

import re
from codecs import BOM_UTF8
from typing import NamedTuple

# Generous, because a generated image arrives in one event.
MAX_EVENT_BYTES = 16 * 1024 * 1024

_BLANK_LINE = re.compile(rb"\n\n|\n\r\n?|\r\r\n?")


class StreamEvent(NamedTuple):
    """`data` is None for a comment. The `raw` bytes of all events add up to the stream."""

    raw: bytes
    data: bytes | None
    name: bytes | None = None


class EventSplitter:
    """Takes LF, CRLF and CR line ends. Past `MAX_EVENT_BYTES` it sets `overflowed` and stops."""

    def __init__(self) -> None:
        self.overflowed = False
        self._pending = bytearray()

    @property
    def has_partial_event(self) -> bool:
        return bool(self._pending.strip())

    def feed(self, chunk: bytes) -> list[StreamEvent]:
        pending = self._pending
        searched = max(len(pending) - 1, 0)
        pending += chunk
        events = []
        start = 0
        for blank in _BLANK_LINE.finditer(pending, searched):
            events.append(_parse(bytes(pending[start : blank.end()])))
            start = blank.end()
        self._pending = pending[start:] if start else pending
        self.overflowed = len(self._pending) > MAX_EVENT_BYTES
        return events


def _parse(raw: bytes) -> StreamEvent:
    data = []
    name = None
    for line in raw.removeprefix(BOM_UTF8).splitlines():
        field, _, value = line.partition(b":")
        if field == b"data":
            data.append(value.removeprefix(b" "))
        elif field == b"event":
            name = value.strip()
    return StreamEvent(raw, b"\n".join(data) or None, name)
