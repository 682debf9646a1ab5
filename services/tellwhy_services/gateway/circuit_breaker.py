"""Chooses the connection for a request, by the failures that each has had.

One rule keeps customers apart. A failure cools a connection only for the account that met it. It
cools it for everyone once a second account has met the same, with nobody served in between. Only a
failure to connect, which no request can cause, does so at once.

Cooldowns for everyone are shared through the store. Those for one account stay in the process.
"""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from tellwhy import Cause, Reason, Scope
from tellwhy._internal import Evidence, GatewayReason, Route, judge
from tellwhy_services.background import Outage
from tellwhy_services.gateway import cooldown
from tellwhy_services.gateway.cooldown import FailedCall
from tellwhy_services.gateway.upstream import Upstream
from tellwhy_services.store import Store
from tellwhy_services.store.health import (
    MAX_CLOCK_SKEW_S,
    WHOLE_CONNECTION,
    Health,
    read_health,
    write_health,
)

# Our own changes are shared at once, though not more often than the pause allows.
_READ_S = 0.8
_PAUSE_S = 0.2
# Callers choose model names, so their rows are bounded in number and in age.
_MAX_MODEL_ROWS = 256
_MODEL_ROW_LASTS_S = 2 * 3600
# An SDK's retries come within this time.
_RETRY_WINDOW_S = 5
# These claim that nobody is served, which even a call that began earlier refutes.
_REFUTED_BY_ANY_SUCCESS = (GatewayReason.NOT_ANSWERING, GatewayReason.REFUSES_EVERYONE)

# A connection's name, and the part of it: a model, a route or `WHOLE_CONNECTION`.
_Key = tuple[str, str]


class Routing(NamedTuple):
    """Who wants what of a connection."""

    request_id: str
    account_id: str | None
    route: Route
    model: str | None
    own_key: bool

    @property
    def model_part(self) -> str:
        # Without a space, so that no caller can name a route's row.
        return (self.model or "?").replace(" ", "_")

    @property
    def route_part(self) -> str:
        return f"{self.route.method} {self.route.path}"

    def keys(self, upstream: Upstream) -> list[_Key]:
        parts = (WHOLE_CONNECTION, self.model_part, self.route_part)
        return [(upstream.name, part) for part in parts]


