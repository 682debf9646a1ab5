"""What the detector knows of one model: who uses it, what is usual, and how it is doing."""

from msgspec import Struct, field

from tellwhy_services.alerts.counts import POOL, Counts, seconds_of
from tellwhy_services.alerts.cusum import IDLE_S, THRESHOLD, Evidence, Gauge
from tellwhy_services.alerts.symptoms import SYMPTOMS, Latencies, Reading, SymptomName

# A model is in use, and an account uses it, for this long after a call.
IN_USE_S = 3600


class Users(Struct, omit_defaults=True):
    """The latest account to call, and when another one last did."""

    latest: str | None = None
    latest_at: float = 0
    other_at: float = 0

    def is_alone(self, accounts: set[str], minute: int) -> bool:
        """Takes note of a minute's accounts, and says whether only one has called lately."""
        if len(accounts) > 1 or POOL in accounts:
            self.other_at = minute
        elif self.latest not in accounts:
            self.other_at = max(self.other_at, self.latest_at)
        self.latest, self.latest_at = (
            min(accounts, default=self.latest),
            max(minute, self.latest_at),
        )
        return not self.other_at or minute - self.other_at > IN_USE_S


class Model(Struct, omit_defaults=True):
    gauges: dict[SymptomName, Gauge] = {}
    latencies: Latencies = field(default_factory=Latencies)
    users: Users = field(default_factory=Users)

    @property
    def usual_failure_share(self) -> float | None:
        return self.gauges["errors"].observed if self.gauges else None

    @property
    def usual_first_output_s(self) -> float | None:
        mean = self.latencies.mean()
        return None if mean is None else seconds_of(mean)

    def slow_from(self, counts: Counts) -> dict[int, int]:
        return {size: self.latencies.slow_from(size) for size in {key[2] for key in counts.served}}

    def read(self, minute: int, counts: Counts) -> Reading:
        alone = self.users.is_alone(counts.accounts(), minute)
        return Reading(minute, counts, self.slow_from(counts), alone=alone)

    def measure(
        self, reading: Reading, now: float, hold_s: float, weight: float
    ) -> dict[SymptomName, Evidence]:
        """Gives the evidence that is to be pooled with the other models', times `weight`."""
        found: dict[SymptomName, Evidence] = {}
        for name, symptom in SYMPTOMS.items():
            if name == "gone" and not self.latencies.sizes:
                continue
            gauge = self.gauges.get(name) or self.gauges.setdefault(name, Gauge())
            if gauge.trouble is None and gauge.score and now - gauge.hit_at > IDLE_S:
                gauge.reset()
            sample = reading.sample(name)
            if sample.harm.hit > 0:
                gauge.hit_at = now
            elif sample.misses:
                gauge.missed_at = now
            evidence = gauge.observe(symptom, sample, reading, hold_s, weight)
            if gauge.trouble is None and name != "gone":
                found[name] = evidence
        slow = self.gauges["slow"]
        self.latencies.learn(reading, is_well=slow.trouble is None and slow.score < THRESHOLD / 4)
        return found
