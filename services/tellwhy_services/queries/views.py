"""What the commands, the pages and the JSON API show. Field names are public and never change."""

from typing import Any, Literal, Self

import msgspec
from msgspec import Struct

from tellwhy._internal import Fault
from tellwhy_services.times import iso


class Moment(float):
    """Unix seconds, which JSON shows as RFC 3339."""

    @classmethod
    def of(cls, timestamp: float | None) -> Self | None:
        return None if timestamp is None else cls(timestamp)


def as_json(view: object) -> Any:
    return msgspec.to_builtins(view, enc_hook=iso)


class RequestSummary(Struct, kw_only=True):
    """One request in a list. `code` is null unless it failed."""

    request_id: str
    time: Moment
    summary: str
    duration_s: float | None = None
    status: int | None = None
    code: str | None = None
    cause: str | None = None
    reason: str | None = None
    sentence: str | None = None
    detail: str | None = None
    account_id: str | None = None
    account_name: str | None = None
    connection: str | None = None
    model: str | None = None
    trace_id: str | None = None


class SpanEvent(Struct):
    name: str
    time: Moment
    attributes: dict[str, Any]


class Span(Struct, kw_only=True):
    """`own` is true when the gateway recorded it, and false when it was sent from outside."""

    trace_id: str
    span_id: str
    parent_id: str | None
    request_id: str | None
    depth: int
    own: bool
    service: str | None
    name: str
    kind: str
    time: Moment
    duration_s: float
    failed: bool
    status: str
    status_message: str | None
    attributes: dict[str, Any]
    events: list[SpanEvent]


class LogLine(Struct, kw_only=True):
    time: Moment
    level: str
    service: str | None
    message: str
    request_id: str | None
    own: bool
    attributes: dict[str, Any]


class Event(Struct, kw_only=True):
    id: str
    event: str
    time: Moment
    account_id: str | None
    request_id: str | None
    properties: dict[str, Any]


class Story(Struct, kw_only=True):
    """One request's whole story.

    The verdict is the gateway's own record. Only where it has none is `verdict_from` "spans".
    `attempts` holds every attempt of the call, this one included, and `spans` is in tree order.
    """

    request_id: str | None
    trace_id: str | None = None
    time: Moment
    duration_s: float | None = None
    verdict_from: Literal["gateway", "spans"]
    outcome: Literal["succeeded", "failed", "cancelled"]
    summary: str
    code: str | None = None
    sentence: str | None = None
    cause: str | None = None
    reason: str | None = None
    detail: str | None = None
    fault: Fault | None = None
    what_to_check: str | None = None
    reply: str | None = None
    should_retry: bool | None = None
    status: int | None = None
    upstream_status: int | None = None
    transport_code: str | None = None
    account_id: str | None = None
    account_name: str | None = None
    connection: str | None = None
    own_key: bool = False
    model: str | None = None
    route: str | None = None
    stream: bool = False
    input_tokens: int | None = None
    output_tokens: int | None = None
    client_request_id: str | None = None
    upstream_request_id: str | None = None
    served_again_at: Moment | None = None
    attempts: list[RequestSummary] = []
    spans: list[Span] = []
    more_spans: bool = False
    logs: list[LogLine] = []
    more_logs: bool = False
    events: list[Event] = []


class Matches(Struct, kw_only=True):
    """Several requests, or none. `oldest` is how far back the store reaches."""

    matches: list[RequestSummary]
    more: bool
    oldest: Moment | None


class FailurePage(Struct):
    """The latest first. `next` is the `before` of the page after this one."""

    failures: list[RequestSummary]
    next: str | None


class DarkAccount(Struct, kw_only=True):
    """`failures` counts those since its last success. `code` and `request_id` are the latest's."""

    account_id: str
    account_name: str
    since: Moment
    failures: int
    code: str
    summary: str | None
    request_id: str
    last_failure_at: Moment
    last_success_at: Moment | None


class Period(Struct):
    """One bar of the chart. `failed` is by code."""

    start: Moment
    ok: int
    failed: dict[str, int]


class FrequentCause(Struct, kw_only=True):
    summary: str
    code: str
    cause: str | None
    reason: str | None
    connection: str | None
    count: int


class Trouble(Struct, kw_only=True):
    """What is wrong with a connection, or with one `model` on it."""

    model: str | None
    summary: str
    what_to_check: str | None
    failing_since: Moment | None
    last_error: str | None
    last_error_at: Moment | None
    last_error_type: str | None
    last_error_source: str | None
    last_status: int | None
    last_request_id: str | None
    backoff_level: int
    cooldown_until: Moment | None


class Connection(Struct):
    """It is healthy when it has no `troubles`."""

    name: str
    models: list[str]
    troubles: list[Trouble]


class Overview(Struct, kw_only=True):
    """`dark` has every account that has failed with no success since, for however long."""

    since: Moment
    period_s: int
    requests: int
    failures: dict[str, int]
    periods: list[Period]
    causes: list[FrequentCause]
    dark: list[DarkAccount]
    unhealthy: list[Connection]


class Account(Struct, kw_only=True):
    id: str
    name: str
    status: str
    limit_usd: float | None
    connection: str | None
    has_upstream_key: bool
    created_at: Moment


class AccountWithKey(Account, kw_only=True):
    """The key is shown this once."""

    key: str


class AccountStory(Account, kw_only=True):
    dark: DarkAccount | None
    last_success_at: Moment | None
    recent: list[RequestSummary]


class AccountPage(Struct):
    """In the order of their names. `next` is the `after` of the page after this one."""

    accounts: list[Account]
    next: str | None


class EventPage(Struct):
    """The oldest first. Keep `cursor`, and give it as `after` to get what came since."""

    events: list[Event]
    cursor: int
    more: bool
