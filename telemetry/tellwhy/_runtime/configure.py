"""One call that puts a process's traces, logs and events behind the scrubber."""

import atexit
import threading
import time
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

from loguru import logger
from opentelemetry.sdk.trace import SpanProcessor
from opentelemetry.sdk.trace.export import SpanExporter

from tellwhy._runtime import environment, spans
from tellwhy._runtime.environment import log_level
from tellwhy._runtime.export import Sender, SpanSender
from tellwhy._runtime.logs import adopt_logging, adopt_loguru, write_to_stderr
from tellwhy._runtime.propagation import follow_threads, parse_hosts, trace_outgoing_calls
from tellwhy._runtime.sinks import EVENTS, LOGS, SPANS, Sink, forget_complaints, report_drop
from tellwhy._runtime.spans import Boundary

_AT_EXIT_S = 3
_senders: list[Sender[Any]] = []


def configure(
    service_name: str,
    *,
    span_exporters: Iterable[SpanExporter] = (),
    span_processors: Iterable[SpanProcessor] = (),
    log_sinks: Iterable[Sink] = (),
    event_sinks: Iterable[Sink] = (),
    forward_request_id_to: Iterable[str] = (),
) -> None:
    """Set up traces, logs and events. A later call replaces what an earlier one set up.

    Exporters are fed from a queue. Processors and sinks are called at once, inside the request, so
    they must not wait. All of them get scrubbed data. A bad `OTEL_*` variable raises ValueError.
    """
    if not isinstance(service_name, str) or not service_name.strip():
        raise ValueError('configure needs a name for this service: configure("billing").')
    hosts, level, boundary = parse_hosts(forward_request_id_to), log_level(), install_hooks()
    unprotected = spans.unprotected_exporters()
    standard = environment.span_exporters(has_otlp_already="OTLPSpanExporter" in unprotected)
    queues = [SpanSender(exporter) for exporter in (*span_exporters, *standard)]

    boundary.service = spans.service_resource(service_name)
    SPANS.configured = (*span_processors, *queues)
    LOGS.configured = (write_to_stderr, *log_sinks)
    EVENTS.configured = tuple(event_sinks)
    for sender in _senders:
        sender.close()
    _senders[:] = [queue.sender for queue in queues]
    forget_complaints()
    adopt_loguru(level)
    adopt_logging(level)
    trace_outgoing_calls(hosts)
    if unprotected:
        logger.warning(
            "tellwhy cannot scrub the spans that go to {}: they were set up on another tracer "
            "provider. Pass the exporters to tellwhy.configure(span_exporters=...) instead.",
            ", ".join(unprotected),
        )


@cache
def install_hooks() -> Boundary:
    """What can be done only once in a process."""
    boundary = Boundary(flush)
    spans.install(boundary)
    follow_threads()
    atexit.register(_flush_at_exit)
    return boundary


def flush(timeout_s: float = 5.0) -> bool:
    """Wait until exporters have sent what they hold, but no longer than `timeout_s`.

    Returns False if something is left or was refused.
    """
    deadline = time.monotonic() + timeout_s
    jobs: list[Callable[[], object]] = [partial(sender.flush, timeout_s) for sender in _senders]
    jobs += [
        partial(processor.force_flush, int(timeout_s * 1000))
        for processor in SPANS.receivers
        if not isinstance(processor, SpanSender)
    ]
    results: list[object] = []
    # In threads, because the SDK's own processors ignore the timeout that they are given.
    threads = [threading.Thread(target=_try, args=(job, results), daemon=True) for job in jobs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(deadline - time.monotonic())
    return len(results) == len(jobs) and False not in results


def _try(job: Callable[[], object], results: list[object]) -> None:
    try:
        results.append(job())
    except Exception as error:
        report_drop("spans", "sink_failed", error, count=0)


def _flush_at_exit() -> None:
    # Python 3.12 starts no new thread at exit, so this cannot be `flush`.
    deadline = time.monotonic() + _AT_EXIT_S
    for sender in _senders:
        sender.close()
    for sender in _senders:
        sender.flush(deadline - time.monotonic())
    for processor in SPANS.receivers:
        _try(processor.shutdown, [])
