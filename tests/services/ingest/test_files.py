"""What `tellwhy import` reads, and what a wrongly typed field costs."""

import base64
import io
import json

import pytest

from tellwhy_services.ingest.files import ImportResult, import_stream
from tellwhy_services.ingest.otlp import Undecodable
from tests.support.otlp import Trace, export_request

TRACE_ID, SERVER_ID, CALL_ID = "00" + "ab" * 15, "00" + "cd" * 7, "ef" * 8
START_US = 1_790_000_000_000_000
CAPPED = "Key limit exceeded (total limit)."
SERVER = {"http.route": "/ask", "http.response.status_code": 502, "user.id": "ann"}
CALL = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "m", "http.status_code": 403}


def otlp(encode=str, scopes="scopeSpans"):
    trace = Trace()
    server = trace.server(502, SERVER) | {"spanId": SERVER_ID}
    spans = [server, trace.call(server, None, CALL, raised=("Error", CAPPED)) | {"spanId": CALL_ID}]
    for span in spans:
        span |= {
            "traceId": TRACE_ID,
            "kind": f"SPAN_KIND_{'CLIENT' if span['kind'] == 3 else 'SERVER'}",
        }
        span |= {"startTimeUnixNano": START_US * 1e3, "endTimeUnixNano": f"{START_US + 10**6}000"}
        span |= {key: encode(span[key] or "") for key in ("traceId", "spanId", "parentSpanId")}
    sources = export_request(*spans)["resourceSpans"]
    return [{"resource": one["resource"], scopes: one["scopeSpans"]} for one in sources]


def in_base64(found):
    return base64.b64encode(bytes.fromhex(found)).decode()


def jaeger():
    def tags(values):
        return [{"key": key, "type": "string", "value": value} for key, value in values.items()]

    ids = {"traceID": TRACE_ID.lstrip("0"), "spanID": SERVER_ID.lstrip("0")}
    server = ids | {"operationName": "POST", "startTime": START_US, "duration": "1000000"}
    server |= {"processID": "p1", "tags": tags(SERVER | {"span.kind": "server", "error": True})}
    raised = tags({"event": "exception", "exception.message": CAPPED})
    call = server | {
        "spanID": CALL_ID,
        "references": [ids | {"refType": "CHILD_OF"}],
        "tags": tags(CALL | {"span.kind": "client", "otel.status_code": "ERROR"}),
        "logs": [{"timestamp": START_US, "fields": raised}],
    }
    processes = {"p1": {"serviceName": "shop", "tags": None}}
    return {"traceID": ids["traceID"], "spans": [call, server], "processes": processes}


def imported(inspector, text):
    result = ImportResult("trace.json")
    import_stream(inspector.loader, io.BytesIO(text.encode()), result)
    return result


DOWNLOADS = {
    "Grafana": {"batches": otlp(scopes="instrumentationLibrarySpans")},
    "Tempo": {"batches": otlp(in_base64)},
    "Tempo's API v2": {"trace": {"resourceSpans": otlp(in_base64)}, "metrics": {}},
    "Jaeger": {"data": [jaeger()], "total": 0, "errors": None},
    "one trace of Jaeger's": jaeger(),
    "joined by jq": [{"resourceSpans": [one]} for one in otlp()],
    "Jaeger's API v3": {"result": {"resourceSpans": otlp()}},
}


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("source", DOWNLOADS)
def test_a_downloaded_trace_gives_the_same_record(inspector, source, indent):
    result = imported(inspector, json.dumps(DOWNLOADS[source], indent=indent))
    (record,) = inspector.records()
    assert (result.spans, result.problems) == (2, [])
    assert (record.id, record.time, record.duration_s) == (f"{TRACE_ID}-{SERVER_ID}", 1.79e9, 1)
    assert (record.service, record.account_id, record.route) == ("shop", "ann", "/ask")
    assert (record.reason, record.model, record.upstream_status) == ("key_cap", "m", 403)


def test_a_broken_span_of_a_download_costs_no_other(inspector):
    trace = jaeger()
    del trace["spans"][0]["startTime"]
    result = imported(inspector, json.dumps(trace))
    assert (result.spans, len(result.problems)) == (1, 1)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("", "no span and no log record"),
        ('{"resourceSpans": []}', "no span and no log record"),
        ('{"resourceMetrics": []}', "no span and no log record"),
        ('{"data": [], "errors": [{"code": 404}]}', "neither OTLP/JSON nor"),
        ('{"data": [{"spans": [{}]}]}', "not a whole trace"),
        ("id,name\n1,POST", "not OTLP/JSON"),
    ],
)
def test_a_file_that_yields_nothing_is_an_error(inspector, text, problem):
    (found,) = imported(inspector, text).problems
    assert problem in found


@pytest.mark.parametrize(
    "value",
    [
        *({"intValue": wrong} for wrong in (1.5, 1e21, 10**21, "many")),
        *({"stringValue": 7}, {"boolValue": "maybe"}, {"arrayValue": [1]}, "bare"),
    ],
)
def test_a_wrongly_typed_value_costs_only_itself(inspector, value):
    span, wrong = Trace().server(200, {"user.id": "ann"}), {"key": "odd", "value": value}
    span["attributes"].insert(0, wrong)
    span["events"] = [{"name": "step", "attributes": [wrong]}]
    request = export_request(span, Trace().server())
    request["resourceSpans"][0]["resource"]["attributes"].append(wrong)
    loaded = inspector.load(request)
    assert (loaded.spans, loaded.rejected.total(), loaded.dropped_values) == (2, 0, 3)
    assert ("shop", "ann") in [(one.service, one.account_id) for one in inspector.records()]


@pytest.mark.parametrize(
    "wrong", [{"name": 7}, {"status": "ERROR"}, {"startTimeUnixNano": "noon"}, {"spanId": 12}]
)
def test_a_wrongly_typed_field_costs_only_its_span(inspector, wrong):
    loaded = inspector.send(Trace().server() | wrong, Trace().server())
    assert (loaded.spans, len(inspector.records())) == (1, 1)
    assert loaded.problems() == [f"Rejected 1, because {next(iter(wrong))} has the wrong type."]


@pytest.mark.parametrize(
    ("wrong", "stored"),
    [({"resource": 5}, 2), ({"scopeSpans": 5}, 1), ({"scopeSpans": [{"spans": "x"}, 5]}, 1)],
)
def test_a_wrongly_typed_group_costs_no_other(inspector, wrong, stored):
    request = export_request(Trace().server(), Trace().server())
    request["resourceSpans"][0] |= wrong
    loaded = inspector.load(request)
    assert loaded.problems()
    assert len(inspector.records()) == stored


def test_a_request_of_the_wrong_shape_is_refused_whole(inspector):
    with pytest.raises(Undecodable, match="resourceSpans"):
        inspector.load({"resourceSpans": {"spans": []}})
