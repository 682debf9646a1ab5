"""Reads the tables `activity` and `alerts`, in which store format 0005 kept streaks and alerts.

A replica of that release goes on writing them while it is being replaced, so no migration can
convert them for good. The alert job moves their rows to `streaks`, which leaves such a replica
nothing to announce.
"""

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace
from sqlalchemy import Connection, select

from tellwhy._internal import Evidence, judge
from tellwhy_services.alerts.activity import (
    ANY_WORK,
    ON_OWN_KEY,
    ON_SHARED_KEY,
    Activities,
    Activity,
    Alert,
    Failing,
    Served,
    Subject,
)
from tellwhy_services.alerts.streaks import Burst, Streak, StreakFailure
from tellwhy_services.store.schema import activity, alerts

_ROWS = select(activity.c.kind, activity.c.state, alerts.c.since).outerjoin(
    alerts, (alerts.c.kind == activity.c.kind) & (alerts.c.subject == activity.c.subject)
)


class _Streak(Struct):
    cleared_until: float = 0
    last_success_at: float | None = None
    bursts: tuple[Burst, ...] = ()
    latest: StreakFailure | None = None
    latest_lasting: StreakFailure | None = None

    def converted(self) -> Streak:
        return Streak(self.bursts, _with_fault(self.latest), _with_fault(self.latest_lasting))


class _Activity(Struct):
    subject: Subject
    general: _Streak = field(default_factory=_Streak)
    on_key: _Streak = field(default_factory=_Streak)
    unanswered: dict[str, _Streak] = {}
    # The latest failure that was not loaded from a file.
    witnessed_at: float | None = None
    merged_into: str | None = None


def read_activities(db: Connection, kind: str | None = None) -> Activities:
    found = Activities()
    for row in db.execute(_ROWS):
        if kind in (None, row.kind):
            old = msgspec.json.decode(row.state, type=_Activity)
            found[old.subject] = _converted(old, row.since)
    return found


def delete_activities(db: Connection) -> None:
    db.execute(activity.delete())
    db.execute(alerts.delete())


def _converted(old: _Activity, announced_since: float | None) -> Activity:
    """It did not note the work, so any success clears these failures."""
    new, is_account = (
        Activity(old.subject, merged_into=old.merged_into),
        old.subject[0] == "account",
    )
    parts = [(old.general, ANY_WORK, ON_SHARED_KEY)]
    parts += [(one, ANY_WORK, ON_SHARED_KEY) for one in old.unanswered.values()]
    if is_account:
        parts.append((old.on_key, ON_OWN_KEY, ON_OWN_KEY))
    else:
        parts.append((replace(old.on_key, last_success_at=None), ANY_WORK, ON_SHARED_KEY))
    for part, work, key in parts:
        if part.last_success_at is not None:
            new.add_success(key, Served((part.cleared_until,), part.last_success_at))
        if streak := part.converted():
            if not is_account:
                failing = Failing(passing=streak)
            elif (old.witnessed_at or 0) < streak.since and announced_since is None:
                failing = Failing(imported=streak)
            else:
                failing = Failing(lasting=streak) if streak.latest_lasting else Failing(streak)
            new.add_failures(work, failing)
    if announced_since is not None:
        worst = sum((one.passing + one.lasting for one in new.failing.values()), Streak()).worst
        new.alert = Alert(announced_since, [*new.failing] or [ANY_WORK], worst.fault)
    return new


def _with_fault(failure: StreakFailure | None) -> StreakFailure | None:
    if failure is None:
        return None
    evidence = Evidence(
        "service",
        code=failure.code,
        cause=failure.cause,
        reason=failure.reason,
        transport_code=failure.transport_code,
    )
    return replace(failure, fault=judge(evidence).fault)
