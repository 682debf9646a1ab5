"""When an alert opens and closes. No I/O, and the time is passed in."""

from datetime import UTC, datetime
from typing import NamedTuple

from tellwhy import Cause, Code, Event
from tellwhy._internal import AccountDark, AccountRecovered, ConnectionDark, ConnectionRecovered
from tellwhy_services.settings.inspector import AlertsSection
from tellwhy_services.store.alerts import Alert
from tellwhy_services.streaks import Activity, Streak

# A busy account always has a few failures. With this many successes for each, it is well.
_SUCCESSES_PER_FAILURE = 10


class Transition(NamedTuple):
    """The alert as it should now be, or None for none, and the event that says so."""

    alert: Alert | None
    event: Event | None = None


def advance(
    alert: Alert | None, activity: Activity, streak: Streak, limits: AlertsSection, now: float
) -> Transition:
    is_dark = streak.is_dark(now, limits.dark_after.total_seconds())
    if alert is None:
        since, witnessed_at = streak.since, activity.witnessed_at
        if not is_dark or since is None or witnessed_at is None or witnessed_at < since:
            return Transition(None)
        return Transition(Alert(since, now), _dark(activity, streak, since))
    if streak.latest_lasting or (streak.since is not None and streak.since <= alert.since):
        return Transition(Alert(alert.since, alert.fired_at))
    starting = alert._replace(
        recovering_since=now,
        successes_before=activity.total_successes,
        failures_before=activity.total_failures - streak.failures,
    )
    if alert.recovering_since is None:
        return Transition(starting)
    successes = activity.total_successes - (alert.successes_before or 0)
    failures = max(activity.total_failures - (alert.failures_before or 0), streak.failures)
    if successes < failures * _SUCCESSES_PER_FAILURE:
        # It has relapsed. The wait begins again once a success has cleared that.
        return Transition(alert if streak.failures else starting)
    if is_dark:
        return Transition(Alert(alert.since, alert.fired_at))
    if now - alert.recovering_since < limits.recovered_after.total_seconds():
        return Transition(alert)
    return Transition(None, _recovered(activity, round(alert.recovering_since - alert.since, 3)))


def _dark(activity: Activity, streak: Streak, since: float) -> Event:
    kind, name = activity.subject
    worst, began = streak.worst, datetime.fromtimestamp(since, UTC)
    if kind == "account":
        code = (worst and worst.code) or Code.UPSTREAM_UNAVAILABLE.value
        return AccountDark(code=code, failures=streak.failures, since=began)
    cause = (worst and worst.cause) or Cause.OUTAGE.value
    return ConnectionDark(connection=name, cause=cause, since=began)


def _recovered(activity: Activity, dark_for_s: float) -> Event:
    kind, name = activity.subject
    if kind == "account":
        return AccountRecovered(dark_for_s=dark_for_s)
    return ConnectionRecovered(connection=name, dark_for_s=dark_for_s)
