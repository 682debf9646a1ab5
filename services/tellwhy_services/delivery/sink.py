"""The interface of a sink, and how one fails."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Self

from tellwhy import describe_failure
from tellwhy._internal import one_line, scrub_value
from tellwhy_services.store.events import WireEvent

TIMEOUT_S = 15
REFUSED_ADVICE = "The event is set aside, and can be replayed once that is mended."


class SinkError(Exception):
    """Only the first `delivered` events of the batch arrived for certain.

    `gone` means that the sink asked not to be called again.
    """

    delivered = 0

    def __init__(
        self, problem: str, advice: str, *, wait_s: float | None = None, gone: bool = False
    ) -> None:
        self.problem = one_line(scrub_value(problem, emails=True), 400)
        self.advice = advice
        self.wait_s = wait_s
        self.gone = gone
        super().__init__(f"{self.problem} — {self.advice}")


# By event id, what the receiver said of events that it read and would not take.
Refusals = dict[str, SinkError]


class Sink(ABC):
    """Used by one thread at a time."""

    # How many events `send` takes at once.
    batch_size = 1

    @abstractmethod
    def send(self, events: Sequence[WireEvent]) -> Refusals:
        """Return only when each event has been taken or refused. Raises `SinkError`."""

    @abstractmethod
    def probe(self) -> str:
        """Say what could be checked without sending an event. Raises `SinkError`."""

    def pause_s(self) -> float:
        """How long to leave the sink alone after a `send` that worked."""
        return 0

    def close(self) -> None:
        return None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def send(sink: Sink, events: Sequence[WireEvent]) -> Refusals:
    """Whatever a client library raises becomes a `SinkError` too, and so gets its backoff."""
    try:
        return sink.send(events) if events else {}
    except SinkError:
        raise
    except Exception as error:
        problem = describe_failure(error, type(error).__name__, 300)
        raise SinkError(problem, "Check the sink's settings.") from error
