"""What a diagnosis says."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Self

from tellwhy._errors.codes import Cause, Scope


class Reason(StrEnum):
    """A cause in more detail. Each reason has one `cause`, and the `scope` that it usually has."""

    cause: Cause
    scope: Scope

    def __new__(cls, value: str, *meaning: Cause | Scope) -> Self:
        reason = str.__new__(cls, value)
        reason._value_ = value
        return reason

    def __init__(self, _: str, cause: Cause = Cause.OUTAGE, scope: Scope = Scope.UNKNOWN) -> None:
        self.cause = cause
        self.scope = scope

    NO_BALANCE = "no_balance", Cause.QUOTA, Scope.BALANCE
    KEY_CAP = "key_cap", Cause.QUOTA, Scope.KEY
    DAILY_CAP = "daily_cap", Cause.QUOTA, Scope.MODEL
    WEEKLY_CAP = "weekly_cap", Cause.QUOTA, Scope.MODEL
    QUOTA_SPENT = "quota_spent", Cause.QUOTA, Scope.UNKNOWN

    THROTTLED = "throttled", Cause.RATE, Scope.MODEL

    BAD_KEY = "bad_key", Cause.CREDENTIAL, Scope.KEY
    ACCOUNT_BLOCKED = "account_blocked", Cause.CREDENTIAL, Scope.KEY
    REGION_BLOCKED = "region_blocked", Cause.CREDENTIAL, Scope.UNKNOWN
    FORBIDDEN = "forbidden", Cause.CREDENTIAL, Scope.UNKNOWN

    # These are also the names of the catalogue's entries.
    UNPARSEABLE = "unparseable", Cause.REQUEST, Scope.REQUEST
    TOO_LARGE = "too_large", Cause.REQUEST, Scope.REQUEST
    CONTEXT_TOO_LONG = "context_too_long", Cause.REQUEST, Scope.REQUEST
    UNKNOWN_MODEL = "unknown_model", Cause.REQUEST, Scope.REQUEST
    CONTENT_REFUSED = "content_refused", Cause.REQUEST, Scope.REQUEST
    INVALID_PARAMETER = "invalid_parameter", Cause.REQUEST, Scope.REQUEST
    UNKNOWN_ROUTE = "unknown_route", Cause.REQUEST, Scope.REQUEST
    BAD_REQUEST = "bad_request", Cause.REQUEST, Scope.REQUEST

    OVERLOADED = "overloaded", Cause.OUTAGE, Scope.MODEL
    TIMEOUT = "timeout", Cause.OUTAGE, Scope.UNKNOWN
    UNREACHABLE = "unreachable", Cause.OUTAGE, Scope.UNKNOWN
    UNUSABLE_RESPONSE = "unusable_response", Cause.OUTAGE, Scope.UNKNOWN
    BROKEN_STREAM = "broken_stream", Cause.OUTAGE, Scope.UNKNOWN
    SERVER_ERROR = "server_error", Cause.OUTAGE, Scope.UNKNOWN


@dataclass(frozen=True, slots=True)
class Diagnosis:
    """Why an upstream's answer is a failure.

    `retry_after` is the upstream's own hint in seconds, not clamped. `detail` is one scrubbed line
    for the operator, and `rule` names the rule that decided. `facts` is all that a customer may be
    shown: `tokens` and `limit` as numbers, and the name of their own `parameter`.
    """

    cause: Cause
    reason: Reason
    scope: Scope
    retry_after: float | None
    detail: str
    rule: str
    facts: Mapping[str, int | str] = field(default_factory=dict, hash=False)
