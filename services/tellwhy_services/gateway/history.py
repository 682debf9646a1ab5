"""What a connection's recent calls add to the evidence of one failure. It is kept per process."""

import re
from collections import defaultdict
from typing import NamedTuple

from tellwhy import Cause, Diagnosis, Scope
from tellwhy._internal import Evidence
from tellwhy_services.gateway.circuit_breaker import Routing

_ROUTE_WORKS_FOR_S = 60
_MAX_ACCOUNTS = 1000
# Two callers may well make the same mistake, so a "bad request" is doubted from the third on.
_OTHERS_REFUSED = 2
_IDS_AND_TIMES = re.compile(r"\b[A-Za-z_]*+\d\w*+", re.ASCII)


class _SpentBudget(NamedTuple):
    """`first` and `last` count the connection's successes up to when an account met it."""

    words: str
    model: str | None
    first: int
    last: int


class History:
    def __init__(self) -> None:
        # For each route, its last two successes that differ in account or model, and their times.
        self._successes: defaultdict[str, dict[tuple[str | None, str | None], float]]
        self._successes = defaultdict(dict)
        self._served = 0
        # Each account's latest "bad request", since anybody was last served.
        self._refusals: dict[str, str] = {}
        # Each account's spent budget, since it was last served, and when those models last were.
        self._budgets: dict[str, _SpentBudget] = {}
        self._model_served: dict[str | None, int] = {}

    def served(self, routing: Routing, now: float) -> None:
        recent = self._successes[routing.route_part]
        recent.pop((routing.account_id, routing.model), None)
        recent[routing.account_id, routing.model] = now
        if len(recent) > 2:
            del recent[next(iter(recent))]
        if routing.route.operation:
            self._served += 1
            self._refusals.clear()
            self._budgets.pop(routing.account_id or "", None)
            if routing.model in self._model_served:
                self._model_served[routing.model] = self._served

    def route_works(self, routing: Routing, now: float) -> bool:
        """Whether the route has just served another account or another model."""
        return any(
            abs(now - at) < _ROUTE_WORKS_FOR_S
            for caller, at in self._successes[routing.route_part].items()
            if caller != (routing.account_id, routing.model)
        )

    def compared(
        self, evidence: Evidence, diagnosis: Diagnosis, account_id: str, model: str | None
    ) -> Evidence:
        """Notes the error, and adds to the evidence what other accounts have met."""
        if diagnosis.cause is Cause.REQUEST:
            self._refusals.pop(account_id, None)
            words = _IDS_AND_TIMES.sub("0", diagnosis.detail)
            others = list(self._refusals.values()).count(words)
            self._refusals[account_id] = words
            if len(self._refusals) > _MAX_ACCOUNTS:
                del self._refusals[next(iter(self._refusals))]
            return evidence._replace(met_by_others=others >= _OTHERS_REFUSED)
        if diagnosis.cause is Cause.QUOTA and diagnosis.scope is Scope.UNKNOWN:
            return self._compare_budget(evidence, diagnosis.detail, account_id, model)
        return evidence

    def _compare_budget(
        self, evidence: Evidence, words: str, account_id: str, model: str | None
    ) -> Evidence:
        """The figures count here: two keys that have spent the very same share one budget."""
        own = self._budgets.pop(account_id, None)
        first = own.first if own and own.words == words else self._served
        # A budget may be that of a group of models, so another model's success says nothing.
        is_shared = any(
            other.words == words and self._model_served[other.model] <= other.last
            for other in self._budgets.values()
        )
        self._budgets[account_id] = _SpentBudget(words, model, first, self._served)
        if len(self._budgets) > _MAX_ACCOUNTS:
            del self._budgets[next(iter(self._budgets))]
        models = {budget.model for budget in self._budgets.values()}
        self._model_served = {one: self._model_served.get(one, 0) for one in models}
        return evidence._replace(met_by_others=is_shared, others_served=first < self._served)
