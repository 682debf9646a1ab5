"""One call that puts a process's traces, logs and events behind the scrubber, and its opposite."""

import atexit
import os
import threading
import time
from collections.abc import Callable, Iterable
from contextvars import Context
from functools import partial
from typing import Any, NoReturn

from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SpanExporter

from tellwhy._runtime import environment, logs, propagation, spans
from tellwhy._runtime.export import Backend, ExporterBackend, ExportQueue, QueueingProcessor
from tellwhy._runtime.state import RUNTIME, Configuration, Sink, report_drop, warn

_MAX_EXIT_WAIT_S = 3
_FAILURE_LEVELS = ("WARNING", "ERROR", "CRITICAL")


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
    they must not wait. All of them get scrubbed data. A variable that names an impossible
    destination for spans raises ValueError, and then nothing has changed.
    """
    if not isinstance(service_name, str) or not service_name.strip():
        raise ValueError('configure needs a name for this service: configure("billing").')
    warnings: list[str] = []
    environment.check_propagators(warnings)
    unprotected = spans.unprotected_exporters()
    processors = list(map(QueueingProcessor, _span_backends(span_exporters, unprotected)))
    queues: list[ExportQueue[Any]] = [processor.queue for processor in processors]
    export_log = export_event = None
    if otlp_queues := _log_and_event_queues(unprotected, warnings):
        queues += otlp_queues
        export_log = partial(_queue_log, otlp_queues[0])
        export_event = partial(otlp_queues[1].add, is_failure=False)
    apply(
        Configuration(
            service=spans.service_resource(service_name),
            sampler=environment.sampler(warnings),
            log_level=environment.log_level(),
            forward_request_id_to=propagation.parse_hosts(forward_request_id_to),
            span_processors=(*span_processors, *processors),
            log_sinks=(logs.write_to_stderr, *log_sinks),
            event_sinks=tuple(event_sinks),
            export_log=export_log,
            export_event=export_event,
            queues=tuple(queues),
        )
    )
    if unprotected:
        names = ", ".join(kind.__name__ for kind in unprotected)
        warnings.append(
            f"tellwhy cannot scrub the spans that go to {names}: they were set up on another "
            "tracer provider. Pass the exporters to tellwhy.configure(span_exporters=...) instead."
        )
    for warning in warnings:
        warn(warning)


def unconfigure() -> None:
    """Send what is waiting, for up to three seconds, and undo all that `configure` changed.

    Logs and spans are no longer scrubbed after this. Registered secrets stay registered.
    """
    if RUNTIME.configuration:
        _drain()
        RUNTIME.switch_to(None)
        RUNTIME.undo.close()


def apply(configuration: Configuration) -> None:
    is_first = RUNTIME.configuration is None
    RUNTIME.switch_to(configuration)
    if is_first:
        spans.install(flush)
        propagation.install()
        atexit.register(_at_exit)
        RUNTIME.undo.callback(atexit.unregister, _at_exit)
    # Each time, because the application may have set up its logging again in between.
    logs.install(configuration.log_level)


def flush(timeout_s: float = 5.0) -> bool:
    """Wait until exporters have sent what they hold, but no longer than `timeout_s`.

    Returns False if something is left or was refused.
    """
    deadline = time.monotonic() + timeout_s
    jobs: list[Callable[[], object]] = [partial(queue.flush, timeout_s) for queue in _queues()]
    jobs += [
        partial(processor.force_flush, int(timeout_s * 1000))
        for processor in RUNTIME.spans.all
        if not isinstance(processor, QueueingProcessor)
    ]
    results: list[object] = []
    # In threads, because the SDK's own processors ignore the timeout that they are given.
    threads = [threading.Thread(target=_try, args=(job, results), daemon=True) for job in jobs]
    for thread in threads:
        Context().run(thread.start)
    for thread in threads:
        thread.join(deadline - time.monotonic())
    return len(results) == len(jobs) and False not in results


def _span_backends(
    given: Iterable[SpanExporter], unprotected: list[type]
) -> list[Backend[ReadableSpan]]:
    backends: list[Backend[ReadableSpan]] = list(map(ExporterBackend, given))
    if "console" in environment.exporters("TRACES"):
        backends.append(ExporterBackend(ConsoleSpanExporter()))
    has_otlp_already = any(kind.__name__ == "OTLPSpanExporter" for kind in unprotected)
    if not has_otlp_already and environment.wants_otlp("TRACES"):
        from tellwhy._runtime import otlp

        backends.append(otlp.span_backend())
    return backends


def _log_and_event_queues(
    unprotected: list[type], warnings: list[str]
) -> list[ExportQueue[dict[str, Any]]]:
    """Two queues, so that no flood of logs pushes out an event. These stay on stderr anyway."""
    try:
        if not environment.wants_otlp("LOGS"):
            return []
        from tellwhy._runtime import otlp

        speaks_grpc = any(".grpc." in kind.__module__ for kind in unprotected)
        if speaks_grpc and not os.environ.get("OTEL_EXPORTER_OTLP_LOGS_ENDPOINT"):
            raise ValueError(
                "The application exports over gRPC. Set OTEL_EXPORTER_OTLP_LOGS_ENDPOINT to the "
                "backend's HTTP address for logs."
            )
        if otlp.has_credential_provider():
            raise ValueError("A credential provider serves spans only. Use headers instead.")
        return [
            ExportQueue(signal, otlp.LogBackend(signal, to_record), "OTEL_BLRP")
            for signal, to_record in (("logs", otlp.log_record), ("events", otlp.event_record))
        ]
    except ValueError as error:
        warnings.append(f"Logs and events are not exported. {error}")
        return []


def _queue_log(queue: ExportQueue[dict[str, Any]], entry: dict[str, Any]) -> None:
    if not RUNTIME.thread.exporting:
        queue.add(entry, is_failure=entry["level"] in _FAILURE_LEVELS)


def _queues() -> tuple[ExportQueue[Any], ...]:
    return RUNTIME.configuration.queues if RUNTIME.configuration else ()


def _try(job: Callable[[], object], results: list[object]) -> None:
    try:
        results.append(job())
    except Exception as error:
        report_drop("spans", "sink_failed", error, count=0)


def _drain() -> None:
    # Python 3.12 starts no new thread at exit, so this cannot be `flush`.
    deadline = time.monotonic() + _MAX_EXIT_WAIT_S
    was_exporting, RUNTIME.thread.exporting = RUNTIME.thread.exporting, True
    for queue in _queues():
        queue.close()
    for queue in _queues():
        queue.wait_or_abandon(deadline - time.monotonic())
    RUNTIME.thread.exporting = was_exporting


def _at_exit() -> None:
    _drain()
    for processor in RUNTIME.spans.all:
        _try(processor.shutdown, [])


def _after_fork() -> None:
    for queue in _queues():
        queue.reset()
    if RUNTIME.configuration:
        RUNTIME.patch(os, "_exit", _flushing_first)


def _flushing_first(exit_now: Callable[[int], NoReturn]) -> Callable[[int], NoReturn]:
    """A forked child leaves through `os._exit`, which runs no exit handlers."""

    def flush_and_exit(status: int) -> NoReturn:
        try:
            flush(_MAX_EXIT_WAIT_S)
            RUNTIME.thread.exporting = True
            for queue in _queues():
                queue.wait_or_abandon(0)
        finally:
            exit_now(status)

    return flush_and_exit


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
