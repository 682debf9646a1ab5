"""An incident: a connection, or one model on it, doing clearly worse than it usually does."""

from collections import Counter
from typing import Literal, NamedTuple

from msgspec import Struct, field

from tellwhy import Cause
from tellwhy_services.alerts.counts import NO_ACCOUNT, Why, seconds_of

Kind = Literal["errors", "slow", "model_gone"]
Change = Literal["opened", "wider", "worse", "cause", "dark", "serving", "resolved"]

_SLOW = Why(Cause.OUTAGE.value)
_MAX_WHYS = 8


class Harm(Struct, omit_defaults=True):
    """What went wrong in some minutes. `hit` of the `calls` failed or were slow.

    `accounts` has each one's harmed requests, and when the latest of them ended.
    """

    since: float | None = None
    calls: int = 0
    hit: int = 0
    covered: int = 0
    latency_sum: int = 0
    whys: list[tuple[Why, int]] = []
    accounts: dict[str, tuple[int, float]] = {}

    def add(self, other: "Harm") -> None:
        if other.since is not None:
            self.since = min(self.since or other.since, other.since)
        self.calls += other.calls
        self.hit += other.hit
        self.covered += other.covered
        self.latency_sum += other.latency_sum
        if other.whys:
            whys = Counter(dict(self.whys))
            for why, count in other.whys:
                whys[why] += count
            self.whys = whys.most_common(_MAX_WHYS)
        for account, (requests, at) in other.accounts.items():
            self.add_requests(account, requests, at)

    def add_requests(self, account: str, requests: int, at: float) -> None:
        before, latest = self.accounts.pop(account, (0, at))
        if before + requests:
            self.accounts[account] = before + requests, max(latest, at)


class Milestone(NamedTuple):
    at: float
    change: Change


class Incident(Struct, kw_only=True):
    """`models` are those that it has reached, and `model` is None once they are several.

    `share` is the part of the calls that it hit when last announced, and `overall_share` from its
    start to its last harm. Lists leave out `harm.accounts`, which only a report needs.
    """

    id: str
    kind: Kind
    connection: str
    models: list[str]
    started_at: float
    opened_at: float
    # Each cause that has been announced, with its fault, in order.
    announced: list[tuple[str, str]] = []
    resolved_at: float | None = None
    last_harm_at: float = 0
    requests: int = 0
    accounts: int = 0
    share: float = 0
    overall_share: float = 0
    usual_share: float | None = None
    usual_failure_share: float | None = None
    usual_first_output_s: float | None = None
    timeline: list[Milestone] = []
    harm: Harm = field(default_factory=Harm)
    # Exponentially decayed sums of the calls and the hits.
    recent: tuple[float, float] = (0, 0)
    # Failures since the last minute that had one with the incident's cause.
    other_failures: int = 0

    @property
    def model(self) -> str | None:
        return (self.models[0] or None) if len(self.models) == 1 else None

    @property
    def why(self) -> Why:
        """The commonest reason of its commonest cause, since its cause last changed."""
        by_cause = Counter[str]()
        for why, count in self.harm.whys:
            by_cause[why.cause] += count
        whys = (why for why, _ in self.harm.whys)
        return max(whys, key=lambda why: by_cause[why.cause], default=_SLOW)

    @property
    def faults(self) -> list[str]:
        """All that it has had. A sink that is limited to one hears of it from then to its end."""
        return list(dict.fromkeys(fault for _, fault in self.announced))

    @property
    def first_output_s(self) -> float | None:
        """How long the slow calls typically took."""
        is_timed = self.kind == "slow" and self.harm.hit > 0
        return seconds_of(self.harm.latency_sum / self.harm.hit) if is_timed else None

    def reaches(self, connection: str | None, model: str | None) -> bool:
        return connection == self.connection and (model or "") in self.models

    def add_harm(self, harm: Harm) -> None:
        self.harm.add(harm)
        harmed = self.harm.accounts
        self.requests = sum(max(requests, 0) for requests, _ in harmed.values())
        self.accounts = sum(n > 0 and name != NO_ACCOUNT for name, (n, _) in harmed.items())
