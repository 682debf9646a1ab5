"""What a connection's recent calls add to the evidence of one failure. It is kept per process."""

import re
from collections import defaultdict

from tellwhy import Cause, Diagnosis
from tellwhy_services.gateway.circuit_breaker import Routing

_ROUTE_WORKS_FOR_S = 60
_MAX_ACCOUNTS = 1000
# How many other accounts must have met an error before its own words are overruled.
_OTHERS_NEEDED = {Cause.QUOTA: 1, Cause.REQUEST: 2}
_IDS_AND_TIMES = re.compile(r"\b[A-Za-z_]*+\d\w*+", re.ASCII)


class History:
    def __init__(self) -> None:
        # For each route, its last two successes that differ in account or model, and their times.
        self._successes: defaultdict[str, dict[tuple[str | None, str | None], float]]
        self._successes = defaultdict(dict)
        # Each caller's latest error, since anybody was last served.
        self._errors: dict[str, str] = {}

    def served(self, routing: Routing, now: float) -> None:
        recent = self._successes[routing.route_part]
        recent.pop((routing.account_id, routing.model), None)
        recent[routing.account_id, routing.model] = now
        if len(recent) > 2:
            del recent[next(iter(recent))]
        if routing.route.operation:
            self._errors.clear()

    def route_works(self, routing: Routing, now: float) -> bool:
        """Whether the route has just served another account or another model."""
        return any(
            abs(now - at) < _ROUTE_WORKS_FOR_S
            for caller, at in self._successes[routing.route_part].items()
            if caller != (routing.account_id, routing.model)
        )

    def met_by_others(self, account_id: str, diagnosis: Diagnosis) -> bool:
        """Notes the error, and says whether others have met it with nobody served in between."""
        if not (needed := _OTHERS_NEEDED.get(diagnosis.cause)):
            return False
        # A budget's figures tell whose it is: two keys that have spent the same share one.
        is_budget = diagnosis.cause is Cause.QUOTA
        words = diagnosis.detail if is_budget else _IDS_AND_TIMES.sub("0", diagnosis.detail)
        self._errors.pop(account_id, None)
        others = list(self._errors.values()).count(words)
        self._errors[account_id] = words
        if len(self._errors) > _MAX_ACCOUNTS:
            del self._errors[next(iter(self._errors))]
        return others >= needed
