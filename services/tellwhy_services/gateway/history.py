"""What a connection's recent calls add to the evidence of one failure. It is kept per process."""

import re
from collections import defaultdict

from tellwhy import Cause, Diagnosis, Reason
from tellwhy_services.gateway.circuit_breaker import Routing

_ROUTE_WORKS_FOR_S = 60
_MAX_ACCOUNTS = 1000
# Two callers may well make the same mistake, so a "bad request" is doubted from the third on.
_OTHERS_REFUSED = 2
_IDS_AND_TIMES = re.compile(r"\b[A-Za-z_]*+\d\w*+", re.ASCII)


class History:
    def __init__(self) -> None:
        # For each route, its last two successes that differ in account or model, and their times.
        self._successes: defaultdict[str, dict[tuple[str | None, str | None], float]]
        self._successes = defaultdict(dict)
        # Each account's latest error and its model, until a success has shown it to be its own.
        self._refusals: dict[str, tuple[str, str | None]] = {}
        self._budgets: dict[str, tuple[str, str | None]] = {}
        self._models_over_budget: set[str | None] = set()

    def served(self, routing: Routing, now: float) -> None:
        recent = self._successes[routing.route_part]
        recent.pop((routing.account_id, routing.model), None)
        recent[routing.account_id, routing.model] = now
        if len(recent) > 2:
            del recent[next(iter(recent))]
        if not routing.route.operation:
            return
        self._refusals.clear()
        # A budget may be that of a group of models, so another model's success says nothing.
        if routing.model in self._models_over_budget:
            self._budgets = {k: met for k, met in self._budgets.items() if met[1] != routing.model}
            self._models_over_budget = {model for _, model in self._budgets.values()}

    def route_works(self, routing: Routing, now: float) -> bool:
        """Whether the route has just served another account or another model."""
        return any(
            abs(now - at) < _ROUTE_WORKS_FOR_S
            for caller, at in self._successes[routing.route_part].items()
            if caller != (routing.account_id, routing.model)
        )

    def met_by_others(self, account_id: str, model: str | None, diagnosis: Diagnosis) -> bool:
        """Notes the error, and says whether others have met it with nobody served in between."""
        if diagnosis.cause is Cause.REQUEST:
            words = _IDS_AND_TIMES.sub("0", diagnosis.detail)
            return _count_others(self._refusals, account_id, words, model) >= _OTHERS_REFUSED
        if diagnosis.reason is not Reason.QUOTA_SPENT:
            return False
        # The figures count here: two keys that have spent the very same share one budget.
        others = _count_others(self._budgets, account_id, diagnosis.detail, model)
        self._models_over_budget = {model for _, model in self._budgets.values()}
        return others > 0


def _count_others(
    errors: dict[str, tuple[str, str | None]], account_id: str, words: str, model: str | None
) -> int:
    errors.pop(account_id, None)
    others = sum(theirs == words for theirs, _ in errors.values())
    errors[account_id] = words, model
    if len(errors) > _MAX_ACCOUNTS:
        del errors[next(iter(errors))]
    return others
