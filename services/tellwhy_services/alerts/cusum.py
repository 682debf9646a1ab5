"""Page's CUSUM test on the share of calls that show one symptom. No I/O.

The score adds up the log-likelihood ratio of "in trouble" against "as usual", and never falls
below zero. Limits on what one account and one moment can add keep a customer or a blip from
reaching `THRESHOLD` alone.
"""

import heapq
import math
from collections.abc import Iterable
from typing import Self

from msgspec import Struct

from tellwhy_services.alerts.counts import NO_ACCOUNT, POOL, SLOT_S
from tellwhy_services.alerts.incident import Harm
from tellwhy_services.alerts.symptoms import Reading, Sample, Symptom, kept_share, learning_weight

# Independent calls at the usual rate reach it less than once in e^12, or 160,000, calls.
THRESHOLD = 12.0
# In trouble the score stays at or below this, and the trouble is over when it is back at zero.
RECOVERY = 8.0
# Over half, so that two accounts can reach the threshold.
_MAX_PER_ACCOUNT = 0.55 * THRESHOLD
# Failures add to the score through a token bucket, which a blip of 20 seconds drains halfway to
# the threshold. It takes a minute or so of failures to get there.
_BURST, _REFILL_PER_S = 0.4 * THRESHOLD, 0.1
# Slow calls have no slot for the token bucket, so this cap makes them take two minutes.
_MAX_PER_MINUTE = 0.5 * THRESHOLD
# With few calls the score falls slowly, so trouble also ends after this long without a hit:
# `_QUIET_S` if calls have been served since, and `IDLE_S` if nobody has called.
_QUIET_S, IDLE_S = 1800, 7200
_FLOOR_IF_ALONE = 0.01
# The prior weighs as much as this many calls.
_PRIOR_CALLS = 100
_MAX_CONTRIBUTORS = 64


class Evidence(Struct):
    """Log-likelihood ratios of one minute, by account and by slot. Positive ones mean trouble."""

    accounts: dict[str, float]
    slots: dict[int, float] | None
    from_misses: float
    accounts_hit: set[str]

    @classmethod
    def of(cls, sample: Sample, usual: float, trouble: float, weight: float) -> Self:
        per_hit = weight * math.log(trouble / usual)
        per_miss = weight * math.log((1 - trouble) / (1 - usual))
        accounts = {account: misses * per_miss for account, misses in sample.misses.items()}
        from_misses = sum(accounts.values())
        for account, hits in sample.hits.items():
            accounts[account] = accounts.get(account, 0) + hits * per_hit
        slots = sample.slots and {slot: hits * per_hit for slot, hits in sample.slots.items()}
        return cls(accounts, slots, from_misses, set(sample.hits))

    @classmethod
    def of_all(cls, parts: Iterable["Evidence"]) -> Self:
        whole = cls({}, None, 0, set())
        for part in parts:
            for account, ratio in part.accounts.items():
                whole.accounts[account] = whole.accounts.get(account, 0) + ratio
            if part.slots is not None:
                whole.slots = whole.slots or {}
                for slot, ratio in part.slots.items():
                    whole.slots[slot] = whole.slots.get(slot, 0) + ratio
            whole.from_misses += part.from_misses
            whole.accounts_hit |= part.accounts_hit
        return whole

    def bad_slots(self) -> list[int]:
        """Those that look like trouble, if the minute's successes were spread evenly."""
        offset = self.from_misses * SLOT_S / 60
        return sorted(slot for slot, ratio in (self.slots or {}).items() if ratio + offset > 0)


