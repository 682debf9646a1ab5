"""Counts that are kept up as requests end, so that no page has to scan the records."""

from bisect import bisect_left
from collections import Counter, defaultdict
from dataclasses import asdict, dataclass
from typing import Any

from sqlalchemy import Connection, Table, func

from tellwhy._internal import RequestRecord
from tellwhy_services.store.database import upsert_rows
from tellwhy_services.store.schema import account_activity, request_counts, totals

# The metrics of the `totals` table, and what their labels are.
REQUESTS = "requests"  # the code, `ok` or `cancelled`
DURATION_BUCKET = "duration_bucket"  # the bucket's upper bound; buckets do not include each other
DURATION_SUM = "duration_sum"  # none
DROPPED = "dropped"  # the signal and the reason, with a space between

DURATION_BOUNDS_S = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, float("inf"))
_BOUND_LABELS = [str(bound) for bound in DURATION_BOUNDS_S]


@dataclass(slots=True)
class _Activity:
    account_id: str
    last_success_at: float | None = None
    failing_since: float | None = None
    failures: int = 0
    last_failure_at: float | None = None
    last_code: str | None = None
    last_request_id: str | None = None


class Tally:
    """What has happened since the last write. Its size does not depend on the request rate."""

    def __init__(self) -> None:
        self.totals: defaultdict[tuple[str, str], float] = defaultdict(float)
        self._counts: Counter[tuple[int, str, str, str, str]] = Counter()
        self._activity: dict[str, _Activity] = {}

    def __bool__(self) -> bool:
        return bool(self.totals)

    def add(self, record: RequestRecord) -> None:
        self.totals[REQUESTS, record.code or ("cancelled" if record.cancelled else "ok")] += 1
        bucket = _BOUND_LABELS[bisect_left(DURATION_BOUNDS_S, record.duration_s)]
        self.totals[DURATION_BUCKET, bucket] += 1
        self.totals[DURATION_SUM, ""] += record.duration_s
        labels = record.code or "", record.cause or "", record.reason or "", record.connection or ""
        self._counts[int(record.time // 60 * 60), *labels] += 1
        # A list of models is served even on a spent key, so it shows no recovery.
        telling = record.code or not (record.cancelled or record.route == "/v1/models")
        if record.account_id and telling:
            self._note_activity(record.account_id, record)

    def write(self, db: Connection) -> None:
        # Sorted, so that replicas lock rows in the same order.
        _add_to(db, totals, sorted((*key, value) for key, value in self.totals.items()))
        _add_to(db, request_counts, sorted((*key, count) for key, count in self._counts.items()))
        rows = [asdict(self._activity[account_id]) for account_id in sorted(self._activity)]
        _restart_streaks(db, [row for row in rows if row["last_success_at"]])
        _extend_streaks(db, [row for row in rows if not row["last_success_at"]])

    def _note_activity(self, account_id: str, record: RequestRecord) -> None:
        ended = record.time + record.duration_s
        if record.code is None:
            self._activity[account_id] = _Activity(account_id, last_success_at=ended)
            return
        activity = self._activity.setdefault(account_id, _Activity(account_id))
        activity.failing_since = activity.failing_since or ended
        activity.failures += 1
        activity.last_failure_at = ended
        activity.last_code, activity.last_request_id = record.code, record.id


def _add_to(db: Connection, table: Table, rows: list[tuple[Any, ...]]) -> None:
    if rows:
        *keys, amount = names = table.columns.keys()
        insert = upsert_rows(db, table, [dict(zip(names, row, strict=True)) for row in rows])
        summed = {amount: table.c[amount] + insert.excluded[amount]}
        statement = insert.on_conflict_do_update(index_elements=keys, set_=summed)
        db.execute(statement)


def _restart_streaks(db: Connection, rows: list[dict[str, Any]]) -> None:
    if rows:
        insert = upsert_rows(db, account_activity, rows)
        stored, new = account_activity.c, insert.excluded
        statement = insert.on_conflict_do_update(
            index_elements=["account_id"],
            set_={name: new[name] for name in rows[0] if name != "account_id"},
            where=new.last_success_at > func.coalesce(stored.last_success_at, 0),
        )
        db.execute(statement)


def _extend_streaks(db: Connection, rows: list[dict[str, Any]]) -> None:
    if rows:
        insert = upsert_rows(db, account_activity, rows)
        stored, new = account_activity.c, insert.excluded
        statement = insert.on_conflict_do_update(
            index_elements=["account_id"],
            set_={
                "failing_since": func.coalesce(stored.failing_since, new.failing_since),
                "failures": stored.failures + new.failures,
                **{name: new[name] for name in ("last_failure_at", "last_code", "last_request_id")},
            },
            # Another replica may have seen a later success.
            where=new.last_failure_at > func.coalesce(stored.last_success_at, 0),
        )
        db.execute(statement)
