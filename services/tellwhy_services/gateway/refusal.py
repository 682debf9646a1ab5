"""The failures that the gateway decides without calling an upstream."""

from typing import Any

from tellwhy import Failure, Reason
from tellwhy._internal import Evidence, GatewayReason, failure_from_evidence


def refusal(
    reason: Reason | GatewayReason, detail: str, retry_after: float | None = None, **facts: Any
) -> Failure:
    evidence = Evidence("admission", reason=reason)
    return failure_from_evidence(evidence, detail=detail, retry_after=retry_after, **facts)
