"""Which connection takes the next request. The state is in memory, and synced with the store."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from tellwhy import Cause
from tellwhy_services.background import Outage
from tellwhy_services.gateway import cooldown
from tellwhy_services.gateway.cooldown import Setback
from tellwhy_services.gateway.upstream import Upstream
from tellwhy_services.store import Store
from tellwhy_services.store.health import WHOLE_CONNECTION, Health, read_health, write_health

_SYNC_S = 0.25
# A probe that takes longer than this is probably succeeding, and the next may go.
_PROBE_S = 10
# Callers choose model names, so their rows are bounded in number and in age.
_MAX_ROWS = 1000
_MODEL_ROW_LASTS_S = 2 * 3600

_Key = tuple[str, str]


class HealthBoard:
    def __init__(
        self, store: Store, upstreams: Sequence[Upstream], clock: Callable[[], float] = time.time
    ) -> None:
        self.clock = clock
        self._store = store
        self._digests = {upstream.name: upstream.config_digest for upstream in upstreams}
        self._troubles: dict[_Key, Health] = {}
        self._unsaved: dict[_Key, Health] = {}
        self._probes: dict[_Key, tuple[float, str]] = {}
        self._outage = Outage("Sharing the connections' health")
        self._adopt(read_health(store))

    def choose(
        self, candidates: Sequence[Upstream], model: str, request_id: str
    ) -> tuple[Upstream, Health | None]:
        """The connection to call or, with the trouble that blocks it, the first to come back."""
        if not self._troubles:
            return candidates[0], None
        now = self.clock()
        cooling = {upstream: self._cooling(upstream, model, now) for upstream in candidates}
        blocks = {
            upstream: max(blocking, key=_end)
            for upstream, rows in cooling.items()
            if (blocking := [row for row in rows if row.blocking])
        }
        open_ones = [upstream for upstream in candidates if upstream not in blocks]
        if not open_ones:
            return min(blocks.items(), key=lambda block: _end(block[1]))
        chosen = min(open_ones, key=lambda upstream: bool(cooling[upstream]))
        for key in _keys(chosen, model):
            if key in self._troubles and self._troubles[key].cooldown_until:
                self._probes[key] = now + _PROBE_S, request_id
        return chosen, None

    def has_alternative(self, failed: Upstream, candidates: Sequence[Upstream], model: str) -> bool:
        """Whether a retry would go to another connection that might serve it."""
        now = self.clock()
        return bool(self._cooling(failed, model, now)) and any(
            all(row.last_error_type in (Cause.OUTAGE, Cause.RATE) for row in rows)
            for rows in (
                self._cooling(other, model, now) for other in candidates if other != failed
            )
        )

    def failed(self, upstream: Upstream, model: str, setback: Setback) -> None:
        shared_balance = upstream.section.shared_balance
        affected = cooldown.model_affected(setback, model, shared_balance=shared_balance)
        if affected is None:
            return
        health = self._troubles.get((upstream.name, affected))
        if not health and affected != WHOLE_CONNECTION and len(self._troubles) >= _MAX_ROWS:
            return
        health = cooldown.after(setback, health or Health(upstream.name, affected), self.clock())
        self._set(replace(health, config_digest=upstream.config_digest))

    def succeeded(self, upstream: Upstream, model: str, started_at: float, own_key: bool) -> None:
        for key in _keys(upstream, model):
            health = self._troubles.get(key)
            # A call that began before the failure says nothing of what came after.
            if not health or started_at < (health.raised_at or health.failing_since or 0):
                continue
            about_shared_key = health.cooldown_until and health.last_error_type != Cause.OUTAGE
            if not (own_key and about_shared_key):
                self._set(Health(*key, updated_at=self.clock()))

    def end_probe(self, upstream: Upstream, model: str, request_id: str) -> None:
        for key in _keys(upstream, model):
            if key in self._probes and self._probes[key][1] == request_id:
                del self._probes[key]

    async def keep_in_sync(self) -> None:
        while True:
            await asyncio.sleep(_SYNC_S)
            await self.sync()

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

    def _set(self, health: Health) -> None:
        key = health.connection, health.model
        self._unsaved[key] = self._troubles[key] = health
        if not health.last_error:
            del self._troubles[key]

    def _cooling(self, upstream: Upstream, model: str, now: float) -> list[Health]:
        return [
            health
            for key in _keys(upstream, model)
            if (health := self._troubles.get(key))
            if now < _end(health) or (key in self._probes and now < self._probes[key][0])
        ]


def _keys(upstream: Upstream, model: str) -> tuple[_Key, _Key]:
    return (upstream.name, WHOLE_CONNECTION), (upstream.name, model)


def _end(health: Health) -> float:
    return health.cooldown_until or 0


def _lifted(health: Health) -> Health:
    """The connection's URL or key has changed since, so it gets a fresh start."""
    return replace(health, backoff_level=0, raised_at=None, cooldown_until=None, blocking=False)
