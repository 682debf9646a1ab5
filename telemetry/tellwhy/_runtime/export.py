"""Sending telemetry to a backend that may be slow or down, without holding up a request."""

import threading
import time
from collections import deque
from collections.abc import Sequence
from contextvars import Context
from dataclasses import dataclass
from enum import Enum, auto
from typing import Generic, Protocol, TypeVar

from opentelemetry import context
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult
from opentelemetry.trace import StatusCode

from tellwhy._attributes import ERROR_TYPE
from tellwhy._context import telemetry_context
from tellwhy._runtime.environment import number_from
from tellwhy._runtime.state import RUNTIME, report_drop, warn

T = TypeVar("T")
T_contra = TypeVar("T_contra", contravariant=True)

MAX_TRIES = 20
_MAX_PAUSE_S = 30
_MAX_RETRY_AFTER_S = 300
_MIN_BATCH_SIZE = 8


class ExportOutcome(Enum):
    ACCEPTED = auto()
    # The backend is busy or away, and the batch may be sent again.
    RETRYABLE = auto()
    # The batch must not be sent again.
    REJECTED = auto()
    # The exporter failed and does not say which of the two it was.
    UNEXPLAINED = auto()


@dataclass(frozen=True, slots=True)
class ExportResult:
    outcome: ExportOutcome
    cause: BaseException | str | None = None
    retry_after_s: float = 0


class Backend(Protocol[T_contra]):
    def send(self, batch: Sequence[T_contra]) -> ExportResult: ...


@dataclass(slots=True)
class _Waiting(Generic[T]):
    item: T
    is_failure: bool
    tries: int = 0


