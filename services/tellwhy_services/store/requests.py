"""The one way by which request records enter the store: their rows, counts and streaks.

Each function works inside the caller's transaction, and can be given the same records again.
Call them after the bulk inserts of that transaction, because other writers then wait for it.
"""

import time
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace
from sqlalchemy import Connection, delete, select, update

from tellwhy._internal import RequestRecord
from tellwhy_services.store.activity import change_activity
from tellwhy_services.store.database import Lookup, take_turn, upsert
from tellwhy_services.store.schema import requests, writers
from tellwhy_services.store.tally import Tally
from tellwhy_services.store.writes import insert_new_ids
from tellwhy_services.streaks import Activities, Activity, Subject, account_failure, is_success

# A received record that is older than this is history. It moves no metric and raises no alert.
HISTORY_AFTER_S = 3600
# A success from the future would clear every failure until then.
_MAX_CLOCK_LEAD_S = 60
_MAX_REPLAYED = 5000
_FIELDS = [name for name in RequestRecord.__struct_fields__ if name in requests.c]
_with_ids = Lookup(select(*requests.c[*_FIELDS]), requests.c.id)


def add_requests(db: Connection, records: Sequence[RequestRecord]) -> list[RequestRecord]:
    """Store and count those whose ids are new, and give them.

    The gateway's own record also takes the place of a received one with the same id.
    """
    now = time.time()
    by_id: dict[str, RequestRecord] = {}
    for record in records:
        if record.service is None:
            by_id[record.id] = record
        else:
            by_id.setdefault(record.id, _not_in_the_future(record, now))
    new = _insert_new(db, by_id, now)
    tally = Tally()
    for record in new:
        del by_id[record.id]
        _add_to(tally, record, now)
    tally.write(db)
    _replace_received(db, [record for record in by_id.values() if record.service is None], now, {})
    return new


def revise_requests(
    db: Connection, records: Sequence[RequestRecord], old_ids: Mapping[str, str] | None = None
) -> list[RequestRecord]:
    """Put each in the place of the received record with its id, and give those that changed it.

    Where a late span has brought a request's real id, `old_ids` has the one that it is stored by.
    """
    now = time.time()
    timely = [_not_in_the_future(record, now) for record in records]
    return _replace_received(db, timely, now, old_ids or {})


def withdraw_requests(db: Connection, ids: Collection[str]) -> None:
    """Remove received records that turned out to be parts of other requests."""
    if not ids:
        return
    take_turn(db)
    tally, now = Tally(), time.time()
    for old in read_requests(db, ids).values():
        if old.service is not None:
            db.execute(delete(requests).filter_by(id=old.id))
            if old.account_id:
                nobodys = replace(old, account_id=None)
                take_back = partial(_take_back, db, old, nobodys, ())
                change_activity(db, ("account", old.account_id), take_back)
            tally.count(old, -1, in_metrics=not _is_history(old, now))
    tally.write(db)


def add_unstored(db: Connection, tally: Tally, writer: str, batch: int) -> None:
    """Count requests that get no row. A `writer` numbers its batches, so a repeat is known."""
    if not tally:
        return
    take_turn(db)
    noted = {"batch": batch, "written_at": time.time()}
    noting = (
        upsert(db, writers)
        .values(id=writer, **noted)
        .on_conflict_do_update(index_elements=["id"], set_=noted, where=writers.c.batch < batch)
    )
    if db.execute(noting.returning(writers.c.id)).first():
        tally.write(db)


def read_requests(db: Connection, ids: Iterable[str]) -> dict[str, RequestRecord]:
    """Those that are stored, by id. They come without `connection_failures`."""
    return {row.id: RequestRecord(**row._asdict()) for row in _with_ids(db, ids)}


def _insert_new(db: Connection, by_id: dict[str, RequestRecord], now: float) -> list[RequestRecord]:
    if not by_id:
        return []
    rows = [_row(record, now) for record in by_id.values()]
    inserted = insert_new_ids(db, requests, rows)
    return [record for record in by_id.values() if record.id in inserted]


def _replace_received(
    db: Connection, records: Sequence[RequestRecord], now: float, old_ids: Mapping[str, str]
) -> list[RequestRecord]:
    if not records:
        return []
    take_turn(db)
    stored = read_requests(db, (old_ids.get(record.id, record.id) for record in records))
    tally, changed = Tally(), {}
    for record in {record.id: record for record in records}.values():
        old = stored.get(old_ids.get(record.id, record.id))
        if old is None or old.service is None or old == record:
            continue
        db.execute(update(requests).filter_by(id=old.id).values(_row(record, now)))
        changed[record.id] = record
        if old.account_id:
            take_back = partial(_take_back, db, old, record, changed)
            change_activity(db, ("account", old.account_id), take_back)
        tally.count(old, -1, in_metrics=not _is_history(old, now))
        _add_to(tally, record, now)
    tally.write(db)
    return list(changed.values())


def _add_to(tally: Tally, record: RequestRecord, now: float) -> None:
    is_news = not _is_history(record, now)
    tally.count(record, in_metrics=is_news)
    tally.activities.add(record, witnessed=is_news)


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
    stored = select(*requests.c[*_FIELDS]).filter_by(account_id=subject[1])
    replayed = Activities()
    for row in db.execute(stored.order_by(requests.c.time.desc()).limit(_MAX_REPLAYED)):
        if row.id not in without:
            replayed.add(RequestRecord(**row._asdict()))
    return replayed[subject]


def _row(record: RequestRecord, now: float) -> dict[str, Any]:
    row = {name: getattr(record, name) for name in _FIELDS}
    row["received_at"] = None if record.service is None else now
    return row


def _is_history(record: RequestRecord, now: float) -> bool:
    return record.service is not None and now - record.time - record.duration_s > HISTORY_AFTER_S


def _not_in_the_future(record: RequestRecord, now: float) -> RequestRecord:
    if record.time + record.duration_s <= now + _MAX_CLOCK_LEAD_S:
        return record
    return replace(record, time=now - record.duration_s)
