"""What the gateway knows of one request."""

from msgspec import Struct


class RequestRecord(Struct):
    """One row of `requests`. Its text is scrubbed before it is put here.

    `code` is None for a success, and for a request that its caller `cancelled`. `status` is the
    one that went out, so a broken stream has 200 and a code. `source` says where the failure
    showed: `transport`, `response` or `stream`; with no call, `gateway` or `cooldown`. `attempt`
    counts from 0, where the caller's SDK tells it. `own_key` is true when the call was paid with
    the account's own upstream key.
    """

    id: str
    time: float
    duration_s: float = 0.0
    trace_id: str | None = None
    route: str | None = None
    account_id: str | None = None
    connection: str | None = None
    own_key: bool = False
    model: str | None = None
    stream: bool = False
    body_bytes: int | None = None
    attempt: int | None = None
    client_request_id: str | None = None
    upstream_request_id: str | None = None
    status: int | None = None
    upstream_status: int | None = None
    cancelled: bool = False
    input_tokens: int | None = None
    output_tokens: int | None = None
    code: str | None = None
    should_retry: bool | None = None
    sentence: str | None = None
    cause: str | None = None
    reason: str | None = None
    source: str | None = None
    transport_code: str | None = None
    detail: str | None = None
