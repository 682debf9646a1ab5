import gzip
import json
import sqlite3
import time

import pytest
from google.rpc.status_pb2 import Status
from opentelemetry import trace

from tellwhy_services.store.recorder import Recorder
from tests.support.otlp import Trace, export_request, span, traces
from tests.support.records import record_request

JSON = {"content-type": "application/json"}
KEY = "sk-" + "a1B2c3D4" * 6


def story(client, text):
    return client.get(f"/api/requests/{text}").json()


def test_spans_are_scrubbed_and_stored_once_and_the_invalid_are_counted(client):
    attributes = {"http.status_code": "402", "note": KEY, "gen_ai.input.messages": "Hello"}
    good = span("POST", "r-0001", trace_id="AB" * 16, **attributes) | {"future": 1}
    body = gzip.compress(json.dumps(traces(good, span("bad", trace_id="00" * 16))).encode())
    for _ in range(2):
        response = client.post(
            "/v1/traces", content=body, headers=JSON | {"content-encoding": "gzip"}
        )
        assert int(response.json()["partialSuccess"]["rejectedSpans"]) == 1
    (stored,) = story(client, "ab" * 16)["spans"]
    assert "gen_ai.input.messages" not in stored["attributes"]
    assert int(stored["attributes"]["http.response.status_code"]) == 402
    assert stored["attributes"]["note"] == "[redacted]"


def test_the_sender_is_told_of_a_dropped_value_and_once_of_its_lag(client):
    late = Trace(ago=7200).server()
    late["attributes"].append({"key": "odd", "value": {"intValue": 1.5}})
    said = [client.post("/v1/traces", json=export_request(late)).json() for _ in range(2)]
    dropped = "Left out 1 wrongly typed attributes or events."
    assert said[0]["partialSuccess"]["errorMessage"].startswith(
        f"{dropped} Spans of shop arrive 120 minutes late."
    )
    assert said[1] == {"partialSuccess": {"errorMessage": dropped}}


def test_logs_join_their_trace(client):
    record = {"traceId": "ab" * 16, "severityNumber": 17, "body": {"stringValue": "It broke."}}
    client.post("/v1/logs", json={"resourceLogs": [{"scopeLogs": [{"logRecords": [record]}]}]})
    assert client.post("/v1/traces", json=traces(span("POST", "r-0001"))).json() == {}
    assert [(line["level"], line["message"]) for line in story(client, "R-0001")["logs"]] == [
        ("ERROR", "It broke.")
    ]


def test_refusals_are_in_the_specifications_form(client):
    broken = client.post(
        "/v1/traces", content=b"\xff\xff", headers={"content-type": "application/x-protobuf"}
    )
    assert (broken.status_code, "not stored" in Status.FromString(broken.content).message) == (
        400,
        True,
    )
    bomb = gzip.compress(b" " * (65 << 20), 1)
    assert (
        client.post(
            "/v1/traces", content=bomb, headers=JSON | {"content-encoding": "gzip"}
        ).status_code
        == 413
    )
    assert client.post("/v1/traces", content="[" * 99_999, headers=JSON).status_code == 400


@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
def test_a_busy_store_asks_for_a_quick_retry(client, store):
    other = sqlite3.connect(store.path)
    other.execute("BEGIN IMMEDIATE")
    response = client.post("/v1/traces", json=traces(span("POST")))
    other.close()
    assert (response.status_code, response.headers["retry-after"]) == (503, "1")


def test_a_span_from_outside_cannot_change_the_verdict(client, store):
    request_id = record_request(
        store, time.time(), "key_invalid", trace_id="ab" * 16, sentence="True."
    )
    lie = {"tellwhy.error.code": "rate_limited", "tellwhy.error.sentence": "False."}
    client.post("/v1/traces", json=traces(span("POST", request_id, **lie)))
    found = story(client, request_id)
    assert (found["code"], found["sentence"], found["spans"][0]["own"]) == (
        "key_invalid",
        "True.",
        False,
    )


def test_a_cycle_an_orphan_and_ten_thousand_spans_render(client):
    chain = [
        span("link", span_id=f"{n:016x}", parent=f"{n % 10_000 + 1:016x}") for n in range(1, 10_001)
    ]
    client.post("/v1/traces", json=traces(*chain, span("orphan", parent="ff" * 8) | {"kind": 1}))
    found = story(client, "ab" * 16)
    assert (len(found["spans"]), len(found["other_spans"])) == (10_000, 1)
    assert "9,700 more" in client.get(f"/requests/{'ab' * 16}").text


def test_any_id_or_pasted_line_finds_the_request(client, store):
    ids = {"trace_id": "cd" * 16, "client_request_id": "job-77", "upstream_request_id": "gen-twice"}
    request_id = record_request(store, time.time(), "bad_request", **ids)
    record_request(store, time.time(), upstream_request_id="gen-twice")

    def matches(text):
        return [
            one["request_id"]
            for one in client.get("/api/search", params={"q": text}).json()["matches"]
        ]

    pasted = (f"Error code: 400 - No. (req {request_id})", json.dumps({"request_id": request_id}))
    for text in (request_id[:8].upper(), request_id[-12:], "CD" * 16, "job-77", *pasted):
        assert matches(text) == [request_id], text
    assert (len(matches("gen-twice")), matches("%")) == (2, [])
    assert "reaches back to" in client.get("/search?q=nothing").text


def test_import_loads_what_is_whole_and_names_what_is_not(cli):
    lines = [
        json.dumps(traces(span("one", "r-0001"))),
        '{"resourceSpans": [',
        json.dumps(traces(span("two"))),
    ]
    (cli.folder / "spans.gz").write_bytes(gzip.compress("\r\n".join(lines).encode("utf-8-sig")))
    (cli.folder / "tellwhy.toml").touch()
    loaded = cli("import", "spans.gz")
    assert (loaded.returncode, "2 spans" in loaded.stdout, "line 2" in loaded.stderr) == (
        2,
        True,
        True,
    )
    found = cli.json("explain", "r-0001")
    assert len(found["spans"] + found["other_spans"]) == 2


def test_a_span_that_takes_the_ids_of_ours_gives_way(client, store, recorded):
    with trace.get_tracer("t").start_as_current_span("ours") as ours:
        ids = {
            "trace_id": f"{ours.context.trace_id:032x}",
            "span_id": f"{ours.context.span_id:016x}",
        }
    recorder = Recorder(store)
    recorder.on_end(*recorded.spans)
    client.post("/v1/traces", json=traces(span("early", **ids)))
    recorder.write_waiting()
    client.post("/v1/traces", json=traces(span("late", **ids)))
    assert [one["name"] for one in story(client, ids["trace_id"])["spans"]] == ["ours"]
