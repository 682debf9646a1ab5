"""The only retry layer: whether to try again, and when."""

import random

from tellwhy import Failure, Kind
from tellwhy._internal import DEFAULT_WAIT_S, LONGEST_WAIT_S

MAX_ATTEMPTS = 3
_FIRST_BACKOFF_S = 0.5


def wait_before_retry(failure: Failure, attempts: int) -> float | None:
    """Seconds to wait after this many attempts, or None to give up."""
    if attempts >= MAX_ATTEMPTS or outlasts_retries(failure):
        return None
    if failure.kind is Kind.RATE_LIMIT:
        return DEFAULT_WAIT_S if failure.retry_after is None else failure.retry_after
    backoff = _FIRST_BACKOFF_S * 2.0 ** (attempts - 1) * random.uniform(0.75, 1.25)
    return max(backoff, failure.retry_after or 0)


def outlasts_retries(failure: Failure) -> bool:
    """Whether the failure will still be there after any wait that a caller can sit through."""
    may_pass = failure.kind.retryable and failure.should_retry
    return not may_pass or (failure.retry_after or 0) > LONGEST_WAIT_S
