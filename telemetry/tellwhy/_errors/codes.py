"""The vocabulary of failure: what the customer is told, and what really happened upstream."""

from enum import StrEnum
from typing import Literal, NamedTuple

Fault = Literal["customer", "operator", "upstream"]


class Kind(StrEnum):
    """How a caller should treat a failure."""

    QUOTA_EXHAUSTED = "quota_exhausted"
    AUTH_INVALID = "auth_invalid"
    RATE_LIMIT = "rate_limit"
    TRANSIENT = "transient"
    UNRECOVERABLE = "unrecoverable"

    @property
    def retryable(self) -> bool:
        return self in (Kind.RATE_LIMIT, Kind.TRANSIENT)


class Code(StrEnum):
    """What the customer is told. There is no seventh code."""

    ALLOWANCE_EXHAUSTED = "allowance_exhausted"
    KEY_INVALID = "key_invalid"
    SUBSCRIPTION_INACTIVE = "subscription_inactive"
    RATE_LIMITED = "rate_limited"
    UPSTREAM_UNAVAILABLE = "upstream_unavailable"
    BAD_REQUEST = "bad_request"

    @property
    def status(self) -> int:
        return _STATUS_AND_KIND[self][0]

    @property
    def kind(self) -> Kind:
        return _STATUS_AND_KIND[self][1]


class Cause(StrEnum):
    """What really happened upstream."""

    QUOTA = "quota"
    RATE = "rate"
    CREDENTIAL = "credential"
    REQUEST = "request"
    OUTAGE = "outage"

    @property
    def kind(self) -> Kind:
        """The kind for a caller that talks straight to the provider."""
        return _KIND_OF_CAUSE[self]


class Scope(StrEnum):
    """How far an upstream failure reaches."""

    REQUEST = "request"
    MODEL = "model"
    KEY = "key"
    BALANCE = "balance"
    UNKNOWN = "unknown"


class Verdict(NamedTuple):
    """What one failure comes to. Only `judge` makes one."""

    code: Code
    cause: Cause | None
    reason: str | None
    fault: Fault
    # It cannot pass by itself: a person must act, or a period must end.
    lasting: bool
    scope: Scope
    # The catalogue's entry that words it.
    entry: str
    # What its diagnosis rests on. None where no error was read.
    basis: str | None = None

    @property
    def should_retry(self) -> bool:
        return self.code.kind.retryable and not self.lasting


_STATUS_AND_KIND = {
    Code.ALLOWANCE_EXHAUSTED: (402, Kind.QUOTA_EXHAUSTED),
    Code.KEY_INVALID: (401, Kind.AUTH_INVALID),
    Code.SUBSCRIPTION_INACTIVE: (402, Kind.AUTH_INVALID),
    Code.RATE_LIMITED: (429, Kind.RATE_LIMIT),
    Code.UPSTREAM_UNAVAILABLE: (503, Kind.TRANSIENT),
    Code.BAD_REQUEST: (400, Kind.UNRECOVERABLE),
}

_KIND_OF_CAUSE = {
    Cause.QUOTA: Kind.QUOTA_EXHAUSTED,
    Cause.RATE: Kind.RATE_LIMIT,
    Cause.CREDENTIAL: Kind.AUTH_INVALID,
    Cause.REQUEST: Kind.UNRECOVERABLE,
    Cause.OUTAGE: Kind.TRANSIENT,
}
