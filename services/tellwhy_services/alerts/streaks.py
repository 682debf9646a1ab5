"""A streak: failures that no success has cleared. Accounts, connections and the worker keep them.

A success clears the failures that ended before it *began*. So the order in which calls are
reported does not matter, nor which process reports them.
"""

from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

FAILURES_TO_COUNT = 3
# A streak keeps the times of this many failures. Beyond that, near neighbours share a burst.
_MAX_BURSTS = 16


class StreakFailure(Struct, frozen=True, omit_defaults=True, gc=False):
    """`at` is when it ended. It has a `connection` only if that may be to blame."""

    at: float
    lasting: bool = False
    code: str | None = None
    cause: str | None = None
    reason: str | None = None
    transport_code: str | None = None
    request_id: str | None = None
    fault: str | None = None
    connection: str | None = None
    model: str | None = None


class Burst(NamedTuple):
    """`size` failures between two times. `last` comes first, so that bursts sort by it."""

    last: float
    first: float
    size: int


class Streak(Struct, frozen=True, omit_defaults=True):
    """Failure times are kept as a bounded list of bursts. So `since` and `failures` are estimates
    if a success began in the middle of a long streak. Everything else is exact.
    """

    bursts: tuple[Burst, ...] = ()
    latest: StreakFailure | None = None
    latest_lasting: StreakFailure | None = None

    @classmethod
    def of(cls, failure: StreakFailure) -> "Streak":
        return cls(
            (Burst(failure.at, failure.at, 1),), failure, failure if failure.lasting else None
        )

    def __bool__(self) -> bool:
        return bool(self.bursts)

    @property
    def failures(self) -> int:
        return sum(burst.size for burst in self.bursts)

    @property
    def since(self) -> float:
        return min((burst.first for burst in self.bursts), default=0)

    @property
    def until(self) -> float:
        return self.bursts[-1].last if self.bursts else 0

    @property
    def counts(self) -> bool:
        """Whether it has enough failures to become dark: three, or one that is lasting."""
        return self.latest_lasting is not None or self.failures >= FAILURES_TO_COUNT

    @property
    def worst(self) -> StreakFailure:
        """The failure to show: what the caller meets now, unless that hides a lasting one."""
        return self.latest_lasting or self.latest or StreakFailure(0)

    def __add__(self, other: "Streak") -> "Streak":
        if not (self.bursts and other.bursts):
            return self or other
        bursts = sorted(self.bursts + other.bursts)
        while len(bursts) > _MAX_BURSTS:
            # The last three are never merged, so that `after(...).counts` stays exact.
            older = range(len(bursts) - FAILURES_TO_COUNT - 1)
            index = min(older, key=lambda i: bursts[i + 1].last - bursts[i].first)
            one, two = bursts[index : index + 2]
            bursts[index : index + 2] = [
                Burst(two.last, min(one.first, two.first), one[2] + two[2])
            ]
        latest = _later(self.latest, other.latest)
        return Streak(tuple(bursts), latest, _later(self.latest_lasting, other.latest_lasting))

    def after(self, moment: float) -> "Streak":
        """The failures that a success which began at `moment` does not clear."""
        if moment <= self.since:
            return self
        if moment > self.until:
            return Streak()
        bursts = tuple(sorted(_rest(one, moment) for one in self.bursts if one.last >= moment))
        lasting = self.latest_lasting
        return Streak(bursts, self.latest, lasting if lasting and lasting.at >= moment else None)

    def without(self, at: float) -> "Streak":
        """Removes the failure at that time. If it was `latest`, the rest keep its details."""
        found = [i for i, one in enumerate(self.bursts) if one.first <= at <= one.last]
        if not found:
            return self
        index, burst = found[-1], self.bursts[found[-1]]
        rest = (burst._replace(size=burst.size - 1),) if burst.size > 1 else ()
        if not (bursts := self.bursts[:index] + rest + self.bursts[index + 1 :]):
            return Streak()
        latest, lasting = (
            replace(one, at=bursts[-1].last, request_id=None) if one and one.at == at else one
            for one in (self.latest, self.latest_lasting)
        )
        return Streak(bursts, latest, lasting)

    def not_after(self, moment: float) -> "Streak":
        """Failures that a clock which ran ahead put after `moment` are moved to it."""
        if self.until <= moment:
            return self
        bursts = (Burst(min(b.last, moment), min(b.first, moment), b.size) for b in self.bursts)
        latest, lasting = (
            one and replace(one, at=min(one.at, moment))
            for one in (self.latest, self.latest_lasting)
        )
        return Streak(tuple(bursts), latest, lasting)


def _rest(burst: Burst, moment: float) -> Burst:
    if moment <= burst.first:
        return burst
    share = (burst.last - moment) / (burst.last - burst.first)
    return Burst(burst.last, moment, max(round(burst.size * share), 1))


def _later(one: StreakFailure | None, other: StreakFailure | None) -> StreakFailure | None:
    if one is None or other is None:
        return one or other
    return max(other, one, key=lambda failure: (failure.at, failure.request_id or ""))
