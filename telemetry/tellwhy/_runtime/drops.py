"""Counts of the telemetry that was lost, so that no loss is silent."""

import threading
from collections import Counter
from collections.abc import Mapping

_lock = threading.Lock()
_counts: Counter[tuple[str, str]] = Counter()


def count_drop(signal: str, reason: str, count: int = 1) -> None:
    """Both words become metric labels, so they come from the source and never from data."""
    with _lock:
        _counts[signal, reason] += count


def dropped() -> Mapping[tuple[str, str], int]:
    """What this process has lost since it started, by signal and reason."""
    with _lock:
        return _counts.copy()
