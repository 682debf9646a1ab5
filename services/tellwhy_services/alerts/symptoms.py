"""Reads a minute's counts as samples of each symptom, and learns what is usual. No I/O."""

from collections import defaultdict
from typing import Literal, NamedTuple

from msgspec import Struct

from tellwhy import Reason
from tellwhy_services.alerts.counts import NO_ACCOUNT, POOL, SLOT_S, Counts, Failed, bucket_of
from tellwhy_services.alerts.incident import Harm, Kind

# `refused` is a failure that cannot pass by itself, such as a dead key. It is told apart from
# `errors` because accounts that have their own keys are served throughout, and would hide it.
SymptomName = Literal["errors", "refused", "gone", "slow"]


class Symptom(NamedTuple):
    """The two hypotheses of a CUSUM, as shares of calls that show the symptom.

    The usual share starts at `prior`, and is learnt between `floor` and `ceiling`.
    `trouble` is the alternative.
    """

    kind: Kind
    prior: float
    floor: float
    ceiling: float
    trouble: float


SYMPTOMS: dict[SymptomName, Symptom] = {
    "errors": Symptom("errors", prior=0.02, floor=0.002, ceiling=0.1, trouble=0.25),
    "refused": Symptom("errors", prior=0.005, floor=0.005, ceiling=0.1, trouble=0.7),
    "gone": Symptom("model_gone", prior=0.005, floor=0.002, ceiling=0.1, trouble=0.9),
    "slow": Symptom("slow", prior=0.08, floor=0.02, ceiling=0.2, trouble=0.6),
}

# One account's calls in one minute are not independent, so they count as at most this many,
# or as an equal share of the second number where the accounts are few.
_TRIALS_PER_ACCOUNT = 10
_TRIALS_IF_ALONE = 60
# The stock SDKs try twice more within seconds, and spans do not say which calls those were.
_UNMARKED_RETRIES = 2

# A slow call takes three times the median of its size (five buckets), and longer than 80% of them.
_SLOW_BUCKETS = 5
_SLOW_QUANTILE = 0.8
_NEVER_SLOW_BELOW = bucket_of(0.5)
# Until a size has this many calls, only the stream of a short prompt can be slow.
_CALLS_TO_COMPARE = 8
_PRIOR_SLOW = dict.fromkeys((0, 1), bucket_of(30))
_NO_LIMIT = 1000

# A baseline holds this many calls, and a minute adds at most ten, so it spans about a day or more.
_MEMORY = 12_000
_CALLS_PER_MINUTE = 10
# In trouble, it learns this fraction a minute, so that a permanent change becomes usual in days.
_DRIFT = 1 / 7200
_LEAST_DRIFT = _CALLS_TO_COMPARE / 60


def learning_weight(known: float, calls: float, *, is_healthy: bool) -> float:
    """How many calls a minute adds to a baseline that holds `known`."""
    return min(calls, _CALLS_PER_MINUTE if is_healthy else max(known * _DRIFT, _LEAST_DRIFT))


def kept_share(known: float) -> float:
    """By how much a baseline shrinks, so that old calls make way for new ones."""
    return 0.9 if known > _MEMORY else 1


class Sample(Struct):
    """For each account, the weight of its calls that showed a symptom (hits) and that did not.

    `slots` has all accounts' hits by slot. It is None for slow calls, which have no slot.
    """

    hits: dict[str, float]
    misses: dict[str, float]
    harm: Harm
    slots: dict[int, float] | None = None


class Latencies(Struct):
    """A model's usual times to first output: a histogram for each size of call."""

    sizes: dict[int, dict[int, float]] = {}

    def slow_from(self, size: int) -> int:
        """The first latency bucket that is slow."""
        histogram = self.sizes.get(size, {})
        if sum(histogram.values()) < _CALLS_TO_COMPARE:
            return _PRIOR_SLOW.get(size, _NO_LIMIT)
        median, tail = _quantiles(histogram, 0.5, _SLOW_QUANTILE)
        return max(median + _SLOW_BUCKETS, tail + 1, _NEVER_SLOW_BELOW)

    def mean(self) -> float | None:
        weights = [item for histogram in self.sizes.values() for item in histogram.items()]
        total = sum(weight for _, weight in weights)
        return sum(bucket * weight for bucket, weight in weights) / total if total else None

    def learn(self, reading: "Reading", *, is_healthy: bool) -> None:
        by_size: defaultdict[int, dict[int, float]] = defaultdict(lambda: defaultdict(float))
        for (account, _, size, bucket), count in reading.counts.served.items():
            if count > 0:
                by_size[size][bucket] += count * reading.scale(account, reading.served[account])
        for size, seen in by_size.items():
            histogram = self.sizes.setdefault(size, {})
            known, calls = sum(histogram.values()), sum(seen.values())
            if (kept := kept_share(known)) < 1:
                histogram = {bucket: n * kept for bucket, n in histogram.items() if n > 0.1}
                self.sizes[size] = histogram
            share = learning_weight(known, calls, is_healthy=is_healthy) / calls
            for bucket, weight in seen.items():
                histogram[bucket] = round(histogram.get(bucket, 0) + weight * share, 3)


