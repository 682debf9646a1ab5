"""The one table of reasons: each one's cause, reach, wording and usual fault."""

from enum import StrEnum
from typing import NamedTuple, Self

from tellwhy._errors.codes import Cause, Fault, Scope


class _Row(NamedTuple):
    name: str
    cause: Cause | None
    scope: Scope
    fault: Fault
    entry: str
    summary: str


class AnyReason(StrEnum):
    """A row of the table. `summary` is for the operator.

    `fault` and `entry`, the catalogue's words for the customer, are what the verdict starts from.
    """

    scope: Scope
    fault: Fault
    entry: str
    summary: str

    def __new__(cls, name: str, *_: object) -> Self:
        reason = str.__new__(cls, name)
        reason._value_ = name
        return reason

    def __init__(self, *row: object) -> None:
        vars(self).update(zip(_Row._fields[1:], row[1:], strict=True))


def _quota(name: str, scope: Scope, summary: str, entry: str = "allowance_exhausted") -> _Row:
    return _Row(name, Cause.QUOTA, scope, "operator", entry, summary)


def _credential(name: str, scope: Scope, summary: str) -> _Row:
    return _Row(name, Cause.CREDENTIAL, scope, "operator", "upstream_refused", summary)


def _rate(name: str, scope: Scope, fault: Fault, summary: str) -> _Row:
    return _Row(name, Cause.RATE, scope, fault, "rate_limited", summary)


def _request(name: str, summary: str, entry: str | None = None) -> _Row:
    return _Row(name, Cause.REQUEST, Scope.REQUEST, "customer", entry or name, summary)


def _outage(name: str, scope: Scope, fault: Fault, summary: str) -> _Row:
    return _Row(name, Cause.OUTAGE, scope, fault, "upstream_unavailable", summary)


def _misconfigured(name: str, summary: str) -> _Row:
    return _Row(name, Cause.OUTAGE, Scope.UNKNOWN, "operator", "upstream_refused", summary)


def _not_admitted(name: str, summary: str, entry: str | None = None) -> _Row:
    return _Row(name, None, Scope.KEY, "customer", entry or name, summary)


class Reason(AnyReason):
    """What an upstream's error means. Each has one `cause`, and the `scope` that it usually has."""

    cause: Cause

    NO_BALANCE = _quota("no_balance", Scope.BALANCE, "The balance at the provider is empty")
    KEY_CAP = _quota("key_cap", Scope.KEY, "The upstream key reached its spending limit")
    DAILY_CAP = _quota(
        "daily_cap", Scope.MODEL, "The daily quota at the provider is spent", "allowance_daily"
    )
    WEEKLY_CAP = _quota(
        "weekly_cap", Scope.MODEL, "The weekly quota at the provider is spent", "allowance_weekly"
    )
    QUOTA_SPENT = _quota("quota_spent", Scope.UNKNOWN, "The quota at the provider is spent")
    SHARED_BUDGET = _quota(
        "shared_budget",
        Scope.BALANCE,
        "A budget that the upstream's keys share is spent",
        "upstream_refused",
    )

    THROTTLED = _rate("throttled", Scope.MODEL, "upstream", "The provider's rate limit was reached")

    BAD_KEY = _credential("bad_key", Scope.KEY, "The provider refuses the upstream key")
    ACCOUNT_BLOCKED = _credential(
        "account_blocked", Scope.KEY, "The account at the provider is blocked"
    )
    REGION_BLOCKED = _credential(
        "region_blocked", Scope.UNKNOWN, "The provider does not serve this region"
    )
    FORBIDDEN = _credential("forbidden", Scope.UNKNOWN, "The upstream forbids the call")

    UNPARSEABLE = _request("unparseable", "The request body is not a JSON object")
    TOO_LARGE = _request("too_large", "The request is too large")
    CONTEXT_TOO_LONG = _request("context_too_long", "The prompt is too long for the model")
    UNKNOWN_MODEL = _request("unknown_model", "The model is unknown")
    CONTENT_REFUSED = _request("content_refused", "The content was refused")
    INVALID_PARAMETER = _request("invalid_parameter", "A parameter is missing or invalid")
    UNKNOWN_ROUTE = _request("unknown_route", "There is no such route")
    BAD_REQUEST = _request("bad_request", "The upstream rejected the request")

    OVERLOADED = _outage("overloaded", Scope.MODEL, "upstream", "The provider is overloaded")
    TIMEOUT = _outage("timeout", Scope.UNKNOWN, "upstream", "The upstream timed out")
    UNREACHABLE = _outage(
        "unreachable", Scope.UNKNOWN, "upstream", "The upstream cannot be reached"
    )
    UNUSABLE_RESPONSE = _outage(
        "unusable_response", Scope.UNKNOWN, "upstream", "The upstream's answer is not usable"
    )
    BROKEN_STREAM = _outage(
        "broken_stream", Scope.UNKNOWN, "upstream", "The upstream's stream broke off"
    )
    SERVER_ERROR = _outage(
        "server_error", Scope.UNKNOWN, "upstream", "The upstream had a server error"
    )


class GatewayReason(AnyReason):
    """What no single error says, and only whoever served the request can know."""

    cause: Cause | None

    MISSING_KEY = _not_admitted("missing_key", "The request has no API key", "key_invalid")
    UNKNOWN_KEY = _not_admitted("unknown_key", "The API key is not recognised", "key_invalid")
    ROTATED_KEY = _not_admitted(
        "rotated_key", "The caller still uses a replaced or revoked key", "key_invalid"
    )
    SUBSCRIPTION_PAST_DUE = _not_admitted("subscription_past_due", "The subscription is past due")
    SUBSCRIPTION_CANCELLED = _not_admitted(
        "subscription_cancelled", "The subscription is cancelled"
    )
    SUBSCRIPTION_INACTIVE = _not_admitted("subscription_inactive", "The subscription is not active")

    ACCOUNT_RATE_LIMIT = _rate(
        "account_rate_limit", Scope.KEY, "customer", "The account is over its rate limit"
    )

    SLOW_CLIENT = _request("slow_client", "The caller sent its request too slowly", "unparseable")
    UNKNOWN_RESPONSE = _request(
        "unknown_response", "The account has no stored response with this id"
    )

    OVER_CAPACITY = _outage("over_capacity", Scope.REQUEST, "operator", "The gateway is full")
    STORE_UNAVAILABLE = _outage(
        "store_unavailable", Scope.REQUEST, "operator", "The gateway could not use its store"
    )
    SHUTDOWN = _outage(
        "shutdown", Scope.REQUEST, "operator", "The gateway stopped during the request"
    )
    CRASH = _outage("crash", Scope.REQUEST, "operator", "The service crashed on this request")
    NOT_ANSWERING = _outage(
        "not_answering",
        Scope.UNKNOWN,
        "upstream",
        "The connection is not answering, and callers give up on it",
    )
    WRONG_PATH = _misconfigured("wrong_path", "The upstream does not have this route")
    REFUSES_EVERYONE = _misconfigured(
        "refuses_everyone", "The upstream calls every account's request bad"
    )

    UNREADABLE_UPSTREAM_KEY = _credential(
        "unreadable_upstream_key", Scope.KEY, "The account's upstream key cannot be decrypted"
    )
    UNKNOWN_CONNECTION = _credential(
        "unknown_connection", Scope.KEY, "The account's connection is not in the config"
    )


REASONS: dict[str, Reason | GatewayReason] = {
    reason.value: reason for table in (Reason, GatewayReason) for reason in table
}
