"""The geometry of the charts and the waterfall, in per cent. Templates draw it as SVG."""

import math
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from tellwhy import Code
from tellwhy_services.queries.calls import CallsInPeriod
from tellwhy_services.queries.incident_details import IncidentDetails
from tellwhy_services.queries.overview import Overview, Period
from tellwhy_services.queries.span_tree import most_relevant
from tellwhy_services.queries.views import Span

_MAX_SPANS = 300
_TICKS = 4
# Minimum sizes, so that one failure among thousands, or a very short span, stays visible.
_MIN_SIZE = 1.0
_MAX_INFLATED_SHARE = 0.05


class Block(NamedTuple):
    code: str
    requests: int
    top: float
    height: float


class Bar(NamedTuple):
    period: Period
    left: float
    width: float
    blocks: list[Block]


class Chart(NamedTuple):
    bars: list[Bar]
    highest: int
    ticks: list[str]


class Point(NamedTuple):
    """`height` is that of `value` on its chart's scale."""

    period: CallsInPeriod
    value: float
    left: float
    height: float


class Series(NamedTuple):
    """`top` is the value at the top edge, and `usual_height` where the usual one lies."""

    points: list[Point]
    top: float
    usual_height: float | None


class IncidentCharts(NamedTuple):
    """`band` is the left edge and the width of the incident's own time."""

    failures: Series
    first_output: Series
    bar_width: float
    band: tuple[float, float]
    ticks: list[str]


class WaterfallRow(NamedTuple):
    span: Span
    left: float
    width: float


def chart(overview: Overview) -> Chart:
    periods = overview.periods
    highest = max(period.ok + period.cancelled + sum(period.failed.values()) for period in periods)
    width = 100 / len(periods)
    bars = [
        Bar(period, index * width, width, _stack(period, highest))
        for index, period in enumerate(periods)
    ]
    return Chart(bars, highest, _ticks(overview.since, len(periods), overview.period_s))


def incident_charts(incident: IncidentDetails) -> IncidentCharts:
    periods = incident.periods
    start, span_s = periods[0].start, len(periods) * incident.period_s
    shares = [one.failed / (one.failed + one.served) if one.failed > 0 else None for one in periods]
    end = incident.last_harm_at if incident.resolved_at else start + span_s
    left, right = ((moment - start) / span_s * 100 for moment in (incident.started_at, end))
    times = [one.first_output_s for one in periods]
    return IncidentCharts(
        _series(periods, shares, incident.usual_failure_share, at_least=0.1),
        _series(periods, times, incident.usual_first_output_s, at_least=0.01),
        100 / len(periods),
        (left, max(right - left, _MIN_SIZE)),
        _ticks(start, len(periods), incident.period_s),
    )


def _series(
    periods: Sequence[CallsInPeriod],
    values: Sequence[float | None],
    usual: float | None,
    at_least: float,
) -> Series:
    highest = max(*(value or 0 for value in values), usual or 0, at_least)
    decade = 10.0 ** math.floor(math.log10(highest))
    top = next(step * decade for step in (1, 2, 3, 4, 6, 8, 10) if step * decade >= highest)
    points = [
        Point(period, value, index * 100 / len(periods), value / top * 100)
        for index, (period, value) in enumerate(zip(periods, values, strict=True))
        if value is not None
    ]
    return Series(points, top, None if usual is None else usual / top * 100)


def _ticks(start: float, periods: int, period_s: int) -> list[str]:
    span_s = periods * period_s
    form = "%H:%M" if span_s <= 86_400 else "%b %d" if period_s >= 86_400 / 2 else "%a %H:%M"
    moments = (start + span_s * tick / _TICKS for tick in range(_TICKS))
    return [f"{datetime.fromtimestamp(at, UTC):{form}}" for at in moments]


def waterfall(*trees: Sequence[Span]) -> list[list[WaterfallRow]]:
    """The rows of each tree. The first tree sets the scale, unless a later one reaches further."""
    shown = [most_relevant(spans, _MAX_SPANS) for spans in trees]
    rows = []
    for count, spans in enumerate(shown, 1):
        so_far = [span for tree in shown[:count] for span in tree]
        start = min((span.time for span in so_far), default=0.0)
        whole = max((span.time + span.duration_s - start for span in so_far), default=0.0) or 1
        rows.append(
            [
                WaterfallRow(
                    span,
                    min((span.time - start) / whole * 100, 100 - _MIN_SIZE),
                    max(span.duration_s / whole * 100, _MIN_SIZE),
                )
                for span in spans
            ]
        )
    return rows


def _stack(period: Period, highest: int) -> list[Block]:
    """Failures are stacked first, on the axis, where their heights can be compared."""
    blocks, top = [], 100.0
    failed = ((code.value, period.failed.get(code, 0)) for code in Code)
    counts = [*failed, ("cancelled", period.cancelled), ("ok", period.ok)]
    total = sum(count for _, count in counts)
    whole = max(total / (highest or 1) * 100, _MIN_SIZE)
    # In a low bar, a few stray failures must not look like half of its requests.
    least = min(_MIN_SIZE, whole * _MAX_INFLATED_SHARE)
    for code, count in counts:
        if count:
            height = min(max(count / total * whole, least), top)
            blocks.append(Block(code, count, top := top - height, height))
    return blocks
