"""The record of one finished request: the values that it is made from, and its span's view."""

from typing import TYPE_CHECKING, Any

from msgspec import Struct

from tellwhy import _attributes as attributes
from tellwhy._scrubbing import scrub

if TYPE_CHECKING:
    from tellwhy._context import RequestContext


class ConnectionFailure(Struct, frozen=True, gc=False):
    """A try that counts against a connection, or against one `model` on it.

    A bad request is none, and neither is the state of an account's own key.
    """

    connection: str
    reason: str
    model: str | None = None


class RequestRecord(Struct, frozen=True, gc=False):
    """A value, made once. Its text is scrubbed before it is put here.

    `code` is None for a success, and for a request that its caller `cancelled`. `status` is the
    one that went out, so a broken stream has 200 and a code.
    """

    id: str
    time: float
    duration_s: float = 0.0
    trace_id: str | None = None
    # None for our gateway. A record that was made from received spans names their service.
    service: str | None = None
    route: str | None = None
    # False for a route that works even on a spent key, such as a list of models.
    inference: bool = True
    account_id: str | None = None
    connection: str | None = None
    # Whether the call was paid with the account's own upstream key, stored or forwarded.
    own_key: bool = False
    model: str | None = None
    stream: bool = False
    body_bytes: int | None = None
    # From 0, where the caller's SDK tells it.
    attempt: int | None = None
    client_request_id: str | None = None
    upstream_request_id: str | None = None
    status: int | None = None
    upstream_status: int | None = None
    cancelled: bool = False
    # How long a caller that hung up had waited on a connection that sent it no output.
    unanswered_s: float | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    code: str | None = None
    should_retry: bool | None = None
    sentence: str | None = None
    cause: str | None = None
    reason: str | None = None
    # What the diagnosis rests on: `field`, `wording` or `status`. None where nothing was read.
    basis: str | None = None
    # Where it showed: `transport`, `response` or `stream`; with no call, `gateway` or `cooldown`.
    source: str | None = None
    transport_code: str | None = None
    detail: str | None = None
    # These include connections that were passed over for the one that answered.
    connection_failures: tuple[ConnectionFailure, ...] = ()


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
            "code": failure.code and failure.code.value,
            "should_retry": failure.should_retry,
            "sentence": scrub(failure.sentence),
            "cause": failure.cause and failure.cause.value,
            "reason": failure.reason and failure.reason.value,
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
