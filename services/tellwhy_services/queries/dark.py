"""Who is dark. The commands, the pages, the API, the metrics and the alerts all read it here."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from sqlalchemy import Connection, select

from tellwhy import Code
from tellwhy_services.queries import advice
from tellwhy_services.queries.views import DarkAccount, DarkPage, Moment
from tellwhy_services.settings import Settings
from tellwhy_services.store import Store
from tellwhy_services.store.activity import (
    read_activities,
    read_connections,
    read_failing_accounts,
)
from tellwhy_services.store.alerts import Alert, read_alerts
from tellwhy_services.store.database import is_among
from tellwhy_services.store.schema import accounts
from tellwhy_services.streaks import (
    Activity,
    Streak,
    Subject,
    account_streak,
    clears,
    connection_streak,
)


class SubjectStreak(NamedTuple):
    activity: Activity
    streak: Streak


def read_streaks(
    db: Connection,
    settings: Settings,
    alerts: Mapping[Subject, Alert],
    only: Collection[Subject] | None = None,
) -> dict[Subject, SubjectStreak]:
    """Each configured connection that was ever called, and each account that may be dark or has
    an alert, unless it was removed. With `only`, just those, whether or not they fail.
    """
    connections = connection_streaks(db, settings)
    by_name = {name: standing.streak for name, standing in connections.items()}
    found: dict[Subject, SubjectStreak] = {
        one.activity.subject: one for one in connections.values()
    }
    if only is None:
        activities = read_failing_accounts(db)
        activities.update(read_activities(db, alerts.keys() - activities.keys()))
    else:
        activities = read_activities(db, only)
        found = {subject: found[subject] for subject in only if subject in found}
    ids = [name for kind, name in activities if kind == "account"]
    gone = select(accounts.c.id).where(is_among(db, accounts.c.id, ids), accounts.c.name.is_(None))
    for account_id in sorted(set(ids) - set(db.scalars(gone))):
        subject: Subject = "account", account_id
        activity, alert = activities[subject], alerts.get(subject)
        streak = account_streak(activity, by_name, alert.since if alert else None)
        found[subject] = SubjectStreak(activity, streak)
    return found


def connection_streaks(db: Connection, settings: Settings) -> dict[str, SubjectStreak]:
    configured = {connection.name for connection in settings.connections}
    dark_after_s = settings.alerts.dark_after.total_seconds()
    return {
        name: SubjectStreak(activity, connection_streak(activity, dark_after_s))
        for (_, name), activity in read_connections(db).items()
        if name in configured
    }


def dark_accounts(
    settings: Settings,
    store: Store,
    now: float,
    *,
    for_s: float | None = None,
    offset: int = 0,
    limit: int | None = None,
) -> DarkPage:
    """The worst first. `for_s` takes the place of `alerts.dark_after`."""
    for_s = settings.alerts.dark_after.total_seconds() if for_s is None else for_s
    with store.read() as db:
        counting = [
            (name, streak)
            for (kind, name), (_, streak) in read_streaks(db, settings, read_alerts(db)).items()
            if kind == "account" and streak.counts
        ]
        counting.sort(key=lambda pair: pair[1].severity(), reverse=True)
        dark = [pair for pair in counting if pair[1].is_dark(now, for_s)]
        soon = [pair for pair in counting if not pair[1].is_dark(now, for_s)]
        return DarkPage(
            accounts=_shown(db, dark[offset:][:limit]),
            total=len(dark),
            offset=offset,
            not_yet=_shown(db, soon[:limit]),
            total_not_yet=len(soon),
        )


def served_again_at(db: Connection, account_id: str | None, failed_at: float) -> Moment | None:
    """The account's latest success, if one began after `failed_at` and no failure is left."""
    subject: Subject = "account", account_id or ""
    activity = read_activities(db, [subject])[subject]
    if activity.general.failures or activity.on_key.failures or activity.unanswered:
        return None
    served = activity.general
    return Moment.of(served.last_success_at) if clears(served.cleared_until, failed_at) else None


def _shown(db: Connection, streaks: list[tuple[str, Streak]]) -> list[DarkAccount]:
    wanted = is_among(db, accounts.c.id, [account_id for account_id, _ in streaks])
    names = dict(db.execute(select(accounts.c.id, accounts.c.name).where(wanted)).all())
    return [
        DarkAccount(
            account_id=account_id,
            account_name=names.get(account_id) or account_id,
            registered=account_id in names,
            since=Moment(streak.since or worst.at),
            failures=streak.failures,
            code=worst.code or Code.UPSTREAM_UNAVAILABLE.value,
            reason=worst.reason,
            summary=advice.summary(worst.code, worst.cause, worst.reason, worst.transport_code),
            request_id=worst.request_id or "",
            last_failure_at=Moment((streak.latest or worst).at),
            last_success_at=Moment.of(streak.last_success_at),
        )
        for account_id, streak in streaks
        if (worst := streak.worst)
    ]


def last_served_at(db: Connection, account_id: str) -> Moment | None:
    subject: Subject = "account", account_id
    return Moment.of(read_activities(db, [subject])[subject].general.last_success_at)
