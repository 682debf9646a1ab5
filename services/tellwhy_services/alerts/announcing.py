"""When a dark account's or connection's alert opens and closes. No I/O."""

from collections import Counter
from collections.abc import Container, Iterable
from datetime import UTC, datetime

from tellwhy import Cause, Code, Event
from tellwhy_services.alerts.activity import ANY_WORK, Activity, Alert
from tellwhy_services.alerts.dark import (
    Spell,
    connection_spell,
    dark_streak,
    incident_behind,
    joined,
)
from tellwhy_services.alerts.events import (
    AccountDark,
    AccountRecovered,
    ConnectionDark,
    ConnectionRecovered,
)
from tellwhy_services.alerts.incident import Incident
from tellwhy_services.settings.inspector import AlertsSection

# A busy account always has a few failures. With this many successes for each, it is well.
_SUCCESSES_PER_FAILURE = 10

# When this many accounts fail on one connection, their alerts wait for the incident that is likely
# to explain them, until they have failed for this long.
_ACCOUNTS_TO_WAIT, _WAIT_FOR_INCIDENT_S = 3, 180

# An event, and the request that explains it.
Announcement = tuple[Event, str | None]


def suspect_connections(accounts: Iterable[list[Spell]], now: float) -> set[str]:
    """Those on which several accounts have lately failed, given each account's spells."""
    since = now - _WAIT_FOR_INCIDENT_S
    failing = Counter(
        name
        for spells in accounts
        for name in {one.streak.worst.connection for one in spells if one.streak.until > since}
    )
    return {name for name, count in failing.items() if name and count >= _ACCOUNTS_TO_WAIT}


def announce_account(
    holder: Activity,
    activity: Activity,
    spells: list[Spell],
    incidents: list[Incident],
    suspects: Container[str | None],
    limits: AlertsSection,
    now: float,
) -> Announcement | None:
    """Changes the alert of `holder`, which is `activity` unless it was merged into that one."""
    alert, dark_after_s = holder.alert, limits.dark_after.total_seconds()
    live = [one for one in spells if not one.imported]
    dark = [one for one in live if one.is_dark(now, dark_after_s)]
    if dark and alert:
        alert.works, alert.well_since = sorted({*alert.works, *(one.work for one in dark)}), None
    elif dark and holder is activity:
        streak = dark_streak(live, now, dark_after_s)
        worst, incident = streak.worst, incident_behind(streak.worst, incidents)
        if not incident and worst.connection in suspects:
            if now - streak.since < _WAIT_FOR_INCIDENT_S:
                return None
        incident_id = incident.id if incident else None
        holder.alert = Alert(
            streak.since, sorted({one.work for one in dark}), worst.fault, incident_id
        )
        code, since = worst.code or Code.UPSTREAM_UNAVAILABLE.value, _date(streak.since)
        event = AccountDark(code, streak.failures, since, incident_id, worst.reason, worst.fault)
        return event, worst.request_id
    elif alert and _is_recovered(alert, activity, spells, limits, now):
        holder.alert = None
        served = not any(one.ended_at and one.work in alert.works for one in spells)
        return AccountRecovered(
            _dark_for_s(alert, now), served, alert.incident_id, alert.fault
        ), None
    return None


def announce_connection(
    activity: Activity, incident: Incident | None, limits: AlertsSection, now: float
) -> Announcement | None:
    """`incident` is its open one of errors."""
    alert, name, spell = activity.alert, activity.subject[1], connection_spell(activity, incident)
    if incident and spell.is_dark(now, limits.dark_after.total_seconds()):
        if alert:
            alert.well_since = None
            return None
        streak, worst = spell.streak, spell.streak.worst
        activity.alert = Alert(streak.since, [ANY_WORK], worst.fault, incident.id)
        cause, since = worst.cause or Cause.OUTAGE.value, _date(streak.since)
        return ConnectionDark(name, cause, since, incident.id, worst.fault), worst.request_id
    if alert is None:
        return None
    is_over = incident is None and alert.incident_id is not None
    if is_over or _is_recovered(alert, activity, [spell], limits, now):
        activity.alert = None
        return ConnectionRecovered(
            name, _dark_for_s(alert, now), alert.incident_id, alert.fault
        ), None
    return None


def _is_recovered(
    alert: Alert, activity: Activity, spells: list[Spell], limits: AlertsSection, now: float
) -> bool:
    """For one that is no longer dark. Notes in `alert` since when it has been well.

    One success between failures is no recovery: the wait begins again after a relapse.
    """
    left = joined(one for one in spells if one.work in alert.works and one.ended_at is None)
    if left and (left.latest_lasting or left.since <= alert.since):
        alert.well_since = None
        return False
    served = {id(one): one.count for work in alert.works for one in activity.successes_for(work)}
    successes = sum(served.values())
    failures = max(activity.failures_of(alert.works) - alert.failures, left.failures)
    has_relapsed = failures > 0 and successes - alert.successes < failures * _SUCCESSES_PER_FAILURE
    if alert.well_since is None or alert.well_since > now or (has_relapsed and not left):
        alert.well_since, alert.successes = now, successes
        alert.failures = activity.failures_of(alert.works) - left.failures
        return False
    return not has_relapsed and now - alert.well_since >= limits.recovered_after.total_seconds()


def _dark_for_s(alert: Alert, now: float) -> float:
    return round(max((alert.well_since or now) - alert.since, 0), 3)


def _date(timestamp: float) -> datetime:
    return datetime.fromtimestamp(timestamp, UTC)
