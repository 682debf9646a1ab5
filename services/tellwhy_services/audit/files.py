"""Records from a file: JSON lines, plain text or OTLP/JSON, in any mixture."""

import re
from collections.abc import Callable, Iterator
from typing import IO, Any

import msgspec

from tellwhy_services.audit.records import Record, of_log, of_span, of_text
from tellwhy_services.errors import SetupError
from tellwhy_services.ingest import otlp
from tellwhy_services.ingest.files import documents
from tellwhy_services.ingest.otlp import MAX_BYTES, read_json

Warn = Callable[[int, str], object]

LONGEST_LINE = 1 << 20
# So that a secret across the edge of two pieces is whole in one of them.
_OVERLAP = 4096
_OTLP = re.compile(rb'(?:\xef\xbb\xbf)?\s*\{(\s*)"resource(?:Spans|Logs|Metrics)"')
_JSON = re.compile(r'\[?\s*\{\s*"')
_COLOURS = re.compile(r"\x1b\[[0-9;]{0,20}m")


def read_file(stream: IO[bytes], start: bytes, warn: Warn) -> Iterator[tuple[int, Record]]:
    """Each record with its line number. `start` is the first bytes, still in the stream."""
    if start.startswith((b"\xff\xfe", b"\xfe\xff")) or start[:64].count(0) > 16:
        raise SetupError("it is not UTF-8 text. If it is UTF-16, convert it first")
    if (opening := _OTLP.match(start)) and b"\n" in opening[1]:
        for number, data in documents(stream):
            yield from ((number, record) for record in _from_otlp(data, number, warn))
        return
    number = 0
    while line := stream.readline(LONGEST_LINE):
        number += 1
        if is_otlp := _OTLP.match(line):
            line += b"" if line.endswith(b"\n") else stream.readline(MAX_BYTES)
        if len(line) >= (MAX_BYTES if is_otlp else LONGEST_LINE):
            warn(number, "it is too long to be parsed, and was searched as text")
            records = _in_pieces(line, stream)
        else:
            records = _from_otlp(line, number, warn) if is_otlp else _from_line(line, number, warn)
        yield from ((number, record) for record in records)


def as_text(value: object) -> str:
    return msgspec.json.encode(value, enc_hook=str).decode()


def _from_line(line: bytes, number: int, warn: Warn) -> Iterator[Record]:
    parts = _COLOURS.sub("", line.decode("utf-8-sig", "replace")).split("\r")
    for text in filter(None, map(str.strip, parts)):
        fields = None
        if _JSON.match(text):
            try:
                fields = msgspec.json.decode(text, type=dict)
            except (ValueError, RecursionError):
                warn(number, "it is not one JSON object, and was read as text")
        yield of_text(text) if fields is None else of_log(text, fields)


def _in_pieces(piece: bytes, stream: IO[bytes]) -> Iterator[Record]:
    while True:
        for at in range(0, len(piece), LONGEST_LINE):
            yield Record(piece[at : at + LONGEST_LINE + _OVERLAP].decode(errors="replace"))
        if piece.endswith(b"\n") or not (more := stream.readline(LONGEST_LINE)):
            return
        piece = piece[-_OVERLAP:] + more


def _from_otlp(data: bytes, number: int, warn: Warn) -> Iterator[Record]:
    try:
        yield from map(_of_otlp, read_json(data.removeprefix(b"\xef\xbb\xbf")).records)
    except otlp.Undecodable:
        warn(number, "it is not valid OTLP/JSON, and was searched as text")
        yield Record(data.decode(errors="replace"))


def _of_otlp(one: otlp.Span | otlp.Log) -> Record:
    if isinstance(one, otlp.Span):
        parent = one.parent_id and f"{one.trace_id} {one.parent_id}"
        return of_span(as_text(one), one.kind, parent, one.attributes)
    level = "ERROR" if one.severity_number >= 17 else one.severity_text
    known: dict[str, Any] = {
        "message": one.body,
        "level": level,
        "service": one.resource.get("service.name"),
    }
    record = of_log(as_text(one), one.attributes | known)
    record.is_event |= bool(one.event_name)
    return record
