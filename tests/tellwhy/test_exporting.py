"""What leaves for a backend, and what happens when the backend does not take it."""

import logging
import subprocess
import sys
import threading
from collections import Counter

import pytest
from loguru import logger
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as traces
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult
from starlette.responses import Response
from starlette.testclient import TestClient

import tellwhy
from tellwhy._internal import current_request, dropped
from tellwhy.testing import Reply

KEY = "sk-" + "a1B2c3D4" * 6


class Printed(tellwhy.Event, name="test_printed"):
    pages: int
    title: str | None


def spans_in(request):
    if not request.path.endswith("/traces"):
        return []
    sent = traces.ExportTraceServiceRequest.FromString(request.body).resource_spans
    return [span.name for one in sent for scope in one.scope_spans for span in scope.spans]


def spans_sent(backend):
    return Counter(name for request in backend.requests for name in spans_in(request))


def logs_sent(backend):
    return [
        (fields(one.resource.attributes), record)
        for request in backend.requests
        if request.path.endswith("/logs")
        for one in ExportLogsServiceRequest.FromString(request.body).resource_logs
        for scope in one.scope_logs
        for record in scope.log_records
    ]


def fields(pairs):
    kinds = ((pair, pair.value.WhichOneof("value")) for pair in pairs)
    return {pair.key: kind and getattr(pair.value, kind) for pair, kind in kinds}


def end_span(name, *, failed=False):
    with trace.get_tracer("t").start_as_current_span(name) as span:
        span.set_status(trace.StatusCode.ERROR if failed else trace.StatusCode.UNSET)


def complaints(recorded):
    return [line["message"] for line in recorded.logs if line["level"] != "INFO"]


@pytest.fixture
def lost():
    before = Counter(dropped())
    return lambda: Counter(dropped()) - before


@pytest.fixture
def backend(upstream, recorded, monkeypatch):
    """It is sent something only on `flush`, and the SDK's own retries have no time."""
    upstream.script(Reply(200))
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", upstream.url)
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "600000")
    monkeypatch.setenv("OTEL_BLRP_SCHEDULE_DELAY", "600000")
    tellwhy.configure("shop")
    return upstream


def test_logs_and_events_leave_with_the_spans_and_each_once(backend):
    async def app(scope, receive, send):
        current_request.get().account_id = "acme"
        logger.bind(shelf=7).warning("Low on {}", KEY)
        tellwhy.emit(Printed(pages=3, title=None))
        await Response()(scope, receive, send)

    request_id = TestClient(tellwhy.Middleware(app)).get("/").headers["x-request-id"]
    assert tellwhy.flush(60)
    (service, line), (_, event) = sorted(logs_sent(backend), key=lambda one: one[1].event_name)
    ids = {"tellwhy.request_id": request_id, "tellwhy.account_id": "acme"}
    assert service["service.name"] == "shop"
    assert (line.body.string_value, line.severity_number) == ("Low on [redacted]", 13)
    assert fields(line.attributes).items() > (ids | {"shelf": 7}).items()
    assert any(line.trace_id in one.body for one in backend.requests if spans_in(one))
    assert event.event_name == "test_printed"
    assert fields(event.body.kvlist_value.values) == {"pages": 3, "title": None}
    assert fields(event.attributes).items() > ids.items()
    assert len(fields(event.attributes)["tellwhy.event.id"]) == 36


@pytest.mark.parametrize(
    ("variable", "value", "warnings"),
    [
        ("OTEL_LOGS_EXPORTER", "none", 0),
        ("OTEL_LOGS_EXPORTER", "console", 0),
        ("OTEL_LOGS_EXPORTER", "carrier-pigeon", 1),
        ("OTEL_EXPORTER_OTLP_LOGS_PROTOCOL", "grpc", 1),
    ],
)
def test_logs_can_stay_behind(backend, recorded, monkeypatch, variable, value, warnings):
    monkeypatch.setenv(variable, value)
    tellwhy.configure("shop")
    logger.info("here")
    end_span("sent")
    assert tellwhy.flush(60)
    assert (spans_sent(backend), logs_sent(backend)) == ({"sent": 1}, [])
    assert [variable in one for one in complaints(recorded)] == [True] * warnings


def test_a_backend_for_traces_only_is_named_once(backend, recorded, lost):
    backend.script(lambda request: Reply(200 if spans_in(request) else 404))
    for _ in range(5):
        logger.info("a line")
        tellwhy.emit(Printed(pages=1, title="x"))
        end_span("sent")
        assert tellwhy.flush(60)
    (complaint,) = complaints(recorded)
    assert "OTEL_LOGS_EXPORTER=none" in complaint
    assert len(backend.requests) == 5 + 2
    assert lost() == {("logs", "not_served"): 5, ("events", "not_served"): 5}


