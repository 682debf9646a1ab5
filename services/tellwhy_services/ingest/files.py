"""Loads files of spans and logs. What is wrong with one request costs none of the others."""

import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO, NamedTuple

from tellwhy_services.ingest.downloads import as_otlp
from tellwhy_services.ingest.loading import Loader
from tellwhy_services.ingest.otlp import MAX_BYTES, TooLarge, Undecodable, check_bytes, read_json

_OPENS_REQUEST = re.compile(rb'\{\s*"resource(?:Spans|Logs|Metrics)"')
_OLD_SCOPES = b'"instrumentationLibrarySpans"'
# A file of something else has a problem on every line.
_MAX_PROBLEMS = 20
_NO_SIGNAL = "It is JSON, but neither OTLP/JSON nor a trace from Grafana, Tempo or Jaeger."
_NOTHING = "It holds no span and no log record, so nothing was loaded."


class Document(NamedTuple):
    line: int
    data: bytes


@dataclass
class ImportResult:
    """`spans` and `logs` include those that the store already had."""

    file: str
    spans: int = 0
    logs: int = 0
    skipped_metric_points: int = 0
    problems: list[str] = field(default_factory=list)
    unlisted_problems: int = 0

    def note(self, problem: str) -> None:
        if len(self.problems) < _MAX_PROBLEMS:
            self.problems.append(problem)
        else:
            self.unlisted_problems += 1


def import_stream(loader: Loader, stream: IO[bytes], result: ImportResult) -> None:
    try:
        for document in documents(stream):
            try:
                _import_document(loader, document, result)
            except Undecodable as error:
                result.note(f"line {document.line}: {error}")
    except TooLarge as error:
        result.note(f"Reading stopped at a request that cannot be loaded. {error}")
    if not (result.spans or result.logs or result.problems):
        result.note(_NOTHING)


def _import_document(loader: Loader, document: Document, result: ImportResult) -> None:
    is_otlp = _OPENS_REQUEST.match(document.data) and _OLD_SCOPES not in document.data
    batch = read_json(document.data if is_otlp else as_otlp(document.data))
    if not batch.signals:
        raise Undecodable(_NO_SIGNAL)
    loaded = loader.load(batch)
    result.spans += loaded.spans
    result.logs += loaded.logs
    result.skipped_metric_points += batch.metric_points
    for problem in loaded.problems():
        result.note(f"line {document.line}: {problem}")


def documents(stream: IO[bytes]) -> Iterator[Document]:
    """Each goes to `read_json`. One that is broken or cut short does not take the next with it.

    Raises `TooLarge`, and then the rest of the file is not read.
    """
    data = bytearray()
    start = number = 0
    expects_value = is_whole = False
    while line := stream.readline(MAX_BYTES + 1):
        number += 1
        # Concatenated files have a byte order mark at the start of each.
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
