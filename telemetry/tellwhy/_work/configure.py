"""One call that puts a process's traces, logs and events behind the scrubber, and its undoing."""

import atexit
import multiprocessing.util
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import cache, partial, wraps
from typing import Any

from opentelemetry.sdk.trace import SpanProcessor
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SpanExporter

from tellwhy._runtime import environment, from_logging, from_loguru, spans
from tellwhy._runtime.export import ExportQueue, SpanQueue, drain, flush_early, try_processor
from tellwhy._runtime.logs import write_to_stderr
from tellwhy._runtime.state import RUNTIME, Configuration, Sink, warn
from tellwhy._work import clients, jobs
from tellwhy._work.work import current_work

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
    they must not wait. All of them get scrubbed data. A bad environment variable is a warning.
    """
    if not isinstance(service_name, str) or not service_name.strip():
        raise ValueError('configure needs a name for this service: configure("billing").')
    hosts = clients.parse_hosts(forward_request_id_to)
    environment.discard_invalid()
    hosts_transport = spans.hosts_transport()
    span_queues = list(map(SpanQueue, _span_exporters(span_exporters, hosts_transport)))
    log_queues = _log_queues(hosts_transport)
    apply(
        Configuration(
            service=spans.service_resource(service_name),
            sampler=environment.sampler(),
            log_level=environment.log_level(),
            forward_request_id_to=hosts,
            span_processors=(*span_processors, *span_queues),
            log_sinks=(write_to_stderr, *log_sinks),
            event_sinks=tuple(event_sinks),
            export_log=partial(_export_log, log_queues[0]) if log_queues else None,
            export_event=partial(_export_event, log_queues[1]) if log_queues else None,
            queues=(*span_queues, *log_queues),
        )
    )
    if provider := spans.hosts_provider():
        kind = type(provider)
        warning = (
            f"The tracer provider {kind.__module__}.{kind.__name__} was set up before tellwhy, so "
            "its exporters get spans that are not scrubbed. Pass them to "
            "tellwhy.configure(span_exporters=...)."
        )
        if hosts_transport:
            warning += " While it exports over OTLP, tellwhy sends no spans to the OTLP endpoint."
        warn(warning)
    for problem in environment.problems:
        warn(problem)
    environment.problems.clear()


def unconfigure() -> None:
    """Send what is waiting, for up to three seconds, and undo what `configure` changed.

    Logs are no longer scrubbed after this. Registered secrets stay registered, and so does the
    tracer provider, because OpenTelemetry cannot take one back.
    """
    if RUNTIME.configuration:
        drain()
        RUNTIME.switch_to(None)
        RUNTIME.undo.close()


def apply(configuration: Configuration) -> None:
    is_first = RUNTIME.configuration is None
    RUNTIME.switch_to(configuration)
    spans.install()
    if is_first:
        RUNTIME.patch(ThreadPoolExecutor, "submit", _submitting_in_work)
        jobs.watch_celery()
        atexit.register(_at_exit)
        RUNTIME.undo.callback(atexit.unregister, _at_exit)
    if configuration.queues:
        _drain_when_a_child_ends()
    clients.install()
    # Each time, because the application may have set up its logging again in between.
    from_loguru.install()
    from_logging.install(configuration.log_level)


def _span_exporters(
    given: Iterable[SpanExporter], hosts_transport: environment.Transport | None
) -> list[Callable[[], SpanExporter]]:
    makers: list[Callable[[], Any]] = [partial(lambda one: one, exporter) for exporter in given]
    if "console" in environment.exporters("TRACES"):
        makers.append(ConsoleSpanExporter)
    if (transport := environment.otlp_transport("TRACES")) and not hosts_transport:
        from tellwhy._runtime import otlp

        makers.append(otlp.span_exporter(transport))
    return makers


def _log_queues(hosts_transport: environment.Transport | None) -> list[ExportQueue]:
    """Two, so that no flood of logs pushes out an event."""
    if not (transport := environment.otlp_transport("LOGS", hosts_transport)):
        return []
    from tellwhy._runtime import otlp

    return [otlp.LogQueue(signal, transport) for signal in ("logs", "events")]


def _export_log(queue: ExportQueue, entry: dict[str, Any]) -> None:
    if not RUNTIME.thread.exporting:
        queue.add(entry, is_failure=entry["level"] in _FAILURE_LEVELS)


def _export_event(queue: ExportQueue, event: dict[str, Any]) -> None:
    queue.add(event, is_failure=True)
    flush_early()


def _submitting_in_work(submit: Callable[..., Any]) -> object:
    @wraps(submit)
    def submit_in_work(self: ThreadPoolExecutor, job: Any, /, *args: Any, **kwargs: Any) -> Any:
        if RUNTIME.configuration and current_work.get():
            job = partial(copy_context().run, job)
        return submit(self, job, *args, **kwargs)

    return submit_in_work


def _at_exit() -> None:
    drain()
    for processor in RUNTIME.spans.all:
        try_processor(processor.shutdown, [])


@cache
def _drain_when_a_child_ends() -> None:
    """A child of `multiprocessing` runs its finalisers, and no `atexit` handler."""

    def register(_: object = None) -> None:
        multiprocessing.util.Finalize(None, drain, exitpriority=0)

    register()
    multiprocessing.util.register_after_fork(RUNTIME, register)
