"""Our span attributes, and how a failure and a call are written in them. The names never change."""

from functools import lru_cache
from typing import TYPE_CHECKING, Any

from tellwhy._errors.codes import Verdict
from tellwhy._errors.failure import Failure
from tellwhy._record import Call
from tellwhy._scrubbing import scrub, scrub_emails
from tellwhy._verdict.wording import verdict_of

if TYPE_CHECKING:
    from opentelemetry.trace import Span

# `request` or `job`, on the span of a unit of work.
WORK = "tellwhy.work"
REQUEST_ID = "tellwhy.request_id"
CLIENT_REQUEST_ID = "tellwhy.client_request_id"
UPSTREAM_REQUEST_ID = "tellwhy.upstream_request_id"
ACCOUNT_ID = "tellwhy.account_id"
KEY_ID = "tellwhy.key_id"
LIMIT_USD = "tellwhy.limit_usd"
TRIALING = "tellwhy.trialing"
# `served`, `failed` or `abandoned`, on the span of one attempt at a provider.
CALL_OUTCOME = "tellwhy.call.outcome"
SILENT_S = "tellwhy.silent_s"
CONNECTION = "tellwhy.connection"
CANCELLED = "tellwhy.cancelled"
EVENT_ID = "tellwhy.event.id"
OWN_KEY = "tellwhy.own_key"
ERROR_REASON = "tellwhy.error.reason"
ERROR_BASIS = "tellwhy.error.basis"
ERROR_CODE = "tellwhy.error.code"
ERROR_KIND = "tellwhy.error.kind"
ERROR_CAUSE = "tellwhy.error.cause"
ERROR_SENTENCE = "tellwhy.error.sentence"
# The app caught the failure and answered in its own words, so the sentence did not go out.
ERROR_CAUGHT = "tellwhy.error.caught"
ERROR_DETAIL = "tellwhy.error.detail"
ERROR_FAULT = "tellwhy.error.fault"
ERROR_LASTING = "tellwhy.error.lasting"
ERROR_SCOPE = "tellwhy.error.scope"
ERROR_SOURCE = "tellwhy.error.source"
ERROR_TRANSPORT_CODE = "tellwhy.error.transport_code"
LOG_RECORD_UID = "log.record.uid"
ERROR_TYPE = "error.type"


def record_failure(span: "Span", failure: Failure) -> None:
    """Put a failure on a span. The span's status is the caller's to set."""
    span.set_attributes(_failure_attributes(failure))


def call_attributes(call: Call, failure: Failure | None = None) -> dict[str, Any]:
    """What a call's span gains as it ends. `failure` is its verdict, in words."""
    values = {
        CALL_OUTCOME: call.outcome,
        "http.response.status_code": call.status,
        "gen_ai.response.time_to_first_chunk": call.first_output_s,
        "gen_ai.usage.input_tokens": call.input_tokens,
        "gen_ai.usage.output_tokens": call.output_tokens,
        UPSTREAM_REQUEST_ID: call.request_id,
        OWN_KEY: call.own_key or None,
    }
    if call.outcome == "abandoned":
        values |= {CANCELLED: True, SILENT_S: call.silent_s}
    elif call.verdict:
        values |= {
            ERROR_SOURCE: call.source,
            ERROR_TRANSPORT_CODE: call.transport_code,
            ERROR_DETAIL: call.detail,
            **(_failure_attributes(failure) if failure else _verdict_attributes(call.verdict)),
        }
    return {name: value for name, value in values.items() if value is not None}


def _failure_attributes(failure: Failure) -> dict[str, Any]:
    # Scrubbed here, because a tracer provider of the host's own exports spans as they are.
    values = _verdict_attributes(verdict_of(failure)) | {
        ERROR_KIND: failure.kind.value,
        ERROR_SENTENCE: scrub(failure.sentence),
    }
    if failure.detail:
        values[ERROR_DETAIL] = scrub_emails(scrub(failure.detail))
    if failure.basis:
        values[ERROR_BASIS] = failure.basis
    if failure.code is None:
        # A provider's own error, as a caller reads it, has none of our codes.
        del values[ERROR_CODE]
        values[ERROR_TYPE] = failure.kind.value
    return values


@lru_cache(maxsize=256)
def _verdict_attributes(verdict: Verdict) -> dict[str, Any]:
    """The result is shared, so callers copy it."""
    words = {
        ERROR_CODE: verdict.code,
        ERROR_TYPE: verdict.code,
        ERROR_KIND: verdict.code.kind,
        ERROR_CAUSE: verdict.cause,
        ERROR_REASON: verdict.reason,
        ERROR_BASIS: verdict.basis,
        ERROR_FAULT: verdict.fault,
        ERROR_SCOPE: verdict.scope,
    }
    return {name: str(word) for name, word in words.items() if word} | {
        ERROR_LASTING: verdict.lasting
    }
