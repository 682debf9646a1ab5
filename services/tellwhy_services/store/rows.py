"""The process's own spans and log lines as rows. They have been scrubbed."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

from msgspec import Struct
from opentelemetry.sdk.trace import ReadableSpan

from tellwhy._internal import attributes, printable

Row = dict[str, Any]
SERVICE = "tellwhy-gateway"
_LOG_COLUMNS = ("time", "level", "message", "request_id", "trace_id", "span_id", "service")


class OwnSpan(Struct, frozen=True, gc=False):
    """A finished span as plain values. `kind` and `status` are in lower case."""

    trace_id: int
    span_id: int
    parent_id: int | None
    name: str
    kind: str
    start_ns: int
    end_ns: int
    attributes: dict[str, Any]
    status: str = "unset"
    status_message: str | None = None
    # Each has a `name`, a `time` in seconds, and `attributes`.
    events: list[Row] | None = None
    service: str | None = SERVICE

    @property
    def failed(self) -> bool:
        return self.status == "error" or attributes.ERROR_KIND in self.attributes

    @property
    def request_id(self) -> str | None:
        return self.attributes.get(attributes.REQUEST_ID)


def own_span(span: ReadableSpan) -> OwnSpan:
    start = span.start_time or 0
    events = [
        {
            "name": event.name,
            "time": event.timestamp / 1e9,
            "attributes": {**(event.attributes or {})},
        }
        for event in span.events
    ]
    return OwnSpan(
        span.context.trace_id,
        span.context.span_id,
        span.parent.span_id if span.parent else None,
        span.name,
        span.kind.name.lower(),
        start,
        span.end_time or start,
        dict(span.attributes or {}),
        span.status.status_code.name.lower(),
        span.status.description,
        events or None,
        str(span.resource.attributes.get("service.name", SERVICE)),
    )


def span_row(span: OwnSpan) -> Row:
    return {
        "trace_id": f"{span.trace_id:032x}",
        "span_id": f"{span.span_id:016x}",
        "parent_id": f"{span.parent_id:016x}" if span.parent_id else None,
        "request_id": span.request_id,
        "own": True,
        "failed": span.failed,
        "service": span.service,
        "name": span.name,
        "kind": span.kind,
        "time": span.start_ns / 1e9,
        "duration_s": (span.end_ns - span.start_ns) / 1e9,
        "status": span.status,
        "status_message": span.status_message,
        "attributes": span.attributes,
        "events": span.events,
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
