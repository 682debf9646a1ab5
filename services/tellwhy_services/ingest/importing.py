"""Loads one OTLP/JSON file. What is wrong with one request costs none of the others."""

from dataclasses import dataclass, field
from typing import IO

from tellwhy_services.ingest.files import Document, documents
from tellwhy_services.ingest.loading import load
from tellwhy_services.ingest.reader import read_json
from tellwhy_services.ingest.records import TooLarge, Undecodable
from tellwhy_services.store import Store

# A file of something else has a problem on every line.
_MAX_PROBLEMS = 20
_NO_SIGNAL = "It is JSON, but has no resourceSpans or resourceLogs, so it is not OTLP/JSON."


@dataclass
class Imported:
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


def import_stream(store: Store, stream: IO[bytes], result: Imported) -> None:
    try:
        for document in documents(stream):
            try:
                _import_document(store, document, result)
            except Undecodable as error:
                result.note(f"line {document.line}: {error}")
    except TooLarge as error:
        result.note(f"Reading stopped at a request that cannot be loaded. {error}")


def _import_document(store: Store, document: Document, result: Imported) -> None:
    batch = read_json(document.data)
    if not batch.signals:
        raise Undecodable(_NO_SIGNAL)
    loaded = load(store, batch)
    result.spans += loaded.spans
    result.logs += loaded.logs
    result.skipped_metric_points += batch.metric_points
    if loaded.rejected:
        result.note(f"line {document.line}: {loaded.why_rejected()}")
