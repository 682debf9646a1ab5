"""Runs the detector over past minutes. No I/O, and the time is passed in."""

from collections import defaultdict
from collections.abc import Iterable

from tellwhy_services.alerts.counts import Minute, by_connection
from tellwhy_services.alerts.detector import GRACE_S, Detector
from tellwhy_services.alerts.incident import Incident


def replay(minutes: Iterable[tuple[int, Minute]], until: float, hold_s: float) -> list[Incident]:
    """The incidents that the live job would have raised, had it been given each minute on time."""
    detectors: dict[str, Detector] = {}
    ongoing: defaultdict[str, list[Incident]] = defaultdict(list)
    found: list[Incident] = []
    now = 0.0

    def wait_until(moment: float) -> None:
        nonlocal now
        while (now := now + 60) < moment and any(ongoing.values()):
            for connection, incidents in ongoing.items():
                detectors[connection].expire(incidents, now)
        now = moment

    for minute, counts in minutes:
        wait_until(minute + 60 + GRACE_S)
        grouped = by_connection(counts)
        for name in grouped.keys() | {name for name, incidents in ongoing.items() if incidents}:
            detector = detectors.get(name) or detectors.setdefault(name, Detector(name))
            changes = detector.observe(minute, grouped.get(name, {}), ongoing[name], now, hold_s)
            found += [incident for change, incident in changes if change == "opened"]
    wait_until(until)
    return found
