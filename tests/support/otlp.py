"""OTLP/JSON requests."""

import secrets
import time


def span(name, request_id=None, *, trace_id="ab" * 16, span_id=None, parent="", **attributes):
    if request_id:
        attributes["tellwhy.request_id"] = request_id
    return {
        "traceId": trace_id,
        "spanId": span_id or secrets.token_hex(8),
        "parentSpanId": parent,
        "name": name,
        "kind": 2,
        "startTimeUnixNano": str(time.time_ns() - 1000),
        "endTimeUnixNano": time.time_ns(),
        "attributes": [{"key": k, "value": {"stringValue": v}} for k, v in attributes.items()],
    }


def traces(*spans):
    return {"resourceSpans": [{"scopeSpans": [{"spans": list(spans)}]}]}


class Trace:
    """Makes the spans of one trace. `at` is in seconds after the trace's start."""

    def __init__(self, service="shop", ago=60):
        self.id, self.service, self.start = secrets.token_hex(16), service, time.time() - ago

    def server(self, status=200, attributes=None, *, path="/v1/chat/completions", **more):
        http = {"http.request.method": "POST", "url.path": path, "http.status_code": status}
        return self.span(2, http | (attributes or {}), error=status >= 500, **more)

    def call(self, parent, status=200, attributes=None, **more):
        http = {"http.response.status_code": status} if status else {}
        error = not status or status >= 400
        return self.span(3, http | (attributes or {}), parent=parent, error=error, **more)

    def span(
        self, kind, attributes, *, parent=None, service=None, at=0, took=1, error=False, raised=None
    ):
        exception = dict(zip(("exception.type", "exception.message"), raised or (), strict=False))
        return {
            "service": service or (parent or {}).get("service") or self.service,
            "traceId": self.id,
            "spanId": secrets.token_hex(8),
            "parentSpanId": parent and parent["spanId"],
            "name": "POST",
            "kind": kind,
            "startTimeUnixNano": int((self.start + at) * 1e9),
            "endTimeUnixNano": int((self.start + at + took) * 1e9),
            "status": {"code": 2 if error or raised else 0},
            "attributes": _pairs(attributes),
            "events": [{"name": "exception", "attributes": _pairs(exception)}] if raised else [],
        }


def log_record(body, attributes=None, *, event_name=None, ago=0, severity=9):
    return {
        "service": "shop",
        "timeUnixNano": int((time.time() - ago) * 1e9),
        "severityNumber": severity,
        "eventName": event_name,
        "body": _value(body),
        "attributes": _pairs(attributes or {}),
    }


def export_request(*spans_or_logs):
    request = {}
    for one in spans_or_logs:
        signal, records = ("Spans", "spans") if "kind" in one else ("Logs", "logRecords")
        resource = {"attributes": _pairs({"service.name": one["service"]})}
        request.setdefault(f"resource{signal}", []).append(
            {"resource": resource, f"scope{signal}": [{records: [one]}]}
        )
    return request


def _pairs(values):
    return [{"key": key, "value": _value(value)} for key, value in values.items()]


def _value(value):
    if isinstance(value, dict):
        return {"kvlistValue": {"values": _pairs(value)}}
    if isinstance(value, list):
        return {"arrayValue": {"values": list(map(_value, value))}}
    names = {str: "stringValue", bool: "boolValue", int: "intValue", float: "doubleValue"}
    return {} if value is None else {names[type(value)]: "NaN" if value != value else value}
