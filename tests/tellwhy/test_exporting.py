import threading

from opentelemetry import trace
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult

import tellwhy
from tellwhy._runtime.sinks import dropped


class Stalled(SpanExporter):
    def __init__(self):
        self.names, self.may_go_on = [], threading.Event()

    def export(self, spans):
        self.may_go_on.wait(60)
        self.names += [span.name for span in spans]
        return SpanExportResult.SUCCESS


def test_successes_are_shed_before_failures_and_counted(monkeypatch):
    monkeypatch.setenv("OTEL_BSP_MAX_QUEUE_SIZE", "10")
    backend, before = Stalled(), sum(dropped().values())
    tellwhy.configure("tests", span_exporters=[backend])
    try:
        for number in range(200):
            with trace.get_tracer("t").start_as_current_span("fine") as span:
                if number % 40 == 20:
                    span.update_name("failed")
                    span.set_status(trace.StatusCode.ERROR)
        backend.may_go_on.set()
        tellwhy.flush()
    finally:
        tellwhy.configure("tests")
    assert backend.names.count("failed") == 5
    assert sum(dropped().values()) - before == 200 - len(backend.names) > 100
