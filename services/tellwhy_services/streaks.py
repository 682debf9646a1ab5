"""Who is dark: the one rule, for accounts, connections and the worker's keys. It does no I/O.

A success clears the failures that came before it *began*. Those that are left are the streak.
So the order in which calls are reported does not matter, nor which process reports them.
"""

import math
from bisect import insort
from typing import Literal, NamedTuple, Self

from msgspec import Struct, field

from tellwhy import Cause, Code
from tellwhy._internal import REASONS, ConnectionFailure, GatewayReason, RequestRecord

FAILURES_TO_COUNT = 3
# A caller who gives up sooner is impatient, and says nothing of the connection.
UNANSWERED_S = 5

_LASTING_CODES = (Code.ALLOWANCE_EXHAUSTED, Code.KEY_INVALID, Code.SUBSCRIPTION_INACTIVE)
_LASTING_CAUSES = (Cause.QUOTA, Cause.CREDENTIAL)
# A streak keeps the times of this many failures. Beyond that, near neighbours share a burst.
_MAX_BURSTS = 32

Subject = tuple[Literal["account", "connection"], str]


def counts(failures: int, *, lasting: bool) -> bool:
    """Whether a streak is more than stray. A `lasting` failure cannot pass by itself."""
    return lasting or failures >= FAILURES_TO_COUNT


def clears(success_began: float, failed_at: float) -> bool:
    """A call that was let in before a failure says nothing of what came after."""
    return success_began > failed_at


class StreakFailure(Struct, frozen=True, omit_defaults=True, gc=False):
    """`at` is when it ended. With `one_model`, it did not reach the whole connection."""

    at: float
    lasting: bool = False
    code: str | None = None
    cause: str | None = None
    reason: str | None = None
    transport_code: str | None = None
    request_id: str | None = None
    one_model: bool = False


class _Burst(NamedTuple):
    last: float
    first: float
    size: int


class Streak(Struct, omit_defaults=True):
    """The failures that no success has cleared.

    Whether it is over, and whether it counts, are always exact. So are `since` and `failures`,
    unless a success began in the middle of a long streak: then they are close estimates.
    """

    cleared_until: float = 0.0
    last_success_at: float | None = None
    bursts: list[_Burst] = []
    latest: StreakFailure | None = None
    latest_lasting: StreakFailure | None = None

    @property
    def failures(self) -> int:
        return sum(burst.size for burst in self.bursts)

    @property
    def since(self) -> float | None:
        return min((burst.first for burst in self.bursts), default=None)

    @property
    def counts(self) -> bool:
        return counts(self.failures, lasting=self.latest_lasting is not None)

    @property
    def worst(self) -> StreakFailure | None:
        """The failure to show: what the caller meets now, unless that hides a lasting one."""
        return self.latest_lasting or self.latest

    def is_dark(self, now: float, dark_after_s: float) -> bool:
        return self.counts and now - (self.since or 0) >= dark_after_s

    def severity(self) -> tuple[bool, int, float]:
        """Greater is worse: what cannot pass by itself, then more failures, then the longer."""
        return self.latest_lasting is not None, self.failures, -(self.since or 0)

    def add_failure(self, failure: StreakFailure) -> None:
        if not clears(self.cleared_until, failure.at):
            insort(self.bursts, _Burst(failure.at, failure.at, 1))
            self.latest = _later(self.latest, failure)
            if failure.lasting:
                self.latest_lasting = _later(self.latest_lasting, failure)
            self._shorten()

    def add_success(self, began: float, ended: float) -> None:
        if ended > (self.last_success_at or 0):
            self.last_success_at = ended
        self.clear_until(began)

    def clear_until(self, moment: float) -> None:
        if moment > self.cleared_until:
            self.cleared_until = moment
            if self.bursts:
                self._drop_cleared()

    def remove_failure(self, failure: StreakFailure) -> None:
        """Take back one that was added. If it was the latest, what came before keeps its words."""
        for index, burst in reversed(list(enumerate(self.bursts))):
            if burst.first <= failure.at <= burst.last:
                rest = burst._replace(size=burst.size - 1)
                self.bursts[index : index + 1] = [rest] if rest.size else []
                break
        if self.latest_lasting == failure:
            self.latest_lasting = None
        if self.latest == failure and self.bursts:
            at = self.bursts[-1].last
            self.latest = StreakFailure(at, False, failure.code, failure.cause, failure.reason)
        self._drop_cleared()

    def merge(self, other: "Streak") -> None:
        """Add what was seen elsewhere, of the same key."""
        self._join(other)
        self.cleared_until = max(self.cleared_until, other.cleared_until)
        if self.bursts:
            self._drop_cleared()
            self._shorten()

    def after(self, moment: float) -> "Streak":
        rest = Streak.of_all(self)
        rest.clear_until(moment)
        return rest

    @classmethod
    def of_all(cls, *streaks: "Streak") -> Self:
        """Several seen as one. The successes of one clear nothing of another."""
        whole = cls()
        for streak in streaks:
            whole._join(streak)
        return whole

    def _join(self, other: "Streak") -> None:
        if other.bursts:
            self.bursts = sorted(self.bursts + other.bursts)
            self.latest = _later(self.latest, other.latest)
            self.latest_lasting = _later(self.latest_lasting, other.latest_lasting)
        if (other.last_success_at or 0) > (self.last_success_at or 0):
            self.last_success_at = other.last_success_at

    def _drop_cleared(self) -> None:
        until = self.cleared_until
        self.bursts = sorted(_rest(b, until) for b in self.bursts if not clears(until, b.last))
        if not self.bursts:
            self.latest = self.latest_lasting = None
        elif self.latest_lasting and clears(until, self.latest_lasting.at):
            self.latest_lasting = None

    def _shorten(self) -> None:
        bursts = self.bursts
        while len(bursts) > _MAX_BURSTS:
            # The last few stay apart, as they decide whether what a success leaves still counts.
            older = range(len(bursts) - FAILURES_TO_COUNT - 1)
            index = min(older, key=lambda i: bursts[i + 1].last - bursts[i].first)
            one, other = bursts[index : index + 2]
            joined = _Burst(other.last, min(one.first, other.first), one.size + other.size)
            bursts[index : index + 2] = [joined]


