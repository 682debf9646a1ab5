"""Entries from the store, or from a file of JSON lines, plain text and OTLP/JSON alike."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

import msgspec

from tellwhy._internal import find_secrets
from tellwhy_services.audit.entries import Entry, of_log, of_request, of_span, of_text
from tellwhy_services.errors import InputError
from tellwhy_services.ingest import otlp
from tellwhy_services.ingest.otlp import MAX_BYTES, read_json

Warn = Callable[[int, str], object]

MAX_LINE_BYTES = 1 << 20
# Lines are screened for secrets a block at a time, which is far quicker than one by one.
_BLOCK_BYTES = 1 << 15
# So that a secret across the edge of two pieces is whole in one of them.
_OVERLAP = 4096
_OTLP = re.compile(rb'(?:\xef\xbb\xbf)?\s*\{(\s*)"resource(?:Spans|Logs|Metrics)"')
_JSON = re.compile(r'\[?\s*\{\s*"')
_decode_object = msgspec.json.Decoder(dict).decode
_COLOURS = re.compile(r"\x1b\[[0-9;]{0,20}m")


def read_file(stream: IO[bytes], start: bytes, warn: Warn) -> Iterator[tuple[int, Entry]]:
    """Each entry with its line number. `start` is the first bytes, still in the stream."""
    if start.startswith((b"\xff\xfe", b"\xfe\xff")) or start[:64].count(0) > 16:
        raise InputError("it is not UTF-8 text. If it is UTF-16, convert it first")
    if (opening := _OTLP.match(start)) and b"\n" in opening[1]:
        # This loads the store's libraries, which no other kind of file needs.
        from tellwhy_services.ingest.files import documents

        for number, data in documents(stream):
            yield from ((number, entry) for entry in _from_otlp(data, number, warn))
        return
    number = 0
    while block := stream.read(_BLOCK_BYTES):
        whole, newline, last = block.rpartition(b"\n")
        last += stream.readline(MAX_LINE_BYTES - len(last)) if last else b""
        if newline:
            yield from _from_block(whole, number + 1, warn)
            number += whole.count(b"\n") + 1
        if last:
            number += 1
            yield from ((number, entry) for entry in _from_long_line(last, stream, number, warn))


def of_row(table: str, row: dict[str, Any]) -> Entry:
    """A row of the store."""
    text = _as_text(row)
    if table == "requests":
        return of_request(text, row)
    if table == "spans":
        parent = row["parent_id"] and f"{row['trace_id']} {row['parent_id']}"
        return of_span(text, row["kind"], parent, row["attributes"])
    if table == "logs":
        columns = ("message", "level", "service", "request_id")
        return of_log(text, row["attributes"] | {name: row[name] for name in columns})
    return Entry(text, is_event=True)


def _from_long_line(line: bytes, stream: IO[bytes], number: int, warn: Warn) -> Iterable[Entry]:
    """A line that a block ended in. It may go on in the stream."""
    is_otlp = _OTLP.match(line)
    if is_otlp and not line.endswith(b"\n"):
        line += stream.readline(MAX_BYTES)
    if len(line) < (MAX_BYTES if is_otlp else MAX_LINE_BYTES):
        if is_otlp:
            return _from_otlp(line, number, warn)
        return (entry for _, entry in _from_block(line, number, warn))
    warn(number, "it is too long to be parsed, and was searched as text")
    return _in_pieces(line, stream)


def _as_text(value: object) -> str:
    return msgspec.json.encode(value, enc_hook=str).decode()


def _from_block(block: bytes, first: int, warn: Warn) -> Iterator[tuple[int, Entry]]:
    text = block.decode(errors="replace")
    text = _COLOURS.sub("", text) if "\x1b" in text else text
    is_screened = b"provider error" not in block.lower() and not find_secrets(text)
    may_be_otlp = b'"resource' in block
    for number, line in enumerate(text.split("\n"), first):
        if may_be_otlp and _OTLP.match(data := line.encode()):
            yield from ((number, entry) for entry in _from_otlp(data, number, warn))
            continue
        for part in line.split("\r"):
            if part := part.removeprefix("\ufeff").strip():
                entry = _from_text(part, number, warn)
                entry.is_screened = is_screened
                yield number, entry


def _from_text(text: str, number: int, warn: Warn) -> Entry:
    if text[0] not in "{[":
        return of_text(text)
    try:
        fields = _decode_object(text)
    except (ValueError, RecursionError):
        if _JSON.match(text):
            warn(number, "it is not one JSON object, and was read as text")
        return of_text(text)
    return of_log(text, fields)


def _in_pieces(piece: bytes, stream: IO[bytes]) -> Iterator[Entry]:
    while True:
        for at in range(0, len(piece), MAX_LINE_BYTES):
            yield Entry(piece[at : at + MAX_LINE_BYTES + _OVERLAP].decode(errors="replace"))
        if piece.endswith(b"\n") or not (more := stream.readline(MAX_LINE_BYTES)):
            return
        piece = piece[-_OVERLAP:] + more


def _from_otlp(data: bytes, number: int, warn: Warn) -> Iterator[Entry]:
    try:
        yield from map(_of_otlp, read_json(data.removeprefix(b"\xef\xbb\xbf")).records)
    except otlp.Undecodable:
        warn(number, "it is not valid OTLP/JSON, and was searched as text")
        yield Entry(data.decode(errors="replace"))


def _of_otlp(one: otlp.Span | otlp.Log) -> Entry:
    if isinstance(one, otlp.Span):
        parent = one.parent_id and f"{one.trace_id} {one.parent_id}"
        return of_span(_as_text(one), one.kind, parent, one.attributes)
    level = "ERROR" if one.severity_number >= 17 else one.severity_text
    known: dict[str, Any] = {
        "message": one.body,
        "level": level,
        "service": one.resource.get("service.name"),
    }
    entry = of_log(_as_text(one), one.attributes | known)
    entry.is_event |= bool(one.event_name)
    return entry
