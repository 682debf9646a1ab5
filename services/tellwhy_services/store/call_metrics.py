"""The counters of calls by connection and model, whose labels stay bounded.

Callers choose models' names, and senders of spans choose connections' names. So a pair gets series
of its own only once the provider has served it or failed by no fault of the customer, and only
while there are fewer than `MAX_PAIRS`. The rest are counted under `OTHER`.
"""

import json
import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Mapping

from sqlalchemy import ColumnElement, Connection, select

from tellwhy._internal import RequestRecord
from tellwhy_services.store.schema import totals
from tellwhy_services.store.writes import replace_rows

MAX_PAIRS = 300
OTHER = "other"
FIRST_OUTPUT_BOUNDS_S = (0.25, 0.5, 1, 2, 4, 8, 15, 30, 60, float("inf"))
_MAX_NAME_LENGTH = 200
_DAY_S = 86_400

# In `totals`, each of these metrics has the label of a pair: its two names as a JSON array.
_LAST_SEEN = "call_pair"
CALLS = "calls {outcome} {fault}"
FIRST_OUTPUT_BUCKETS = [f"first_output_bucket {bound}" for bound in FIRST_OUTPUT_BOUNDS_S]
FIRST_OUTPUT_SUM = "first_output_sum"
_SERVED = CALLS.format(outcome="served", fault="")
_PAIRS = select(totals.c.label, totals.c.value).filter_by(metric=_LAST_SEEN)

Pair = tuple[str, str]


class CallMetrics:
    def __init__(self) -> None:
        self._amounts: defaultdict[Pair, defaultdict[str, float]] = defaultdict(
            lambda: defaultdict(float)
        )
        self._real: set[Pair] = set()
        self._own_connections: set[str] = set()

    def add(self, record: RequestRecord, times: int) -> None:
        for call in record.calls:
            if not call.operation:
                continue
            pair = call.connection or "", call.model or ""
            amounts, fault = self._amounts[pair], ""
            if call.outcome == "failed":
                fault = call.verdict.fault if call.verdict else "upstream"
            if call.outcome == "served":
                amounts[_SERVED] += times
            else:
                amounts[CALLS.format(outcome=call.outcome, fault=fault)] += times
            if call.first_output_s is not None:
                bucket = bisect_left(FIRST_OUTPUT_BOUNDS_S, call.first_output_s)
                amounts[FIRST_OUTPUT_BUCKETS[bucket]] += times
                amounts[FIRST_OUTPUT_SUM] += call.first_output_s * times
            if call.outcome == "served" or fault in ("operator", "upstream"):
                self._real.add(pair)
            if record.service is None:
                self._own_connections.add(pair[0])

    def rows(self, db: Connection) -> Iterator[tuple[str, str, float]]:
        """To add to `totals`. It admits new pairs, so the caller holds the aggregates lock."""
        if not self._amounts:
            return
        now, renewed = time.time(), {}
        last_seen = dict(db.execute(_PAIRS).all())
        for pair, amounts in self._amounts.items():
            fallback = _label((pair[0], OTHER))
            if (label := _label(pair)) not in last_seen:
                has_room = len(last_seen) < MAX_PAIRS and max(map(len, pair)) <= _MAX_NAME_LENGTH
                if not (has_room and pair in self._real):
                    is_known = has_room or fallback in last_seen or pair[0] in self._own_connections
                    label = fallback if is_known else _label((OTHER, OTHER))
            if abs(now - last_seen.get(label, 0)) > _DAY_S:
                last_seen[label] = renewed[label] = now
            yield from ((metric, label, amount) for metric, amount in amounts.items())
        noted = [{"metric": _LAST_SEEN, "label": one, "value": now} for one in renewed]
        replace_rows(db, totals, noted)


def pairs_in(read_totals: Mapping[str, Mapping[str, float]]) -> dict[str, Pair]:
    """By their labels."""
    return {label: tuple(json.loads(label)) for label in sorted(read_totals.get(_LAST_SEEN, ()))}


def idle_pairs(before: float) -> ColumnElement[bool]:
    """The rows of `totals` whose pairs have had no call since then. Removing them frees places."""
    pairs = totals.alias()
    idle = select(pairs.c.label).where(
        pairs.c.metric == _LAST_SEEN, pairs.c.value < before - _DAY_S
    )
    return totals.c.label.in_(idle)


def _label(pair: Pair) -> str:
    return json.dumps(pair)