def _quantiles(histogram: dict[int, float], *shares: float) -> list[int]:
    found: list[int] = []
    total, below = sum(histogram.values()), 0.0
    for bucket in sorted(histogram):
        below += histogram[bucket]
        while len(found) < len(shares) and below >= shares[len(found)] * total:
            found.append(bucket)
    return found


class Reading:
    """One minute of one model, from which each symptom's `Sample` is drawn.

    `limits` has the first slow bucket of each size. With `alone`, one account can open an incident.
    """

    def __init__(self, minute: int, counts: Counts, limits: dict[int, int], *, alone: bool) -> None:
        self.counts = counts
        self.served: defaultdict[str, int] = defaultdict(int)
        self.minute = minute
        self.alone = alone
        self._on_shared_key: defaultdict[str, int] = defaultdict(int)
        self._timed: defaultdict[str, int] = defaultdict(int)
        self._slow: defaultdict[str, int] = defaultdict(int)
        self._slow_harm = harm = Harm()
        for (account, own_key, size, bucket), count in counts.served.items():
            limit = limits[size]
            if bucket >= limit:
                harm.hit += count
                harm.latency_sum += bucket * count
                harm.add_requests(NO_ACCOUNT if account == POOL else account, count, minute + 60)
            # A negative count retracts a corrected record's call. The score is unchanged.
            if count > 0:
                self.served[account] += count
                if not own_key:
                    self._on_shared_key[account] += count
                if limit != _NO_LIMIT:
                    self._timed[account] += count
                if bucket >= limit:
                    self._slow[account] += count
        sharing = 1 if alone else max(len(self.served) + counts.pooled, 2)
        self._trials = max(_TRIALS_IF_ALONE / sharing, _TRIALS_PER_ACCOUNT)
        self._failed: defaultdict[SymptomName, list[tuple[Failed, int]]] = defaultdict(list)
        for failure, count in counts.failed.items():
            is_gone = failure.why.reason == Reason.UNKNOWN_MODEL
            name: SymptomName = "gone" if is_gone else "refused" if failure.lasting else "errors"
            self._failed[name].append((failure, count))

    def scale(self, account: str, calls: float) -> float:
        """The weight of each of an account's calls, so that together they stay within its cap."""
        cap = _TRIALS_IF_ALONE if account == NO_ACCOUNT else self._trials
        if account == POOL:
            cap *= max(self.counts.pooled, 1)
        return cap / calls if calls > cap else 1

    def sample(self, name: SymptomName) -> Sample:
        if name == "slow":
            quick = {account: n - self._slow.get(account, 0) for account, n in self._timed.items()}
            self._slow_harm.calls = sum(self._timed.values())
            return self._scaled(dict(self._slow), quick, self._slow_harm, {})
        served = self._on_shared_key if name == "refused" else self.served
        if name == "errors" and "gone" in self._failed:
            # Count "unknown model" as misses, or a gone model's few other errors would be 100%.
            served = served.copy()
            for failure, count in self._failed["gone"]:
                served[failure.account] += max(count, 0)
        harm = Harm(calls=sum(served.values()))
        bursts: dict[tuple[str, int], int] = defaultdict(int)
        for failure, count in self._failed.get(name, ()):
            harm.calls += count
            harm.hit += count
            harm.covered += count * failure.covered
            harm.whys.append((failure.why, count))
            at = self.minute + failure.slot * SLOT_S
            harm.add_requests(failure.account, failure.requests * count, at)
            if count > 0 and not failure.retry:
                bursts[failure.account, failure.slot] += count
        hits: defaultdict[str, float] = defaultdict(float)
        independent: defaultdict[str, float] = defaultdict(float)
        firsts = _first_attempts(bursts)
        for (account, slot), count in bursts.items():
            hits[account] += count
            independent[account] += firsts.get((account, slot), 0)
        # Discount suspected retries from hits and misses alike, which keeps the account's share.
        weights = {account: independent[account] / hit for account, hit in hits.items()}
        sample = self._scaled(hits, served, harm, weights)
        sample.slots = defaultdict(float)
        for (account, slot), count in firsts.items():
            sample.slots[slot] += count * sample.hits[account] / independent[account]
        return sample

    def _scaled(
        self, hits: dict[str, float], misses: dict[str, int], harm: Harm, weights: dict[str, float]
    ) -> Sample:
        sample = Sample({}, {}, harm)
        for account, count in misses.items():
            if account not in hits:
                sample.misses[account] = count * self.scale(account, count)
        for account, hit in hits.items():
            count = misses.get(account, 0)
            weight = min(self.scale(account, hit + count), weights.get(account, 1))
            sample.hits[account] = hit * weight
            if count:
                sample.misses[account] = count * weight
        return sample


def _first_attempts(failures: dict[tuple[str, int], int]) -> dict[tuple[str, int], int]:
    """By account and slot, without the failures that may be retries of the one before them."""
    firsts = {}
    retries_due: dict[tuple[str, int], int] = {}
    for (account, slot), count in sorted(failures.items()):
        if (left := count - retries_due.get((account, slot), 0)) > 0:
            firsts[account, slot] = max(left - _UNMARKED_RETRIES, 1)
            retries_due[account, slot + 1] = max(1 + _UNMARKED_RETRIES - count, 0)
    return firsts
