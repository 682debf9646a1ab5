"""Counts and streaks that are kept up as requests end, so that no page has to scan the records.

All processes update the same rows, under the aggregates lock. A writer that finds the lock taken
does not wait: it leaves its changes in `uncounted`, and the next holder counts them.
"""

import time
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import msgspec
from loguru import logger
from sqlalchemy import Connection, delete, insert, select

from tellwhy._internal import RequestRecord
from tellwhy_services.store.call_metrics import CallMetrics
from tellwhy_services.store.database import (
    Store,
    defer,
    execute_with_commit,
    try_lock_aggregates,
    upsert,
)
from tellwhy_services.store.observations import Observations
from tellwhy_services.store.schema import request_counts, totals, uncounted, writers
from tellwhy_services.store.writes import add_to_counts

# The metrics of the `totals` table, and what their labels are.
REQUESTS = "requests"  # the code, `ok` or `cancelled`
FAILURES = "failures"  # the cause and our connection, with a space between; either may be empty
DURATION_BUCKET = "duration_bucket"  # the bucket's upper bound; buckets do not include each other
DURATION_SUM = "duration_sum"  # none
DROPPED = "dropped"  # the signal and the reason, with a space between

# Before a metric's name, it marks the value that was last published.
_PUBLISHED = "published "

# Stands in place of a code, here and in `request_counts`.
CANCELLED = "cancelled"

DURATION_BOUNDS_S = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, float("inf"))
_BOUND_LABELS = [str(bound) for bound in DURATION_BOUNDS_S]
_PROBE_REASONS = ("missing_key", "unknown_route")
# Batches from `uncounted` in one transaction: few enough that the holder never looks frozen.
_MAX_BATCHES = 8


class Change(NamedTuple):
    """A record that was added (no `old`), revised, or withdrawn (no `new`)."""

    old: RequestRecord | None
    new: RequestRecord | None


