"""One minute of one model's calls, as the store keeps them and the detector reads them. No I/O.

Counts only add up, so the order of records does not matter, and a corrected one is subtracted.
"""

import math
from collections import defaultdict
from collections.abc import Container
from typing import NamedTuple

from msgspec import Struct

from tellwhy import Cause, Reason, Scope
from tellwhy._internal import Call, GatewayReason, RequestRecord

# A caller who gives up sooner is impatient, and says nothing of the provider.
UNANSWERED_S = 5
# Failures are timed to a slot of this length within their minute.
SLOT_S = 10
# Placeholder account ids: for calls with no account, and for healthy accounts that were merged.
NO_ACCOUNT, POOL = "", "\0"

# Latencies are kept as the index of a logarithmic bucket.
BUCKETS_PER_DOUBLING = 3
_QUICKEST_S = 0.01
# Reading a prompt is about this many times as quick, for each token, as writing an answer.
_INPUT_TOKENS_PER_OUTPUT = 50
_BYTES_PER_TOKEN = 4
_MAX_NAME = 200


# The account, whether it used its own key, the size class, and the latency bucket. Latencies are
# compared only within a size class, which is negative where the whole answer is timed.
# It is a plain tuple, which is several times as quick to make as a named one.
ServedKey = tuple[str, bool, int, int]


class Why(Struct, frozen=True, array_like=True, gc=False):
    """The parts of a verdict by which failures are grouped."""

    cause: str
    reason: str | None = None
    fault: str = "upstream"
    transport_code: str | None = None


class Failed(NamedTuple):
    """The key by which failed calls are counted. A retry or a backup made up for a `covered` one.

    `requests` is 1 for the first failed call of a failed request, so that it is counted once.
    """

    account: str
    slot: int
    why: Why
    lasting: bool = False
    retry: bool = False
    covered: bool = False
    requests: int = 1


class Totals(NamedTuple):
    """`latency_sum` adds up buckets, so its mean gives the geometric mean of the times."""

    served: int
    failed: int
    covered: int
    timed: int
    latency_sum: int


class Packed(Struct, array_like=True, gc=False):
    """`Counts` in the form that JSON can hold."""

    served: list[tuple[ServedKey, int]]
    failed: list[tuple[Failed, int]]
    pooled: int = 0


class Counts:
    """`pooled` is how many accounts share the name `POOL`."""

    __slots__ = ("failed", "pooled", "served")

    def __init__(self) -> None:
        self.served: defaultdict[ServedKey, int] = defaultdict(int)
        self.failed: defaultdict[Failed, int] = defaultdict(int)
        self.pooled = 0

    def add(self, packed: Packed) -> None:
        served, failed = self.served, self.failed
        for key, count in packed.served:
            served[key] += count
        for failure, count in packed.failed:
            failed[failure] += count
        self.pooled += packed.pooled

    def accounts(self) -> set[str]:
        return {key[0] for key in self.served} | {failure.account for failure in self.failed}

    def is_unknown_model(self) -> bool:
        """Whether the provider only said that it has no such model."""
        return not self.served and all(
            one.why.reason == Reason.UNKNOWN_MODEL for one in self.failed
        )

    def pack(self) -> Packed:
        served = [item for item in self.served.items() if item[1]]
        return Packed(served, [item for item in self.failed.items() if item[1]], self.pooled)

    def totals(self) -> Totals:
        served = sum(self.served.values())
        covered = sum(count for failure, count in self.failed.items() if failure.covered)
        latency_sum = sum(key[3] * count for key, count in self.served.items())
        return Totals(served, sum(self.failed.values()), covered, served, latency_sum)

    def pool_all_but(self, named: Container[str]) -> None:
        """Forget who the other accounts were, so that the size does not grow with the traffic."""
        served: defaultdict[ServedKey, int] = defaultdict(int)
        pooled = set()
        for key, count in self.served.items():
            if key[0] in named:
                served[key] += count
            else:
                pooled.add(key[0])
                served[POOL, key[1], key[2], key[3]] += count
        self.served, self.pooled = served, self.pooled + len(pooled - {POOL})


# By connection and model. An empty model stands for none.
Minute = defaultdict[tuple[str, str], Counts]
HANG = Why(Cause.OUTAGE.value, GatewayReason.NOT_ANSWERING.value)


