"""Sending telemetry through the SDK's batch processors, without holding up a request.

Left alone, a batch processor loses what matters most. When it is full it drops the oldest record,
failure or not, and it drops a batch once the exporter has tried for ten seconds, which is less
than a backend takes to restart. So we decide what enters its queue, and repeat such a batch.
"""

import asyncio
import contextlib
import multiprocessing
import threading
import time
from collections.abc import Callable, Sequence
from contextvars import Context
from functools import partial
from typing import Any

from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import StatusCode

from tellwhy._attributes import ERROR_TYPE
from tellwhy._errors.context import work_context
from tellwhy._runtime.environment import number_from, otlp_timeout_s
from tellwhy._runtime.state import DROPS, RUNTIME, report_drop, warn

MAX_EXIT_WAIT_S = 3
_MAX_OUTAGE_S = 600
_RETRY_PAUSE_S = 1
# Successes may fill only this share of a queue. The rest is reserved for failures.
_ROUTINE_SHARE = 0.75
# The specification allows a delay of 0, which older SDKs refuse.
_MIN_DELAY_MS = 10
_SLOW_BACKEND_PAUSE_S = 30

_flush_early_from = 0.0


class ExportQueue:
    """Feeds one exporter from a batch processor of its own. Both are made on first use.

    `variables` is the signal in the names of its settings: `TRACES` or `LOGS`.
    """

    def __init__(
        self,
        signal: str,
        make_exporter: Callable[[], Any],
        processor_class: Callable[..., Any],
        variables: str,
    ) -> None:
        prefix = "OTEL_BSP" if variables == "TRACES" else "OTEL_BLRP"
        self._signal = signal
        self._capacity = int(number_from(f"{prefix}_MAX_QUEUE_SIZE", 8192, least=1))
        batch_size = int(number_from(f"{prefix}_MAX_EXPORT_BATCH_SIZE", 512, least=1))
        delay_ms = number_from(f"{prefix}_SCHEDULE_DELAY", 1000, least=0)
        make_processor = partial(
            processor_class,
            max_queue_size=self._capacity,
            max_export_batch_size=min(batch_size, self._capacity),
            schedule_delay_millis=max(delay_ms, _MIN_DELAY_MS),
            export_timeout_millis=30_000,
        )
        timeout_s = otlp_timeout_s(variables)
        self._make_sender = partial(_Sender, signal, make_exporter, make_processor, timeout_s)
        self.reset()

    def reset(self) -> None:
        """Start empty. A forked child must use neither its parent's records nor its sockets."""
        # Reentrant, because a garbage collection can end a span at any point.
        self._lock = threading.RLock()
        self._sender: _Sender | None = None

    def add(self, item: Any, *, is_failure: bool) -> None:
        work = work_context.get()
        if work and not work.stored:
            return
        with self._lock:
            sender = self._sender = self._sender or Context().run(self._make_sender)
            limit = self._capacity if is_failure else self._capacity * _ROUTINE_SHARE
            if has_room := sender.added - sender.done < limit:
                self._hand_over(sender.processor, item)
                sender.added += 1
        if not has_room:
            report_drop(
                f"failure_{self._signal}" if is_failure else self._signal, "queue_full", None
            )

    def flush(self, timeout_s: float) -> bool:
        return self._sender.flush(timeout_s) if self._sender else True

    def close(self) -> Callable[[float], None]:
        """Start one last try at what waits. Gives a function that waits for it, for a time."""
        with self._lock:
            sender, self._sender = self._sender, None
        return sender.close() if sender else lambda _: None

    def _hand_over(self, processor: Any, item: Any) -> None:
        processor.on_end(item)


class SpanQueue(ExportQueue, SpanProcessor):
    def __init__(self, make_exporter: Callable[[], Any]) -> None:
        super().__init__("spans", make_exporter, BatchSpanProcessor, "TRACES")

    def on_end(self, span: ReadableSpan) -> None:
        if span.context and span.context.trace_flags.sampled:
            # A 4xx leaves a server span's status unset, so the status alone would miss failures.
            has_error = ERROR_TYPE in (span.attributes or ())
            self.add(span, is_failure=has_error or span.status.status_code is StatusCode.ERROR)


