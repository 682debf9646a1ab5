"""How the service is doing. It reads per-minute counts, so it costs the same at any load."""

from collections import Counter

from msgspec import Struct
from sqlalchemy import func, select

from tellwhy import Code
from tellwhy_services.queries import advice
from tellwhy_services.queries.connections import list_connections
from tellwhy_services.queries.dark import dark_accounts
from tellwhy_services.queries.incidents import IncidentSummary, list_incidents
from tellwhy_services.queries.sinks import list_sinks
from tellwhy_services.queries.views import Connection, DarkAccount, Moment, Sink
from tellwhy_services.settings import Settings
from tellwhy_services.store import Store
from tellwhy_services.store.retention import read_pressure
from tellwhy_services.store.schema import request_counts
from tellwhy_services.store.tally import CANCELLED

_MAX_CAUSES = 8
_MAX_RESOLVED = 5
_ROUND_MINUTES = (1, 2, 5, 10, 15, 30, 60, 180, 360, 720, 1440)


class Period(Struct):
    """One bar of the chart. `failed` is by code."""

    start: Moment
    ok: int
    failed: dict[str, int]
    cancelled: int = 0


class FrequentCause(Struct, kw_only=True):
    summary: str
    code: str
    cause: str | None
    reason: str | None
    connection: str | None
    count: int


class Thinning(Struct):
    """To stay within `retention.max_size`, some records from before these times were removed.

    Counts and incidents are exact all the same. With `over_size`, that was not enough.
    """

    successes_before: Moment | None
    failures_before: Moment | None
    over_size: bool


class Overview(Struct, kw_only=True):
    """`incidents` are open, and `resolved_incidents` are the latest that ended after `since`.

    `dark` is what `tellwhy dark` lists. Those in `not_dark_yet` have not failed for so long. The
    cause of those in `not_called_since` is over.
    """

    since: Moment
    period_s: int
    requests: int
    cancelled: int
    failures: dict[str, int]
    periods: list[Period]
    causes: list[FrequentCause]
    not_dark_yet: list[DarkAccount]
    dark: list[DarkAccount]
    not_called_since: list[DarkAccount]
    incidents: list[IncidentSummary]
    resolved_incidents: list[IncidentSummary]
    connections: list[Connection]
    unhealthy: list[Connection]
    failing_sinks: list[Sink]
    thinned: Thinning


def thinning(store: Store) -> Thinning:
    with store.read() as db:
        successes, failures, over_size = read_pressure(db)
    return Thinning(Moment.of(successes), Moment.of(failures), over_size)


def overview(settings: Settings, store: Store, span_s: float, now: float) -> Overview:
    period_s = period_for(span_s)
    last = int(now // period_s)
    first = last - max(round(span_s / period_s), 1) + 1
    counts = request_counts.c
    labels = (counts.code, counts.cause, counts.reason, counts.connection)
    index = (counts.minute // period_s).label("period")
    query = (
        select(index, *labels, func.sum(counts["count"]))
        .where(counts.minute >= first * period_s, counts.minute <= now)
        .group_by("period", *labels)
    )
    periods = {at: Period(Moment(at * period_s), 0, {}) for at in range(first, last + 1)}
    causes: Counter[tuple[str, str, str, str]] = Counter()
    failures = {code.value: 0 for code in Code}
    with store.read() as db:
        for at, code, cause, reason, connection, total in db.execute(query):
            period, count = periods[at], int(total)
            if code == CANCELLED:
                period.cancelled += count
            elif code:
                period.failed[code] = period.failed.get(code, 0) + count
                failures[code] += count
                causes[code, cause, reason, connection] += count
            else:
                period.ok += count
    cancelled = sum(period.cancelled for period in periods.values())
    dark = dark_accounts(settings, store, now)
    connections = list_connections(settings, store, now)
    ongoing = list_incidents(settings, store, only_open=True).incidents
    lately = list_incidents(
        settings, store, since=first * period_s, offset=len(ongoing), limit=_MAX_RESOLVED
    )
    return Overview(
        since=Moment(first * period_s),
        period_s=period_s,
        requests=sum(period.ok for period in periods.values()) + sum(failures.values()) + cancelled,
        cancelled=cancelled,
        failures=failures,
        periods=list(periods.values()),
        causes=[_cause(*labelled, count) for labelled, count in causes.most_common(_MAX_CAUSES)],
        not_dark_yet=dark.not_yet,
        dark=dark.accounts,
        not_called_since=dark.ended,
        incidents=ongoing,
        resolved_incidents=[one for one in lately.incidents if one.resolved_at],
        connections=connections,
        unhealthy=[one for one in connections if one.since or one.troubles],
        thinned=thinning(store),
        failing_sinks=[sink for sink in list_sinks(settings, store) if sink.is_failing],
    )


def period_for(span_s: float, max_periods: int = 60) -> int:
    """A round number of seconds, for the bars of a chart."""
    least = span_s / 60 / max_periods
    whole_days = (int(least // 1440) + 1) * 1440
    return 60 * next((minutes for minutes in _ROUND_MINUTES if minutes >= least), whole_days)


def _cause(code: str, cause: str, reason: str, connection: str, count: int) -> FrequentCause:
    return FrequentCause(
        summary=advice.summary(code, cause, reason),
        code=code,
        cause=cause or None,
        reason=reason or None,
        connection=connection or None,
        count=count,
    )
