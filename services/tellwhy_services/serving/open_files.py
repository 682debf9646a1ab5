"""Shares out the process's limit on open files, so that a full gateway can still send refusals."""

import contextlib
import resource
from typing import NamedTuple
from urllib.parse import urlsplit

from loguru import logger

from tellwhy_services.settings import Settings

# For the store, the log, the event loop, name look-ups, sinks and exporters.
_OWN_FILES = 64
_REDIS_FILES = 32
# A request has its caller's socket. Half as many again are for callers who are idle or refused.
_CALLERS_PER_REQUEST = 1.5
_MIN_INSPECTOR_CONNECTIONS = 16
_PLENTY = 1 << 16
# macOS calls its hard limit unlimited, and may yet refuse more than this.
_MACOS_MAX = 10_240


class SocketBudget(NamedTuple):
    requests: int
    gateway_connections: int
    inspector_connections: int


def plan_sockets(settings: Settings, *, gateway: bool, inspector: bool) -> SocketBudget:
    """What one process can hold. Raises its soft limit, and warns if the hard one is too low."""
    wanted = settings.gateway.max_requests if gateway else 0
    # Each upstream has its own pool, which may keep an idle socket for every request of a burst.
    pools = len({urlsplit(connection.base_url)[:2] for connection in settings.connections})
    per_request = _CALLERS_PER_REQUEST + pools
    own = _OWN_FILES + (_REDIS_FILES if settings.redis_url or settings.redis_url_env else 0)
    inspector_share = max(wanted // 16, _MIN_INSPECTOR_CONNECTIONS) if inspector else 0
    needed = own + inspector_share + int(wanted * per_request) + 1
    limit = _raise_soft_limit(max(needed, _PLENTY))
    free = max(limit - own, 2 * _MIN_INSPECTOR_CONNECTIONS)
    if not gateway:
        return SocketBudget(0, 0, free)
    if inspector:
        # The inspector gets a quarter of the spare files, and less when there are too few.
        spare = (limit - needed) // 4
        inspector_share = max(inspector_share + spare, _MIN_INSPECTOR_CONNECTIONS)
    free -= inspector_share
    requests = min(wanted, max(int(free / per_request), 1))
    if requests < wanted:
        logger.warning(
            "The limit of {} open files allows {} requests at once, so gateway.max_requests is "
            "lowered from {}. Raise the hard limit to {} (`ulimit -n`, or LimitNOFILE in systemd).",
            *(limit, requests, wanted, needed),
        )
    return SocketBudget(requests, max(free - requests * pools, 2), inspector_share)


def _raise_soft_limit(wanted: int) -> int:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return wanted
    for limit in (wanted, hard, _MACOS_MAX):
        if soft < limit <= wanted:
            with contextlib.suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
                return limit
    return soft