class _Sender:
    """A batch processor, and the exporter that it sees: the real one, with repeats and counts."""

    def __init__(
        self,
        signal: str,
        make_exporter: Callable[[], Any],
        make_processor: Callable[[Any], Any],
        timeout_s: float,
    ) -> None:
        self.added = self.done = 0
        self._signal = signal
        self._make_exporter = make_exporter
        self._exporter: Any = None
        self._timeout_s = timeout_s
        self._lost = self._lost_at_last_flush = 0
        self._muted = threading.Event()
        self._is_closed = threading.Event()
        self._flusher: threading.Thread | None = None
        self.processor = make_processor(self)
        # Started now, because Python 3.12 starts no thread at exit.
        self._closer = _in_thread(self._shut_down_once_closed)

    def export(self, batch: Sequence[Any]) -> None:
        RUNTIME.thread.exporting = True
        give_up_at = time.monotonic() + _MAX_OUTAGE_S
        while (outcome := self._try(batch)) == "unavailable":
            if time.monotonic() > give_up_at or self._is_closed.wait(_RETRY_PAUSE_S):
                break
        if outcome != "accepted":
            self._lost += len(batch)
            DROPS.add(self._signal, "export_failed", len(batch))
        self.done += len(batch)

    def _try(self, batch: Sequence[Any]) -> str:
        """An exporter says only that it failed. It gives up at once on a final answer, such as a
        400, and after most of its timeout on a backend that is busy or unreachable.
        """
        RUNTIME.thread.exporter_muted, started_at, cause = self._muted, time.monotonic(), ""
        try:
            self._exporter = self._exporter or self._make_exporter()
            if getattr(self._exporter.export(batch), "name", None) != "FAILURE":
                self._muted.clear()
                return "accepted"
            is_unavailable = time.monotonic() - started_at > self._timeout_s * 0.3
        except Exception as error:
            # Older exporters let a connection error through.
            is_unavailable = isinstance(error, OSError)
            cause = f" ({type(error).__name__}: {error})"
        if not self._muted.is_set():
            self._muted.set()
            fate = (
                "are waiting for their backend"
                if is_unavailable
                else "were refused, and are dropped"
            )
            advice = " If it takes only traces, set OTEL_LOGS_EXPORTER=none."
            is_advised = self._signal != "spans" and not is_unavailable
            warn(f"Some {self._signal} {fate}{cause}.{advice if is_advised else ''}")
        return "unavailable" if is_unavailable else "refused"

    def shutdown(self) -> None:
        """An exporter of the app's own outlives a configuration, so it is left open."""

    def force_flush(self, timeout_millis: int = 0) -> bool:
        return True

    def flush(self, timeout_s: float) -> bool:
        """True if the backend has taken everything since the last flush."""
        deadline, wanted = time.monotonic() + timeout_s, self.added
        while self.done < wanted and (left_s := deadline - time.monotonic()) > 0:
            if not (self._flusher and self._flusher.is_alive()):
                self._flusher = _in_thread(self.processor.force_flush)
            self._flusher.join(min(left_s, 0.05))
        lost, self._lost_at_last_flush = self._lost - self._lost_at_last_flush, self._lost
        return self.done >= wanted and not lost

    def close(self) -> Callable[[float], None]:
        self._is_closed.set()

        def wait(timeout_s: float) -> None:
            self._closer.join(timeout_s)
            if left := self.added - self.done:
                # A try that is still under way must not say later that these are waiting.
                self._muted.set()
                why = "the process ended before the backend took them"
                report_drop(self._signal, "export_failed", why, left)

        return wait

    def _shut_down_once_closed(self) -> None:
        self._is_closed.wait()
        self.processor.shutdown()


def _in_thread(job: Callable[[], object]) -> threading.Thread:
    """The SDK's processors ignore a timeout, so we wait for a thread instead."""
    thread = threading.Thread(target=job, name="tellwhy-export", daemon=True)
    Context().run(thread.start)
    return thread


def flush(timeout_s: float = 5.0) -> bool:
    """Wait until exporters have sent what they hold, but no longer than `timeout_s`.

    Returns False if something is left or was refused.
    """
    deadline = time.monotonic() + timeout_s
    queues = RUNTIME.configuration.queues if RUNTIME.configuration else ()
    jobs: list[Callable[[], object]] = [partial(queue.flush, timeout_s) for queue in queues]
    jobs += [
        partial(processor.force_flush, int(timeout_s * 1000))
        for processor in RUNTIME.spans.all
        if not isinstance(processor, SpanQueue)
    ]
    results: list[object] = []
    for thread in [_in_thread(partial(try_processor, job, results)) for job in jobs]:
        thread.join(deadline - time.monotonic())
    return len(results) == len(jobs) and False not in results


def try_processor(job: Callable[[], object], results: list[object]) -> None:
    try:
        results.append(job())
    except Exception as error:
        report_drop("spans", "sink_failed", error, count=0)


def drain() -> None:
    """Close the queues, and give them a few seconds to empty."""
    deadline = time.monotonic() + MAX_EXIT_WAIT_S
    queues = RUNTIME.configuration.queues if RUNTIME.configuration else ()
    was_exporting, RUNTIME.thread.exporting = RUNTIME.thread.exporting, True
    for wait in [queue.close() for queue in queues]:
        wait(deadline - time.monotonic())
    RUNTIME.thread.exporting = was_exporting


def may_end_abruptly() -> bool:
    """Pools terminate their workers, and a forked child leaves through `os._exit`.

    Neither runs exit handlers, so there a job or an event is sent as soon as it is complete.
    """
    has_queues = bool(RUNTIME.configuration and RUNTIME.configuration.queues)
    return has_queues and (RUNTIME.is_forked or multiprocessing.current_process().daemon)


def flush_early() -> None:
    """In such a process, and never where it would hold up a request or an event loop."""
    global _flush_early_from
    if work_context.get() or time.monotonic() < _flush_early_from or not may_end_abruptly():
        return
    with contextlib.suppress(RuntimeError):
        asyncio.get_running_loop()
        return
    started_at = time.monotonic()
    if not flush(MAX_EXIT_WAIT_S) and time.monotonic() - started_at >= MAX_EXIT_WAIT_S:
        _flush_early_from = time.monotonic() + _SLOW_BACKEND_PAUSE_S
