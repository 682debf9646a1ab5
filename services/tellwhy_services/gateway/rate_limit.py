"""How fast an account may send: counted in memory, which workers share, or in Redis."""

import asyncio
import ctypes
import hashlib
import mmap
import multiprocessing
import time
from datetime import timedelta
from functools import lru_cache
from typing import Any
from urllib.parse import unquote, urlsplit

from tellwhy import register_secret
from tellwhy_services.background import Outage
from tellwhy_services.errors import SetupError, missing_extra
from tellwhy_services.keys import value_from_env
from tellwhy_services.settings import Settings
from tellwhy_services.settings.gateway import Rate

_BUCKETS = 1 << 15
_KEYS_PER_BUCKET = 8
# Each key has two doubles: its hash, and the time at which it has its whole burst again.
_TABLE_BYTES = _BUCKETS * _KEYS_PER_BUCKET * 2 * 8
_REDIS_ANSWERS_WITHIN_S = 1
_TRY_AGAIN_AFTER_S = 2


class LocalLimit:
    """A rate for each key, by the generic cell rate algorithm. A period's worth may come at once.

    The table has a fixed size. A full bucket evicts the key that is nearest to a full burst.
    """

    def __init__(self, table: Any = None) -> None:
        self._table = mmap.mmap(-1, _TABLE_BYTES) if table is None else table
        self._cells = memoryview(self._table).cast("B").cast("d")

    def wait_for(self, key: str, rate: Rate) -> float | None:
        """Count one request. Gives the seconds to wait if it is one too many."""
        requests, per_s = rate
        cell, now = self._cell_of(_counter_name(key, rate)), time.monotonic()
        full_at, interval = max(self._cells[cell], now), per_s / requests
        if (wait_s := full_at - now - (per_s - interval)) > 0:
            return wait_s
        self._cells[cell] = full_at + interval
        return None

    def _cell_of(self, name: str) -> int:
        digest = hashlib.blake2b(name.encode(errors="replace"), digest_size=8).digest()
        # What is left of the hash has 49 bits, which a double holds exactly.
        tag, bucket = divmod(int.from_bytes(digest), _BUCKETS)
        cells, first = self._cells, bucket * _KEYS_PER_BUCKET * 2
        times = range(first + 1, first + _KEYS_PER_BUCKET * 2, 2)
        for cell in times:
            if cells[cell - 1] == tag:
                return cell
        cell = min(times, key=cells.__getitem__)
        cells[cell - 1], cells[cell] = tag, 0
        return cell


class SharedLimit(LocalLimit):
    """One table for a process and the workers that it is passed to.

    It has no lock and no process of its own, so nothing that freezes or dies can hold up a request.
    The price is that two workers which count one key in the same microsecond may count it once.
    """

    def __init__(self, table: Any = None) -> None:
        if table is None:
            table = multiprocessing.RawArray(ctypes.c_byte, _TABLE_BYTES)
        super().__init__(table)

    def __reduce__(self) -> tuple[object, ...]:
        return SharedLimit, (self._table,)


class RedisLimit:
    def __init__(self, url: str) -> None:
        from throttled import asyncio as throttled

        store = throttled.RedisStore(server=url)

        @lru_cache(maxsize=1024)
        def throttle_for(rate: Rate) -> throttled.Throttled:
            # The library counts in whole seconds, so the same rate is given over a longer period.
            period = timedelta(seconds=round(rate.per_s * 1000))
            quota = throttled.per_duration(period, rate.requests * 1000, burst=rate.requests)
            return throttled.Throttled(using="gcra", quota=quota, store=store)

        self._throttle_for = throttle_for
        # More at once would open a connection each.
        self._connections = asyncio.Semaphore(32)

    async def wait_for(self, key: str, rate: Rate) -> float | None:
        async with asyncio.timeout(_REDIS_ANSWERS_WITHIN_S), self._connections:
            result = await self._throttle_for(rate).limit(f"tellwhy:{_counter_name(key, rate)}")
        return result.state.retry_after if result.limited else None


class RateLimit:
    """Counts in Redis if there is one, and on this machine if there is none or while it fails."""

    def __init__(self, settings: Settings, among_workers: SharedLimit | None = None) -> None:
        self._local = among_workers or LocalLimit()
        self._redis = redis_limit(settings)
        self._outage = Outage("Sharing the rate limit through Redis", "WARNING")
        self._next_try = 0.0

    async def wait_for(self, account_id: str, rate: Rate) -> float | None:
        """Count one request. Gives the seconds to wait if it is one too many."""
        if self._redis and time.monotonic() >= self._next_try:
            if self._outage.ongoing:
                # Only this request probes Redis, so the others do not wait for it.
                self._next_try = time.monotonic() + _TRY_AGAIN_AFTER_S
            try:
                wait_s = await self._redis.wait_for(account_id, rate)
            except Exception as error:
                self._outage.began(error)
                self._next_try = time.monotonic() + _TRY_AGAIN_AFTER_S
            else:
                self._outage.ended()
                self._next_try = 0
                return wait_s
        return self._local.wait_for(account_id, rate)


def redis_limit(settings: Settings) -> RedisLimit | None:
    variable = settings.redis_url_env
    if not (url := value_from_env(variable) if variable else settings.redis_url):
        return None
    try:
        from redis.connection import parse_url
    except ImportError:
        raise missing_extra("redis_url", "redis") from None
    try:
        parse_url(url)  # type: ignore[no-untyped-call]
    except ValueError:
        raise SetupError("redis_url: write it like redis://:password@host:6379/0.") from None
    if password := urlsplit(url).password:
        register_secret(unquote(password))
    return RedisLimit(url)


def _counter_name(key: str, rate: Rate) -> str:
    # With the rate in the name, an account that moves to a faster plan owes nothing from the old.
    return f"{key}:{rate.requests}/{rate.per_s:g}"
