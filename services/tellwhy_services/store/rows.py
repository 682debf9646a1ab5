"""The process's own spans and log lines as rows. They have been scrubbed."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

from opentelemetry.sdk.trace import ReadableSpan

from tellwhy._internal import ERROR_KIND, REQUEST_ID, printable

Row = dict[str, Any]
SERVICE = "tellwhy-gateway"
_LOG_COLUMNS = ("time", "level", "message", "request_id", "trace_id", "span_id", "service")


def span_failed(span: ReadableSpan) -> bool:
    return not span.status.is_ok or ERROR_KIND in (span.attributes or ())


def span_row(span: ReadableSpan) -> Row:
    attributes = dict(span.attributes or {})
    start = span.start_time or 0
    events = [
        {
            "name": event.name,
            "time": event.timestamp / 1e9,
            "attributes": {**(event.attributes or {})},
        }
        for event in span.events
    ]
    return {
        "trace_id": f"{span.context.trace_id:032x}",
        "span_id": f"{span.context.span_id:016x}",
        "parent_id": f"{span.parent.span_id:016x}" if span.parent else None,
        "request_id": attributes.get(REQUEST_ID),
        "own": True,
        "failed": span_failed(span),
        "service": span.resource.attributes.get("service.name"),
        "name": span.name,
        "kind": span.kind.name.lower(),
        "time": start / 1e9,
        "duration_s": ((span.end_time or start) - start) / 1e9,
        "status": span.status.status_code.name.lower(),
        "status_message": span.status.description,
        "attributes": attributes,
        "events": events or None,
        "links": None,
        "resource": None,
    }


def log_row(line: Mapping[str, Any], digest: str) -> Row:
    return {
        "digest": digest,
        "time": datetime.fromisoformat(line["time"]).timestamp(),
        "request_id": line.get("request_id"),
        "trace_id": line.get("trace_id"),
        "span_id": line.get("span_id"),
        "own": True,
        "service": line.get("service", SERVICE),
        "level": line["level"],
        "message": printable(line["message"]),
        "attributes": {name: value for name, value in line.items() if name not in _LOG_COLUMNS},
    }
