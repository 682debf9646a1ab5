"""Which connection takes the next request, and what a call's end says about a connection.

Cooldowns are kept in memory and shared through the store. The evidence that leads to one, such as
which accounts met an error, is each process's own.
"""

import asyncio
import contextlib
import re
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tellwhy import Cause, Diagnosis, Reason, Scope
from tellwhy._internal import REASONS, ConnectionFailure, GatewayReason, Route, lacks_route
from tellwhy_services.background import Outage
from tellwhy_services.gateway import cooldown
from tellwhy_services.gateway.cooldown import FailedCall
from tellwhy_services.gateway.upstream import Upstream
from tellwhy_services.store import Store
from tellwhy_services.store.health import WHOLE_CONNECTION, Health, read_health, write_health
from tellwhy_services.streaks import FAILURES_TO_COUNT, UNANSWERED_S

# Our own changes are shared at once, though not more often than the pause allows.
_READ_S = 0.8
_PAUSE_S = 0.2
# Callers choose model names, so their rows are bounded in number and in age.
_MAX_MODEL_ROWS = 256
_MODEL_ROW_LASTS_S = 2 * 3600
_ROUTE_WORKS_FOR_S = 60
_ACCOUNTS_TO_BELIEVE_WORDS = 2
_ACCOUNTS_TO_DOUBT_WORDS = 3
_MAX_REFUSED_ACCOUNTS = 1000
# These are about what one caller wrote, however many callers write the same.
_CALLERS_OWN = (Reason.CONTEXT_TOO_LONG, Reason.TOO_LARGE, Reason.CONTENT_REFUSED)
_IDS_AND_TIMES = re.compile(r"\b[A-Za-z_]*+\d\w*+", re.ASCII)

_Key = tuple[str, str]


class Routing(NamedTuple):
    """Who wants what of a connection."""

    request_id: str
    account_id: str | None
    route: Route
    model: str | None
    own_key: bool

    @property
    def model_row(self) -> str:
        # Without a space, so that no caller can name a route's row.
        return (self.model or "?").replace(" ", "_")

    @property
    def route_row(self) -> str:
        return f"{self.route.method} {self.route.path}"

    def keys(self, upstream: Upstream) -> list[_Key]:
        return [(upstream.name, row) for row in (WHOLE_CONNECTION, self.model_row, self.route_row)]


@dataclass(slots=True)
class _Observed:
    """What this process has seen of one connection."""

    served_at: float = 0
    # Since then: the callers who gave up, and each account's latest "bad request".
    unanswered: int = 0
    refusals: dict[str, tuple[str, str]] = field(default_factory=dict)
    # For each route, its last two successes that differ in account or model, and when they were.
    routes: defaultdict[str, dict[tuple[str | None, str | None], float]] = field(
        default_factory=lambda: defaultdict(dict)
    )
    models: OrderedDict[str, None] = field(default_factory=OrderedDict)