def new_minute() -> Minute:
    return defaultdict(Counts)


def count_calls(record: RequestRecord, minutes: defaultdict[int, Minute], times: int = 1) -> None:
    """Each call goes to the minute in which it ended. What a customer caused is left out."""
    account = record.account_id or NO_ACCOUNT
    failed_on = set()
    for index, call in enumerate(record.calls):
        if not (call.connection and call.operation):
            continue
        minute, second = divmod(call.time + call.duration_s, 60)
        place = call.connection[:_MAX_NAME], (call.model or "")[:_MAX_NAME]
        if call.outcome == "served":
            size, latency = _size_and_latency(call, record.body_bytes)
            minutes[int(minute) * 60][place].served[account, call.own_key, size, latency] += times
        elif why := connection_fault(call):
            again = place in failed_on
            failed_on.add(place)
            covered = not (record.code or record.cancelled) or any(
                later.outcome == "served" and later.operation == call.operation
                for later in record.calls[index + 1 :]
            )
            lasting = call.verdict is not None and call.verdict.lasting and not call.own_key
            retry, requests = again or bool(record.attempt), int(not (again or covered))
            failure = Failed(account, int(second // SLOT_S), why, lasting, retry, covered, requests)
            minutes[int(minute) * 60][place].failed[failure] += times
    if record.source == "cooldown" and record.connection and not record.calls:
        _count_turned_away(record, minutes, times)


def _count_turned_away(
    record: RequestRecord, minutes: defaultdict[int, Minute], times: int
) -> None:
    """The breaker repeated the connection's last failure, and made no call."""
    if record.cause and record.fault and record.fault != "customer":
        minute, second = divmod(record.time + record.duration_s, 60)
        why = Why(record.cause, record.reason, record.fault, record.transport_code)
        failure = Failed(
            record.account_id or NO_ACCOUNT, int(second // SLOT_S), why, record.lasting
        )
        place = record.connection or "", (record.model or "")[:_MAX_NAME]
        minutes[int(minute) * 60][place].failed[failure] += times


def is_hang(call: Call) -> bool:
    return call.outcome == "abandoned" and (call.silent_s or 0) >= UNANSWERED_S


def connection_fault(call: Call) -> Why | None:
    """None unless the failure may be the connection's."""
    if call.outcome == "abandoned" or (verdict := call.verdict) is None:
        return HANG if is_hang(call) else None
    cause = (verdict.cause or Cause.OUTAGE).value
    if verdict.reason == Reason.UNKNOWN_MODEL:
        # Only the detector knows whether this is a typo, or a model that used to be served.
        return Why(cause, Reason.UNKNOWN_MODEL.value)
    if verdict.fault == "customer" or verdict.scope is Scope.REQUEST:
        return None
    if call.own_key and verdict.scope is Scope.KEY:
        return None
    return Why(cause, verdict.reason and str(verdict.reason), verdict.fault, call.transport_code)


def _size_and_latency(call: Call, body_bytes: int | None) -> tuple[int, int]:
    """Each size class holds three times as many tokens as the one before."""
    tokens = call.input_tokens or (body_bytes or 0) // _BYTES_PER_TOKEN
    if call.stream and call.first_output_s is not None:
        return _threefold_steps(tokens / 1000), bucket_of(call.first_output_s)
    work = (call.output_tokens or 0) + tokens / _INPUT_TOKENS_PER_OUTPUT
    return -1 - _threefold_steps(work / 16), bucket_of(call.first_output_s or call.duration_s)


def _threefold_steps(ratio: float) -> int:
    return int(math.log(ratio, 3)) if ratio > 1 else 0


def bucket_of(seconds: float) -> int:
    if not _QUICKEST_S < seconds < math.inf:
        return 0
    return round(BUCKETS_PER_DOUBLING * math.log2(seconds / _QUICKEST_S))


def seconds_of(bucket: float) -> float:
    return round(_QUICKEST_S * math.pow(2, bucket / BUCKETS_PER_DOUBLING), 3)


def by_connection(minute: Minute) -> dict[str, dict[str, Counts]]:
    grouped: dict[str, dict[str, Counts]] = {}
    for (connection, model), counts in minute.items():
        grouped.setdefault(connection, {})[model] = counts
    return grouped