def _rest(burst: _Burst, cleared_until: float) -> _Burst:
    if not clears(cleared_until, burst.first):
        return burst
    share = (burst.last - cleared_until) / (burst.last - burst.first)
    return _Burst(burst.last, cleared_until, max(round(burst.size * share), 1))


def _later(one: StreakFailure | None, other: StreakFailure | None) -> StreakFailure | None:
    if one is None or other is None:
        return one or other
    return max(one, other, key=lambda call: (call.at, call.request_id or ""))


class Activity(Struct, omit_defaults=True):
    """How one account's or one connection's calls have gone.

    `on_key` has the failures of one upstream key, such as its cap, which only a success on that
    key clears. For an account that is its own key, and for a connection the shared one.
    `unanswered` has the calls that an account gave up on, by connection.
    """

    subject: Subject
    general: Streak = field(default_factory=Streak)
    on_key: Streak = field(default_factory=Streak)
    unanswered: dict[str, Streak] = {}
    total_successes: int = 0
    total_failures: int = 0
    # The latest failure that was reported while it was news, and not loaded from an old file.
    witnessed_at: float | None = None
    # The latest one that was not.
    history_until: float | None = None
    # The account whose calls close this one's alert, after an import has merged the two.
    merged_into: str | None = None

    @property
    def may_count(self) -> bool:
        if self.general.bursts or self.on_key.bursts:
            return bool(self.unanswered) or Streak.of_all(self.general, self.on_key).counts
        return bool(self.unanswered)

    def add_success(self, began: float, ended: float, *, on_key: bool) -> None:
        self.total_successes += 1
        self.general.add_success(began, ended)
        if on_key:
            self.on_key.add_success(began, ended)
        if self.unanswered:
            self._drop_answered()

    def add_failure(self, failure: StreakFailure, *, on_key: bool, witnessed: bool = True) -> None:
        self.total_failures += 1
        (self.on_key if on_key else self.general).add_failure(failure)
        if witnessed:
            self._witness(failure.at)
        else:
            self.history_until = max(self.history_until or 0, failure.at)

    def remove_failure(self, failure: StreakFailure, *, on_key: bool) -> None:
        self.total_failures -= 1
        (self.on_key if on_key else self.general).remove_failure(failure)

    def unbind_from_key(self) -> None:
        """From now on, any success clears what only one on the key would have."""
        self.general.merge(self.on_key)
        self.on_key = Streak()

    def add_unanswered(self, connection: str, failure: StreakFailure) -> None:
        self.unanswered.setdefault(connection, Streak()).add_failure(failure)
        self._witness(failure.at)
        self._drop_answered()

    def clear_until(self, moment: float) -> None:
        self.general.clear_until(moment)
        self.on_key.clear_until(moment)
        self._drop_answered()

    def merge(self, other: "Activity") -> None:
        self.general.merge(other.general)
        self.on_key.merge(other.on_key)
        for connection, streak in other.unanswered.items():
            self.unanswered.setdefault(connection, Streak()).merge(streak)
        self._drop_answered()
        self.total_successes += other.total_successes
        self.total_failures += other.total_failures
        if other.witnessed_at is not None:
            self._witness(other.witnessed_at)
        if other.history_until is not None:
            self.history_until = max(self.history_until or 0, other.history_until)

    def _witness(self, at: float) -> None:
        self.witnessed_at = max(self.witnessed_at or 0, at)

    def _drop_answered(self) -> None:
        for connection, streak in list(self.unanswered.items()):
            streak.clear_until(self.general.cleared_until)
            if not streak.bursts:
                del self.unanswered[connection]


