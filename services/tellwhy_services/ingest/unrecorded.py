"""The record that stored spans or log lines would make, for explaining what has none."""

from collections.abc import Sequence

from tellwhy._internal import RequestRecord
from tellwhy._internal import attributes as names
from tellwhy_services.ingest.failures import CODES
from tellwhy_services.ingest.records import RecordMaker
from tellwhy_services.ingest.values import name_in
from tellwhy_services.ingest.work import Work, children_of, with_descendants
from tellwhy_services.settings.inspector import IngestSection
from tellwhy_services.store.rows import Row

_ERROR_LEVELS = ("ERROR", "CRITICAL", "FATAL")


def record_of_spans(spans: Sequence[Row], request_id: str | None) -> RequestRecord:
    """Of the outermost span that has the id, with all below it. Each span has its `depth`.

    A server span is preferred to its caller's. The gateway's own spans may outlast its record, and
    spans from outside must not change their story.
    """
    root = min(
        (span for span in spans if span["request_id"] == request_id),
        key=lambda one: (not one["own"], one["kind"] != "server", one["depth"], not one["failed"]),
    )
    same_trace = (span for span in spans if span["trace_id"] == root["trace_id"])
    trusted = (span for span in same_trace if span["own"] or not root["own"])
    return _record(with_descendants(root, children_of(trusted)))


def record_of_logs(lines: Sequence[Row]) -> RequestRecord:
    """Of the span that the lines would have been."""
    coded = (line for line in lines if name_in(line["attributes"], "code") in CODES)
    errors = (line for line in lines if line["level"].upper() in _ERROR_LEVELS)
    failure = next(coded, None) or next(errors, None)
    line, attributes = failure or lines[0], {}
    if (code := name_in(line["attributes"], "code")) in CODES:
        attributes = {
            names.ERROR_CODE: code,
            names.ERROR_SENTENCE: line["message"],
            names.ERROR_DETAIL: line["attributes"].get("detail"),
            names.ERROR_CAUSE: line["attributes"].get("cause"),
        }
    span = dict.fromkeys(("trace_id", "span_id", "parent_id", "name", "events")) | {
        "service": line["service"],
        "kind": "server",
        "time": min(one["time"] for one in lines),
        "duration_s": 0.0,
        "failed": failure is not None,
        "status_message": None if attributes else line["message"],
        "attributes": attributes,
    }
    return _record([span])


def _record(spans: list[Row]) -> RequestRecord:
    return RecordMaker(IngestSection()).record(Work(spans))
