"""Reports senders whose spans arrive long after their own times, or before them."""

from collections.abc import Mapping

from loguru import logger

from tellwhy_services.ingest.records import UNKNOWN_SERVICE

_MAX_LAG_S = 300
_WARN_EVERY_S = 600
_MAX_SERVICES = 100


class LagWatch:
    def __init__(self) -> None:
        self._warned_at: dict[str | None, float] = {}

    def check(self, latest: Mapping[str | None, float], now: float) -> list[str]:
        """`latest` is when each service's latest span ended. The sender is told these sentences."""
        late = [(name, now - end) for name, end in latest.items() if abs(now - end) > _MAX_LAG_S]
        if not late:
            return []
        self._warned_at = {
            name: at for name, at in self._warned_at.items() if abs(now - at) < _WARN_EVERY_S
        }
        warnings = []
        for service, lag_s in late:
            if service not in self._warned_at and len(self._warned_at) < _MAX_SERVICES:
                self._warned_at[service] = now
                warnings.append(_sentence(service or UNKNOWN_SERVICE, lag_s))
                logger.warning("{}", warnings[-1])
        return warnings


def _sentence(service: str, lag_s: float) -> str:
    minutes = f"{abs(lag_s) / 60:,.0f} minutes"
    if lag_s < 0:
        return f"Spans of {service} are dated {minutes} ahead. They count. Check its clock."
    return (
        f"Spans of {service} arrive {minutes} late. They count. "
        "Check its clock, and the queue of any Collector on the way."
    )
