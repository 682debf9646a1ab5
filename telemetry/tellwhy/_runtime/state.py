"""What `configure` set up, how to undo it, and what was lost."""

import logging
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

if TYPE_CHECKING:
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import SpanProcessor
    from opentelemetry.sdk.trace.sampling import Sampler

T = TypeVar("T")
Sink = Callable[[dict[str, Any]], object]

_REPEAT_AFTER_S = 60


class Queue(Protocol):
    """Telemetry that waits for its backend."""

    def flush(self, timeout_s: float) -> bool: ...
    def close(self) -> Callable[[float], None]: ...
    def reset(self) -> None: ...


@dataclass(frozen=True, slots=True, eq=False)
class Configuration:
    """What one call of `configure` asked for, with what the environment added."""

    service: "Resource"
    sampler: "Sampler"
    log_level: str
    forward_request_id_to: tuple[str, ...]
    span_processors: "tuple[SpanProcessor, ...]"
    log_sinks: tuple[Sink, ...]
    event_sinks: tuple[Sink, ...]
    export_log: Sink | None
    export_event: Sink | None
    queues: tuple[Queue, ...]


class Receivers(Generic[T]):
    """Who gets one signal. Those that were attached outlast a new `configure`."""

    def __init__(self) -> None:
        self.all: tuple[T, ...] = ()
        self._configured: tuple[T, ...] = ()
        self._attached: tuple[T, ...] = ()

    def configure(self, receivers: tuple[T, ...]) -> None:
        self._configured = receivers
        self.all = receivers + self._attached

    def add(self, receiver: T) -> None:
        self._attached += (receiver,)
        self.configure(self._configured)

    @contextmanager
    def attach(self, receiver: T) -> Iterator[None]:
        self.add(receiver)
        try:
            yield
        finally:
            self._attached = tuple(other for other in self._attached if other is not receiver)
            self.configure(self._configured)


class _ThreadFlags(threading.local):
    # Our log has this `logging` record already, as when a handler has passed it to loguru.
    published = False
    printing = False
    reporting_drop = False
    # What an export logs is not exported, or each failure would cause the next.
    exporting = False
    # Set once this thread's exporter has been reported as failing. Its next lines are repeats.
    exporter_muted = threading.Event()


class Runtime:
    def __init__(self) -> None:
        self.configuration: Configuration | None = None
        self.spans: Receivers[SpanProcessor] = Receivers()
        self.logs: Receivers[Sink] = Receivers()
        self.events: Receivers[Sink] = Receivers()
        self.thread = _ThreadFlags()
        # Each change to the host process pushes a callback that reverts it.
        self.undo = ExitStack()
        self.is_forked = False
        self._patched: set[tuple[object, str]] = set()
        self._quiet_until: dict[object, float] = {}

    def switch_to(self, new: Configuration | None) -> None:
        old, self.configuration = self.configuration, new
        self.spans.configure(new.span_processors if new else ())
        self.logs.configure(new.log_sinks if new else ())
        self.events.configure(new.event_sinks if new else ())
        for queue in old.queues if old else ():
            queue.close()
        self._quiet_until.clear()

    def patch(self, owner: object, name: str, wrap: Callable[[Any], object]) -> None:
        """Replace an attribute with `wrap(original)`, once, until `undo` is closed.

        If another library has wrapped it since, ours has to stay in place. So a wrapper must do
        nothing while there is no configuration.
        """
        if (owner, name) in self._patched:
            return
        original = vars(owner)[name]
        wrapper = wrap(original)

        def restore() -> None:
            if vars(owner)[name] is wrapper:
                setattr(owner, name, original)
                self._patched.discard((owner, name))

        setattr(owner, name, wrapper)
        self._patched.add((owner, name))
        self.undo.callback(restore)

    def is_due(self, key: object, every_s: float = _REPEAT_AFTER_S) -> bool:
        """Rate-limit a warning: true at most once in `every_s` for each key."""
        now = time.monotonic()
        if now < self._quiet_until.get(key, now):
            return False
        self._quiet_until[key] = now + every_s
        return True

    def after_fork(self) -> None:
        self._quiet_until.clear()
        self.is_forked = True
        for queue in self.configuration.queues if self.configuration else ():
            queue.reset()


class DropCounter:
    """What this process has lost since it started, by signal and reason."""

    def __init__(self) -> None:
        self._counts: Counter[tuple[str, str]] = Counter()
        self._lock = threading.Lock()

    def add(self, signal: str, reason: str, count: int = 1) -> None:
        """Both words become metric labels, so they come from the source and never from data."""
        with self._lock:
            self._counts[signal, reason] += count

    def totals(self) -> Mapping[tuple[str, str], int]:
        with self._lock:
            return self._counts.copy()

    def after_fork(self) -> None:
        self._lock = threading.Lock()


RUNTIME = Runtime()
DROPS = DropCounter()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=RUNTIME.after_fork)
    os.register_at_fork(after_in_child=DROPS.after_fork)


def deliver(signal: str, sinks: Iterable[Sink], record: dict[str, Any]) -> None:
    """A sink's fault never reaches the application."""
    for sink in sinks:
        try:
            sink(record.copy())
        except Exception as error:
            report_drop(signal, "sink_failed", error)


def report_drop(
    signal: str, reason: str, cause: BaseException | str | None, count: int = 1
) -> None:
    """Count a loss, and say so once a minute."""
    DROPS.add(signal, reason, count)
    if RUNTIME.thread.reporting_drop or not RUNTIME.is_due((signal, reason)):
        return
    if isinstance(cause, BaseException):
        # What the scrubber choked on may be in the error's text, so then only its type is told.
        cause = type(cause).__name__ if reason == "scrub_failed" else repr(cause)
    RUNTIME.thread.reporting_drop = True
    try:
        because = f" ({cause})" if cause else ""
        warn(f"Some {signal} were dropped: {reason}".replace("_", " ") + f"{because}.")
    finally:
        RUNTIME.thread.reporting_drop = False


def warn(message: str) -> None:
    # Not through loguru, which refuses a record from inside one of its sinks.
    logging.getLogger("tellwhy").warning(message)


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")[:-6] + "Z"