class Cusum(Struct, omit_defaults=True):
    """`contributed` is what each account has added since its last minute without a hit.

    It is capped, so an account that always fails, or is always slow, soon adds nothing.
    """

    score: float = 0
    contributed: dict[str, float] = {}
    # When the token bucket is full again, in the calls' own time.
    refilled_at: float = 0

    def rise(self, evidence: Evidence, minute: int, *, alone: bool) -> None:
        """One minute's step while there is no trouble. The token bucket limits the rise."""
        max_step = _MAX_PER_MINUTE if evidence.slots is None else 0
        for slot in evidence.bad_slots():
            at = minute + slot * SLOT_S
            # Late calls may be older than those that emptied it, and still get one slot's refill.
            drained = min(
                max(self.refilled_at - at, 0) * _REFILL_PER_S, _BURST - _REFILL_PER_S * SLOT_S
            )
            taken = min((evidence.slots or {})[slot], _BURST - drained)
            self.refilled_at = at + (drained + taken) / _REFILL_PER_S
            max_step += taken
        self.step(evidence, -math.inf, max_step, cap_accounts=not alone)

    def step(
        self, evidence: Evidence, min_step: float, max_step: float, *, cap_accounts: bool
    ) -> None:
        """Adds the evidence to the score, clamped between `min_step` and `max_step`."""
        contributed, gains, loss = self.contributed, {}, 0.0
        for account, ratio in evidence.accounts.items():
            if ratio <= 0:
                loss += ratio
                if account in contributed:
                    left = contributed.pop(account) + ratio
                    if left > 0 and account in evidence.accounts_hit:
                        contributed[account] = left
            elif cap_accounts and account not in (NO_ACCOUNT, POOL):
                gains[account] = min(ratio, _MAX_PER_ACCOUNT - contributed.get(account, 0))
            else:
                gains[POOL] = gains.get(POOL, 0) + ratio
        gain = sum(gains.values())
        step = max(min(gain + loss, max_step), min_step)
        self.score = max(round(self.score + step, 6), 0)
        gains.pop(POOL, None)
        if gain > 0:
            # Accounts are charged only for the part that was used.
            used = min((step - loss) / gain, 1)
            for account, ratio in gains.items():
                contributed[account] = contributed.get(account, 0) + ratio * used
        if len(contributed) > _MAX_CONTRIBUTORS:
            largest = heapq.nlargest(_MAX_CONTRIBUTORS, contributed.items(), key=lambda one: one[1])
            self.contributed = dict(largest)


class Monitor(Cusum, omit_defaults=True):
    """One symptom of one model: its baseline, its score, and the harm that no incident has yet.

    `trouble` is set from when the threshold is reached until the score is back at zero. It is the
    share of calls that were hit, against which recovery is tested.
    """

    calls: float = 0
    hits: float = 0
    trouble: float | None = None
    hit_at: float = 0
    missed_at: float = 0
    harm: Harm | None = None

    @property
    def observed(self) -> float | None:
        """The usual share to show to people. None while the prior outweighs what was seen."""
        return round(self.hits / self.calls, 4) if self.calls >= _PRIOR_CALLS else None

    def usual(self, symptom: Symptom) -> float:
        share = (self.hits + symptom.prior * _PRIOR_CALLS) / (self.calls + _PRIOR_CALLS)
        return min(max(share, symptom.floor), symptom.ceiling)

    def observe(
        self, symptom: Symptom, sample: Sample, reading: Reading, hold_s: float, weight: float
    ) -> Evidence:
        minute, alone = reading.minute, reading.alone
        # One caller's failures come in runs, from a bad prompt or a loop, so they prove less.
        usual = max(self.usual(symptom), _FLOOR_IF_ALONE if alone else 0)
        trouble = max(symptom.trouble, 4 * usual, self.trouble or 0)
        evidence = Evidence.of(sample, usual, trouble, weight if self.trouble is None else 1)
        if self.trouble is None:
            self.rise(evidence, minute, alone=alone)
        else:
            # The cap applies only to a lone failing account, so several keep it open for as long
            # as they fail. The score needs at least `hold_s` to fall from `RECOVERY` to zero.
            is_one = not alone and len(sample.hits) < 2
            min_step, max_step = -RECOVERY * 60 / max(hold_s, 60), RECOVERY - self.score
            self.step(evidence, min_step, max_step, cap_accounts=is_one)
        self._keep_harm(sample.harm, evidence.bad_slots(), minute)
        self._learn(sample)
        return evidence

    def enter_trouble(self, score: float = RECOVERY) -> None:
        harm = self.harm or Harm()
        # At most a half, so that trouble that eases is not taken for recovery.
        self.trouble = min(harm.hit / max(harm.calls, 1), 0.5)
        self.score, self.contributed = score, {}

    def is_stale(self, now: float) -> bool:
        return now - self.hit_at > (_QUIET_S if self.missed_at > self.hit_at else IDLE_S)

    def reset(self) -> None:
        self.score, self.trouble, self.harm = 0, None, None

    def _keep_harm(self, harm: Harm, bad_slots: list[int], minute: int) -> None:
        """Sums the harm since the score left zero, for the incident that may follow."""
        if bad_slots or (self.score and harm.hit):
            harm.since = minute + (bad_slots[0] * SLOT_S if bad_slots else 0)
        if self.trouble is None and not self.score:
            self.harm = None
            # Keep a minute with bad slots: trouble may have begun after most of its successes.
            if not bad_slots:
                return
        self.harm = self.harm or Harm()
        self.harm.add(harm)

    def _learn(self, sample: Sample) -> None:
        hits = sum(sample.hits.values())
        if calls := hits + sum(sample.misses.values()):
            is_healthy = self.trouble is None and self.score < THRESHOLD / 2
            weight = learning_weight(self.calls, calls, is_healthy=is_healthy)
            kept = kept_share(self.calls)
            self.calls = self.calls * kept + weight
            self.hits = self.hits * kept + weight * hits / calls
