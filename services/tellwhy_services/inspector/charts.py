"""The geometry of the chart and the waterfall, in per cent. Templates draw it as SVG."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from tellwhy import Code
from tellwhy_services.queries.span_tree import most_telling
from tellwhy_services.queries.views import Overview, Period, Span

_MAX_SPANS = 300
_TICKS = 4
# So that one failure among thousands of requests, or a span of a microsecond, can be seen.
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
    span_s = len(periods) * overview.period_s
    form = (
        "%H:%M" if span_s <= 86_400 else "%b %d" if overview.period_s >= 86_400 / 2 else "%a %H:%M"
    )
    moments = (overview.since + span_s * tick / _TICKS for tick in range(_TICKS))
    return Chart(bars, highest, [f"{datetime.fromtimestamp(at, UTC):{form}}" for at in moments])


def waterfall(*trees: Sequence[Span]) -> list[list[WaterfallRow]]:
    """The rows of each tree. The first tree sets the scale, unless a later one reaches further."""
    shown = [most_telling(spans, _MAX_SPANS) for spans in trees]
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
    """Failures stand on the axis, where their heights can be compared."""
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
