"""Sending telemetry to a backend that may be slow or down, without holding up a request."""

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextvars import Context
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from opentelemetry import context
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult
from opentelemetry.trace import StatusCode

from tellwhy._attributes import ERROR_TYPE
from tellwhy._runtime.environment import number_from
from tellwhy._runtime.sinks import report_drop

T = TypeVar("T")

# A backend may refuse a batch for good, and an exporter does not say when that is so.
MAX_TRIES = 20


@dataclass(slots=True)
class Waiting(Generic[T]):
    item: T
    is_failure: bool
    tries: int = 0


class Backlog(Generic[T]):
    """Bounded. Records of failures leave first and are shed last. Not safe across threads."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._failures: deque[Waiting[T]] = deque()
        self._successes: deque[Waiting[T]] = deque()

    def __len__(self) -> int:
        return len(self._failures) + len(self._successes)

    def add(self, item: T, *, is_failure: bool) -> list[Waiting[T]]:
        """Returns what was shed to make room."""
        (self._failures if is_failure else self._successes).append(Waiting(item, is_failure))
        return self._shed()

    def take(self, count: int) -> list[Waiting[T]]:
        return [(self._failures or self._successes).popleft() for _ in range(min(count, len(self)))]

    def put_back(self, batch: list[Waiting[T]]) -> list[Waiting[T]]:
        """Keep the failures of a batch that was not accepted. Returns what is given up."""
        given_up: list[Waiting[T]] = []
        for waiting in batch:
            waiting.tries += 1
            keep = waiting.is_failure and waiting.tries < MAX_TRIES
            (self._failures if keep else given_up).append(waiting)
        return given_up + self._shed()

    def _shed(self) -> list[Waiting[T]]:
        excess = len(self) - self._capacity
        return [(self._successes or self._failures).popleft() for _ in range(excess)]


_LONGEST_PAUSE_S = 30
_senders: "weakref.WeakSet[Sender[Any]]" = weakref.WeakSet()


class Sender(Generic[T]):
    """`export` takes a batch and says whether the backend accepted it."""

    def __init__(self, signal: str, export: Callable[[Sequence[T]], bool], variables: str) -> None:
        self._signal = signal
        self._export = export
        self._capacity = int(number_from(f"{variables}_MAX_QUEUE_SIZE", 8192, least=1))
        self._batch_size = int(number_from(f"{variables}_MAX_EXPORT_BATCH_SIZE", 512, least=1))
        self._delay_s = number_from(f"{variables}_SCHEDULE_DELAY", 1000, least=1) / 1000
        self._reset()
        _senders.add(self)

    def _reset(self) -> None:
        self._changed = threading.Condition()
        self._backlog: Backlog[T] = Backlog(self._capacity)
        self._thread: threading.Thread | None = None
        self._is_sending = self._is_closed = self._is_flush_wanted = False
        self._refusals = self._refusals_in_a_row = 0

    def add(self, item: T, *, is_failure: bool) -> None:
        with self._changed:
            shed = self._backlog.add(item, is_failure=is_failure)
            if self._thread is None:
                self._thread = threading.Thread(
                    target=self._run, name="tellwhy-export", daemon=True
                )
                Context().run(self._thread.start)
            elif len(self._backlog) == self._batch_size:
                self._changed.notify_all()
        self._report(shed, "queue_full")

    def flush(self, timeout_s: float) -> bool:
        """True if the backend took everything in time. Gives up at its first refusal."""
        with self._changed:
            refusals = self._refusals
            self._is_flush_wanted = not self._is_idle()
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._is_idle() or self._refusals > refusals, timeout_s)
            return self._is_idle() and self._refusals == refusals

    def close(self) -> None:
        """Let the thread make one last try at what is waiting, and end."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def _is_idle(self) -> bool:
        return not (self._backlog or self._is_sending)

    def _is_due(self) -> bool:
        is_full = len(self._backlog) >= self._batch_size and not self._refusals_in_a_row
        return is_full or self._is_flush_wanted or self._is_closed

    def _run(self) -> None:
        # The exporter's own HTTP calls must not make spans, or each export would cause another.
        context.attach(context.set_value(context._SUPPRESS_INSTRUMENTATION_KEY, True))
        while (batch := self._next_batch()) is not None:
            if batch:
                self._send(batch)

    def _next_batch(self) -> list[Waiting[T]] | None:
        backoff_s = min(2 ** min(self._refusals_in_a_row, 8) - 1, _LONGEST_PAUSE_S)
        with self._changed:
            self._changed.wait_for(self._is_due, self._delay_s + backoff_s)
            batch = self._backlog.take(self._batch_size)
            self._is_sending = bool(batch)
            if not batch and self._is_closed:
                self._thread = None
                return None
            self._is_flush_wanted &= bool(batch)
            return batch

    def _send(self, batch: list[Waiting[T]]) -> None:
        error = None
        try:
            is_accepted = self._export([waiting.item for waiting in batch])
        except Exception as raised:
            is_accepted, error = False, raised
        if not is_accepted:
            self._report(self._put_back(batch), "export_failed", error)
        with self._changed:
            self._refusals += not is_accepted
            self._refusals_in_a_row = 0 if is_accepted else self._refusals_in_a_row + 1
            self._is_flush_wanted &= is_accepted and bool(self._backlog)
            self._is_sending = False
            self._changed.notify_all()

    def _put_back(self, batch: list[Waiting[T]]) -> list[Waiting[T]]:
        with self._changed:
            if self._is_closed:
                return batch + self._backlog.take(len(self._backlog))
            return self._backlog.put_back(batch)

    def _report(self, lost: list[Waiting[T]], reason: str, error: Exception | None = None) -> None:
        failures = sum(waiting.is_failure for waiting in lost)
        if successes := len(lost) - failures:
            report_drop(self._signal, reason, error, successes)
        if failures:
            report_drop(f"failure_{self._signal}", reason, error, failures)


class SpanSender(SpanProcessor):
    def __init__(self, exporter: SpanExporter) -> None:
        self.sender: Sender[ReadableSpan] = Sender(
            "spans", lambda spans: exporter.export(spans) != SpanExportResult.FAILURE, "OTEL_BSP"
        )

    def on_end(self, span: ReadableSpan) -> None:
        # A 4xx leaves a server span's status unset, so the status alone would miss most failures.
        is_failure = ERROR_TYPE in span.attributes or span.status.status_code is StatusCode.ERROR
        self.sender.add(span, is_failure=is_failure)

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        return self.sender.flush(timeout_millis / 1000)


def _start_afresh() -> None:
    """A forked child has no threads, and what is waiting is the parent's to send."""
    for sender in _senders:
        sender._reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
