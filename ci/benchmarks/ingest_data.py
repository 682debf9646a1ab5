"""Seeded data for the ingest benchmark: what a service exports, and a day of a gateway."""

import random
import time
import uuid
from collections.abc import Iterator

from msgspec.structs import replace
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.trace import SpanContext, SpanKind, Status, StatusCode

from tellwhy._internal import RequestRecord
from tellwhy_services.store import Store, schema
from tellwhy_services.store.requests import add_requests
from tellwhy_services.store.rows import own_span, span_row
from tellwhy_services.store.writes import insert_new

BATCH_SPANS = 512
_DAY_S = 86_400
# Recent enough that no lag is reported.
_RECENT_S = 200
_ACCOUNTS = 1000
_FAILING = 0.05
_FAILURES = (
    ("allowance_exhausted", 402, "quota", "key_cap"),
    ("rate_limited", 429, "rate", "throttled"),
    ("upstream_unavailable", 503, "outage", "overloaded"),
    ("bad_request", 400, "request", "context_too_long"),
)
_RESOURCE = Resource.create({"service.name": "benchmark"})


def otlp_batches(count: int) -> list[bytes]:
    """Protobuf requests as the stock exporter writes them."""
    records = _records(count * BATCH_SPANS // 2, seed=1, over_s=_RECENT_S)
    return [
        encode_spans(
            [span for _ in range(BATCH_SPANS // 2) for span in _spans(next(records))]
        ).SerializeToString()
        for _ in range(count)
    ]


def fill_with_a_day(store: Store, spans: int) -> list[RequestRecord]:
    """Writes what a gateway would have, and gives a sample of the requests."""
    sample, waiting = [], []
    for number, record in enumerate(_records(spans // 2, seed=2), 1):
        waiting.append(record)
        if number % (spans // 400) == 0:
            sample.append(record)
        if len(waiting) == 5000 or number == spans // 2:
            _write(store, waiting)
            waiting.clear()
    return sample


def _write(store: Store, records: list[RequestRecord]) -> None:
    rows = [span_row(own_span(span)) for record in records for span in _spans(record)]
    with store.write() as db:
        insert_new(db, schema.spans, rows)
        add_requests(db, records)


def _records(count: int, seed: int, over_s: float = _DAY_S) -> Iterator[RequestRecord]:
    chance, start = random.Random(seed), time.time() - over_s
    for number in range(count):
        record = RequestRecord(
            id=str(uuid.UUID(int=chance.getrandbits(128), version=4)),
            time=start + over_s * number / count,
            duration_s=chance.uniform(0.1, 3),
            trace_id=f"{chance.getrandbits(128):032x}",
            route="/v1/chat/completions",
            account_id=f"acct_{chance.randrange(_ACCOUNTS):016x}",
            connection=chance.choice(("primary", "backup")),
            model=f"model-{chance.randrange(5)}",
            upstream_request_id=f"gen-{chance.getrandbits(80):020X}",
            status=200,
            input_tokens=chance.randrange(4000),
            output_tokens=chance.randrange(800),
        )
        if chance.random() < _FAILING:
            code, status, cause, reason = chance.choice(_FAILURES)
            record = replace(
                record,
                code=code,
                status=status,
                cause=cause,
                reason=reason,
                sentence=f"This request failed. — Try again later. (req {record.id})",
                detail=f"The upstream said no to {record.upstream_request_id}.",
            )
        yield record


def _spans(record: RequestRecord) -> list[ReadableSpan]:
    shared = {
        "tellwhy.request_id": record.id,
        "http.request.method": "POST",
        "http.response.status_code": record.status,
    }
    if record.code:
        shared |= {"tellwhy.error.code": record.code, "tellwhy.error.detail": record.detail}
    served = {
        "tellwhy.account_id": record.account_id,
        "tellwhy.connection": record.connection,
        "http.route": record.route,
        "url.path": record.route,
        "url.scheme": "https",
    }
    called = {
        "url.full": f"https://upstream.example{record.route}",
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": record.model,
        "gen_ai.response.id": record.upstream_request_id,
        "gen_ai.usage.input_tokens": record.input_tokens,
        "gen_ai.usage.output_tokens": record.output_tokens,
    }
    trace_id = int(record.trace_id or "0", 16)
    server = SpanContext(trace_id, trace_id >> 64, is_remote=False)
    client = SpanContext(trace_id, trace_id % 2**64, is_remote=False)
    return [
        ReadableSpan(
            name,
            context,
            parent,
            _RESOURCE,
            shared | attributes,  # type: ignore[arg-type, operator]
            kind=kind,
            status=Status(StatusCode.ERROR if record.code else StatusCode.UNSET),
            start_time=int(record.time * 1e9),
            end_time=int((record.time + record.duration_s) * 1e9),
        )
        for name, kind, context, parent, attributes in (
            (f"chat {record.model}", SpanKind.CLIENT, client, server, called),
            (f"POST {record.route}", SpanKind.SERVER, server, None, served),
        )
    ]
