"""Entries from the store, or from a file of JSON lines, plain text and OTLP/JSON alike."""

import json
import re
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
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
_INDENTED = re.compile(rb'(?:\xef\xbb\xbf)?\s*(?:\[\s*\n\s*\{|\{\s*\n\s+")')
_ON_ONE_LINE = bytes.maketrans(b"\r\n", b"  ")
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
    if _INDENTED.match(start):
        yield from _from_indented(stream, warn)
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


def _from_indented(stream: IO[bytes], warn: Warn) -> Iterator[tuple[int, Entry]]:
    """JSON printed for people. An object ends at the brace below the one that began it."""
    record, closing = bytearray(), b""
    first = number = 0
    while line := stream.readline(MAX_LINE_BYTES):
        number += 1
        if not record:
            first, line = number, line.removeprefix(BOM_UTF8)
            if line.strip() in (b"[", b"]"):
                continue
            closing = line.rstrip()[:-1] + b"}" if line.strip() == b"{" else b""
        record += line
        if line.startswith(closing) or len(record) >= MAX_LINE_BYTES:
            joined = bytes(record[:-1].translate(_ON_ONE_LINE) + record[-1:])
            yield from ((first, entry) for entry in _from_long_line(joined, stream, first, warn))
            record.clear()
    yield from _from_block(bytes(record), first, warn)


def _from_block(block: bytes, first: int, warn: Warn) -> list[tuple[int, Entry]]:
    """This loop runs for every line, so whatever can be asked of the whole block is asked once."""
    text = block.decode(errors="replace")
    text = _COLOURS.sub("", text) if "\x1b" in text else text
    lines: Iterable[tuple[int, str]] = enumerate(text.split("\n"), first)
    if "\r" in text or "\ufeff" in text:
        lines = [(n, part.lstrip("\ufeff")) for n, line in lines for part in line.split("\r")]
    may_be_otlp = b'"resource' in block
    found: list[tuple[int, Entry]] = []
    for number, line in lines:
        if not (line := line.strip()):
            continue
        if line[0] not in "{[":
            found.append((number, of_text(line)))
        elif may_be_otlp and _OTLP.match(data := line.encode()):
            found += ((number, entry) for entry in _from_otlp(data, number, warn))
        else:
            try:
                fields = _decode_object(line)
            except (ValueError, RecursionError):
                found += ((number, entry) for entry in _from_loose_json(line, number, warn))
            else:
                found.append((number, of_log(line, fields)))
    if _is_screened(block, text) and not (may_be_otlp and _OTLP.search(block)):
        for _, entry in found:
            entry.is_screened = True
    return found


def _is_screened(data: bytes, text: str) -> bool:
    return b"provider error" not in data.lower() and not find_secrets(text)


def _from_loose_json(line: str, number: int, warn: Warn) -> list[Entry]:
    """An array of objects, one item of an array, or an object with `NaN`, as Python writes it."""
    if not _JSON.match(line):
        return [of_text(line)]
    with suppress(ValueError, RecursionError):
        value = json.loads(line.rstrip(","), parse_constant=lambda name: None)
        if isinstance(value, dict):
            return [of_log(line, value)]
        if all(isinstance(each, dict) for each in value):
            return [of_log(json.dumps(each, ensure_ascii=False), each) for each in value]
    warn(number, "it is not one JSON object, and was read as text")
    return [of_text(line)]


def _in_pieces(piece: bytes, stream: IO[bytes]) -> Iterator[Entry]:
    while True:
        for at in range(0, len(piece), MAX_LINE_BYTES):
            data = piece[at : at + MAX_LINE_BYTES + _OVERLAP]
            yield Entry(text := data.decode(errors="replace"), _is_screened(data, text))
        if piece.endswith(b"\n") or not (more := stream.readline(MAX_LINE_BYTES)):
            return
        piece = piece[-_OVERLAP:] + more


def _from_otlp(data: bytes, number: int, warn: Warn) -> Iterator[Entry]:
    try:
        yield from map(_of_otlp, read_json(data.removeprefix(BOM_UTF8)).records)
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
