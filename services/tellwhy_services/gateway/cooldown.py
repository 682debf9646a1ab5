"""What one failure does to a connection's health. No I/O, and the time is passed in."""

from dataclasses import dataclass, replace

from tellwhy import Cause, Diagnosis, Reason, Scope
from tellwhy._internal import GatewayReason, wait_seconds
from tellwhy_services.store.health import Health

# The first cooldown and the longest, in seconds. Each level doubles it.
_RANGE_OF_CAUSE = {
    Cause.OUTAGE: (5, 300),
    Cause.RATE: (2, 60),
    Cause.QUOTA: (30, 900),
    Cause.CREDENTIAL: (30, 900),
}
_RANGE_OF_REASON: dict[str, tuple[int, int]] = {
    Reason.DAILY_CAP: (300, 3600),
    Reason.WEEKLY_CAP: (300, 3600),
    GatewayReason.WRONG_PATH: (30, 900),
    GatewayReason.REFUSES_EVERYONE: (30, 900),
    # Each probe of such a connection costs a customer a whole timeout.
    GatewayReason.NOT_ANSWERING: (60, 900),
}
_MAX_LEVEL = 16


@dataclass(frozen=True, slots=True)
class FailedCall:
    """`reason` is the diagnosis's own, unless the gateway knows better."""

    diagnosis: Diagnosis
    reason: Reason | GatewayReason
    source: str
    started_at: float
    status: int | None = None
    transport_code: str | None = None
    request_id: str | None = None

    @property
    def cause(self) -> Cause:
        return self.reason.cause or Cause.OUTAGE


def noted(call: FailedCall, health: Health, now: float) -> Health:
    """The error is shown, and nobody is turned away for it."""
    # Callers get a blocking cooldown's cause, so a lesser failure must not overwrite it.
    return health if health.blocking else _with_error(call, health, now)


def cooled(call: FailedCall, health: Health, now: float) -> Health:
    # A call that began before the level last rose belongs to the same burst.
    same_burst = health.raised_at is not None and call.started_at < health.raised_at
    level = min(health.backoff_level + (not same_burst), _MAX_LEVEL)
    # Counted from the burst's first failure, so that whoever was told to wait then is let in.
    raised_at = (health.raised_at or now) if same_burst else now
    until = (raised_at if call.cause is Cause.RATE else now) + _length_s(call, level)
    blocking = call.cause is not Cause.OUTAGE and call.diagnosis.scope is not Scope.UNKNOWN
    running_until = health.cooldown_until or 0
    if until < running_until or (health.blocking and not blocking and now < running_until):
        return noted(call, health, now)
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
    wait = (health.cooldown_until or now) - now
    detail = f"not called, because the connection is cooling down after: {health.last_error}"
    return Diagnosis(reason.cause, reason, scope, wait, detail[:500], "cooldown")


def _with_error(call: FailedCall, health: Health, now: float) -> Health:
    return replace(
        health,
        updated_at=now,
        failing_since=health.failing_since or now,
        last_error=call.diagnosis.detail,
        last_error_at=now,
        last_error_type=call.cause.value,
        last_error_source=call.source,
        last_status=call.status,
        last_request_id=call.request_id,
        reason=call.reason.value,
        transport_code=call.transport_code,
    )


def _length_s(call: FailedCall, level: int) -> float:
    hint = call.diagnosis.retry_after
    if call.cause is Cause.RATE and hint is not None:
        # Exactly what the caller is told, so that their retry is let through.
        return wait_seconds(hint)
    first, longest = _RANGE_OF_REASON.get(call.reason) or _RANGE_OF_CAUSE[call.cause]
    return float(min(first << (level - 1), longest))
