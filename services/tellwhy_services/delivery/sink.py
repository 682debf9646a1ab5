"""What a sink is to the rest of delivery."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Self

from tellwhy import describe_failure
from tellwhy._internal import one_line, scrub_value
from tellwhy_services.store.events import WireEvent

TIMEOUT_S = 15


class SinkFault(Exception):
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


class Sink(ABC):
    """Used by one thread at a time."""

    # How many events `send` takes at once.
    batch_size = 1

    @abstractmethod
    def send(self, events: Sequence[WireEvent]) -> None:
        """Return only when the sink has every one of them. Raises `SinkFault`."""

    @abstractmethod
    def probe(self) -> str:
        """Say what could be checked without sending an event. Raises `SinkFault`."""

    def pause_s(self) -> float:
        """How long to leave the sink alone after a `send` that worked."""
        return 0

    def close(self) -> None:
        return None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def send(sink: Sink, events: Sequence[WireEvent]) -> None:
    """Whatever a client library raises becomes a `SinkFault` too, and so gets its backoff."""
    try:
        sink.send(events)
    except SinkFault:
        raise
    except Exception as error:
        problem = describe_failure(error, type(error).__name__, 300)
        raise SinkFault(problem, "Check the sink's settings.") from error
