"""Who is dark: the one rule for every surface. No I/O."""

from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import NamedTuple

from tellwhy import Code, Reason
from tellwhy_services.alerts.activity import (
    ANY_WORK,
    FORGET_AFTER_S,
    ON_OWN_KEY,
    ON_SHARED_KEY,
    Activity,
    Failing,
    Subject,
    without_key,
)
from tellwhy_services.alerts.incident import Incident
from tellwhy_services.alerts.streaks import FAILURES_TO_COUNT, Streak, StreakFailure

# A pause this many times as long as the rest of a streak splits it.
_PAUSE_RATIO = 4


class Spell(NamedTuple):
    """The uncleared failures of one work. With `ended_at`, their cause is over.

    `disproved` marks lasting failures after which the same connection, or the account's other key,
    was served. They are then treated as passing ones.
    """

    work: str
    streak: Streak
    imported: bool = False
    ended_at: float | None = None
    disproved: bool = False

    def is_dark(self, now: float, dark_after_s: float) -> bool:
        """A caller may stop trying after a lasting failure, so only the others must go on."""
        until = now if self.streak.latest_lasting else self.streak.until
        has_lasted = until - self.streak.since >= dark_after_s
        return self.ended_at is None and self.streak.counts and has_lasted


def spells(
    activity: Activity, connections: Mapping[Subject, Activity], dark_after_s: float
) -> list[Spell]:
    found = []
    has_live = any(failing.passing or failing.lasting for failing in activity.failing.values())
    for work, failing in activity.failing.items():
        cleared_until = activity.cleared_until(work)
        lasting, passing = (
            failing.lasting.after(cleared_until),
            failing.passing.after(cleared_until),
        )
        if disproved := bool(lasting) and _is_disproved(activity, work, lasting.worst, connections):
            lasting = Streak(lasting.bursts, lasting.latest)
        # Nobody knows what came between a file's last failure and a live one.
        imported = Streak() if has_live else failing.imported.after(cleared_until)
        ended_at = max(failing.ended_at, activity.mended_at)
        for streak in filter(None, (lasting, passing, imported)):
            rest = streak.after(ended_at)
            current = _without_strays(rest or streak, dark_after_s)
            flags = streak is imported, None if rest else ended_at, disproved and streak is lasting
            found.append(Spell(work, current, *flags))
    return found


def _is_disproved(
    activity: Activity, work: str, failure: StreakFailure, connections: Mapping[Subject, Activity]
) -> bool:
    """Whether a later success shows that a lasting failure no longer keeps the account out."""
    if failure.code == Code.KEY_INVALID and ON_OWN_KEY not in work:
        # The account has moved to another key, as after a rotation.
        return activity.cleared_until(without_key(work)) > failure.at
    connection = connections.get(("connection", failure.connection or ""))
    if connection is None or ON_OWN_KEY in work:
        return False
    return connection.cleared_until(ON_SHARED_KEY) > failure.at


def _without_strays(streak: Streak, dark_after_s: float) -> Streak:
    """Drops the failures before a long pause, unless they were dark by themselves."""
    while len(streak.bursts) > 1 and not streak.latest_lasting:
        before, after = max(pairwise(streak.bursts), key=lambda two: two[1].first - two[0].last)
        pause, rest = after.first - before.last, streak.after(after.first)
        counted = streak.failures - rest.failures >= FAILURES_TO_COUNT
        is_long = pause > FORGET_AFTER_S or (
            pause > dark_after_s * (_PAUSE_RATIO if counted else 1)
            and pause > _PAUSE_RATIO * (streak.until - streak.since - pause)
        )
        if not is_long or (counted and before.last - streak.since >= dark_after_s):
            break
        streak = rest
    return streak


def joined(some: Iterable[Spell]) -> Streak:
    return sum((spell.streak for spell in some), Streak())


def dark_streak(found: list[Spell], now: float, dark_after_s: float) -> Streak:
    """The dark spells' failures, and all others of the same work since. Empty if none is dark."""
    dark = [one for one in found if one.is_dark(now, dark_after_s)]
    streak, works = joined(dark), {without_key(one.work) for one in dark}
    for one in found:
        if one not in dark and one.ended_at is None and without_key(one.work) in works:
            streak += one.streak.after(streak.since)
    return streak


def incident_behind(failure: StreakFailure, incidents: Iterable[Incident]) -> Incident | None:
    """The incident that an account's failure is part of.

    One that has widened, or in which nothing was served, also covers the models with too few calls
    to have joined it.
    """
    is_gone = failure.reason == Reason.UNKNOWN_MODEL
    for incident in incidents:
        # A dead key during a provider's outage is a trouble of its own, and outlasts it.
        if failure.lasting and failure.fault not in incident.faults:
            continue
        if failure.connection == incident.connection and is_gone == (incident.kind == "model_gone"):
            was_total = any(change == "dark" for _, change in incident.timeline)
            covers_all = not is_gone and (was_total or incident.model is None)
            if covers_all or incident.reaches(failure.connection, failure.model):
                return incident
    return None


def end_spells(
    activity: Activity,
    found: list[Spell],
    resolved: list[Incident],
    now: float,
    dark_after_s: float,
) -> bool:
    """Ends those whose cause is over, and says whether any was. It also forgets old strays."""
    dark = {spell.work for spell in found if spell.is_dark(now, dark_after_s)}
    any_ended = False
    for spell in (one for one in found if one.ended_at is None):
        failing, streak = activity.failing[spell.work], spell.streak
        has_stopped = spell.disproved and now - streak.until >= dark_after_s
        has_moved_on = (activity.last_success_at or 0) - streak.until > FORGET_AFTER_S
        if has_stopped and streak.worst.code == Code.KEY_INVALID:
            # Its other key is served, so it has called since.
            failing.lasting, any_ended = Streak(), True
        elif has_stopped or has_moved_on or incident_behind(streak.worst, resolved):
            failing.ended_at, any_ended = now, True
    for work, failing in list(activity.failing.items()):
        is_old = now - _last_change(failing, activity) > FORGET_AFTER_S
        if is_old and work not in dark and not activity.alert:
            del activity.failing[work]
    return any_ended


def _last_change(failing: Failing, activity: Activity) -> float:
    streaks = failing.passing, failing.lasting, failing.imported
    return max(failing.ended_at, activity.mended_at, *(streak.until for streak in streaks))


def needs_watching(activity: Activity) -> bool:
    """False only if it is not dark, and cannot become so without another failure."""
    if activity.alert:
        return True
    return any(
        (failing.passing + failing.lasting + failing.imported)
        .after(activity.cleared_until(work))
        .counts
        for work, failing in activity.failing.items()
    )


def connection_spell(activity: Activity, incident: Incident | None) -> Spell:
    """Its failures since it last served a call, and within its incident, if it has one."""
    cleared_until = max(activity.cleared_until(ANY_WORK), activity.mended_at)
    streak = activity.failing.get(ANY_WORK, Failing()).passing.after(cleared_until)
    return Spell(ANY_WORK, streak.after(incident.started_at) if incident else streak)