class CircuitBreaker:
    """Call `configure` before anything else, and again when the connections change."""

    def __init__(self, store: Store, clock: Callable[[], float]) -> None:
        self._store = store
        self._clock = clock
        self._digests: dict[str, str] = {}
        # The rows that all processes share. One without a cooldown only shows the last error.
        self._shared: dict[_Key, Health] = {}
        # Each account's own cooldown, until somebody is served or a second account confirms it.
        self._unconfirmed: dict[_Key, dict[str, Health]] = {}
        # Until when an account's retries avoid a connection, even if others are served there.
        self._retrying: dict[tuple[_Key, str | None], float] = {}
        self._opened_by: dict[_Key, str | None] = {}
        self._probes: dict[_Key, str] = {}
        self._unsaved: dict[_Key, Health] = {}
        self._latest_failure_at = 0.0
        self._changed = asyncio.Event()
        self._outage = Outage("Sharing the connections' health")

    async def configure(self, upstreams: Sequence[Upstream]) -> None:
        digests = {upstream.name: upstream.config_digest for upstream in upstreams}
        for key in [*self._unconfirmed]:
            if digests.get(key[0]) != self._digests.get(key[0]):
                self._forget(key)
        self._digests = digests
        self._adopt([*self._shared.values()])
        await self.sync()

    def choose(
        self, candidates: Sequence[Upstream], routing: Routing
    ) -> tuple[Upstream, Health | None]:
        """The connection to call or, with the cooldown that blocks it, the first to come back."""
        if not (self._shared or self._unconfirmed or self._retrying) or routing.own_key:
            return candidates[0], None
        now = self._now()
        cooling = {upstream: self._cooldowns(upstream, routing, now) for upstream in candidates}
        # A probe only makes others prefer another connection. It turns nobody away.
        blocks = {
            upstream: max(blocking, key=lambda row: row.cools_until)
            for upstream, rows in cooling.items()
            if (blocking := [row for row in rows if row.blocking and now < row.cools_until])
            and routing.route.operation
        }
        if not (unblocked := [upstream for upstream in candidates if upstream not in blocks]):
            return min(blocks.items(), key=lambda block: block[1].cools_until)
        chosen = min(unblocked, key=lambda one: _severity(cooling[one]))
        for key in routing.keys(chosen) if routing.route.operation else ():
            if key in self._shared and self._shared[key].cooldown_until:
                self._probes[key] = routing.request_id
        return chosen, None

    def has_alternative(
        self, failed: Upstream, candidates: Sequence[Upstream], routing: Routing
    ) -> bool:
        """Whether a retry would go to another connection that might serve it."""
        now = self._now()
        others = (self._cooldowns(other, routing, now) for other in candidates if other != failed)
        return bool(self._cooldowns(failed, routing, now)) and not all(map(_is_lasting, others))

    def has_lost_model(self, upstream: Upstream, routing: Routing) -> bool:
        """Whether two accounts have found the model gone there, and nobody has found it back."""
        health = self._shared.get((upstream.name, routing.model_part))
        return health is not None and health.reason == Reason.UNKNOWN_MODEL

    def answering(self, upstream: Upstream, routing: Routing) -> None:
        """A stream has its first output. That refutes a refusal, but it may still be cut."""
        self.end_probe(upstream, routing)
        for key in self._keys_proven(upstream, routing) if self._unconfirmed else ():
            for account_id, row in [*self._unconfirmed.get(key, {}).items()]:
                is_refusal = row.last_error_type != Cause.OUTAGE and not routing.own_key
                if is_refusal or row.reason in _REFUTED_BY_ANY_SUCCESS:
                    del self._unconfirmed[key][account_id]

    def succeeded(self, upstream: Upstream, routing: Routing, started_at: float) -> None:
        if not (self._shared or self._unconfirmed):
            return
        now = self._now()
        for key in self._keys_proven(upstream, routing):
            health = self._shared.get(key)
            rows = [health] if health else self._unconfirmed.get(key, {}).values()
            # A call on another key says nothing of the shared key's quota or limits.
            if routing.own_key and any(row.last_error_type != Cause.OUTAGE for row in rows):
                continue
            self._unconfirmed.pop(key, None)
            if health and (
                not health.cooldown_until
                or started_at >= (health.last_error_at or 0)
                or health.reason in _REFUTED_BY_ANY_SUCCESS
            ):
                self._set(Health(*key, updated_at=now))

    def failed(self, upstream: Upstream, routing: Routing, call: FailedCall) -> None:
        keys = [(upstream.name, part) for part in _parts_reached(routing, call)]
        if not keys or self._digests.get(upstream.name) != upstream.config_digest:
            return None
        now = self._latest_failure_at = self._now()
        for key in keys:
            first = self._first_to_meet(key, routing.account_id, call)
            if first or call.never_connected:
                health = cooldown.cooled(call, self._row(key, routing), now)
                if first and call.cause is Cause.RATE and now < first.cools_until:
                    # The first account was told when to retry, and must be let in then.
                    until = min(health.cools_until, first.cools_until)
                    health = replace(health, cooldown_until=until)
                # Renewing the cooldown takes two accounts again.
                self._unconfirmed.pop(key, None)
                return self._set(replace(health, config_digest=upstream.config_digest))
            self._hold_for_account(key, routing, call, now)
        if call.cause is not Cause.REQUEST:
            health = cooldown.noted(call, self._row(keys[0], routing), now)
            self._set(replace(health, config_digest=upstream.config_digest))
        return None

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
        now = self._now()
        self._retrying = {key: until for key, until in self._retrying.items() if now < until}
        for key, rows_of_accounts in [*self._unconfirmed.items()]:
            if all(row.updated_at < now - _MODEL_ROW_LASTS_S for row in rows_of_accounts.values()):
                del self._unconfirmed[key]
        saving = dict(self._unsaved)
        try:
            rows = await asyncio.to_thread(self._exchange, list(saving.values()))
        except Exception as error:
            self._outage.began(error)
            return
        self._outage.ended()
        self._unsaved = {k: row for k, row in self._unsaved.items() if saving.get(k) is not row}
        self._adopt(rows)

    def _now(self) -> float:
        """If the clock has been set back, this first drops what is dated in the future."""
        now = self._clock()
        if now + MAX_CLOCK_SKEW_S < self._latest_failure_at:
            self._latest_failure_at = now
            self._unconfirmed.clear()
            self._retrying.clear()
            self._adopt([*self._shared.values()])
        return now

    def _keys_proven(self, upstream: Upstream, routing: Routing) -> list[_Key]:
        """A side call, such as a token count, works on a spent key and proves only its route."""
        keys = routing.keys(upstream)
        return keys if routing.route.operation else keys[-1:]

    def _first_to_meet(self, key: _Key, account_id: str | None, call: FailedCall) -> Health | None:
        """Another account's unconfirmed cooldown for the same reason."""
        for other, health in self._unconfirmed.get(key, {}).items() if account_id else ():
            if other != account_id and health.reason == call.verdict.reason:
                return health
        return None

    def _hold_for_account(self, key: _Key, routing: Routing, call: FailedCall, now: float) -> None:
        if not (account_id := routing.account_id):
            return
        # Re-inserted, so that the dict's order is that of the latest failures.
        rows = self._unconfirmed[key] = self._unconfirmed.pop(key, {})
        own = rows.get(account_id) or Health(*key)
        if call.cause is Cause.REQUEST:
            # One account's unknown model is most likely mistyped, so it is only remembered.
            rows[account_id] = cooldown.noted(call, own, now)
        else:
            rows[account_id] = own = cooldown.cooled(call, own, now)
            self._retrying[key, account_id] = min(own.cools_until, now + _RETRY_WINDOW_S)
        if len(self._unconfirmed) > 4 * _MAX_MODEL_ROWS:
            del self._unconfirmed[next(iter(self._unconfirmed))]

    def _cooldowns(self, upstream: Upstream, routing: Routing, now: float) -> list[Health]:
        """Those that hold for this request."""
        rows = []
        for key in routing.keys(upstream):
            shared = self._shared.get(key)
            if shared and (now < shared.cools_until or key in self._probes):
                rows.append(shared)
            own = self._unconfirmed.get(key, {}).get(routing.account_id or "")
            if own and now < own.cools_until:
                rows.append(own)
            elif now < (until := self._retrying.get((key, routing.account_id), 0)):
                rows.append(Health(*key, cooldown_until=until))
        return rows

    def _row(self, key: _Key, routing: Routing) -> Health:
        """A new row may evict the oldest one of the account that has opened the most."""
        if health := self._shared.get(key):
            return health
        parts = [one for one in self._shared if one[1] != WHOLE_CONNECTION]
        if len(parts) >= _MAX_MODEL_ROWS:
            opened = Counter(map(self._opened_by.get, parts))

            def eviction_order(one: _Key) -> tuple[bool, int, float]:
                row = self._shared[one]
                return bool(row.cooldown_until), -opened[self._opened_by.get(one)], row.updated_at

            self._set(Health(*min(parts, key=eviction_order), updated_at=self._clock()))
        self._opened_by[key] = routing.account_id
        return Health(*key)

    def _exchange(self, unsaved: list[Health]) -> list[Health]:
        now = self._clock()
        if unsaved:
            write_health(self._store, unsaved, now, forget_models_before=now - _MODEL_ROW_LASTS_S)
        return read_health(self._store, now)

    def _adopt(self, stored: list[Health]) -> None:
        now, before = self._clock(), self._shared
        self._unsaved = {key: row for key, row in self._unsaved.items() if not row.is_after(now)}
        rows = {(row.connection, row.model): row for row in stored} | self._unsaved
        self._shared = {
            key: row if row.config_digest == self._digests[row.connection] else _lifted(row)
            for key, row in rows.items()
            if row.last_error and row.connection in self._digests and not row.is_after(now)
            if row.model == WHOLE_CONNECTION or row.updated_at > now - _MODEL_ROW_LASTS_S
        }
        self._latest_failure_at = max(
            [self._latest_failure_at, *(row.updated_at for row in self._shared.values())]
        )
        # Another process was served there, or the operator has reset the connection.
        for key in before.keys() - self._shared.keys():
            self._forget(key)
            if key[1] == WHOLE_CONNECTION:
                for part in [one for one in self._unconfirmed if one[0] == key[0]]:
                    if part not in self._shared:
                        self._forget(part)

    def _set(self, health: Health) -> None:
        key = health.connection, health.model
        self._unsaved[key] = self._shared[key] = health
        self._changed.set()
        if not health.last_error:
            del self._shared[key]
            self._forget(key)
            if self._outage.ongoing and len(self._unsaved) > 4 * _MAX_MODEL_ROWS:
                del self._unsaved[key]

    def _forget(self, key: _Key) -> None:
        self._unconfirmed.pop(key, None)
        self._opened_by.pop(key, None)


