"""What one failure does to a connection's health. No I/O, and the time is passed in."""

from dataclasses import replace
from typing import NamedTuple

from tellwhy import Cause, Diagnosis, Failure, Reason, Scope
from tellwhy._internal import GatewayReason, Verdict
from tellwhy_services.store.health import Health

# The first cooldown and the longest, in seconds. Each level doubles it.
_RANGE_OF_CAUSE = {
    Cause.OUTAGE: (5, 300),
    Cause.RATE: (2, 60),
    Cause.QUOTA: (30, 900),
    Cause.CREDENTIAL: (30, 900),
    Cause.REQUEST: (30, 900),
}
_RANGE_OF_REASON: dict[str | None, tuple[int, int]] = {
    Reason.DAILY_CAP: (300, 3600),
    Reason.WEEKLY_CAP: (300, 3600),
    GatewayReason.WRONG_PATH: (30, 900),
    GatewayReason.REFUSES_EVERYONE: (30, 900),
    # Each probe of such a connection costs a customer a whole timeout.
    GatewayReason.NOT_ANSWERING: (60, 900),
}
# Calling again cannot help with these, so with no other connection the caller is refused.
_BLOCKING_CAUSES = (Cause.RATE, Cause.QUOTA, Cause.CREDENTIAL)
_MAX_LEVEL = 16


class FailedCall(NamedTuple):
    verdict: Verdict
    detail: str
    source: str
    started_at: float
    retry_after: float | None = None
    status: int | None = None
    transport_code: str | None = None
    # No byte of the request was sent, so nothing in it can have caused the failure.
    never_connected: bool = False
    request_id: str | None = None

    @property
    def cause(self) -> Cause:
        return self.verdict.cause or Cause.OUTAGE


def noted(call: FailedCall, health: Health, now: float) -> Health:
    """The error is shown to the operator, and no request is routed by it."""
    # A running cooldown keeps the error that it rests on.
    return health if now < health.cools_until else _with_error(call, health, now)


def cooled(call: FailedCall, health: Health, now: float) -> Health:
    # A call that began before the level last rose belongs to the same burst.
    same_burst = health.raised_at is not None and call.started_at < health.raised_at
    level = min(health.backoff_level + (not same_burst), _MAX_LEVEL)
    # Counted from the burst's first failure, so that whoever was told to wait then is let in.
    raised_at = (health.raised_at or now) if same_burst else now
    until = (raised_at if call.cause is Cause.RATE else now) + _length_s(call, level)
    blocking = call.cause in _BLOCKING_CAUSES and call.verdict.scope is not Scope.UNKNOWN
    is_weaker = health.blocking and not blocking and now < health.cools_until
    if until < health.cools_until or is_weaker:
        return health
    return replace(
        _with_error(call, health, now),
        backoff_level=level,
        raised_at=raised_at,
        cooldown_until=until,
        blocking=blocking,
    )


def standing_diagnosis(health: Health, now: float) -> Diagnosis:
    """The original cause, for a caller who is answered without a call."""
    reason = Reason(health.reason or "")
    scope = Scope.MODEL if health.model else Scope.KEY
    detail = f"not called, because the connection is cooling down after: {health.last_error}"
    return Diagnosis(
        reason.cause, reason, scope, health.cools_until - now, detail[:500], "cooldown"
    )


def _with_error(call: FailedCall, health: Health, now: float) -> Health:
    return replace(
        health,
        updated_at=now,
        failing_since=health.failing_since or now,
        last_error=call.detail,
        last_error_at=now,
        last_error_type=call.cause.value,
        last_error_source=call.source,
        last_status=call.status,
        last_request_id=call.request_id,
        reason=call.verdict.reason and str(call.verdict.reason),
        transport_code=call.transport_code,
    )


def _length_s(call: FailedCall, level: int) -> float:
    if call.cause is Cause.RATE and call.retry_after is not None:
        # Exactly what the caller is told, so that their retry is let through.
        return Failure.wait_seconds(call.retry_after)
    first, longest = _RANGE_OF_REASON.get(call.verdict.reason) or _RANGE_OF_CAUSE[call.cause]
    return float(min(first << (level - 1), longest))
