"""What is known of one finished request."""

from msgspec import Struct


class ConnectionFailure(Struct, frozen=True, gc=False):
    """A try that counts against a connection, or against one `model` on it.

    A bad request is none, and neither is the state of an account's own key.
    """

    connection: str
    reason: str
    model: str | None = None


class RequestRecord(Struct, gc=False):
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
    # How long a caller that hung up had waited on a connection that sent it nothing.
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
