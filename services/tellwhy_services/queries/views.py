"""What the commands, the pages and the JSON API show. Field names are public."""

from collections.abc import Mapping
from typing import Any, Literal, Self, TypeVar

import msgspec
from msgspec import Struct

from tellwhy_services.times import iso

View = TypeVar("View", bound=Struct)
Fault = Literal["customer", "operator", "upstream"]
Outcome = Literal["succeeded", "failed", "cancelled"]
# The values of `basis` that make a cause a guess.
GUESSED = ("status", "conflict")


class Moment(float):
    """Unix seconds, which JSON shows as RFC 3339."""

    @classmethod
    def of(cls, timestamp: float | None) -> Self | None:
        return None if timestamp is None else cls(timestamp)


def view_of(view: type[View], row: Mapping[str, Any]) -> View:
    """From a row that has its fields, of which one is a `time`."""
    fields: dict[str, Any] = {name: row[name] for name in view.__struct_fields__}
    fields["time"] = Moment(row["time"])
    return view(**fields)


def as_json(view: object) -> Any:
    return msgspec.to_builtins(view, enc_hook=iso)


class RequestSummary(Struct, kw_only=True):
    """One request in a list. `code` is null unless it failed."""

    request_id: str
    time: Moment
    summary: str
    outcome: Outcome
    duration_s: float | None = None
    status: int | None = None
    code: str | None = None
    cause: str | None = None
    reason: str | None = None
    basis: str | None = None
    sentence: str | None = None
    detail: str | None = None
    account_id: str | None = None
    account_name: str | None = None
    connection: str | None = None
    model: str | None = None
    trace_id: str | None = None
    service: str | None = None

    @property
    def is_guess(self) -> bool:
        return self.basis in GUESSED


class Attempt(RequestSummary, kw_only=True):
    """`number` counts from 1."""

    number: int


class ModelCall(Struct, kw_only=True):
    """One attempt at a provider. `status` and `request_id` are the provider's.

    A failed one has its verdict, even if a retry or a backup made up for it.
    """

    time: Moment
    duration_s: float
    outcome: Literal["served", "failed", "abandoned"]
    summary: str
    connection: str | None
    model: str | None
    operation: str | None
    first_output_s: float | None
    status: int | None
    request_id: str | None
    detail: str | None
    cause: str | None = None
    reason: str | None = None
    fault: Fault | None = None
    incident_id: str | None = None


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

    The verdict is the gateway's own record. Only where it has none is `verdict_from` "spans", and
    `service` then names who sent them. A `basis` of "status" or "conflict" marks a guess.
    `attempts` includes this request. Unless `attempts_proven`, the others only look like retries
    of it, and their spans and logs are left out. `spans` is in tree order.
    With `forwarded_key`, the `own_key` was the caller's, passed on to another gateway.
    `matched` says how the request was found, if that was not by a sure id, and `not_found`
    lists the other ids of the search, which no stored request has. `other_spans` and `other_logs`
    are of the same trace, but not of this request. `same_id` lists other received requests that
    came with this one's id.
    """

    request_id: str | None
    trace_id: str | None = None
    trace_url: str | None = None
    time: Moment
    duration_s: float | None = None
    verdict_from: Literal["gateway", "spans"]
    outcome: Outcome
    summary: str
    code: str | None = None
    sentence: str | None = None
    cause: str | None = None
    reason: str | None = None
    basis: str | None = None
    detail: str | None = None
    unanswered_s: float | None = None
    waited_for: str | None = None
    fault: Fault | None = None
    lasting: bool = False
    what_to_check: str | None = None
    reply: str | None = None
    should_retry: bool | None = None
    status: int | None = None
    upstream_status: int | None = None
    transport_code: str | None = None
    account_id: str | None = None
    account_name: str | None = None
    key_id: str | None = None
    key_name: str | None = None
    connection: str | None = None
    own_key: bool = False
    forwarded_key: bool = False
    model: str | None = None
    service: str | None = None
    route: str | None = None
    stream: bool = False
    input_tokens: int | None = None
    output_tokens: int | None = None
    client_request_id: str | None = None
    upstream_request_id: str | None = None
    served_again_at: Moment | None = None
    matched: str | None = None
    not_found: list[str] = []
    calls: list[ModelCall] = []
    attempts: list[Attempt] = []
    attempts_proven: bool = True
    same_id: list[RequestSummary] = []
    spans: list[Span] = []
    more_spans: bool = False
    logs: list[LogLine] = []
    more_logs: bool = False
    other_spans: list[Span] = []
    other_logs: list[LogLine] = []
    events: list[Event] = []


class AccountName(Struct):
    """`name` is null for an account that only other services' spans have named."""

    id: str
    name: str | None


