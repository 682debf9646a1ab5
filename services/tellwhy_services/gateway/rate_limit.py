"""How fast an account may send."""

from datetime import timedelta

from throttled import MemoryStore, Throttled, per_duration

from tellwhy_services.settings import Settings
from tellwhy_services.settings.gateway import Rate

_MOST_KEYS = 1_000_000


class LocalLimit:
    """A rate for each key, within this process. A whole period's worth may come at once."""

    def __init__(self, rate: Rate) -> None:
        quota = per_duration(timedelta(seconds=rate.per_s), rate.requests, burst=rate.requests)
        memory = MemoryStore(options={"MAX_SIZE": _MOST_KEYS})
        self._throttle = Throttled(using="gcra", quota=quota, store=memory)

    def wait_for(self, key: str) -> float | None:
        """Count one request. Gives the seconds to wait if it is one too many."""
        result = self._throttle.limit(key)
        return result.state.retry_after if result.limited else None


class RateLimit:
    def __init__(self, settings: Settings) -> None:
        self._local = LocalLimit(settings.gateway.rate_limit)

    async def wait_for(self, account_id: str) -> float | None:
        return self._local.wait_for(account_id)

    async def close(self) -> None:
        pass
