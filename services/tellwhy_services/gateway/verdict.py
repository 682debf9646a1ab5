"""From what happened upstream to what the customer is told."""

from dataclasses import dataclass

from tellwhy import Cause, Diagnosis, Failure, Reason, Scope

_ALLOWANCE_ENTRIES = {Reason.DAILY_CAP: "allowance_daily", Reason.WEEKLY_CAP: "allowance_weekly"}


@dataclass(frozen=True, slots=True)
class Payer:
    """Whose money a call spends. Without `own_key`, it is the operator's."""

    own_key: bool = False
    shared_balance: bool = False
    trialing: bool = False
    limit_usd: float | None = None

    def ran_out(self, diagnosis: Diagnosis) -> bool:
        """Whether it is the customer's own allowance that is gone."""
        of_balance = diagnosis.scope is Scope.BALANCE or diagnosis.reason is Reason.NO_BALANCE
        operators = self.shared_balance and of_balance
        return diagnosis.cause is Cause.QUOTA and self.own_key and not operators


def entry_for(
    diagnosis: Diagnosis, payer: Payer, *, has_alternative: bool = False
) -> tuple[str, dict[str, object]]:
    """The catalogue's entry and its facts.

    `has_alternative` says that the caller's next request would go to another connection.
    """
    facts: dict[str, object] = {}
    if payer.ran_out(diagnosis):
        entry = _ALLOWANCE_ENTRIES.get(diagnosis.reason, "allowance_exhausted")
        # A provider's free daily quota is not the account's limit, and it does reset.
        if entry == "allowance_exhausted" or diagnosis.scope is Scope.KEY:
            facts["amount"] = dollars(payer.limit_usd)
        if payer.trialing and entry == "allowance_exhausted":
            entry = "allowance_trial"
    elif diagnosis.cause is Cause.REQUEST:
        entry, facts = diagnosis.reason.value, dict(diagnosis.facts)
    elif diagnosis.cause is Cause.RATE:
        entry = "rate_limited"
    elif diagnosis.cause is Cause.OUTAGE or has_alternative:
        entry = "upstream_unavailable"
    else:
        entry = "upstream_refused"
    return entry, facts


def failure_for(diagnosis: Diagnosis, payer: Payer, *, has_alternative: bool = False) -> Failure:
    entry, facts = entry_for(diagnosis, payer, has_alternative=has_alternative)
    return Failure.from_catalogue(
        entry,
        facts,
        retry_after=diagnosis.retry_after,
        should_retry=False if entry == "upstream_refused" else None,
        cause=diagnosis.cause,
        detail=diagnosis.detail,
    )


def dollars(amount: float | None) -> str | None:
    """`$30` or `$2.33`."""
    return None if amount is None else f"${amount:,.2f}".removesuffix(".00")
