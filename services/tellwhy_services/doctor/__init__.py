"""Tries each thing that the config names, and says what to do about each fault."""

from collections.abc import Iterator

from tellwhy_services.doctor.check import CheckResult, State
from tellwhy_services.doctor.connections import check_connections
from tellwhy_services.doctor.setup import (
    check_config,
    check_inspector,
    check_redis,
    check_sinks,
    check_store,
)
from tellwhy_services.settings import Settings

__all__ = ["CheckResult", "State", "examine"]


def examine(settings: Settings) -> Iterator[CheckResult]:
    """It sends no prompt and no event, so it costs nothing."""
    yield from check_config(settings)
    yield from check_store(settings)
    yield from check_redis(settings)
    yield from check_inspector(settings)
    yield from check_connections(settings)
    yield from check_sinks(settings)
