"""What leaves for a backend, and what happens when the backend does not take it."""

import logging
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from loguru import logger
from opentelemetry import trace
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as traces
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult
from starlette.responses import Response
from starlette.testclient import TestClient

import tellwhy
from tellwhy._runtime.state import DROPS
from tellwhy.testing import Reply
from tests.support.processes import eventually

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
    before = Counter(DROPS.totals())
    return lambda: Counter(DROPS.totals()) - before


@pytest.fixture
def backend(upstream, recorded, monkeypatch):
    """It is sent something only on `flush`, and the SDK's own retries have no time."""
    upstream.script(Reply(200))
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", upstream.url)
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "600000")
    monkeypatch.setenv("OTEL_BLRP_SCHEDULE_DELAY", "600000")
    tellwhy.configure("shop")
    yield upstream
    # Or an exporter would retry against the closed server, and log that during a later test.
    upstream.script(Reply(200))
    tellwhy.flush(60)


def test_logs_and_events_leave_with_the_spans_and_each_once(backend):
    async def app(scope, receive, send):
        tellwhy.set_account("acme")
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
        ("OTEL_EXPORTER_OTLP_LOGS_ENDPOINT", "http://[no-url", 1),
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
        end_span("sent")
        assert not tellwhy.flush(60)
    (complaint,) = (one for one in complaints(recorded) if "404" not in one)
    assert "OTEL_LOGS_EXPORTER=none" in complaint and len(complaints(recorded)) <= 2
    assert (spans_sent(backend), lost()) == ({"sent": 5}, {("logs", "export_failed"): 5})


def test_a_rejected_batch_is_counted_and_not_repeated(backend, lost):
    backend.script(lambda request: Reply(400 if "bad" in spans_in(request) else 200))
    end_span("bad", failed=True)
    assert not tellwhy.flush(60)
    end_span("good")
    assert tellwhy.flush(60)
    assert spans_sent(backend) == {"bad": 1, "good": 1}
    assert lost() == {("spans", "export_failed"): 1}


def test_a_backend_that_outlasts_the_exporters_patience_gets_everything_later(
    backend, recorded, monkeypatch, lost
):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "1.5")
    monkeypatch.setenv("OTEL_LOGS_EXPORTER", "none")
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "0")
    backend.script(Reply(503))
    tellwhy.configure("shop")
    end_span("fine")
    eventually(lambda: "Some spans are waiting for their backend." in complaints(recorded))
    backend.script(Reply(200))
    assert tellwhy.flush(60)
    assert lost() == {}


def test_text_that_cannot_be_encoded_takes_no_batch_down(backend, lost):
    for name in ("one", "\ud800"):
        end_span(name)
        logger.info(name)
        tellwhy.emit(Printed(pages=1, title=name))
    assert tellwhy.flush(60)
    assert spans_sent(backend) == {"one": 1, "\N{REPLACEMENT CHARACTER}": 1}
    assert (len(logs_sent(backend)), lost()) == (4, {})


def test_spans_and_events_leave_over_grpc(recorded, monkeypatch):
    received = {}

    class Collector(grpc.GenericRpcHandler):
        def service(self, details):
            def export(body, _context):
                received[details.method.split(".")[3]] = body
                return b""

            return grpc.unary_unary_rpc_method_handler(export)

    server = grpc.server(ThreadPoolExecutor(1), [Collector()])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{port}")
    tellwhy.configure("shop")
    with tellwhy.job("digest"):
        tellwhy.emit(Printed(pages=1, title=None))
    assert tellwhy.flush(60)
    server.stop(0)
    assert b"digest" in received["trace"] and b"test_printed" in received["logs"]


class Scripted(SpanExporter):
    def __init__(self, takes):
        self.names, self.takes = [], takes

    def export(self, spans):
        names = [span.name for span in spans]
        if not self.takes(names):
            return SpanExportResult.FAILURE
        self.names += names
        return SpanExportResult.SUCCESS


def test_an_export_that_was_given_up_on_says_nothing_afterwards(recorded, caplog, lost):
    may_go_on, threads = threading.Event(), []

    def hang(_):
        threads.append(threading.current_thread())
        may_go_on.wait(60)

    tellwhy.configure("tests", span_exporters=[Scripted(hang)])
    end_span("stuck")
    tellwhy.unconfigure()
    assert lost() == {("spans", "export_failed"): 1}
    caplog.clear()
    may_go_on.set()
    threads[0].join(60)
    assert caplog.messages == []


def test_successes_are_shed_before_failures_and_counted(recorded, monkeypatch, lost):
    monkeypatch.setenv("OTEL_BSP_MAX_QUEUE_SIZE", "20")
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


CHILDREN = """
import multiprocessing, os
from concurrent.futures import ProcessPoolExecutor
from opentelemetry import trace
import tellwhy

class Counted(tellwhy.Event, name="counted"):
    pass

def end_span(name):
    trace.get_tracer("t").start_span(name).end()

def count(_):
    tellwhy.emit(Counted())

tellwhy.configure("parent")
if __name__ == "__main__":
    end_span("before")
    tellwhy.flush(60)
    end_span("waiting")
    if os.fork() == 0:
        with tellwhy.job("forked"):
            pass
        os._exit(0)
    os.wait()
    fork = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(1, fork) as pool:
        pool.submit(end_span, "pooled").result()
    for method in ("fork", "spawn"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            pool.map(count, range(10))
"""


def test_what_a_child_process_records_arrives_once(host, upstream):
    upstream.script(Reply(200))
    slow = dict.fromkeys(["OTEL_BSP_SCHEDULE_DELAY", "OTEL_BLRP_SCHEDULE_DELAY"], "600000")
    host(CHILDREN, OTEL_EXPORTER_OTLP_ENDPOINT=upstream.url, **slow)
    assert spans_sent(upstream) == Counter(["before", "waiting", "forked", "pooled"])
    assert [record.event_name for _, record in logs_sent(upstream)] == ["counted"] * 20
