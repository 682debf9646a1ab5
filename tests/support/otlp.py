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