def _parts_reached(routing: Routing, call: FailedCall) -> list[str]:
    """The parts of a connection that a failure may be about, the widest first."""
    verdict = call.verdict
    if verdict.reason == Reason.UNKNOWN_MODEL and routing.route.operation and not routing.own_key:
        return [routing.model_part]
    if verdict.scope is Scope.REQUEST or (routing.own_key and call.cause is not Cause.OUTAGE):
        return []
    if call.never_connected:
        return [WHOLE_CONNECTION]
    if verdict.reason == GatewayReason.WRONG_PATH:
        return [routing.route_part] if routing.route.names_model else []
    if not routing.route.operation:
        return []
    if call.cause is Cause.RATE or verdict.scope is Scope.MODEL:
        return [routing.model_part]
    # An outage may be one model's, and then the other models' successes must not hide it.
    return [WHOLE_CONNECTION, *([routing.model_part] if call.cause is Cause.OUTAGE else [])]


def _is_lasting(rows: Sequence[Health]) -> bool:
    return any(_reason_lasts(row.reason) for row in rows if row.reason)


@cache
def _reason_lasts(reason: str) -> bool:
    """Whether a retry on the same connection and model would meet the same."""
    is_futile = reason in (Reason.UNKNOWN_MODEL, GatewayReason.NOT_ANSWERING)
    return is_futile or judge(Evidence("provider", reason=reason)).lasting


def _severity(rows: Sequence[Health]) -> tuple[bool, int]:
    """Lowest for a healthy connection. One that has failed once beats one that keeps failing."""
    return _is_lasting(rows), max((row.backoff_level for row in rows), default=-1)


def _lifted(health: Health) -> Health:
    """The connection's URL or key has changed since, so it gets a fresh start."""
    return replace(health, backoff_level=0, raised_at=None, cooldown_until=None, blocking=False)
