"""How the gateway is doing. It reads counts by the minute, so it costs the same at any load."""

from collections import Counter

from sqlalchemy import func, select

from tellwhy import Code
from tellwhy_services.queries import advice
from tellwhy_services.queries.connections import list_connections
from tellwhy_services.queries.dark import dark_accounts
from tellwhy_services.queries.incidents import incidents_among
from tellwhy_services.queries.sinks import list_sinks
from tellwhy_services.queries.views import FrequentCause, Moment, Overview, Period
from tellwhy_services.settings import Settings
from tellwhy_services.store import Store
from tellwhy_services.store.schema import request_counts
from tellwhy_services.store.tally import CANCELLED

_MAX_PERIODS = 60
_MAX_CAUSES = 8
_ROUND_MINUTES = (1, 2, 5, 10, 15, 30, 60, 180, 360, 720, 1440)


def overview(settings: Settings, store: Store, span_s: float, now: float) -> Overview:
    period_s = _period_s(span_s)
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
        incidents=incidents_among(settings, store, dark.accounts + dark.not_yet),
        unhealthy=[one for one in list_connections(settings, store) if one.since or one.troubles],
        failing_sinks=[sink for sink in list_sinks(settings, store) if sink.is_failing],
    )


def _period_s(span_s: float) -> int:
    least = span_s / 60 / _MAX_PERIODS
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
