"""A connection's calls, by time and by model. It reads counts, so it costs the same at any load.

`failed` includes the calls that a retry or a backup `covered`, and leaves out a customer's own.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from msgspec import Struct
from sqlalchemy import Connection, func, select

from tellwhy_services.alerts.counts import Totals, seconds_of
from tellwhy_services.alerts.model import Model
from tellwhy_services.queries.views import Moment
from tellwhy_services.store import Store
from tellwhy_services.store.call_counts import read_batches, read_detectors
from tellwhy_services.store.incidents import read_incidents
from tellwhy_services.store.schema import call_counts

_SUMS = [func.sum(call_counts.c[name]) for name in Totals._fields]
_NONE = Totals(0, 0, 0, 0, 0)


class Calls(Struct, kw_only=True):
    """`first_output_s` is the geometric mean, and is null where no call was served."""

    served: int
    failed: int
    covered: int
    first_output_s: float | None


class CallsInPeriod(Calls, kw_only=True):
    start: Moment


class ModelCalls(Calls, kw_only=True):
    """`incident_id` is of the open incident that has reached it."""

    model: str | None
    usual_failure_share: float | None
    usual_first_output_s: float | None
    incident_id: str | None


def calls_by_period(
    store: Store,
    connection: str,
    models: Collection[str] | None,
    since: float,
    until: float,
    period_s: int = 60,
) -> list[CallsInPeriod]:
    """One for each period, empty ones too. `period_s` is a whole number of minutes."""
    first, last = int(since // period_s), int(until // period_s)
    start, end = first * period_s, (last + 1) * period_s
    index = (call_counts.c.minute // period_s).label("period")
    query = select(index, *_SUMS).filter_by(connection=connection).group_by("period")
    query = query.where(call_counts.c.minute.between(start, end - 1))
    sums = dict.fromkeys(range(first, last + 1), _NONE)
    with store.read() as db:
        if models:
            # As an expression, or PostgreSQL scans the range of minutes once for each model.
            query = query.where((call_counts.c.model + "").in_(models))
        for period, *totals in db.execute(query):
            sums[period] = _plus(_NONE, totals)
        for minute, model, waiting in _waiting(db, start, end, connection):
            if not models or model in models:
                sums[minute // period_s] = _plus(sums[minute // period_s], waiting)
    return [
        CallsInPeriod(start=Moment(period * period_s), **_fields(totals))
        for period, totals in sums.items()
    ]


def calls_by_model(store: Store, since: float, until: float) -> dict[str, list[ModelCalls]]:
    """For each connection that had calls, its busiest model first. Mistyped names are left out."""
    start, end = int(since // 60 * 60), int(until) + 1
    place = call_counts.c.connection, call_counts.c.model
    query = select(*place, *_SUMS).where(call_counts.c.minute.between(start, end - 1))
    sums: defaultdict[tuple[str, str], Totals] = defaultdict(lambda: _NONE)
    with store.read() as db:
        for connection, model, *totals in db.execute(query.group_by(*place)):
            sums[connection, model] = _plus(_NONE, totals)
        known = {key for key, totals in sums.items() if totals.served}
        for counts in read_batches(db, start, end).values():
            for key, one in counts.items():
                sums[key] = _plus(sums[key], one.totals())
                if not one.is_unknown_model():
                    known.add(key)
        detectors = read_detectors(db, {connection for connection, _ in sums})
        incidents = read_incidents(db, only_open=True)
    found = defaultdict(list)
    for (connection, name), sum_ in sorted(sums.items(), key=lambda one: -sum(one[1][:2])):
        model = detectors[connection].models.get(name)
        if model or (connection, name) in known:
            reaching = (one.id for one in incidents if one.reaches(connection, name))
            found[connection].append(
                ModelCalls(
                    model=name or None,
                    usual_failure_share=(model or Model()).usual_failure_share,
                    usual_first_output_s=(model or Model()).usual_first_output_s,
                    incident_id=next(reaching, None),
                    **_fields(sum_),
                )
            )
    return dict(found)


def _waiting(
    db: Connection, start: int, end: int, connection: str
) -> Iterator[tuple[int, str, Totals]]:
    for minute, counts in read_batches(db, start, end).items():
        for (name, model), one in counts.items():
            if name == connection:
                yield minute, model, one.totals()


def _plus(one: Totals, other: Iterable[int]) -> Totals:
    return Totals(*(mine + int(theirs) for mine, theirs in zip(one, other, strict=True)))


def _fields(totals: Totals) -> dict[str, Any]:
    first_output_s = seconds_of(totals.latency_sum / totals.timed) if totals.timed > 0 else None
    counts = {"served": totals.served, "failed": totals.failed, "covered": totals.covered}
    return counts | {"first_output_s": first_output_s}
