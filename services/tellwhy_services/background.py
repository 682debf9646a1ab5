"""Background jobs, and logging their failures once for each outage."""

import threading
from collections.abc import Callable

from loguru import logger

from tellwhy import describe_failure
from tellwhy_services.errors import TellwhyError


class Outage:
    """One line when something starts to fail, and one when it works again."""

    def __init__(self, what: str, level: str = "ERROR") -> None:
        self._what = what
        self._level = level
        self.ongoing = False

    def began(self, error: Exception) -> None:
        if not self.ongoing:
            self.ongoing = True
            expected = isinstance(error, TellwhyError) or self._level != "ERROR"
            why = describe_failure(error, type(error).__name__, 400)
            logger.opt(exception=None if expected else error).log(
                self._level, "{} fails, and is tried again until it works. {}", self._what, why
            )

    def ended(self) -> None:
        if self.ongoing:
            self.ongoing = False
            logger.info("{} works again.", self._what)


def repeat(what: str, step: Callable[[], object], interval_s: float, stop: threading.Event) -> None:
    """Call `step` at once and then at intervals, whatever it raises, until `stop` is set."""
    outage = Outage(what)
    while not stop.is_set():
        try:
            step()
        except Exception as error:
            outage.began(error)
        else:
            outage.ended()
        stop.wait(interval_s)
