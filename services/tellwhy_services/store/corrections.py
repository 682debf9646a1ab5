"""Takes a revised or withdrawn record out of its account's streak."""

from collections.abc import Container
from functools import partial

from msgspec.structs import replace
from sqlalchemy import Connection

from tellwhy._internal import RequestRecord
from tellwhy_services.store.activity import change_activity
from tellwhy_services.store.records import RECORD_ROWS, record_of
from tellwhy_services.store.schema import requests
from tellwhy_services.streaks import Activities, Activity, Subject, account_failure, is_success

_MAX_REPLAYED = 5000


def take_back(
    db: Connection, old: RequestRecord, new: RequestRecord | None, uncounted: Container[str]
) -> None:
    if old.account_id:
        change = partial(_take_back, db, old, new or replace(old, account_id=None), uncounted)
        change_activity(db, ("account", old.account_id), change)


def _take_back(
    db: Connection,
    old: RequestRecord,
    new: RequestRecord,
    uncounted: Container[str],
    activity: Activity,
) -> None:
    """The `uncounted` ids have their rows already, and are yet to be added to the streaks."""
    if old.code:
        failure, on_key = account_failure(old)
        streak = activity.on_key if on_key else activity.general
        was_worst = streak.latest_lasting == failure
        activity.remove_failure(failure, on_key=on_key)
        stays = new.code and new.account_id == old.account_id and account_failure(new)[0].lasting
        if was_worst and streak.bursts and not stays:
            # An earlier failure may be as lasting, and the streak kept only the latest.
            replayed = _replay(db, activity.subject, uncounted)
            streak.latest_lasting = (replayed.on_key if on_key else replayed.general).latest_lasting
    elif is_success(old) and old.time >= activity.general.cleared_until:
        if is_success(new) and (new.account_id, new.own_key) == (old.account_id, old.own_key):
            return
        # What this success cleared is gone from the streak, and only the rows can bring it back.
        replayed = _replay(db, activity.subject, uncounted)
        activity.general = replayed.general
        if old.own_key:
            activity.on_key = replayed.on_key


def _replay(db: Connection, subject: Subject, without: Container[str]) -> Activity:
    stored = RECORD_ROWS.filter_by(account_id=subject[1])
    replayed = Activities()
    for row in db.execute(stored.order_by(requests.c.time.desc()).limit(_MAX_REPLAYED)):
        if row.id not in without:
            replayed.add(record_of(row))
    return replayed[subject]
