"""What records say of each account and connection: its successes and failures, by work. No I/O."""

from collections.abc import Iterable, Iterator
from typing import Literal

from msgspec import Struct

from tellwhy import Cause, Code, Scope
from tellwhy._internal import Call, RequestRecord
from tellwhy_services.alerts.counts import HANG, connection_fault, is_hang
from tellwhy_services.alerts.streaks import Streak, StreakFailure

Subject = tuple[Literal["account", "connection"], str]

# A work's id is its operation or route, this separator, and the key that it used. A failure's id is
# a pattern, cleared by any success that it matches: the key is a prefix, and no name matches all.
_SEPARATOR = "\n"
ANY_WORK = _SEPARATOR
ON_OWN_KEY, ON_SHARED_KEY, _SIDE = (_SEPARATOR + key for key in ("own ", "shared ", "side"))

# The failures that the latest few successes cleared are kept, in case a late span corrects those.
_REVOCABLE = 3
_MAX_WORKS = 24
# Clocks differ a little. A time beyond this was stored by one that was wrong.
MAX_CLOCK_LEAD_S = 120
# A day and a bit, so that the failures of a daily job are one streak.
FORGET_AFTER_S = 26 * 3600


class Served(Struct, array_like=True, gc=False):
    """`began` has the starts of the latest successes, in order."""

    began: tuple[float, ...]
    ended: float
    count: int = 1


class Failing(Struct, omit_defaults=True):
    """One work's failures: those that may pass, those that cannot, and those from a file.

    The cause of those before `ended_at` is over. `side` is set if all were side calls, and `count`
    includes those that have been cleared.
    """

    passing: Streak = Streak()
    lasting: Streak = Streak()
    imported: Streak = Streak()
    ended_at: float = 0
    side: bool = False
    count: int = 0

    def clear_until(self, moment: float) -> None:
        self.passing, self.lasting = self.passing.after(moment), self.lasting.after(moment)
        self.imported = self.imported.after(moment)


class Alert(Struct, omit_defaults=True):
    """It was announced as dark, and not yet as recovered. `works` are those that were dark.

    `successes` and `failures` are the totals as they stood at `well_since`.
    """

    since: float
    works: list[str]
    fault: str | None = None
    incident_id: str | None = None
    well_since: float | None = None
    successes: int = 0
    failures: int = 0


class Activity(Struct, omit_defaults=True):
    """`mended_at` is when the operator last dealt with whatever was wrong.

    `merged_into` is the account whose calls close this one's alert, after an import joined the two.
    """

    subject: Subject
    served: dict[str, Served] = {}
    failing: dict[str, Failing] = {}
    mended_at: float = 0
    alert: Alert | None = None
    merged_into: str | None = None

    def successes_for(self, work: str) -> list[Served]:
        """Those that clear a failure of this work."""
        name, _, key = work.rpartition(_SEPARATOR)
        if name:
            return [served for id_, served in self.served.items() if id_.startswith(work)]
        return [
            served
            for id_, served in self.served.items()
            if _SEPARATOR + key in id_ and not id_.endswith(_SIDE)
        ]

    def cleared_until(self, work: str) -> float:
        began = max((one.began[-1] for one in self.successes_for(work)), default=0)
        if work in self.failing and self.failing[work].side and (at := self.last_success_at):
            # Side calls count only for an account that gets nothing else served.
            return max(at + FORGET_AFTER_S, began)
        return began

    def failures_of(self, works: list[str]) -> int:
        return sum(self.failing[work].count for work in works if work in self.failing)

    @property
    def last_success_at(self) -> float | None:
        return max((served.ended for served in self.successes_for(ANY_WORK)), default=None)

    def add_success(self, work: str, update: Served) -> None:
        if served := self.served.get(work):
            began = tuple(sorted(served.began + update.began)[-_REVOCABLE - 1 :])
            update = Served(began, max(served.ended, update.ended), served.count + update.count)
        self.served[work] = update

    def add_failures(self, work: str, update: Failing) -> None:
        failing = self.failing.get(work) or self.failing.setdefault(work, Failing(side=update.side))
        ended_at = max(failing.ended_at, self.mended_at)
        if max(update.passing.until, update.lasting.until) > ended_at:
            failing.clear_until(ended_at)
        failing.passing += update.passing
        failing.lasting += update.lasting
        failing.imported += update.imported
        failing.count += update.count
        failing.side = failing.side and update.side

    def merge(self, update: "Activity") -> None:
        for work, served in update.served.items():
            self.add_success(work, served)
        for work, failing in update.failing.items():
            self.add_failures(work, failing)
        if self.failing or len(self.served) > _MAX_WORKS:
            self._trim()

    def clamp_future_times(self, now: float) -> None:
        """After the clock ran ahead. A success dated tomorrow would clear today's failures."""
        limit, past = now + MAX_CLOCK_LEAD_S, now - MAX_CLOCK_LEAD_S
        if self.mended_at > limit:
            self.mended_at = past
        for work, served in self.served.items():
            if served.ended > limit:
                began = tuple(sorted(past if at > limit else at for at in served.began))
                self.served[work] = Served(began, past, served.count)
        for failing in self.failing.values():
            if max(failing.passing.until, failing.lasting.until, failing.ended_at) > limit:
                failing.passing = failing.passing.not_after(past)
                failing.lasting = failing.lasting.not_after(past)
                failing.ended_at = min(failing.ended_at, past)

    def _trim(self) -> None:
        is_full = len(self.served) > _MAX_WORKS
        for work, failing in list(self.failing.items()):
            began = sorted(at for served in self.successes_for(work) for at in served.began)
            if final := began if is_full else began[:-_REVOCABLE]:
                failing.clear_until(final[-1])
            if not (failing.passing or failing.lasting or failing.imported or self.alert):
                del self.failing[work]
        # Callers can invent routes, so evict the oldest, and side calls first.
        while len(self.served) > _MAX_WORKS:
            rank = {id_: (not id_.endswith(_SIDE), one.ended) for id_, one in self.served.items()}
            del self.served[min(rank, key=rank.__getitem__)]
        while len(self.failing) > _MAX_WORKS:
            rank = {
                id_: (not one.side, max(one.passing.until, one.lasting.until))
                for id_, one in self.failing.items()
            }
            del self.failing[min(rank, key=rank.__getitem__)]


