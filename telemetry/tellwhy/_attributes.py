"""Our span attributes. Users query them, so the names never change."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from opentelemetry.trace import Span

    from tellwhy._errors.failure import Failure

REQUEST_ID = "tellwhy.request_id"
CLIENT_REQUEST_ID = "tellwhy.client_request_id"
UPSTREAM_REQUEST_ID = "tellwhy.upstream_request_id"
ACCOUNT_ID = "tellwhy.account_id"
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
ERROR_DETAIL = "tellwhy.error.detail"
ERROR_TYPE = "error.type"


def record_failure(span: "Span", failure: "Failure") -> None:
    """Put a failure on a span. The span's status is the caller's to set."""
    values = {
        ERROR_CODE: failure.code,
        ERROR_KIND: failure.kind,
        ERROR_CAUSE: failure.cause,
        ERROR_REASON: failure.reason,
        ERROR_BASIS: failure.basis,
        ERROR_SENTENCE: failure.sentence,
        ERROR_DETAIL: failure.detail,
        ERROR_TYPE: failure.code or failure.kind,
    }
    span.set_attributes({name: str(value) for name, value in values.items() if value})
