"""How fast an account may send."""

import asyncio
import time
from datetime import timedelta
from typing import Protocol
from urllib.parse import unquote, urlsplit

from throttled import MemoryStore, Quota, Throttled, per_duration

from tellwhy import register_secret
from tellwhy_services.background import Outage
from tellwhy_services.errors import SetupError, missing_extra
from tellwhy_services.keys import value_from_env
from tellwhy_services.settings import Settings
from tellwhy_services.settings.gateway import Rate

_MAX_KEYS = 1_000_000
_REDIS_ANSWERS_WITHIN_S = 1
_TRY_AGAIN_AFTER_S = 2


class SharedLimit(Protocol):
    async def wait_for(self, key: str) -> float | None: ...


class LocalLimit:
    """A rate for each key, within this process. A whole period's worth may come at once."""

    def __init__(self, rate: Rate) -> None:
        memory = MemoryStore(options={"MAX_SIZE": _MAX_KEYS})
        self._throttle = Throttled(using="gcra", quota=_quota(rate), store=memory)

    def wait_for(self, key: str) -> float | None:
        """Count one request. Gives the seconds to wait if it is one too many."""
        result = self._throttle.limit(key)
        return result.state.retry_after if result.limited else None


class RateLimit:
    """Shared through Redis or among workers where it can be, and local while that fails."""

    def __init__(self, settings: Settings, among_workers: SharedLimit | None = None) -> None:
        self._local = LocalLimit(settings.gateway.rate_limit)
        self._shared = redis_limit(settings) or among_workers
        name = "among workers" if self._shared is among_workers else "through Redis"
        self._outage = Outage(f"Sharing the rate limit {name}", "WARNING")
        self._next_try = 0.0

    async def wait_for(self, account_id: str) -> float | None:
        if self._shared and time.monotonic() >= self._next_try:
            if self._outage.ongoing:
                # Only this request waits to find out.
                self._next_try = time.monotonic() + _TRY_AGAIN_AFTER_S
            try:
                wait_s = await self._shared.wait_for(account_id)
            except Exception as error:
                self._outage.began(error)
                self._next_try = time.monotonic() + _TRY_AGAIN_AFTER_S
            else:
                self._outage.ended()
                self._next_try = 0
                return wait_s
        return self._local.wait_for(account_id)


class _RedisLimit:
    def __init__(self, url: str, rate: Rate) -> None:
        from throttled import asyncio as shared

        store = shared.RedisStore(server=url)
        self._throttle = shared.Throttled(using="gcra", quota=_quota(rate), store=store)
        # More at once would open a connection each.
        self._turns = asyncio.Semaphore(32)

    async def wait_for(self, key: str) -> float | None:
        async with asyncio.timeout(_REDIS_ANSWERS_WITHIN_S), self._turns:
            result = await self._throttle.limit(f"tellwhy:{key}")
        return result.state.retry_after if result.limited else None


def redis_limit(settings: Settings) -> SharedLimit | None:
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
    return _RedisLimit(url, settings.gateway.rate_limit)


def _quota(rate: Rate) -> Quota:
    return per_duration(timedelta(seconds=rate.per_s), rate.requests, burst=rate.requests)