class Activities(dict[Subject, Activity]):
    """What request records say of accounts and connections."""

    def __missing__(self, subject: Subject) -> Activity:
        activity = self[subject] = Activity(subject)
        return activity

    def add(self, record: RequestRecord, *, witnessed: bool = True) -> None:
        began, ended = record.time, record.time + record.duration_s
        served = is_success(record)
        # Another service's connections are not ours, even where their names are the same.
        called = record.connection if record.service is None else None
        hang = None
        if record.cancelled and not record.code and (record.unanswered_s or 0) >= UNANSWERED_S:
            reason = GatewayReason.NOT_ANSWERING.value
            code = Code.UPSTREAM_UNAVAILABLE.value
            hang = StreakFailure(ended, False, code, Cause.OUTAGE.value, reason, None, record.id)
        if record.account_id:
            subject: Subject = "account", record.account_id
            if served:
                self[subject].add_success(began, ended, on_key=record.own_key)
            elif record.code:
                failure, on_key = account_failure(record)
                self[subject].add_failure(failure, on_key=on_key, witnessed=witnessed)
            elif hang and called:
                self[subject].add_unanswered(called, hang)
        if called:
            connection = self["connection", called]
            if served:
                connection.add_success(began, ended, on_key=not record.own_key)
            elif hang and all(one.connection != called for one in record.connection_failures):
                connection.add_failure(hang, on_key=False)
        for tried in record.connection_failures if record.service is None else ():
            if not (served and tried.connection == called):
                failure, on_key = _connection_failure(record, tried)
                self["connection", tried.connection].add_failure(failure, on_key=on_key)


def is_success(record: RequestRecord) -> bool:
    """Whether it shows that calls are served. A list of models works even on a spent key."""
    return record.inference and not (record.code or record.cancelled)


def account_failure(record: RequestRecord) -> tuple[StreakFailure, bool]:
    """The record as a failure of its account, and whether it is about the account's own key."""
    reason = REASONS.get(record.reason or "")
    of_a_key = record.cause in _LASTING_CAUSES
    # A caller is told to retry a dead shared key when another connection will take over.
    stays = (reason.lasting if reason else of_a_key) and not record.should_retry
    failure = StreakFailure(
        record.time + record.duration_s,
        record.code in _LASTING_CODES or stays,
        record.code,
        record.cause,
        record.reason,
        record.transport_code,
        record.id,
    )
    return failure, record.own_key and (of_a_key or record.code == Code.ALLOWANCE_EXHAUSTED)


def _connection_failure(
    record: RequestRecord, tried: ConnectionFailure
) -> tuple[StreakFailure, bool]:
    reason = REASONS[tried.reason]
    cause = reason.cause or Cause.OUTAGE
    was_last = tried.connection == record.connection
    failure = StreakFailure(
        # One that was passed over failed at the start, however long the answer then took.
        record.time + record.duration_s if was_last else record.time,
        # One spent model, or one missing route, does not show that the connection serves nobody.
        reason.lasting and tried.model is None,
        cause=cause.value,
        reason=reason.value,
        transport_code=record.transport_code if was_last else None,
        request_id=record.id,
        one_model=tried.model is not None,
    )
    # What an own key meets counts against a connection only if every key shares it.
    return failure, cause is not Cause.OUTAGE and not record.own_key


def connection_streak(activity: Activity, dark_after_s: float) -> Streak:
    """A backup may go untried for days after a stray failure. That time is not part of a streak."""
    streak = Streak.of_all(activity.general, activity.on_key)
    strays, lasting = 0, streak.latest_lasting
    for index, burst in enumerate(streak.bursts[:-1]):
        strays += burst.size
        if counts(strays, lasting=lasting is not None and lasting.at <= burst.last):
            break
        resumed = streak.bursts[index + 1].first
        if resumed - burst.last > dark_after_s:
            # They still count, so that a connection that is seldom tried can go dark.
            streak.bursts[: index + 1] = [
                _Burst(resumed, resumed, one.size) for one in streak.bursts[: index + 1]
            ]
    return streak


def account_streak(
    activity: Activity, connections: dict[str, Streak], announced_since: float | None = None
) -> Streak:
    """Calls that it gave up on are failures only while their connection serves nobody.

    Once the account has been announced as dark, only its own success clears them.
    """
    streaks = _without_history(activity, announced_since)
    confirmed = False
    for name, hangs in activity.unanswered.items():
        connection = connections.get(name)
        if announced_since is not None:
            left = hangs.after(announced_since)
        elif connection and connection.counts:
            left = hangs.after(connection.since or 0)
        else:
            continue
        streaks.append(left)
        confirmed = confirmed or left.latest is not None
    whole = Streak.of_all(*streaks)
    if confirmed and not whole.counts:
        # One is enough, because the other callers have shown that the connection is to blame.
        whole.latest_lasting = Streak.of_all(*streaks[2:]).latest
    return whole


def _without_history(activity: Activity, announced_since: float | None) -> list[Streak]:
    """Nobody knows what came between an old file's last failure and a new one, so they are not
    one streak. One that was announced before the file ends was watched throughout, and stays whole.
    """
    streaks, until = [activity.general, activity.on_key], activity.history_until
    if until is None or (activity.witnessed_at or 0) <= until:
        return streaks
    if announced_since is not None and announced_since <= until:
        return streaks
    return [streak.after(math.nextafter(until, math.inf)) for streak in streaks]
