"""Counts and streaks that are kept up as requests end, so that no page has to scan the records."""

from bisect import bisect_left
from collections import Counter, defaultdict

from sqlalchemy import Connection

from tellwhy._internal import RequestRecord
from tellwhy_services.store.activity import merge_activities
from tellwhy_services.store.database import take_turn
from tellwhy_services.store.schema import request_counts, totals
from tellwhy_services.store.writes import add_to_counts, replace_rows
from tellwhy_services.streaks import Activities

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


class Tally:
    """What some requests add up to. Its size does not depend on how many they are."""

    def __init__(self) -> None:
        self.totals: defaultdict[tuple[str, str], float] = defaultdict(float)
        self.activities = Activities()
        self._counts: Counter[tuple[int, str, str, str, str]] = Counter()

    def __bool__(self) -> bool:
        return bool(self.totals or self._counts)

    def add(self, record: RequestRecord) -> None:
        self.count(record)
        self.activities.add(record)

    def count(self, record: RequestRecord, times: int = 1, *, in_metrics: bool = True) -> None:
        """With `times` of -1, it takes back a record that was counted."""
        code = record.code or (CANCELLED if record.cancelled else "")
        if in_metrics:
            self.totals[REQUESTS, code or "ok"] += times
            if record.code:
                connection = record.connection if record.service is None else None
                self.totals[FAILURES, f"{record.cause or ''} {connection or ''}"] += times
            bucket = _BOUND_LABELS[bisect_left(DURATION_BOUNDS_S, record.duration_s)]
            self.totals[DURATION_BUCKET, bucket] += times
            self.totals[DURATION_SUM, ""] += record.duration_s * times
        labels = code, record.cause or "", record.reason or "", record.connection or ""
        self._counts[int(record.time // 60 * 60), *labels] += times

    def write(self, db: Connection) -> None:
        if self:
            take_turn(db)
            add_to_counts(db, totals, [(*key, value) for key, value in self.totals.items()])
            add_to_counts(db, request_counts, [(*key, n) for key, n in self._counts.items() if n])
            if emptied := {minute for (minute, *_), n in self._counts.items() if n < 0}:
                gone = request_counts.c.minute.in_(emptied) & (request_counts.c["count"] <= 0)
                db.execute(request_counts.delete().where(gone))
            merge_activities(db, self.activities)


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
    take_turn(db)
    published = read_totals(db, published=True)
    risen = [
        {"metric": _PUBLISHED + metric, "label": label, "value": value}
        for metric, values in read_totals(db).items()
        for label, value in values.items()
        if value > published[metric].get(label, 0)
    ]
    replace_rows(db, totals, risen)
