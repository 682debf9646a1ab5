"""What the detector knows of one model: who uses it, what is usual, and how it is doing."""

from msgspec import Struct, field

from tellwhy_services.alerts.counts import POOL, Counts, seconds_of
from tellwhy_services.alerts.cusum import IDLE_S, THRESHOLD, Evidence, Monitor
from tellwhy_services.alerts.symptoms import SYMPTOMS, Latencies, Reading, SymptomName

# A model is in use, and an account uses it, for this long after a call.
IN_USE_S = 3600


class Users(Struct, omit_defaults=True):
    """The latest account to call, and when another one last did."""

    latest: str | None = None
    latest_at: float = 0
    other_at: float = 0

    def add(self, accounts: set[str], minute: int) -> None:
        if len(accounts) > 1 or POOL in accounts:
            self.other_at = minute
        elif self.latest not in accounts:
            self.other_at = max(self.other_at, self.latest_at)
        self.latest = min(accounts, default=self.latest)
        self.latest_at = max(minute, self.latest_at)

    def is_only_one(self, minute: int) -> bool:
        return not self.other_at or minute - self.other_at > IN_USE_S


class Model(Struct, omit_defaults=True):
    monitors: dict[SymptomName, Monitor] = {}
    latencies: Latencies = field(default_factory=Latencies)
    users: Users = field(default_factory=Users)

    @property
    def has_served(self) -> bool:
        return bool(self.latencies.sizes)

    @property
    def usual_failure_share(self) -> float | None:
        return self.monitors["errors"].observed if self.monitors else None

    @property
    def usual_first_output_s(self) -> float | None:
        mean = self.latencies.mean()
        return None if mean is None else seconds_of(mean)

    def slow_from(self, counts: Counts) -> dict[int, int]:
        return {size: self.latencies.slow_from(size) for size in {key[2] for key in counts.served}}

    def read(self, minute: int, counts: Counts, *, connection_is_shared: bool) -> Reading:
        self.users.add(counts.accounts(), minute)
        # Some providers answer a mistyped model with a 5xx.
        may_be_typo = connection_is_shared and not self.has_served
        alone = self.users.is_only_one(minute) and not may_be_typo
        return Reading(minute, counts, self.slow_from(counts), alone=alone)

    def measure(
        self, reading: Reading, now: float, hold_s: float, weight: float
    ) -> dict[SymptomName, Evidence]:
        """Updates each symptom's score, and returns the evidence of those not yet in trouble."""
        if reading.alone:
            # Never amplified, or one call's three timed-out attempts could reach the threshold.
            weight = min(weight, 1)
        found: dict[SymptomName, Evidence] = {}
        for name, symptom in SYMPTOMS.items():
            if name == "gone" and not self.has_served:
                continue
            monitor = self.monitors.get(name) or self.monitors.setdefault(name, Monitor())
            if monitor.trouble is None and monitor.score and now - monitor.hit_at > IDLE_S:
                monitor.reset()
            sample = reading.sample(name)
            if sample.harm.hit > 0:
                monitor.hit_at = now
            elif sample.misses:
                monitor.missed_at = now
            evidence = monitor.observe(symptom, sample, reading, hold_s, weight)
            if monitor.trouble is None and name != "gone":
                found[name] = evidence
        slow = self.monitors["slow"]
        self.latencies.learn(
            reading, is_healthy=slow.trouble is None and slow.score < THRESHOLD / 4
        )
        return found