class CircuitBreaker:
    def __init__(
        self, store: Store, upstreams: Sequence[Upstream], clock: Callable[[], float]
    ) -> None:
        self.clock = clock
        self._store = store
        self._digests = {upstream.name: upstream.config_digest for upstream in upstreams}
        self._evidence = {upstream.name: _Observed() for upstream in upstreams}
        self._troubles: dict[_Key, Health] = {}
        # A cooldown that holds for one account, until a second account has met the same words.
        self._private: dict[_Key, dict[str | None, Health]] = {}
        self._started_by: dict[_Key, str | None] = {}
        self._unsaved: dict[_Key, Health] = {}
        self._changed = asyncio.Event()
        self._probes: dict[_Key, str] = {}
        self._outage = Outage("Sharing the connections' health")
        self._adopt(read_health(store))

    def choose(
        self, candidates: Sequence[Upstream], routing: Routing
    ) -> tuple[Upstream, Health | None]:
        """The connection to call or, with the trouble that blocks it, the first to come back."""
        if not self._troubles or routing.own_key:
            return candidates[0], None
        now = self.clock()
        cooling = {upstream: self._cooling(upstream, routing, now) for upstream in candidates}
        # A probe only makes others prefer another connection. It turns nobody away.
        blocks = {
            upstream: max(blocking, key=_end)
            for upstream, rows in cooling.items()
            if (blocking := [row for row in rows if row.blocking and now < _end(row)])
            and routing.route.operation
        }
        open_ones = [upstream for upstream in candidates if upstream not in blocks]
        if not open_ones:
            return min(blocks.items(), key=lambda block: _end(block[1]))
        chosen = min(open_ones, key=lambda one: _severity(cooling[one]))
        for key in routing.keys(chosen) if routing.route.operation else ():
            if key in self._troubles and self._troubles[key].cooldown_until:
                self._probes[key] = routing.request_id
        return chosen, None

    def has_alternative(
        self, failed: Upstream, candidates: Sequence[Upstream], routing: Routing
    ) -> bool:
        """Whether a retry would go to another connection that might serve it."""
        now = self.clock()
        others = (self._cooling(other, routing, now) for other in candidates if other != failed)
        return bool(self._cooling(failed, routing, now)) and not all(map(_is_lasting, others))

    def answering(self, upstream: Upstream, routing: Routing) -> None:
        """The connection has sent output, which may be only the start of a stream."""
        evidence, now = self._evidence[upstream.name], self.clock()
        recent = evidence.routes[routing.route_row]
        recent.pop((routing.account_id, routing.model), None)
        recent[routing.account_id, routing.model] = now
        if len(recent) > 2:
            del recent[next(iter(recent))]
        if routing.route.operation:
            evidence.served_at, evidence.unanswered = now, 0
            evidence.refusals.clear()
            evidence.models[routing.model_row] = None
            if len(evidence.models) > _MAX_MODEL_ROWS:
                evidence.models.popitem(last=False)
        self.end_probe(upstream, routing)

    def succeeded(self, upstream: Upstream, routing: Routing, started_at: float) -> None:
        self.answering(upstream, routing)
        keys = routing.keys(upstream) if self._troubles else []
        for key in keys if routing.route.operation else keys[-1:]:
            if not (health := self._troubles.get(key)):
                continue
            # A call that began before the failure says nothing of what came after. But these two
            # reasons claim that nobody is served, which any success refutes.
            refuted = health.reason in (GatewayReason.NOT_ANSWERING, GatewayReason.REFUSES_EVERYONE)
            if started_at < (health.last_error_at or 0) and not refuted:
                continue
            about_shared_key = health.last_error_type != Cause.OUTAGE and (
                health.cooldown_until or key in self._private
            )
            if not (routing.own_key and about_shared_key):
                self._set(Health(*key, updated_at=self.clock()))

    def failed(
        self, upstream: Upstream, routing: Routing, call: FailedCall, *, on_operators_key: bool
    ) -> tuple[FailedCall, ConnectionFailure | None]:
        """The call with the reason that the evidence gives, and what it counts against."""
        call, row = self._weigh(upstream, routing, call, on_operators_key)
        if row is None:
            return call, None
        key, now = (upstream.name, row), self.clock()
        health = self._troubles.get(key) or self._new_row(key, routing.account_id)
        if (routing.own_key and call.source != "transport") or (
            call.diagnosis.only_wording and not self._words_are_confirmed(key, routing, call, now)
        ):
            health = cooldown.noted(call, health, now)
        else:
            health = cooldown.cooled(call, health, now)
        self._set(replace(health, config_digest=upstream.config_digest))
        # A connection that lacks its only route, or refuses everyone, is failing as a whole.
        is_whole = call.reason is GatewayReason.REFUSES_EVERYONE or (
            call.reason is GatewayReason.WRONG_PATH
            and routing.route.operation
            and not self._evidence[upstream.name].served_at
        )
        model = None if is_whole else row or None
        return call, ConnectionFailure(upstream.name, call.reason.value, model)

    def abandoned(self, upstream: Upstream, routing: Routing, started_at: float) -> None:
        """A caller has hung up on a call to which the connection had sent no output."""
        evidence, now = self._evidence[upstream.name], self.clock()
        if now - started_at < UNANSWERED_S or evidence.served_at > started_at:
            return
        evidence.unanswered += 1
        if evidence.unanswered >= FAILURES_TO_COUNT:
            detail = f"{evidence.unanswered} callers gave up waiting, and nobody was served"
            silence = Diagnosis(
                Cause.OUTAGE, Reason.TIMEOUT, Scope.UNKNOWN, None, detail, "gateway"
            )
            call = FailedCall(silence, GatewayReason.NOT_ANSWERING, "transport", started_at)
            key = upstream.name, WHOLE_CONNECTION
            health = self._troubles.get(key) or Health(*key)
            health = cooldown.cooled(replace(call, request_id=routing.request_id), health, now)
            self._set(replace(health, config_digest=upstream.config_digest))

    def end_probe(self, upstream: Upstream, routing: Routing) -> None:
        for key in routing.keys(upstream) if self._probes else ():
            if self._probes.get(key) == routing.request_id:
                del self._probes[key]

    async def keep_in_sync(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_READ_S):
                    await self._changed.wait()
            self._changed.clear()
            await self.sync()
            await asyncio.sleep(_PAUSE_S)

    async def sync(self) -> None:
        saving = dict(self._unsaved)
        try:
            rows = await asyncio.to_thread(self._exchange, list(saving.values()))
        except Exception as error:
            self._outage.began(error)
            return
        self._outage.ended()
        self._unsaved = {k: row for k, row in self._unsaved.items() if saving.get(k) is not row}
        self._adopt(rows)

    def _weigh(
        self, upstream: Upstream, routing: Routing, call: FailedCall, on_operators_key: bool
    ) -> tuple[FailedCall, str | None]:
        """The call, and the row of health that it tells of, if any."""
        diagnosis = call.diagnosis
        if call.source == "transport":
            return call, WHOLE_CONNECTION
        if lacks_route(diagnosis, call.status) and routing.route.names_model:
            if not self._works_for_others(upstream, routing):
                return replace(call, reason=GatewayReason.WRONG_PATH), routing.route_row
            diagnosis = replace(diagnosis, cause=Cause.REQUEST, reason=Reason.BAD_REQUEST)
            call = replace(call, diagnosis=diagnosis, reason=diagnosis.reason)
        if not routing.route.operation:
            return call, None
        if diagnosis.cause is Cause.REQUEST:
            row = routing.model_row if call.reason is Reason.UNKNOWN_MODEL else WHOLE_CONNECTION
            if self._refuses_everyone((upstream.name, row), routing, diagnosis):
                return replace(call, reason=GatewayReason.REFUSES_EVERYONE), row
            return call, None
        is_accounts_own = not on_operators_key and diagnosis.cause is not Cause.OUTAGE
        if diagnosis.scope is Scope.REQUEST or is_accounts_own:
            return call, None
        only_the_model = diagnosis.cause is Cause.RATE or diagnosis.scope is Scope.MODEL
        return call, routing.model_row if only_the_model else WHOLE_CONNECTION

    def _works_for_others(self, upstream: Upstream, routing: Routing) -> bool:
        recent = self._evidence[upstream.name].routes[routing.route_row]
        recent.pop((routing.account_id, routing.model), None)
        return any(self.clock() - at < _ROUTE_WORKS_FOR_S for at in recent.values())

    def _refuses_everyone(self, key: _Key, routing: Routing, diagnosis: Diagnosis) -> bool:
        # An error that names one of the caller's parameters has read the request, and is its fix.
        is_callers_own = diagnosis.reason in _CALLERS_OWN or "parameter" in diagnosis.facts
        if is_callers_own or not routing.account_id:
            return False
        words, known = _without_ids(diagnosis.detail), self._troubles.get(key)
        if known and known.reason == GatewayReason.REFUSES_EVERYONE:
            if _without_ids(known.last_error or "") == words:
                return True
        refusals = self._evidence[key[0]].refusals
        refusals.pop(routing.account_id, None)
        # With its row, because two unknown models may differ only in their digits.
        refusal = refusals[routing.account_id] = key[1], words
        if len(refusals) > _MAX_REFUSED_ACCOUNTS:
            del refusals[next(iter(refusals))]
        if list(refusals.values()).count(refusal) < _ACCOUNTS_TO_DOUBT_WORDS:
            return False
        refusals.clear()
        return True

    def _words_are_confirmed(
        self, key: _Key, routing: Routing, call: FailedCall, now: float
    ) -> bool:
        """Words can be a caller's own, repeated. Until then, only that caller is held back."""
        shared = self._troubles.get(key)
        if call.reason != call.diagnosis.reason:
            return True
        if shared and shared.backoff_level and shared.reason == call.reason:
            return True
        met = self._private.setdefault(key, {})
        for account_id in [one for one, row in met.items() if row.reason != call.reason]:
            del met[account_id]
        own = met.get(routing.account_id) or Health(*key)
        met[routing.account_id] = cooldown.cooled(call, own, now)
        return len(met) >= _ACCOUNTS_TO_BELIEVE_WORDS

    def _new_row(self, key: _Key, account_id: str | None) -> Health:
        """Room is made at the cost of a model that never worked, and of whoever named the most."""
        models = [one for one in self._troubles if one[1] != WHOLE_CONNECTION]
        if len(models) >= _MAX_MODEL_ROWS:
            named = Counter(map(self._started_by.get, models))

            def worth(one: _Key) -> tuple[bool, int, float]:
                has_worked = one[1] in self._evidence[one[0]].models
                return has_worked, -named[self._started_by.get(one)], self._troubles[one].updated_at

            self._set(Health(*min(models, key=worth), updated_at=self.clock()))
        self._started_by[key] = account_id
        return Health(*key)

    def _exchange(self, unsaved: list[Health]) -> list[Health]:
        if unsaved:
            stale = self.clock() - _MODEL_ROW_LASTS_S
            write_health(self._store, unsaved, forget_models_before=stale)
        return read_health(self._store)

    def _adopt(self, stored: list[Health]) -> None:
        stale = self.clock() - _MODEL_ROW_LASTS_S
        rows = {(row.connection, row.model): row for row in stored} | self._unsaved
        self._troubles = {
            key: row if row.config_digest == self._digests[row.connection] else _lifted(row)
            for key, row in rows.items()
            if row.last_error and row.connection in self._digests
            if row.model == WHOLE_CONNECTION or row.updated_at > stale
        }
        for notes in (self._private, self._started_by):
            for key in notes.keys() - self._troubles.keys():
                del notes[key]

    def _set(self, health: Health) -> None:
        key = health.connection, health.model
        self._unsaved[key] = self._troubles[key] = health
        self._changed.set()
        if not health.last_error:
            del self._troubles[key]
            self._private.pop(key, None)
            self._started_by.pop(key, None)
            if self._outage.ongoing and len(self._unsaved) > 4 * _MAX_MODEL_ROWS:
                del self._unsaved[key]

    def _cooling(self, upstream: Upstream, routing: Routing, now: float) -> list[Health]:
        return [
            health
            for key in routing.keys(upstream)
            for health in (
                self._troubles.get(key),
                self._private.get(key, {}).get(routing.account_id),
            )
            if health and (now < _end(health) or key in self._probes)
        ]


def _end(health: Health) -> float:
    return health.cooldown_until or 0


def _is_lasting(rows: Sequence[Health]) -> bool:
    reasons = (REASONS.get(row.reason or "") for row in rows)
    return any(one and (one.lasting or one is GatewayReason.NOT_ANSWERING) for one in reasons)


def _severity(rows: Sequence[Health]) -> tuple[bool, int]:
    """Lowest for a healthy connection. One that has failed once beats one that keeps failing."""
    return _is_lasting(rows), max((row.backoff_level for row in rows), default=-1)


def _without_ids(detail: str) -> str:
    return _IDS_AND_TIMES.sub("0", detail)


def _lifted(health: Health) -> Health:
    """The connection's URL or key has changed since, so it gets a fresh start."""
    return replace(health, backoff_level=0, raised_at=None, cooldown_until=None, blocking=False)