@pytest.mark.parametrize("status", [400, 413, 500])
@pytest.mark.parametrize("own_exporter", [False, True])
def test_a_rejected_span_is_not_repeated_and_takes_no_later_one_down(
    backend, monkeypatch, lost, status, own_exporter
):
    backend.script(lambda request: Reply(status if "bad" in spans_in(request) else 200))
    if own_exporter:
        monkeypatch.setenv("OTEL_TRACES_EXPORTER", "none")
        tellwhy.configure("shop", span_exporters=[OTLPSpanExporter()])
    end_span("bad", failed=True)
    assert not tellwhy.flush(60)
    for _ in range(34):
        end_span("good", failed=True)
    assert tellwhy.flush(60)
    assert spans_sent(backend) == {"bad": 1, "good": 34}
    assert lost() == {("failure_spans", "export_failed"): 1}


def test_a_backend_that_was_busy_gets_everything_later(backend, recorded, monkeypatch, lost):
    # A wait that is longer than the exporter's own patience hands the batch back at once.
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "0.9")
    backend.script(Reply(503, headers={"retry-after": "1"}), Reply(200))
    tellwhy.configure("shop")
    end_span("fine")
    assert not tellwhy.flush(60)
    assert "the backend answered 503" in complaints(recorded)[0]
    tellwhy.unconfigure()
    assert (spans_sent(backend), lost()) == ({"fine": 2}, {})


def test_a_span_that_cannot_be_encoded_is_lost_alone(backend, lost):
    for name in ("one", "two", "\ud800", "three"):
        end_span(name)
    tellwhy.flush(60)
    assert spans_sent(backend) == {"one": 1, "two": 1, "three": 1}
    assert lost() == {("spans", "invalid"): 1}


def test_what_a_backend_rejects_in_a_200_is_counted(backend, recorded, lost):
    partly = {"rejected_spans": 1, "error_message": "too old"}
    answer = traces.ExportTraceServiceResponse(partial_success=partly).SerializeToString()
    backend.script(Reply(200, answer))
    end_span("old")
    tellwhy.flush(60)
    assert lost() == {("spans", "rejected"): 1}
    assert complaints(recorded) == ["Some spans were dropped: rejected (too old)."]


class Scripted(SpanExporter):
    def __init__(self, takes):
        self.names, self.takes = [], takes

    def export(self, spans):
        names = [span.name for span in spans]
        if not self.takes(names):
            return SpanExportResult.FAILURE
        self.names += names
        return SpanExportResult.SUCCESS


def test_an_exporter_that_gives_no_reason_gets_failures_again_but_apart(recorded, monkeypatch):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "600000")
    refused = {"bad"}
    exporter = Scripted(refused.isdisjoint)
    tellwhy.configure("tests", span_exporters=[exporter])
    end_span("bad", failed=True)
    tellwhy.flush(60)
    end_span("good")
    tellwhy.flush(60)
    tellwhy.flush(60)
    assert exporter.names == ["good"]
    refused.clear()
    assert tellwhy.flush(60)
    assert exporter.names == ["good", "bad"]


def test_successes_are_shed_before_failures_and_counted(recorded, monkeypatch, lost):
    monkeypatch.setenv("OTEL_BSP_MAX_QUEUE_SIZE", "10")
    may_go_on = threading.Event()
    exporter = Scripted(lambda _: may_go_on.wait(60))
    tellwhy.configure("tests", span_exporters=[exporter])
    for number in range(200):
        end_span("failed", failed=True) if number % 40 == 20 else end_span("fine")
    may_go_on.set()
    tellwhy.flush(60)
    assert exporter.names.count("failed") == 5
    assert lost().total() == 200 - len(exporter.names) > 100


def test_an_exports_own_log_lines_are_not_exported(backend, monkeypatch, caplog):
    monkeypatch.setenv("TELLWHY_LOG_LEVEL", "DEBUG")
    caplog.set_level(logging.DEBUG, "urllib3")
    tellwhy.configure("shop")
    logger.info("only this")
    assert tellwhy.flush(60) and tellwhy.flush(60)
    assert caplog.records
    assert [record.body.string_value for _, record in logs_sent(backend)] == ["only this"]


FORKING = """
import multiprocessing, os
from concurrent.futures import ProcessPoolExecutor
from opentelemetry import trace
import tellwhy

def end_span(name):
    trace.get_tracer("t").start_span(name).end()

tellwhy.configure("forking")
end_span("before")
tellwhy.flush(60)
end_span("waiting")
if os.fork() == 0:
    end_span("forked")
    os._exit(7)
assert os.waitstatus_to_exitcode(os.wait()[1]) == 7
fork = multiprocessing.get_context("fork")
child = fork.Process(target=end_span, args=["process"])
child.start()
child.join()
with ProcessPoolExecutor(1, fork) as pool:
    pool.submit(end_span, "pooled").result()
"""


def test_a_forked_child_sends_its_own_spans_before_it_ends(cli, upstream):
    upstream.script(Reply(200))
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": upstream.url, "OTEL_BSP_SCHEDULE_DELAY": "600000"}
    subprocess.run([sys.executable, "-c", FORKING], env=cli.env | env, check=True)
    assert spans_sent(upstream) == Counter(["before", "waiting", "forked", "process", "pooled"])
