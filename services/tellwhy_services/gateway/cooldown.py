"""What one failure does to a connection's health. No I/O, and the time is passed in."""

from dataclasses import dataclass, replace

from tellwhy import Cause, Diagnosis, Reason, Scope
from tellwhy._internal import wait_seconds
from tellwhy_services.store.health import WHOLE_CONNECTION, Health

# The first cooldown and the longest, in seconds. Each level doubles it.
_RANGE_OF_CAUSE = {
    Cause.OUTAGE: (5, 300),
    Cause.RATE: (2, 60),
    Cause.QUOTA: (30, 900),
    Cause.CREDENTIAL: (30, 900),
}
_RANGE_OF_LONG_CAP = (300, 3600)
_HIGHEST_LEVEL = 16


@dataclass(frozen=True, slots=True)
class Setback:
    """A failed call. `started_at` is when the call began."""

    diagnosis: Diagnosis
    source: str
    started_at: float
    status: int | None = None
    transport_code: str | None = None
    request_id: str | None = None
    own_key: bool = False


def model_affected(setback: Setback, model: str, *, shared_balance: bool) -> str | None:
    """The model whose health this tells of, or the whole connection, or None for neither."""
    diagnosis = setback.diagnosis
    if diagnosis.cause is Cause.REQUEST or diagnosis.scope is Scope.REQUEST:
        return None
    operators_balance = shared_balance and diagnosis.scope is Scope.BALANCE
    if setback.own_key and diagnosis.cause is not Cause.OUTAGE and not operators_balance:
        return None
    only_the_model = diagnosis.cause is Cause.RATE or diagnosis.scope is Scope.MODEL
    return model if only_the_model else WHOLE_CONNECTION


def after(setback: Setback, health: Health, now: float) -> Health:
    diagnosis = setback.diagnosis
    noted = replace(
        health,
        updated_at=now,
        failing_since=health.failing_since or now,
        last_error=diagnosis.detail,
        last_error_at=now,
        last_error_type=diagnosis.cause.value,
        last_error_source=setback.source,
        last_status=setback.status,
        last_request_id=setback.request_id,
        reason=diagnosis.reason.value,
        transport_code=setback.transport_code,
    )
    # Callers get a blocking cooldown's cause, so a lesser failure must not overwrite it.
    unchanged = health if health.blocking else noted
    if setback.own_key and setback.source != "transport":
        return unchanged
    # A call that began before the level last rose belongs to the same burst.
    same_burst = health.raised_at is not None and setback.started_at < health.raised_at
    level = min(health.backoff_level + (not same_burst), _HIGHEST_LEVEL)
    until = now + _length_s(diagnosis, level)
    blocking = diagnosis.cause is not Cause.OUTAGE and diagnosis.scope is not Scope.UNKNOWN
    running_until = health.cooldown_until or 0
    if health.blocking and not blocking and now < running_until:
        return health
    if until < running_until:
        return unchanged
    raised_at = health.raised_at if same_burst else now
    return replace(
        noted, backoff_level=level, raised_at=raised_at, cooldown_until=until, blocking=blocking
    )


def standing_diagnosis(health: Health, now: float) -> Diagnosis:
    """The original cause, for a caller who is answered without a call."""
    reason = Reason(health.reason or "")
    scope = Scope.MODEL if health.model else Scope.KEY
    wait = (health.cooldown_until or now) - now
    detail = f"not called, because the connection is cooling down after: {health.last_error}"
    return Diagnosis(reason.cause, reason, scope, wait, detail[:500], "cooldown")


def _length_s(diagnosis: Diagnosis, level: int) -> float:
    hint = diagnosis.retry_after
    if diagnosis.cause is Cause.RATE and hint is not None:
        # Exactly what the caller is told, so that their retry is let through.
        return wait_seconds(hint)
    long_cap = diagnosis.reason in (Reason.DAILY_CAP, Reason.WEEKLY_CAP)
    first, longest = _RANGE_OF_LONG_CAP if long_cap else _RANGE_OF_CAUSE[diagnosis.cause]
    return float(min(first << (level - 1), longest))