class Tally:
    """What some requests add up to. Its size does not depend on how many they are."""

    def __init__(self) -> None:
        self.totals: defaultdict[tuple[str, str], float] = defaultdict(float)
        self._observations = Observations()
        self._calls = CallMetrics()
        self._counts: Counter[tuple[int, str, str, str, str]] = Counter()

    def __bool__(self) -> bool:
        return bool(self.totals or self._counts)

    def add(self, record: RequestRecord, times: int = 1) -> None:
        """With `times` of -1, it takes back a record that was counted."""
        self._observations.add(record, times)
        code = record.code or (CANCELLED if record.cancelled else "")
        if not record.imported:
            self.totals[REQUESTS, code or "ok"] += times
            if record.code:
                connection = record.connection if record.service is None else None
                self.totals[FAILURES, f"{record.cause or ''} {connection or ''}"] += times
            bucket = _BOUND_LABELS[bisect_left(DURATION_BOUNDS_S, record.duration_s)]
            self.totals[DURATION_BUCKET, bucket] += times
            self.totals[DURATION_SUM, ""] += record.duration_s * times
            self._calls.add(record, times)
        if is_keyless_probe(record):
            return
        labels = code, record.cause or "", record.reason or "", record.connection or ""
        self._counts[int(record.time // 60 * 60), *labels] += times

    def write(self, db: Connection) -> None:
        """The caller holds the aggregates lock."""
        if self:
            amounts = self.totals.copy()
            for metric, label, amount in self._calls.rows(db):
                amounts[metric, label] += amount
            add_to_counts(db, totals, [(*key, amount) for key, amount in amounts.items()])
            add_to_counts(db, request_counts, [(*key, n) for key, n in self._counts.items() if n])
            if emptied := {minute for (minute, *_), n in self._counts.items() if n < 0}:
                gone = request_counts.c.minute.in_(emptied) & (request_counts.c["count"] <= 0)
                db.execute(request_counts.delete().where(gone))
            self._observations.write(db)


def is_keyless_probe(record: RequestRecord) -> bool:
    """Pages list no such request among the failures, so their counts leave it out too."""
    return record.reason in _PROBE_REASONS and not (record.inference or record.account_id)


def count_changes(db: Connection, changes: Iterable[Change]) -> None:
    """They are counted once, as this transaction ends or soon after."""
    defer(db, _count_or_leave, changes)


def count_backlog(store: Store) -> None:
    """Count what other writers left in `uncounted`, unless the lock is taken."""
    with store.read() as db:
        if db.scalar(select(uncounted.c.seq).limit(1)) is None:
            return
    more = True
    while more:
        with store.write() as db:
            more = try_lock_aggregates(db) and _count(db, [])


def add_unstored(db: Connection, tally: Tally, writer: str, batch: int) -> bool:
    """Count requests that get no row. False if the lock is taken, so that nothing was counted.

    A `writer` numbers its batches, which makes a repeat harmless.
    """
    if not try_lock_aggregates(db):
        return False
    noted = {"batch": batch, "written_at": time.time()}
    noting = (
        upsert(db, writers)
        .values(id=writer, **noted)
        .on_conflict_do_update(index_elements=["id"], set_=noted, where=writers.c.batch < batch)
    )
    if db.execute(noting.returning(writers.c.id)).first():
        tally.write(db)
    return True


def _count_or_leave(db: Connection, changes: list[Change]) -> None:
    if changes and (not try_lock_aggregates(db) or _count(db, changes)):
        db.execute(insert(uncounted).values(changes=msgspec.msgpack.encode(changes)))


def _count(db: Connection, changes: list[Change]) -> bool:
    """Count the backlog and then `changes`. True if the backlog was too long to get to them.

    The order matters, because a change may take back a record that is still in the backlog.
    """
    batches = []
    if db.dialect.name != "sqlite":
        oldest = select(uncounted.c.seq).order_by(uncounted.c.seq).limit(_MAX_BATCHES)
        taking = delete(uncounted).where(uncounted.c.seq.in_(oldest)).returning(*uncounted.c)
        batches = [_decode(data) for _, data in sorted(db.execute(taking))]
    is_behind = len(batches) == _MAX_BATCHES
    for batch in batches if is_behind else [*batches, changes]:
        tally = Tally()
        for old, new in batch:
            if old:
                tally.add(old, -1)
            if new:
                tally.add(new)
        tally.write(db)
    return is_behind


def _decode(data: bytes) -> list[Change]:
    try:
        return msgspec.msgpack.decode(data, type=list[Change])
    except msgspec.DecodeError:
        # Left in place, it would stop every later count.
        logger.exception("Some stored requests cannot be counted.")
        return []


def read_totals(db: Connection, *, published: bool = False) -> defaultdict[str, dict[str, float]]:
    """By metric, and then by label: as they are, or as `publish_totals` last left them."""
    found: defaultdict[str, dict[str, float]] = defaultdict(dict)
    for metric, label, value in db.execute(totals.select()):
        if metric.startswith(_PUBLISHED) == published:
            found[metric.removeprefix(_PUBLISHED)][label] = value
    return found


def publish_totals(db: Connection) -> None:
    """Prometheus reads any fall as a restart, but a total falls when a record is corrected.

    So what is published stays where it was until the total has passed it again.
    """
    execute_with_commit(
        db,
        """
        INSERT INTO totals SELECT ? || live.metric, live.label, live.value
        FROM totals live LEFT JOIN totals last
            ON last.metric = ? || live.metric AND last.label = live.label
        WHERE substr(live.metric, 1, ?) != ? AND live.value > coalesce(last.value, 0) ORDER BY 1, 2
        ON CONFLICT (metric, label) DO UPDATE SET value = excluded.value
        WHERE excluded.value > totals.value
        """,
        *(_PUBLISHED, _PUBLISHED, len(_PUBLISHED), _PUBLISHED),
    )
