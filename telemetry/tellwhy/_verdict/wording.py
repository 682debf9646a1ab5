"""From a verdict to the `Failure` that the customer reads, and from a raised one to its verdict."""

from typing import NamedTuple

from tellwhy._errors.catalogue import Catalogue
from tellwhy._errors.codes import Cause, Code, Scope, Verdict
from tellwhy._errors.failure import Failure, word
from tellwhy._errors.reasons import REASONS, GatewayReason
from tellwhy._verdict.judge import Evidence, judge


class Plan(NamedTuple):
    """The facts of an account's plan that the sentence for a spent allowance needs."""

    trialing: bool = False
    limit_usd: float | None = None


def failure_from_evidence(
    evidence: Evidence,
    plan: Plan | None = None,
    *,
    quote: bool = False,
    detail: str | None = None,
    retry_after: float | None = None,
    catalogue: Catalogue | None = None,
    **facts: object,
) -> Failure:
    """Judge it, and word the verdict from the current work's catalogue, or from the one given.

    With `quote`, a failure that is the request's own adds the provider's words.
    """
    verdict, diagnosis, plan = judge(evidence), evidence.diagnosis, plan or Plan()
    entry = verdict.entry
    if diagnosis:
        facts = {**diagnosis.facts, **facts}
        detail = detail or diagnosis.detail
        retry_after = diagnosis.retry_after if retry_after is None else retry_after
    # A provider's free daily quota is not the account's limit.
    if entry == Code.ALLOWANCE_EXHAUSTED or verdict.scope is Scope.KEY:
        facts["amount"] = _dollars(plan.limit_usd)
    if entry == Code.ALLOWANCE_EXHAUSTED and plan.trialing:
        entry = "allowance_trial"
    if entry == Code.UPSTREAM_UNAVAILABLE and facts.get("since"):
        entry = "known_incident"
    words = word(entry, facts, retry_after, catalogue)
    message = words.message
    if quote and diagnosis and diagnosis.quote and verdict.cause is Cause.REQUEST:
        if not isinstance(verdict.reason, GatewayReason):
            message += f" The provider says: {diagnosis.quote}"
    failure = Failure(
        verdict.code,
        message,
        words.action,
        words.url,
        retry_after=retry_after,
        should_retry=verdict.should_retry,
        cause=verdict.cause,
        detail=detail,
    )
    failure.verdict, failure.basis = verdict, verdict.basis
    failure.reason, failure.parameter = REASONS.get(verdict.reason or ""), words.parameter
    if diagnosis and verdict.code is Code.BAD_REQUEST:
        failure.details = diagnosis.details
    return failure


def verdict_of(failure: Failure) -> Verdict:
    """The verdict that it was made from or, if a service raised it, what its fields state."""
    return failure.verdict or judge(
        Evidence("service", code=failure.code, cause=failure.cause, reason=failure.reason)
    )


def _dollars(amount: float | None) -> str | None:
    """`$30` or `$2.33`."""
    return None if amount is None else f"${amount:,.2f}".removesuffix(".00")