class _Backlog(Generic[T]):
    """Bounded. Records of failures leave first and are shed last. Not safe across threads."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._failures: deque[_Waiting[T]] = deque()
        self._successes: deque[_Waiting[T]] = deque()
        # One of these may be why its batch failed, so they never travel with fresh records.
        self._suspects: deque[_Waiting[T]] = deque()
        self._took_suspects = False

    def __len__(self) -> int:
        return len(self._failures) + len(self._successes) + len(self._suspects)

    def add(self, item: T, *, is_failure: bool) -> list[_Waiting[T]]:
        """Returns what was shed to make room."""
        (self._failures if is_failure else self._successes).append(_Waiting(item, is_failure))
        return self._shed() if len(self) > self._capacity else []

    def take(self, count: int) -> list[_Waiting[T]]:
        fresh = len(self._failures) + len(self._successes)
        self._took_suspects = bool(self._suspects) and not (fresh and self._took_suspects)
        if self._took_suspects:
            return [self._suspects.popleft() for _ in range(min(count, len(self._suspects)))]
        return [(self._failures or self._successes).popleft() for _ in range(min(count, fresh))]

    def take_all(self) -> list[_Waiting[T]]:
        return self._shed(down_to=0)

    def put_back(self, batch: list[_Waiting[T]], outcome: ExportOutcome) -> list[_Waiting[T]]:
        """Keep what may be sent again of a batch that was not accepted. Returns the rest."""
        given_up: list[_Waiting[T]] = []
        for waiting in reversed(batch):
            waiting.tries += 1
            if waiting.tries < MAX_TRIES and outcome is ExportOutcome.RETRYABLE:
                (self._failures if waiting.is_failure else self._successes).appendleft(waiting)
            elif (
                waiting.tries < MAX_TRIES
                and outcome is ExportOutcome.UNEXPLAINED
                and waiting.is_failure
            ):
                self._suspects.append(waiting)
            else:
                given_up.append(waiting)
        return given_up + self._shed()

    def _shed(self, down_to: int | None = None) -> list[_Waiting[T]]:
        excess = len(self) - (self._capacity if down_to is None else down_to)
        return [
            (self._successes or self._suspects or self._failures).popleft() for _ in range(excess)
        ]


class ExportQueue(Generic[T]):
    """Feeds one backend from a thread of its own, so that a slow one holds up nothing else.

    `variables` is the start of the standard names of its settings, such as `OTEL_BSP`.
    """

    def __init__(self, signal: str, backend: Backend[T], variables: str) -> None:
        self._signal = signal
        self._backend = backend
        self._capacity = int(number_from(f"{variables}_MAX_QUEUE_SIZE", 8192, least=1))
        self._max_batch_size = int(number_from(f"{variables}_MAX_EXPORT_BATCH_SIZE", 512, least=1))
        self._delay_s = number_from(f"{variables}_SCHEDULE_DELAY", 1000, least=1) / 1000
        self.reset()

    def reset(self) -> None:
        """Start empty. A forked child has no threads, and what waits is the parent's to send."""
        self._changed = threading.Condition()
        self._backlog: _Backlog[T] = _Backlog(self._capacity)
        self._thread: threading.Thread | None = None
        self._batch_size = self._max_batch_size
        self._sending: list[_Waiting[T]] = []
        self._is_closed = self._is_flush_wanted = False
        self._refusals = self._refusals_in_a_row = 0
        self._not_before = 0.0

    def add(self, item: T, *, is_failure: bool) -> None:
        request = telemetry_context.get()
        if request and not request.stored:
            return
        with self._changed:
            shed = self._backlog.add(item, is_failure=is_failure)
            if self._thread is None:
                thread = threading.Thread(target=self._run, name="tellwhy-export", daemon=True)
                Context().run(thread.start)
                self._thread = thread
            elif len(self._backlog) == self._batch_size:
                self._changed.notify_all()
        if shed:
            self._report(shed, "queue_full")

    def flush(self, timeout_s: float) -> bool:
        """True if the backend took everything in time. Gives up at its first refusal."""
        with self._changed:
            refusals = self._refusals
            self._is_flush_wanted = not self._is_idle()
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._is_idle() or self._refusals > refusals, timeout_s)
            return self._is_idle() and self._refusals == refusals

    def open(self) -> None:
        with self._changed:
            self._is_closed = False

    def close(self) -> None:
        """Let the thread make one last try at what is waiting, and end."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def wait_or_abandon(self, timeout_s: float) -> None:
        """Wait for a closed queue to empty, as the process ends, and report what is left."""
        with self._changed:
            self._changed.wait_for(self._is_idle, timeout_s)
            left = self._sending + self._backlog.take_all()
        self._report(left, "export_failed", "the process ended before the backend took them")

    def _is_idle(self) -> bool:
        return not (self._backlog or self._sending)

    def _is_due(self) -> bool:
        if self._is_closed:
            return True
        is_full = len(self._backlog) >= self._batch_size and not self._refusals_in_a_row
        return (is_full or self._is_flush_wanted) and time.monotonic() >= self._not_before

    def _run(self) -> None:
        RUNTIME.thread.exporting = True
        # The exporter's own HTTP calls must not make spans, or each export would cause another.
        context.attach(context.set_value(context._SUPPRESS_INSTRUMENTATION_KEY, True))
        while (batch := self._next_batch()) is not None:
            if batch:
                self._send(batch)

    def _next_batch(self) -> list[_Waiting[T]] | None:
        backoff_s = min(2 ** min(self._refusals_in_a_row, 8) // 2, _MAX_PAUSE_S)
        pause_s = max(self._delay_s + backoff_s, self._not_before - time.monotonic())
        with self._changed:
            self._changed.wait_for(self._is_due, pause_s)
            batch = self._sending = self._backlog.take(self._batch_size)
            if not batch and self._is_closed:
                self._thread = None
                return None
            self._is_flush_wanted &= bool(batch)
            return batch

    def _send(self, batch: list[_Waiting[T]]) -> None:
        try:
            result = self._backend.send([waiting.item for waiting in batch])
        except Exception as error:
            result = ExportResult(ExportOutcome.UNEXPLAINED, error)
        is_accepted = result.outcome is ExportOutcome.ACCEPTED
        if result.outcome is ExportOutcome.RETRYABLE and RUNTIME.is_due("the backend is away"):
            warn(f"Telemetry is waiting for its backend: {result.cause}.")
        if not is_accepted:
            self._report(self._put_back(batch, result.outcome), "export_failed", result.cause)
        with self._changed:
            self._resize(result.outcome, len(batch))
            self._refusals += not is_accepted
            # A rejection is about that batch, and is no reason to keep the next one waiting.
            is_reachable = result.outcome in (ExportOutcome.ACCEPTED, ExportOutcome.REJECTED)
            self._refusals_in_a_row = 0 if is_reachable else self._refusals_in_a_row + 1
            self._not_before = time.monotonic() + min(result.retry_after_s, _MAX_RETRY_AFTER_S)
            self._is_flush_wanted &= is_reachable and bool(self._backlog)
            self._sending = []
            self._changed.notify_all()

    def _resize(self, outcome: ExportOutcome, sent: int) -> None:
        """A rejected batch is lost whole. Smaller ones lose fewer good records to each bad one."""
        if outcome is ExportOutcome.REJECTED:
            self._batch_size = min(max(sent // 8, _MIN_BATCH_SIZE), self._max_batch_size)
        elif outcome is ExportOutcome.ACCEPTED:
            self._batch_size = min(self._batch_size * 17 // 16 + 1, self._max_batch_size)

    def _put_back(self, batch: list[_Waiting[T]], outcome: ExportOutcome) -> list[_Waiting[T]]:
        with self._changed:
            if self._is_closed and outcome is not ExportOutcome.REJECTED:
                return batch + self._backlog.take_all()
            return self._backlog.put_back(batch, outcome)

    def _report(
        self, lost: list[_Waiting[T]], reason: str, cause: BaseException | str | None = None
    ) -> None:
        failures = sum(waiting.is_failure for waiting in lost)
        if successes := len(lost) - failures:
            report_drop(self._signal, reason, cause, successes)
        if failures:
            report_drop(f"failure_{self._signal}", reason, cause, failures)


class ExporterBackend:
    """A span exporter that tells only whether it failed."""

    def __init__(self, exporter: SpanExporter) -> None:
        self._exporter = exporter
        # An OTLP exporter has already repeated whatever the protocol allows.
        is_otlp = any(
            kind.__module__.startswith("opentelemetry.exporter.otlp")
            for kind in type(exporter).__mro__
        )
        self._failure = ExportResult(
            ExportOutcome.REJECTED if is_otlp else ExportOutcome.UNEXPLAINED
        )

    def send(self, batch: Sequence[ReadableSpan]) -> ExportResult:
        has_failed = self._exporter.export(batch) == SpanExportResult.FAILURE
        return self._failure if has_failed else ExportResult(ExportOutcome.ACCEPTED)


class QueueingProcessor(SpanProcessor):
    def __init__(self, backend: Backend[ReadableSpan]) -> None:
        self.queue = ExportQueue("spans", backend, "OTEL_BSP")

    def on_end(self, span: ReadableSpan) -> None:
        # A 4xx leaves a server span's status unset, so the status alone would miss most failures.
        is_failure = ERROR_TYPE in span.attributes or span.status.status_code is StatusCode.ERROR
        self.queue.add(span, is_failure=is_failure)
