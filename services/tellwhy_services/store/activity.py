"""Each account's and connection's stored `Activity`. Writers hold the aggregates lock."""

import time
from collections.abc import Collection, Iterable, Mapping

import msgspec
from sqlalchemy import Connection, func, select

from tellwhy_services.alerts.activity import Activities, Activity, Subject
from tellwhy_services.alerts.dark import needs_watching
from tellwhy_services.store import format_0005
from tellwhy_services.store.database import Lookup, lock_aggregates
from tellwhy_services.store.schema import accounts, acknowledgements, streaks
from tellwhy_services.store.writes import replace_rows

# Joined into one row, because the driver releases the GIL for each row.
_STATES = select(func.aggregate_strings(streaks.c.state, ","))
_CONNECTIONS = _STATES.where(streaks.c.kind == "connection")
_WATCHED = _STATES.where(streaks.c.watched, streaks.c.kind == "account")
_removed_among = Lookup(select(accounts.c.id).filter_by(name=None), accounts.c.id)
# The kind comes first in the primary key.
_states_named = Lookup(
    _STATES.where(streaks.c.kind.in_(["account", "connection"])), streaks.c.subject
)
_decode = msgspec.json.Decoder(list[Activity]).decode


def read_activities(db: Connection, subjects: Collection[Subject]) -> Activities:
    old = format_0005.read_activities(db)
    return _with_old(read_for_update(db, subjects), (old[one] for one in old.keys() & subjects))


def read_connections(db: Connection) -> Activities:
    old = format_0005.read_activities(db, "connection")
    return _with_old(_decoded(db.scalar(_CONNECTIONS)), old.values())


def read_watched_accounts(db: Connection) -> Activities:
    """Every account that is dark or has an alert is among these."""
    watched, old = _decoded(db.scalar(_WATCHED)), format_0005.read_activities(db, "account")
    watched.update(read_for_update(db, old.keys() - watched.keys()))
    _with_old(watched, old.values())
    # Requests that were under way when an account was removed can still end after it.
    if ids := [name for (_, name), one in watched.items() if not one.merged_into]:
        for (account_id,) in _removed_among(db, ids):
            del watched["account", account_id]
    # So can those of a merged account, which is kept only for its open alert.
    for activity in watched.values():
        if activity.merged_into:
            activity.failing.clear()
    return watched


def read_for_update(db: Connection, subjects: Collection[Subject]) -> Activities:
    if not (wanted := set(subjects)):
        return Activities()
    stored = _decoded(_states_named(db, {name for _, name in wanted}).scalar())
    return Activities((subject, one) for subject, one in stored.items() if subject in wanted)


def write_activities(db: Connection, activities: Iterable[Activity]) -> None:
    now = time.time()
    rows = [
        {
            "kind": one.subject[0],
            "subject": one.subject[1],
            "watched": needs_watching(one),
            "updated_at": now,
            "state": msgspec.json.encode(one).decode(),
        }
        for one in activities
    ]
    replace_rows(db, streaks, rows)


def adopt_old_activities(db: Connection) -> None:
    """Moves in what release 0.1 stored, or what one of its replicas has written since."""
    if old := format_0005.read_activities(db):
        write_activities(db, _with_old(read_for_update(db, old), old.values()).values())
        format_0005.delete_activities(db)


def end_spells_of(db: Connection, account_ids: Iterable[str]) -> None:
    """The operator has mended or cancelled these accounts, so their failures so far are over."""
    mark_mended(db, *(("account", account_id) for account_id in account_ids))


def mark_mended(db: Connection, *subjects: Subject) -> None:
    lock_aggregates(db)
    adopt_old_activities(db)
    activities = read_for_update(db, subjects).values()
    for activity in activities:
        activity.mended_at = time.time()
    write_activities(db, activities)


def forget_account(db: Connection, account_id: str) -> None:
    lock_aggregates(db)
    adopt_old_activities(db)
    for table in (streaks, acknowledgements):
        db.execute(table.delete().filter_by(kind="account", subject=account_id))


def merge_accounts(db: Connection, new_ids: Mapping[str, str]) -> None:
    """Each streak goes to its new id. An open alert stays, because receivers know the old id."""
    lock_aggregates(db)
    adopt_old_activities(db)
    olds = read_for_update(db, {("account", old) for old in new_ids})
    changed = read_for_update(db, {("account", new_ids[old]) for _, old in olds})
    for (kind, old), one in olds.items():
        changed[kind, new_ids[old]].merge(one)
        changed[kind, old] = Activity((kind, old), alert=one.alert, merged_into=new_ids[old])
    write_activities(db, changed.values())


def _decoded(states: str | None) -> Activities:
    return Activities((one.subject, one) for one in _decode(f"[{states or ''}]"))


def _with_old(activities: Activities, olds: Iterable[Activity]) -> Activities:
    for old in olds:
        activity = activities[old.subject]
        activity.merge(old)
        activity.alert = activity.alert or old.alert
        activity.merged_into = activity.merged_into or old.merged_into
    return activities
