"""Each account's and connection's stored `Activity`, from which its streak is read."""

import time
from collections.abc import Callable, Collection, Iterable, Mapping

import msgspec
from sqlalchemy import Connection, func, select

from tellwhy_services.store.database import Lookup, take_turn
from tellwhy_services.store.schema import activity, alerts
from tellwhy_services.store.writes import replace_rows
from tellwhy_services.streaks import Activities, Activity, Subject

# As one row, because the driver gives up the GIL for each.
_STATES = select(func.aggregate_strings(activity.c.state, ","))
_CONNECTIONS = _STATES.where(activity.c.kind == "connection")
_FAILING_ACCOUNTS = _STATES.where(activity.c.may_count, activity.c.kind == "account")
# The kind comes first in the index.
_states_named = Lookup(
    _STATES.where(activity.c.kind.in_(["account", "connection"])), activity.c.subject
)
_decode = msgspec.json.Decoder(list[Activity]).decode


def read_activities(db: Connection, subjects: Collection[Subject]) -> Activities:
    wanted = set(subjects)
    if not wanted:
        return Activities()
    stored = _decoded(_states_named(db, {name for _, name in wanted}).scalar())
    return Activities((subject, one) for subject, one in stored.items() if subject in wanted)


def read_connections(db: Connection) -> Activities:
    return _decoded(db.scalar(_CONNECTIONS))


def read_failing_accounts(db: Connection) -> Activities:
    """Every account whose streak counts is among these."""
    return _decoded(db.scalar(_FAILING_ACCOUNTS))


def merge_activities(db: Connection, news: Activities) -> None:
    if news:
        take_turn(db)
        stored = read_activities(db, news)
        for subject, new in news.items():
            stored[subject].merge(new)
        _write(db, stored.values())


def change_activity(db: Connection, subject: Subject, change: Callable[[Activity], object]) -> None:
    """Does nothing to one that has had no call."""
    take_turn(db)
    if stored := read_activities(db, [subject]).get(subject):
        change(stored)
        _write(db, [stored])


def forget_account(db: Connection, account_id: str) -> None:
    take_turn(db)
    for table in (activity, alerts):
        db.execute(table.delete().filter_by(kind="account", subject=account_id))


def merge_accounts(db: Connection, new_ids: Mapping[str, str]) -> None:
    """Each streak goes to its new id. An open alert stays, because receivers know the old id."""
    take_turn(db)
    olds = read_activities(db, [("account", old) for old in new_ids])
    moved = Activities()
    for (kind, old), one in olds.items():
        moved[kind, new_ids[old]].merge(one)
    _write(db, (Activity(subject, merged_into=new_ids[subject[1]]) for subject in olds))
    merge_activities(db, moved)


def forget_own_key(db: Connection, account_id: str) -> None:
    """The account no longer has its own upstream key, so no success could ever clear its cap."""
    change_activity(db, ("account", account_id), Activity.unbind_from_key)


def _decoded(states: str | None) -> Activities:
    return Activities((one.subject, one) for one in _decode(f"[{states or ''}]"))


def _write(db: Connection, activities: Iterable[Activity]) -> None:
    now = time.time()
    rows = [
        {
            "kind": one.subject[0],
            "subject": one.subject[1],
            "may_count": one.may_count,
            "updated_at": now,
            "state": msgspec.json.encode(one).decode(),
        }
        for one in activities
    ]
    replace_rows(db, activity, rows)


end_spell = forget_own_key
