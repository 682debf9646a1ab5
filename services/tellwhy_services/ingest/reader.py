"""From the bytes of an export request to its records. It does no I/O and scrubs nothing."""

from collections.abc import Iterator
from types import ModuleType
from typing import Any

from google.protobuf.message import Message
from opentelemetry.proto.logs.v1.logs_pb2 import SeverityNumber

from tellwhy_services.ingest import json_form, protobuf_form
from tellwhy_services.ingest.records import Attributes, Batch, Event, Link, Log, Span


def _by_number_or_name(prefix: str, *names: str) -> dict[int | str, str]:
    return {key: name for n, name in enumerate(names) for key in (n, prefix + name.upper())}


_KINDS = _by_number_or_name(
    "SPAN_KIND_", "unspecified", "internal", "server", "client", "producer", "consumer"
)
_STATUSES = _by_number_or_name("STATUS_CODE_", "unset", "ok", "error")
_SEVERITIES = dict(SeverityNumber.items())
_SIGNALS = ("spans", "logs", "metrics")
_METRIC_TYPES = ("gauge", "sum", "histogram", "exponential_histogram", "summary")


def read_json(data: bytes) -> Batch:
    """One request of any signal. Raises `Undecodable`."""
    return _batch(json_form.parse(data), json_form)


def read_protobuf(data: bytes, request_type: type[Message]) -> Batch:
    """Raises `Undecodable`."""
    return _batch(protobuf_form.parse(data, request_type), protobuf_form)


def _batch(request: object, form: ModuleType) -> Batch:
    points = sum(
        len(getattr(getattr(metric, metric_type), "data_points", None) or ())
        for source in getattr(request, "resource_metrics", None) or ()
        for scope in source.scope_metrics or ()
        for metric in scope.metrics or ()
        for metric_type in _METRIC_TYPES
    )
    signals = [name for name in _SIGNALS if getattr(request, f"resource_{name}", None) is not None]
    return Batch(signals, _records(request, form), points)


def _records(request: object, form: ModuleType) -> Iterator[Span | Log]:
    for source in getattr(request, "resource_spans", None) or ():
        resource = form.attributes(source.resource and source.resource.attributes)
        for scope in source.scope_spans or ():
            for span in scope.spans or ():
                yield _span(span, resource, form)
    for source in getattr(request, "resource_logs", None) or ():
        resource = form.attributes(source.resource and source.resource.attributes)
        for scope in source.scope_logs or ():
            for log in scope.log_records or ():
                yield _log(log, resource, form)


def _span(span: Any, resource: Attributes, form: ModuleType) -> Span:
    hex_id, attributes, status = form.hex_id, form.attributes, span.status
    return Span(
        trace_id=hex_id(span.trace_id),
        span_id=hex_id(span.span_id),
        parent_id=hex_id(span.parent_span_id),
        name=span.name or "",
        kind=_KINDS.get(span.kind, "unspecified"),
        start_ns=span.start_time_unix_nano or 0,
        end_ns=span.end_time_unix_nano or 0,
        status=_STATUSES.get(status and status.code, "unset"),
        status_message=(status and status.message) or "",
        attributes=attributes(span.attributes),
        events=[
            Event(event.name or "", event.time_unix_nano or 0, attributes(event.attributes))
            for event in span.events or ()
        ],
        links=[
            Link(hex_id(link.trace_id), hex_id(link.span_id), attributes(link.attributes))
            for link in span.links or ()
        ],
        resource=resource,
    )


def _log(log: Any, resource: Attributes, form: ModuleType) -> Log:
    severity = log.severity_number
    return Log(
        trace_id=form.hex_id(log.trace_id),
        span_id=form.hex_id(log.span_id),
        time_ns=log.time_unix_nano or log.observed_time_unix_nano or 0,
        severity_number=severity if isinstance(severity, int) else _SEVERITIES.get(severity, 0),
        severity_text=log.severity_text or "",
        event_name=log.event_name or "",
        body=form.plain(log.body),
        attributes=form.attributes(log.attributes),
        resource=resource,
    )
