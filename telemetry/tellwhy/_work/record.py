"""The record of finished work."""

from typing import Any

from opentelemetry.trace import SpanContext

from tellwhy._record import Call, RequestRecord
from tellwhy._scrubbing import scrub
from tellwhy._verdict.wording import verdict_of
from tellwhy._work.work import Work

_NO_CALL = Call(0)


def make_record(
    work: Work, started_at: float, duration_s: float, ids: SpanContext, *, cancelled: bool
) -> RequestRecord:
    failure, route = work.failure, work.route
    call = work.calls[-1] if work.calls else _NO_CALL
    outcome: dict[str, Any] = {"status": work.status}
    if failure:
        outcome = {
            **RequestRecord.verdict_fields(verdict_of(failure)),
            "status": work.status or failure.status,
            "should_retry": failure.should_retry,
            "sentence": scrub(failure.sentence),
            "basis": failure.basis,
            "source": call.source or work.source,
            "transport_code": call.transport_code,
            "detail": failure.detail and scrub(failure.detail),
        }
    elif cancelled:
        outcome["cancelled"] = True
    return RequestRecord(
        work.id,
        started_at,
        duration_s,
        f"{ids.trace_id:032x}" if ids.trace_id else None,
        f"{ids.span_id:016x}" if ids.span_id else None,
        route=route.path if route else None,
        inference=bool(route and route.operation),
        operation=route.operation if route else None,
        account_id=work.account_id,
        key_id=work.key_id,
        connection=call.connection or work.connection,
        own_key=work.own_key,
        model=work.model,
        stream=work.asks_for_stream,
        body_bytes=work.body_bytes or None,
        attempt=work.attempt,
        client_request_id=work.client_request_id,
        upstream_request_id=call.request_id,
        upstream_status=call.status,
        input_tokens=call.input_tokens,
        output_tokens=call.output_tokens,
        calls=tuple(work.calls),
        **outcome,
    )