class Matches(Struct, kw_only=True):
    """The requests that a text could mean, the latest first, and the accounts that it names.

    `matched` says what they have in common with the text. `query` finds them again, and holds
    nothing but stored text. `oldest` is how far back the store reaches. `not_found` lists the ids
    of the text that no stored request has, where something else in it matched.
    """

    matches: list[RequestSummary]
    more: bool
    oldest: Moment | None
    total: int
    offset: int = 0
    matched: str | None = None
    query: str | None = None
    accounts: list[AccountName] = []
    total_accounts: int = 0
    client_timeout: bool = False
    not_found: list[str] = []


class FailurePage(Struct):
    """The latest first. Give `next` as `before`, or `previous` as `after`, for another page.

    `not_stored` is how many more the overview counts, of which no record is kept.
    """

    failures: list[RequestSummary]
    next: str | None
    previous: str | None
    total: int
    offset: int
    not_stored: int = 0


class Acknowledgement(Struct):
    time: Moment
    note: str


class DarkAccount(Struct, kw_only=True):
    """`failures` counts those that no success has cleared.

    `code` and `request_id` are of the latest failure that cannot pass by itself, or else of the
    latest. One that is not `registered` is known only from received spans, and its name is its id.
    `incident_id` is of the incident that explains it. With `ended_at`, the cause is over and the
    account has not called since.
    """

    account_id: str
    account_name: str
    registered: bool
    since: Moment
    failures: int
    code: str
    reason: str | None
    summary: str | None
    request_id: str
    last_failure_at: Moment
    last_success_at: Moment | None
    fault: str | None = None
    incident_id: str | None = None
    acknowledged: Acknowledgement | None = None
    ended_at: Moment | None = None


class DarkPage(Struct, kw_only=True):
    """The worst first. Those in `not_yet` will be dark if they go on failing.

    `ended` has those whose cause ended in the last day, and that have not called since.
    """

    accounts: list[DarkAccount]
    total: int
    offset: int
    not_yet: list[DarkAccount]
    total_not_yet: int
    ended: list[DarkAccount] = []
    total_ended: int = 0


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


ConnectionState = Literal[
    "never_called", "no_success", "ok", "untried", "failing", "not_answering", "dark"
]


class Connection(Struct, kw_only=True):
    """`no_success` has been called, but has neither served a request nor failed. `untried` has
    failed since its last success, but has no incident.
    From `untried` on, `since` to `request_id` say what failed.

    `failing`, `not_answering` and `dark` mean that `incident_id` is open. `troubles` is what the
    circuit breaker holds. One that is not `configured` is known only from received spans.
    """

    name: str
    models: list[str]
    state: ConnectionState
    last_success_at: Moment | None
    since: Moment | None = None
    failures: int = 0
    last_failure_at: Moment | None = None
    reason: str | None = None
    summary: str | None = None
    what_to_check: str | None = None
    request_id: str | None = None
    incident_id: str | None = None
    configured: bool = True
    troubles: list[Trouble]


class SetAsideEvent(Struct):
    """An event that a sink has refused, with what the sink said."""

    id: str
    event: str
    error: str
    refused_at: Moment


class Sink(Struct, kw_only=True):
    """`backlog` counts the events that wait for it, and `attempts` the failures in a row."""

    name: str
    type: str
    destination: str
    state: Literal["up_to_date", "behind", "failing", "stopped"]
    backlog: int
    attempts: int
    last_error: str | None
    oldest_waiting_at: Moment | None
    last_delivered_at: Moment | None
    last_error_at: Moment | None
    next_attempt_at: Moment | None
    set_aside: int
    # The oldest of them.
    set_aside_events: list[SetAsideEvent]

    @property
    def is_failing(self) -> bool:
        return self.state in ("failing", "stopped")


class AccountKey(Struct):
    """One that is not `active` was revoked or replaced."""

    id: str
    name: str | None
    active: bool


class Account(Struct, kw_only=True):
    id: str
    name: str
    status: str
    rate_limit: str | None
    limit_usd: float | None
    connection: str | None
    has_key: bool
    keys: list[AccountKey]
    has_upstream_key: bool
    allow_shared_keys: bool
    created_at: Moment


class AccountWithKey(Account, kw_only=True):
    """A key that we made is shown this once. It is null if you gave the key."""

    key: str | None


class AccountWithNewKey(AccountWithKey, kw_only=True):
    key_id: str


class AccountStory(Account, kw_only=True):
    """One that only received spans have named is not `registered`, and has no name or status."""

    name: str | None  # type: ignore[assignment]
    status: str | None  # type: ignore[assignment]
    created_at: Moment | None  # type: ignore[assignment]
    registered: bool
    dark: DarkAccount | None
    last_success_at: Moment | None
    recent: list[RequestSummary]


class AccountPage(Struct):
    """In the order of their names. `next` is the `after` of the page after this one."""

    accounts: list[Account]
    next: str | None
    total: int


class EventPage(Struct):
    """The oldest first. Keep `cursor`, and give it as `after` to get what came since."""

    events: list[Event]
    cursor: int
    more: bool
