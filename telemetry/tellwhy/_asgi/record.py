"""The record of one finished request: the values that it is made from, and its span's view."""

from typing import TYPE_CHECKING, Any

from msgspec import Struct

from tellwhy import _attributes as attributes
from tellwhy._record import ConnectionFailure, RequestRecord
from tellwhy._scrubbing import scrub
from tellwhy._verdict.wording import verdict_of

if TYPE_CHECKING:
    from tellwhy._context import RequestContext


class Arrival(Struct, frozen=True, gc=False):
    """What is known of a request from its head."""

    time: float
    route: str | None
    inference: bool
    client_request_id: str | None
    attempt: int | None


class Payload(Struct, frozen=True, gc=False):
    """What is known of a request from its body."""

    model: str | None
    stream: bool
    size: int


class UpstreamCall(Struct, frozen=True, gc=False):
    """How one try at an upstream ended. The fields are those of `RequestRecord`."""

    connection: str | None = None
    source: str | None = None
    status: int | None = None
    request_id: str | None = None
    transport_code: str | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    unanswered_s: float | None = None
    held_against: ConnectionFailure | None = None


_NO_PAYLOAD = Payload(None, False, 0)
_NO_CALL = UpstreamCall(source="gateway")


def make_record(
    request: "RequestContext", arrival: Arrival, trace_id: int, now: float, *, cancelled: bool
) -> RequestRecord:
    payload, failure = request.payload or _NO_PAYLOAD, request.failure
    call = request.calls[-1] if request.calls else _NO_CALL
    outcome: dict[str, Any] = {"status": request.status}
    if failure:
        outcome = {
            "status": request.status or failure.status,
            **RequestRecord.verdict_fields(verdict_of(failure)),
            "should_retry": failure.should_retry,
            "sentence": scrub(failure.sentence),
            "basis": failure.basis,
            "source": call.source or "gateway",
            "transport_code": call.transport_code,
            "detail": failure.detail and scrub(failure.detail),
        }
    elif cancelled:
        outcome |= {"cancelled": True, "unanswered_s": call.unanswered_s}
    return RequestRecord(
        request.id,
        arrival.time,
        max(now - arrival.time, 0),
        f"{trace_id:032x}" if trace_id else None,
        route=arrival.route,
        inference=arrival.inference,
        account_id=request.account_id,
        connection=call.connection,
        own_key=request.own_key,
        model=payload.model,
        stream=payload.stream,
        body_bytes=payload.size or None,
        attempt=arrival.attempt,
        client_request_id=arrival.client_request_id,
        upstream_request_id=call.request_id,
        upstream_status=call.status,
        input_tokens=call.input_tokens,
        output_tokens=call.output_tokens,
        connection_failures=tuple(one.held_against for one in request.calls if one.held_against),
        **outcome,
    )


def span_attributes(record: RequestRecord) -> dict[str, Any]:
    """With the failure's own, these let the inspector make the same record from the span."""
    values = {
        "http.response.status_code": record.status,
        attributes.ACCOUNT_ID: record.account_id,
        attributes.OWN_KEY: record.own_key,
        attributes.CONNECTION: record.connection,
        attributes.UPSTREAM_REQUEST_ID: record.upstream_request_id,
        attributes.CANCELLED: record.cancelled,
    }
    return {name: value for name, value in values.items() if value}
