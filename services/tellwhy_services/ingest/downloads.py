"""Traces as Grafana, Tempo and Jaeger let a user download them, rewritten as OTLP/JSON."""

import json
import re
from typing import Any

from tellwhy_services.ingest.otlp import Undecodable, check_objects

_Object = dict[str, Any]

# Tempo's API v2 and Jaeger's API v3 put OTLP inside one of these.
_WRAPPERS = ("trace", "result")
_SIGNALS = ("resourceSpans", "resourceLogs")
_VALUE_FIELDS = {str: "stringValue", bool: "boolValue", int: "intValue", float: "doubleValue"}
_FIRST_IN_LIST = re.compile(r'\["([^"]*)"')
_SHORT_ID = re.compile(r"[0-9a-fA-F]+")


def as_otlp(data: bytes) -> bytes:
    """What is no such download is returned for `read_json` to judge. Raises `Undecodable`."""
    check_objects(data.count(b"{"))
    try:
        document = json.loads(data)
    except (ValueError, RecursionError):
        return data
    try:
        return json.dumps(_request(document)).encode()
    except (AttributeError, KeyError, TypeError, RecursionError):
        raise Undecodable(
            "It is not a whole trace as Grafana, Tempo or Jaeger write one."
        ) from None


def _request(document: Any) -> Any:
    if isinstance(document, list):
        # Several of them, as `jq --slurp` joins files.
        parts = list(map(_request, document))
        return {key: [one for part in parts for one in part.get(key) or ()] for key in _SIGNALS}
    if not isinstance(document, dict):
        return document
    document = next((document[key] for key in _WRAPPERS if document.get(key)), document)
    if traces := [document] if "processes" in document else _jaeger_traces(document):
        return {"resourceSpans": [one for trace in traces for one in _from_jaeger(trace)]}
    if (sources := document.get("batches", document.get("resourceSpans"))) is None:
        return document
    for source in sources:
        # Grafana still writes the name that OTLP had before version 0.15.
        source.setdefault("scopeSpans", source.get("instrumentationLibrarySpans"))
    return document | {"resourceSpans": sources, "batches": None}


def _jaeger_traces(document: _Object) -> list[_Object]:
    listed = document.get("data")
    return [one for one in listed if "spans" in one] if isinstance(listed, list) else []


def _from_jaeger(trace: _Object) -> list[_Object]:
    processes = trace.get("processes") or {}
    sources: dict[str, _Object] = {}
    for span in trace["spans"]:
        key = span.get("processID") or span["process"]["serviceName"]
        if key not in sources:
            process = processes.get(key) or span["process"]
            tags = _tags(process.get("tags")) | {"service.name": process["serviceName"]}
            sources[key] = {"resource": {"attributes": _pairs(tags)}, "scopeSpans": [{"spans": []}]}
        sources[key]["scopeSpans"][0]["spans"].append(_jaeger_span(span))
    return list(sources.values())


def _jaeger_span(span: _Object) -> _Object:
    """Jaeger counts in microseconds, and keeps a span's kind and status among its tags."""
    tags, trace_id = _tags(span.get("tags")), span.get("traceID")
    has_failed = str(tags.pop("error", "")).lower() == "true"
    status = "ERROR" if has_failed else tags.get("otel.status_code", "UNSET")
    references = [one for one in span.get("references") or () if one["traceID"] == trace_id]
    parent: _Object = min(references, key=lambda one: one["refType"] != "CHILD_OF", default={})
    return {
        "traceId": _padded(trace_id, 32),
        "spanId": _padded(span.get("spanID"), 16),
        "parentSpanId": _padded(parent.get("spanID"), 16),
        "name": span.get("operationName"),
        "kind": f"SPAN_KIND_{str(tags.pop('span.kind', 'internal')).upper()}",
        "startTimeUnixNano": _nanoseconds(span.get("startTime")),
        "endTimeUnixNano": _nanoseconds(span.get("startTime"), span.get("duration")),
        "status": {
            "code": f"STATUS_CODE_{status}",
            "message": tags.pop("otel.status_description", None),
        },
        "attributes": _pairs(tags),
        "events": [_jaeger_event(log) for log in span.get("logs") or ()],
    }


def _jaeger_event(log: _Object) -> _Object:
    fields = _tags(log.get("fields"))
    return {
        "name": str(fields.pop("event", "")),
        "timeUnixNano": _nanoseconds(log.get("timestamp")),
        "attributes": _pairs(fields),
    }


def _nanoseconds(*microseconds: Any) -> Any:
    """Their sum. What is no number stays text, for which `read_json` rejects that span alone."""
    try:
        return int(sum(map(float, microseconds))) * 1000
    except (TypeError, ValueError, OverflowError):
        return "unknown"


def _padded(found: Any, length: int) -> Any:
    """Jaeger leaves out leading zeros."""
    return found.zfill(length) if isinstance(found, str) and _SHORT_ID.fullmatch(found) else found


def _tags(listed: list[_Object] | None) -> _Object:
    tags: dict[Any, Any] = {tag.get("key"): tag.get("value") for tag in listed or ()}
    for key, value in tags.items():
        # Jaeger has no lists, so a captured header is JSON in a text.
        if ".header." in str(key) and (found := _FIRST_IN_LIST.match(str(value))):
            tags[key] = found[1]
    return tags


def _pairs(values: _Object) -> list[_Object]:
    return [{"key": key, "value": _value(value)} for key, value in values.items()]


def _value(value: Any) -> _Object:
    if isinstance(value, list):
        return {"arrayValue": {"values": list(map(_value, value))}}
    if isinstance(value, dict):
        return {"kvlistValue": {"values": _pairs(value)}}
    return {} if value is None else {_VALUE_FIELDS[type(value)]: value}
