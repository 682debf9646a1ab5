"""The one way by which request records enter the store, and are read back.

Each function works inside the caller's transaction, and can be given the same records again. None
waits for a lock that all writers share. The counts follow when the transaction ends.
"""

import time
from collections.abc import Collection, Iterable, Mapping, Sequence

from msgspec.structs import replace
from sqlalchemy import Connection, delete, func, select, update

from tellwhy._internal import RequestRecord
from tellwhy_services.store.database import Lookup, is_among
from tellwhy_services.store.records import RECORD_ROWS, failed_call_rows, record_of, row_of
from tellwhy_services.store.schema import failed_calls, requests
from tellwhy_services.store.tally import Change, count_changes
from tellwhy_services.store.writes import insert_new, insert_new_ids

# A success from the future would clear every failure until then.
_MAX_CLOCK_LEAD_S = 60
_LAG_WINDOW_S, _LAG_SAMPLE, _MAX_LAGGING_SERVICES = 300, 5000, 20
_with_ids = Lookup(RECORD_ROWS, requests.c.id)
# Locked in one order, so that two replicas cannot deadlock.
_received_for_update = Lookup(
    RECORD_ROWS.where(requests.c.service.is_not(None)).order_by(requests.c.id).with_for_update(),
    requests.c.id,
)


def add_requests(
    db: Connection,
    records: Sequence[RequestRecord],
    packed_spans: Mapping[str, bytes] | None = None,
) -> list[RequestRecord]:
    """Store and count those whose ids are new, and return them.

    The gateway's own record also replaces a received one with the same id.
    """
    now, spans = time.time(), packed_spans or {}
    by_id: dict[str, RequestRecord] = {}
    for record in records:
        if record.service is None:
            by_id[record.id] = record
        else:
            by_id.setdefault(record.id, _not_in_the_future(record, now))
    if not by_id:
        return []
    rows = [row_of(record, now) for record in by_id.values()]
    for row in rows:
        row["packed_spans"] = spans.get(row["id"])
    inserted = insert_new_ids(db, requests, rows)
    new = [record for record in by_id.values() if record.id in inserted]
    _changed(db, [Change(None, record) for record in new])
    own = [one for one in by_id.values() if one.service is None and one.id not in inserted]
    _replace_received(db, own, {}, spans)
    return new


def revise_requests(
    db: Connection, records: Sequence[RequestRecord], old_ids: Mapping[str, str] | None = None
) -> list[RequestRecord]:
    """Replace the received record with each one's id, and return those that changed it.

    Where a late span has brought a request's real id, `old_ids` has the one that it is stored by.
    """
    now = time.time()
    return _replace_received(
        db, [_not_in_the_future(one, now) for one in records], old_ids or {}, {}
    )


def withdraw_requests(db: Connection, ids: Collection[str]) -> None:
    """Remove received records that turned out to be parts of other requests."""
    if ids and (olds := list(map(record_of, _received_for_update(db, ids)))):
        db.execute(delete(requests).where(is_among(db, requests.c.id, [old.id for old in olds])))
        _changed(db, [Change(old, None) for old in olds])


def read_requests(db: Connection, ids: Iterable[str]) -> dict[str, RequestRecord]:
    """Those that are stored, by id, with their verdicts and calls."""
    return {row.id: record_of(row) for row in _with_ids(db, ids)}


def ingest_lags(db: Connection, now: float) -> dict[str, float]:
    """For the services that lag most: the longest that their latest requests took to arrive."""
    columns = requests.c
    latest = (
        select(
            columns.service,
            (columns.received_at - columns.time - columns.duration_s).label("lag"),
            columns.imported,
        )
        .where(columns.received_at.between(now - _LAG_WINDOW_S, now + _MAX_CLOCK_LEAD_S))
        .order_by(columns.received_at.desc())
        .limit(_LAG_SAMPLE)
        .subquery()
    )
    lag = func.max(latest.c.lag)
    query = select(latest.c.service, lag).where(~latest.c.imported).group_by(latest.c.service)
    rows = db.execute(query.order_by(lag.desc()).limit(_MAX_LAGGING_SERVICES))
    return {service: max(lag_s, 0) for service, lag_s in rows}


def _replace_received(
    db: Connection,
    records: Sequence[RequestRecord],
    old_ids: Mapping[str, str],
    packed_spans: Mapping[str, bytes],
) -> list[RequestRecord]:
    if not records:
        return []
    by_old_id = {old_ids.get(record.id, record.id): record for record in records}
    stored = {row.id: record_of(row) for row in _received_for_update(db, by_old_id)}
    changes = [
        Change(stored[old_id], new)
        for old_id, new in by_old_id.items()
        if old_id in stored and stored[old_id] != new
    ]
    now, revised = time.time(), []
    for old, new in changes:
        assert old and new
        row = row_of(new, now) | {"packed_spans": packed_spans.get(new.id)}
        db.execute(update(requests).filter_by(id=old.id).values(row))
        revised.append(new)
    _changed(db, changes)
    return revised


def _changed(db: Connection, changes: Sequence[Change]) -> None:
    if old_ids := [old.id for old, _ in changes if old]:
        db.execute(delete(failed_calls).where(is_among(db, failed_calls.c.request_id, old_ids)))
    insert_new(
        db, failed_calls, [row for _, new in changes if new for row in failed_call_rows(new)]
    )
    count_changes(db, changes)


def _not_in_the_future(record: RequestRecord, now: float) -> RequestRecord:
    lead_s = record.time + record.duration_s - now
    if lead_s <= _MAX_CLOCK_LEAD_S:
        return record
    calls = tuple(replace(call, time=call.time - lead_s) for call in record.calls)
    return replace(record, time=record.time - lead_s, calls=calls)
