"""Where scrubbed telemetry goes, and the counts of what was lost on the way."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, Generic, TypeVar

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import SpanProcessor

T = TypeVar("T")
Sink = Callable[[dict[str, Any]], object]

_REPEAT_AFTER_S = 60
_last_said: dict[object, float] = {}
_busy = threading.local()


class Outlet(Generic[T]):
    """The receivers of one signal. Those that were attached outlast a new `configure`."""

    def __init__(self) -> None:
        self.configured: tuple[T, ...] = ()
        self.attached: tuple[T, ...] = ()

    @property
    def receivers(self) -> tuple[T, ...]:
        return self.configured + self.attached

    @contextmanager
    def attach(self, receiver: T) -> Iterator[None]:
        self.attached += (receiver,)
        try:
            yield
        finally:
            self.attached = tuple(other for other in self.attached if other is not receiver)


SPANS: "Outlet[SpanProcessor]" = Outlet()
LOGS: Outlet[Sink] = Outlet()
EVENTS: Outlet[Sink] = Outlet()


def deliver(signal: str, sinks: Iterable[Sink], record: dict[str, Any]) -> None:
    for sink in sinks:
        try:
            sink(record.copy())
        except Exception as error:
            report_drop(signal, "sink_failed", error)


def report_drop(signal: str, reason: str, error: BaseException | None, count: int = 1) -> None:
    """Count a loss, and say so once a minute."""
    count_drop(signal, reason, count)
    if getattr(_busy, "reporting", False) or not is_due((signal, reason)):
        return
    # What the scrubber choked on may be in the error's text, so then only its type is told.
    cause = type(error).__name__ if reason == "scrub_failed" else repr(error)
    _busy.reporting = True
    try:
        logging.getLogger("tellwhy").warning(
            "Some %s were dropped: %s%s.",
            signal,
            reason.replace("_", " "),
            f" ({cause})" if error else "",
        )
    finally:
        _busy.reporting = False


def is_due(complaint: object) -> bool:
    now = time.monotonic()
    if now < _last_said.get(complaint, now):
        return False
    _last_said[complaint] = now + _REPEAT_AFTER_S
    return True


def forget_complaints() -> None:
    _last_said.clear()


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")[:-6] + "Z"


_lock = threading.Lock()
_counts: Counter[tuple[str, str]] = Counter()


def count_drop(signal: str, reason: str, count: int = 1) -> None:
    """Both words become metric labels, so they come from the source and never from data."""
    with _lock:
        _counts[signal, reason] += count


def dropped() -> Mapping[tuple[str, str], int]:
    """What this process has lost since it started, by signal and reason."""
    with _lock:
        return _counts.copy()
