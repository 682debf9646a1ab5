"""A `RequestRecord` as a row of `requests`, and back."""

from functools import lru_cache
from operator import attrgetter
from typing import Any

import msgspec
from msgspec.structs import asdict, replace
from sqlalchemy import select

from tellwhy._internal import Call, Evidence, RequestRecord, Verdict, judge
from tellwhy_services.alerts.counts import UNANSWERED_S
from tellwhy_services.store.rows import Row
from tellwhy_services.store.schema import requests

_COLUMNS = [name for name in RequestRecord.__struct_fields__ if name in requests.c]
_NOT_COLUMNS = [name for name in RequestRecord.__struct_fields__ if name not in requests.c]
# Selects all that `record_of` needs.
RECORD_ROWS = select(*requests.c[*dict.fromkeys([*_COLUMNS, "unanswered_s", "packed_calls"])])

# A stored call is a bit mask over these fields, then the values of those that differ from what
# its record implies. Its `time` counts from the record's. This order is the stored format, so add
# only at the end.
CALL_FIELDS = (
    *("time", "duration_s", "first_output_s", "outcome", "verdict", "silent_s", "connection"),
    *("model", "operation", "own_key", "stream", "status", "request_id", "input_tokens"),
    *("output_tokens", "source", "transport_code", "detail"),
)
_call_values = attrgetter(*CALL_FIELDS)
_pack = msgspec.msgpack.Encoder().encode

# For rows of release 234a4a4 and earlier, which stored no operation.
_OPERATION_OF_ROUTE = {
    "/v1/chat/completions": "chat",
    "/v1/completions": "text_completion",
    "/v1/embeddings": "embeddings",
    "/v1/responses": "chat",
    "/v1/responses/compact": "chat",
    "/v1/messages": "chat",
}


def row_of(record: RequestRecord, now: float) -> Row:
    row = asdict(record)
    for name in _NOT_COLUMNS:
        del row[name]
    row["received_at"] = None if record.service is None else now
    row["packed_calls"] = _pack_calls(record)
    return row


def record_of(row: Any) -> RequestRecord:
    """Of a row that has the columns of `RECORD_ROWS`. It has its verdict and its calls."""
    record = RequestRecord(**{name: getattr(row, name) for name in _COLUMNS})
    if row.packed_calls is None:
        return _upgraded(record, row.unanswered_s)
    calls = msgspec.msgpack.decode(row.packed_calls)
    return replace(record, calls=tuple(_unpack_call(record, *call) for call in calls))


def is_failed_call(call: Call) -> bool:
    """A failure or a hang. A caller who merely pressed stop is neither."""
    return call.outcome == "failed" or (call.silent_s or 0) >= UNANSWERED_S


def failed_call_rows(record: RequestRecord) -> list[Row]:
    return [
        {
            "request_id": record.id,
            "number": number,
            "time": call.time + call.duration_s,
            "connection": call.connection,
            "model": call.model,
            "account_id": record.account_id,
            "outcome": call.outcome,
            "covered": not (record.code or record.cancelled),
            "status": call.status,
            "fault": call.verdict and call.verdict.fault,
            "cause": call.verdict and call.verdict.cause and call.verdict.cause.value,
            "reason": call.verdict and call.verdict.reason and str(call.verdict.reason),
            "detail": call.detail,
        }
        for number, call in enumerate(record.calls)
        if is_failed_call(call)
    ]


def _implied_call(record: RequestRecord) -> Call:
    """A record repeats most of its last call. Stored calls depend on this, so it cannot change."""
    return Call(
        record.time,
        record.duration_s,
        "failed" if record.code else "abandoned" if record.cancelled else "served",
        connection=record.connection,
        model=record.model,
        operation=record.operation,
        own_key=record.own_key,
        stream=record.stream,
        status=record.upstream_status,
        request_id=record.upstream_request_id,
        input_tokens=record.input_tokens,
        output_tokens=record.output_tokens,
        source=record.source,
        transport_code=record.transport_code,
        detail=record.detail,
    )


def _pack_calls(record: RequestRecord) -> bytes:
    implied, packed = _call_values(_implied_call(record)), []
    for call in record.calls:
        values, mask = [], 0
        for bit, (value, expected) in enumerate(zip(_call_values(call), implied, strict=True)):
            if value != expected:
                mask |= 1 << bit
                values.append(value if bit else value - record.time)
        packed.append((mask, *values))
    return _pack(packed)


def _unpack_call(record: RequestRecord, mask: int, *values: Any) -> Call:
    names = (name for bit, name in enumerate(CALL_FIELDS) if mask >> bit & 1)
    # A later release may have added fields.
    changes = dict(zip(names, values, strict=False))
    changes["time"] = record.time + changes.get("time", 0)
    if verdict := changes.get("verdict"):
        changes["verdict"] = msgspec.convert(verdict[: len(Verdict._fields)], Verdict)
    return replace(_implied_call(record), **changes)


def _upgraded(record: RequestRecord, silent_s: float | None) -> RequestRecord:
    """Releases up to 234a4a4 stored the code, cause and reason, and only the last call."""
    operation = _OPERATION_OF_ROUTE.get(record.route or "") if record.inference else None
    record, verdict = replace(record, operation=operation), None
    if record.code:
        verdict = _judged(record.code, record.cause, record.reason, record.transport_code)
        verdict = verdict._replace(basis=record.basis)
        # A caller was told to retry a dead shared key when another connection would take over.
        lasting = verdict.lasting and not record.should_retry
        record = replace(record, fault=verdict.fault, lasting=lasting, scope=verdict.scope.value)
        made_a_call = record.source in ("transport", "response", "stream")
    else:
        made_a_call = bool(record.connection or record.upstream_status or record.model)
        made_a_call &= bool(record.connection or not record.cancelled)
    call = replace(_implied_call(record), verdict=verdict, silent_s=silent_s)
    return replace(record, calls=(call,) if made_a_call else ())


@lru_cache(maxsize=256)
def _judged(code: str, cause: str | None, reason: str | None, transport: str | None) -> Verdict:
    return judge(
        Evidence("service", code=code, cause=cause, reason=reason, transport_code=transport)
    )