# The account or connection, the work's id, and a success or a failure.
_Fact = tuple[Subject, str, Served | Failing]


class Activities(dict[Subject, Activity]):
    def __missing__(self, subject: Subject) -> Activity:
        activity = self[subject] = Activity(subject)
        return activity

    def add(self, record: RequestRecord) -> None:
        for subject, work, fact in _facts(record):
            if isinstance(fact, Served):
                self[subject].add_success(work, fact)
            else:
                self[subject].add_failures(work, fact)
        if record.connection and record.calls and (record.code or record.cancelled):
            # It has been called, even if it was not at fault.
            subject = "connection", record.connection
            self.setdefault(subject, Activity(subject))

    def take_back(self, record: RequestRecord) -> list[_Fact]:
        """Removes a record that was added, and gives the parts of it that were not found."""
        return self.remove(_facts(record))

    def remove(self, facts: Iterable[_Fact]) -> list[_Fact]:
        return [fact for fact in facts if not _remove(self[fact[0]], *fact[1:])]


def subjects_of(record: RequestRecord) -> set[Subject]:
    return {subject for subject, *_ in _facts(record)}


def _remove(activity: Activity, work: str, fact: Served | Failing) -> bool:
    if isinstance(fact, Served):
        served = activity.served.get(work)
        if served is None or fact.began[0] not in served.began:
            return False
        began = list(served.began)
        began.remove(fact.began[0])
        activity.served[work] = Served(tuple(began), max(began, default=0), served.count - 1)
        if not began:
            del activity.served[work]
        return True
    for part in ("passing", "lasting", "imported"):
        if (failure := getattr(fact, part)) and work in activity.failing:
            streak = getattr(activity.failing[work], part)
            if (rest := streak.without(failure.until)) is not streak:
                setattr(activity.failing[work], part, rest)
                activity.failing[work].count -= 1
                return True
    return False


def _facts(record: RequestRecord) -> Iterator[_Fact]:
    for call in record.calls:
        if call.connection and call.operation:
            subject: Subject = "connection", call.connection
            if call.outcome == "served":
                work = ON_OWN_KEY if call.own_key else ON_SHARED_KEY
                yield subject, work, Served((call.time,), call.time + call.duration_s)
            elif not record.imported and (failure := _of_connection(record, call)):
                yield subject, ANY_WORK, Failing(Streak.of(failure), count=1)
    if not record.account_id:
        return
    subject = "account", record.account_id
    key = f"{ON_OWN_KEY if record.own_key else ON_SHARED_KEY}{record.key_id or ''}."
    if failure := _of_account(record):
        work = record.operation or record.route or ("" if record.inference else "?")
        # A subscription is the account's, whichever key it came with.
        is_of_key = record.own_key or (
            record.scope == Scope.KEY
            and record.key_id
            and record.code != Code.SUBSCRIPTION_INACTIVE
        )
        part = "imported" if record.imported else "lasting" if failure.lasting else "passing"
        failing = Failing(side=not record.inference, count=1)
        setattr(failing, part, Streak.of(failure))
        yield subject, work + (key if failure.lasting and is_of_key else _SEPARATOR), failing
    elif not record.cancelled:
        served = Served((record.time,), record.time + record.duration_s)
        works = {record.operation or record.route or ""}
        if record.service is not None:
            # Such a service may fail on this route before it calls a model, or make several calls.
            works.add(record.route or record.operation or "")
            works.update(c.operation for c in record.calls if c.operation and c.outcome == "served")
        for work in works:
            yield subject, (work + key) if record.inference else (work or "?") + _SIDE, served


def _of_account(record: RequestRecord) -> StreakFailure | None:
    last = record.calls[-1] if record.calls else None
    if record.code:
        verdict = record.lasting, record.code, record.cause, record.reason, record.transport_code
        fault = record.fault
    elif record.cancelled and last and is_hang(last):
        verdict = False, Code.UPSTREAM_UNAVAILABLE.value, HANG.cause, HANG.reason, None
        fault = HANG.fault
    else:
        return None
    connection, model = (last.connection, last.model) if last else (record.connection, record.model)
    if not (connection_fault(last) if last else fault != "customer"):
        connection = model = None
    at = record.time + record.duration_s
    return StreakFailure(at, *verdict, record.id, fault, connection, model)


def _of_connection(record: RequestRecord, call: Call) -> StreakFailure | None:
    if (why := connection_fault(call)) is None or why.cause == Cause.REQUEST:
        return None
    at, words = call.time + call.duration_s, (why.cause, why.reason, why.transport_code)
    return StreakFailure(at, False, None, *words, record.id, why.fault, call.connection, call.model)


def is_for_key(work: str, key_id: str) -> bool:
    """False if the work went with another of the account's keys."""
    return work.partition(_SEPARATOR)[2].partition(" ")[2] in ("", ".", f"{key_id}.")


def without_key(work: str) -> str:
    return work.rpartition(_SEPARATOR)[0] + _SEPARATOR
