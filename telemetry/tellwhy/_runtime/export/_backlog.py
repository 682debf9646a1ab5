"""What waits for a backend, and what gives way when too much does."""

from collections import deque
from dataclasses import dataclass
from typing import Generic, TypeVar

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
