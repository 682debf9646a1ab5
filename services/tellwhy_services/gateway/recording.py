"""Opens and closes the record of a request."""

import asyncio
import time
from collections.abc import Mapping

from opentelemetry import trace
from starlette.requests import ClientDisconnect

from tellwhy import Failure, scrub
from tellwhy._internal import RequestRecord, attributes, callers_text, failure_of_crash
from tellwhy_services.gateway.refusal import Refusal


def open_record(request_id: str, headers: Mapping[bytes, bytes]) -> RequestRecord:
    record = RequestRecord(request_id, time.time())
    if trace_id := trace.get_current_span().get_span_context().trace_id:
        record.trace_id = f"{trace_id:032x}"
    if callers_id := headers.get(b"x-request-id"):
        record.client_request_id = callers_text(callers_id.decode("latin-1"))
    attempt = headers.get(b"x-stainless-retry-count", b"")
    if attempt.isdigit() and len(attempt) < 4:
        record.attempt = int(attempt)
    return record


def close_record(record: RequestRecord, error: BaseException | None) -> None:
    record.duration_s = max(time.time() - record.time, 0)
    span = trace.get_current_span()
    if record.connection:
        span.set_attribute(attributes.CONNECTION, record.connection)
    if record.upstream_request_id:
        span.set_attribute(attributes.UPSTREAM_REQUEST_ID, record.upstream_request_id)
    if isinstance(error, ClientDisconnect | asyncio.CancelledError):
        record.cancelled = True
    elif isinstance(error, Failure):
        if isinstance(error, Refusal):
            record.source, record.reason = "gateway", error.reason
        _note_failure(record, error)
    elif error:
        record.source, record.reason = "gateway", "crash"
        _note_failure(record, failure_of_crash(error))


def _note_failure(record: RequestRecord, failure: Failure) -> None:
    record.status = record.status or failure.status
    record.code = failure.code and failure.code.value
    record.should_retry = failure.should_retry
    record.sentence = scrub(failure.sentence)
    record.cause = failure.cause and failure.cause.value
    record.detail = failure.detail and scrub(failure.detail)
