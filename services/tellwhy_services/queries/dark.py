"""Who is dark. The commands, the pages, the API and the metrics all read it here."""

import math
from typing import NamedTuple

from sqlalchemy import Connection, select

from tellwhy import Code
from tellwhy_services.alerts.activity import ANY_WORK, FORGET_AFTER_S, Activity, Subject
from tellwhy_services.alerts.dark import Spell, dark_streak, incident_behind, joined, spells
from tellwhy_services.alerts.incident import Incident
from tellwhy_services.alerts.streaks import Streak
from tellwhy_services.errors import NotFound
from tellwhy_services.queries import advice
from tellwhy_services.queries.notes import acknowledgements, save_note
from tellwhy_services.queries.views import Acknowledgement, DarkAccount, DarkPage, Moment
from tellwhy_services.settings import Settings
from tellwhy_services.store import Store
from tellwhy_services.store.activity import read_activities, read_connections, read_watched_accounts
from tellwhy_services.store.database import is_among
from tellwhy_services.store.incidents import read_incidents
from tellwhy_services.store.schema import accounts


class _Listed(NamedTuple):
    activity: Activity
    streak: Streak
    ended_at: float | None = None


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
    dark_after_s = settings.alerts.dark_after.total_seconds()
    for_s = dark_after_s if for_s is None else for_s
    dark, soon, ended = [], [], []
    with store.read() as db:
        connections, incidents = read_connections(db), read_incidents(db, only_open=True)
        for activity in read_watched_accounts(db).values():
            activity.clamp_future_times(now)
            every = spells(activity, connections, dark_after_s)
            found = [one for one in every if one.streak.counts]
            if streak := dark_streak(every, now, for_s):
                dark.append(_Listed(activity, streak))
            elif streak := joined(one for one in found if _may_go_dark(one, now, for_s)):
                soon.append(_Listed(activity, streak))
            elif over := [one for one in found if now - (one.ended_at or 0) < FORGET_AFTER_S]:
                ended.append(_Listed(activity, joined(over), over[0].ended_at))
        for listed in (dark, soon, ended):
            listed.sort(key=_severity)
        return DarkPage(
            accounts=_shown(db, dark[offset:][:limit], incidents),
            total=len(dark),
            offset=offset,
            not_yet=_shown(db, soon[:limit], incidents),
            total_not_yet=len(soon),
            ended=_shown(db, ended[:limit], incidents),
            total_ended=len(ended),
        )


def _may_go_dark(spell: Spell, now: float, for_s: float) -> bool:
    is_current = spell.streak.latest_lasting is not None or now - spell.streak.until < for_s
    return spell.ended_at is None and is_current


def _severity(one: _Listed) -> tuple[bool, int, float, Subject]:
    """Sorts lasting failures first, then by the number of failures, then oldest first."""
    streak = one.streak
    return streak.latest_lasting is None, -streak.failures, streak.since, one.activity.subject


def acknowledge_account(
    settings: Settings, store: Store, who: str, note: str, now: float
) -> DarkAccount:
    """`who` is an id or a name. The note is shown until the account's present spell ends."""
    page = dark_accounts(settings, store, now, for_s=0)
    named = [one for one in page.accounts if who in (one.account_id, one.account_name)]
    if not (account := min(named, key=lambda one: one.account_id != who, default=None)):
        raise NotFound(f'No failing account has the id or name "{who}". `tellwhy dark` lists them.')
    account.acknowledged = save_note(store, "account", account.account_id, note, now)
    return account


def last_served_at(db: Connection, account_id: str) -> Moment | None:
    subject: Subject = "account", account_id
    return Moment.of(read_activities(db, [subject])[subject].last_success_at)


def served_again_at(db: Connection, account_id: str | None, failed_at: float) -> Moment | None:
    """The account's latest success, if one began after `failed_at` and nothing has failed since."""
    subject: Subject = "account", account_id or ""
    return served_since(read_activities(db, [subject])[subject], failed_at, math.inf)


def served_since(activity: Activity, start: float, end: float) -> Moment | None:
    """Its latest success, if one began after `start`, and no failure from then to `end` is left."""
    for work, failing in activity.failing.items():
        streak = failing.passing + failing.lasting + failing.imported
        left = streak.after(max(activity.cleared_until(work), start))
        if left and left.since <= end and not failing.side:
            return None
    return Moment.of(activity.last_success_at) if activity.cleared_until(ANY_WORK) > start else None


def account_names(db: Connection, ids: list[str]) -> dict[str, str | None]:
    """Of those that are ours. A removed one's is None."""
    named = select(accounts.c.id, accounts.c.name).where(is_among(db, accounts.c.id, ids))
    return dict(db.execute(named).all())


def _shown(db: Connection, listed: list[_Listed], incidents: list[Incident]) -> list[DarkAccount]:
    if not (ids := [one.activity.subject[1] for one in listed]):
        return []
    names, notes = account_names(db, ids), acknowledgements(db, "account", ids)
    return [
        _view(account_id, one, names, notes.get(account_id), incidents)
        for account_id, one in zip(ids, listed, strict=True)
    ]


def _view(
    account_id: str,
    listed: _Listed,
    names: dict[str, str | None],
    note: Acknowledgement | None,
    incidents: list[Incident],
) -> DarkAccount:
    activity, streak, ended_at = listed
    worst = streak.worst
    incident = incident_behind(worst, incidents)
    return DarkAccount(
        account_id=account_id,
        account_name=names.get(account_id) or account_id,
        registered=account_id in names,
        since=Moment(streak.since),
        failures=streak.failures,
        code=worst.code or Code.UPSTREAM_UNAVAILABLE.value,
        reason=worst.reason,
        summary=advice.summary(worst.code, worst.cause, worst.reason, worst.transport_code),
        request_id=worst.request_id or "",
        last_failure_at=Moment(streak.until),
        last_success_at=Moment.of(activity.last_success_at),
        fault=worst.fault,
        incident_id=incident.id if incident else None,
        acknowledged=note if note and note.time >= streak.since else None,
        ended_at=Moment.of(ended_at),
    )
