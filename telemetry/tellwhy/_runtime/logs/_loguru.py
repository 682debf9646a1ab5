"""loguru: our own sink, and a patcher that cleans records for the application's sinks."""

import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from loguru import logger

from tellwhy._context import request_id
from tellwhy._runtime.logs._entry import WITHHELD, publish
from tellwhy._runtime.outlets import report_drop
from tellwhy._scrubbing import scrub, scrub_value

if TYPE_CHECKING:
    from loguru import Message, Record

# loguru has no public way to read its handlers or its patcher.
_core: Any = logger._core  # type: ignore[attr-defined]
_DEFAULT_HANDLER = 0
_our_handler = _DEFAULT_HANDLER


class ScrubbedException(Exception):
    """Stands in for a logged exception, whose frames would let a sink print their variables."""


def adopt_loguru(level: str) -> None:
    global _our_handler
    for handler in (_DEFAULT_HANDLER, _our_handler):
        with suppress(ValueError):
            logger.remove(handler)
    # A format function keeps loguru from rendering the exception, which `_sink` does itself.
    _our_handler = logger.add(
        _sink, level=level, format=lambda _: "", colorize=False, backtrace=False, diagnose=False
    )
    if not isinstance(_core.patcher, _Patcher):
        logger.configure(patcher=_Patcher(_core.patcher))


def _sink(message: "Message") -> None:
    record = message.record
    if record["message"] is not WITHHELD:
        seconds, level = record["time"].timestamp(), record["level"].name
        publish(seconds, level, record["message"], record["extra"], _traceback(record))


def _traceback(record: "Record") -> str | None:
    exception = record["exception"]
    if exception is None or exception.value is None:
        return None
    if isinstance(exception.value, ScrubbedException):
        return str(exception.value)
    return "".join(traceback.format_exception(*exception))


class _Patcher:
    def __init__(self, earlier: "Callable[[Record], None] | None") -> None:
        self._earlier = earlier

    def __call__(self, record: "Record") -> None:
        if self._earlier:
            self._earlier(record)
        if _core.handlers.keys() <= {_our_handler}:
            return
        try:
            _clean(record)
        except Exception as error:
            record.update(
                {"message": WITHHELD, "template": WITHHELD, "extra": {}, "exception": None}
            )
            report_drop("logs", "scrub_failed", error)


def _clean(record: "Record") -> None:
    record["message"] = scrub(record["message"])
    record["template"] = scrub(record["template"])
    record["extra"] = scrub_value(record["extra"], keep_clean_objects=True)
    if current := request_id():
        record["extra"].setdefault("request_id", current)
    if record["exception"] and (text := _traceback(record)):
        stand_in = ScrubbedException(scrub(text.rstrip()))
        record["exception"] = record["exception"]._replace(
            type=ScrubbedException, value=stand_in, traceback=None
        )
