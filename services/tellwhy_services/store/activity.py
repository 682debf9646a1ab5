"""Each account's and connection's stored `Activity`, from which its streak is read."""

import time
from collections.abc import Callable, Collection, Iterable

import msgspec
from sqlalchemy import ColumnElement, Connection, func, select

from tellwhy_services.store.database import is_among, take_turn, upsert_rows
from tellwhy_services.store.schema import activity, alerts
from tellwhy_services.streaks import Activities, Activity, Subject

_decode = msgspec.json.Decoder(list[Activity]).decode


def read_activities(db: Connection, subjects: Collection[Subject]) -> Activities:
    wanted = set(subjects)
    if not wanted:
        return Activities()
    kinds, names = map(set, zip(*wanted, strict=True))
    stored = _read(db, activity.c.kind.in_(kinds) & is_among(db, activity.c.subject, names))
    return Activities((subject, one) for subject, one in stored.items() if subject in wanted)


def read_connections(db: Connection) -> Activities:
    return _read(db, activity.c.kind == "connection")


def read_failing_accounts(db: Connection) -> Activities:
    """Every account whose streak counts is among these."""
    return _read(db, activity.c.may_count & (activity.c.kind == "account"))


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


def forget_own_key(db: Connection, account_id: str) -> None:
    """The account no longer has its own upstream key, so no success could ever clear its cap."""
    change_activity(db, ("account", account_id), Activity.unbind_from_key)


def _read(db: Connection, condition: ColumnElement[bool]) -> Activities:
    # As one row, because the driver gives up the GIL for each. See `upsert_rows`.
    states = db.scalar(select(func.aggregate_strings(activity.c.state, ",")).where(condition))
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
    insert = upsert_rows(db, activity, rows)
    changed = {name: insert.excluded[name] for name in ("may_count", "updated_at", "state")}
    db.execute(insert.on_conflict_do_update(index_elements=["kind", "subject"], set_=changed))
