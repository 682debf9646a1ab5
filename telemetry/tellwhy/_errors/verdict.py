"""From what happened upstream, and whose key it was, to what the customer is told."""

from typing import TYPE_CHECKING, Literal

from tellwhy._errors.codes import Cause, Scope
from tellwhy._errors.failure import Failure
from tellwhy._errors.reasons import GatewayReason, Reason
from tellwhy._verdict.wording import Plan as Plan

if TYPE_CHECKING:
    from tellwhy._diagnosis.result import Diagnosis

Key = Literal["shared", "own", "forwarded"]

_OUR_SIDE = "upstream_refused"
# The catalogue's entry, by cause and by whose key the upstream saw. None is the reason's own.
_ENTRIES: dict[Cause, dict[Key, str | None]] = {
    Cause.QUOTA: {"shared": _OUR_SIDE, "own": None, "forwarded": None},
    Cause.RATE: {"shared": None, "own": None, "forwarded": None},
    Cause.CREDENTIAL: {"shared": _OUR_SIDE, "own": _OUR_SIDE, "forwarded": "key_invalid"},
    Cause.REQUEST: {"shared": None, "own": None, "forwarded": None},
    Cause.OUTAGE: {"shared": None, "own": None, "forwarded": None},
}


def failure_for(
    diagnosis: "Diagnosis",
    key: Key,
    plan: Plan,
    *,
    reason: GatewayReason | None = None,
    has_alternative: bool = False,
    quote: bool = False,
) -> Failure:
    """`reason` is what the gateway knows better than the error itself.

    `has_alternative` says that the caller's next request would go to another connection.
    """
    entry, facts = (reason.entry, {}) if reason else entry_for(diagnosis, key, plan)
    if entry == _OUR_SIDE and has_alternative:
        entry = "upstream_unavailable"
    failure = Failure.from_catalogue(
        entry,
        facts,
        retry_after=diagnosis.retry_after,
        should_retry=False if entry == _OUR_SIDE else None,
        cause=(reason or diagnosis).cause,
        detail=diagnosis.detail,
    )
    failure.reason, failure.basis = reason or diagnosis.reason, None if reason else diagnosis.basis
    if quote and diagnosis.quote and failure.cause is Cause.REQUEST and not reason:
        failure.message = f"{failure.message} The provider says: {diagnosis.quote}"
    return failure


def lacks_route(diagnosis: "Diagnosis", status: int | None) -> bool:
    """Whoever chose the upstream's path is to blame for this, and a gateway's caller did not."""
    is_bare = status in (405, 501) and diagnosis.basis == "status"
    return is_bare or diagnosis.reason is Reason.UNKNOWN_ROUTE


def entry_for(diagnosis: "Diagnosis", key: Key, plan: Plan) -> tuple[str, dict[str, object]]:
    """The catalogue's entry, and the facts that fill it in."""
    entry = _entry(diagnosis, key, plan)
    # A provider's free daily quota is not the account's limit.
    is_limit = entry not in ("allowance_daily", "allowance_weekly") or diagnosis.scope is Scope.KEY
    return entry, {**diagnosis.facts, "amount": dollars(plan.limit_usd) if is_limit else None}


def dollars(amount: float | None) -> str | None:
    """`$30` or `$2.33`."""
    return None if amount is None else f"${amount:,.2f}".removesuffix(".00")


def _entry(diagnosis: "Diagnosis", key: Key, plan: Plan) -> str:
    entry = _ENTRIES[diagnosis.cause][key] or diagnosis.reason.entry
    if entry == "allowance_exhausted" and plan.trialing:
        return "allowance_trial"
    if entry == "key_invalid":
        # A fresh key would help with neither of these.
        if diagnosis.reason is Reason.REGION_BLOCKED:
            return _OUR_SIDE
        if diagnosis.scope in (Scope.MODEL, Scope.REQUEST):
            return "unknown_model"
    return entry
