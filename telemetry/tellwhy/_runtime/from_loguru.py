"""loguru's records: scrubbed for the app's own sinks, and copied into our log."""

import contextlib
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import TYPE_CHECKING, Any

from loguru import logger

from tellwhy._errors.context import request_id
from tellwhy._runtime.logs import ScrubbedException, publish
from tellwhy._runtime.state import RUNTIME, report_drop
from tellwhy._scrubbing import scrub, scrub_value

if TYPE_CHECKING:
    from loguru import Message, Record

_WITHHELD = "[This record was withheld: it could not be scrubbed.]"
_LEVEL_METHODS = ("trace", "debug", "info", "success", "warning", "error", "critical")

# loguru documents that its default handler has the id 0.
_handlers = {"default": 0}


def install() -> None:
    # The default handler prints the variables of a traceback, and with them keys.
    if _remove("default"):
        RUNTIME.undo.callback(_restore_default)
    _add_ours()
    RUNTIME.undo.callback(_remove, "ours")
    RUNTIME.patch(type(logger), "remove", _keeping_ours)
    _chain_patcher()
    RUNTIME.undo.callback(_unchain_patcher)
    RUNTIME.patch(type(logger), "configure", _keeping_our_patcher)
    for name in (*_LEVEL_METHODS, "exception", "log", "catch"):
        RUNTIME.patch(type(logger), name, _OnPatchedLogger)


def _chain_patcher() -> None:
    """A `@logger.catch` that was applied before now logs through none of the patched methods."""
    if not isinstance(theirs := _global_patcher(), _ScrubbingExceptions):
        logger.configure(patcher=_ScrubbingExceptions(theirs))


def _keeping_our_patcher(configure: Callable[..., Any]) -> object:
    @wraps(configure)
    def configure_and_chain(self: object, **options: Any) -> Any:
        theirs = options.get("patcher")
        if theirs and RUNTIME.configuration and not isinstance(theirs, _ScrubbingExceptions):
            options["patcher"] = _ScrubbingExceptions(theirs)
        return configure(self, **options)

    return configure_and_chain


def _unchain_patcher() -> None:
    if isinstance(ours := _global_patcher(), _ScrubbingExceptions) and ours.theirs:
        logger.configure(patcher=ours.theirs)


def _global_patcher() -> Any:
    # loguru has no getter for it, and setting ours without calling the app's would delete that.
    return getattr(getattr(logger, "_core", None), "patcher", None)


@dataclass
class _ScrubbingExceptions:
    theirs: Callable[["Record"], None] | None

    def __call__(self, record: "Record") -> None:
        if self.theirs:
            self.theirs(record)
        if record["exception"]:
            _scrub(record)


class _OnPatchedLogger:
    """Binds a logging method to `logger.patch(_scrub)`, which runs after every other patcher.

    A wrapper function would add a frame, and loguru would name that as the record's origin.
    """

    def __init__(self, method: Any) -> None:
        self._method = method

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self._method.__get__(instance and instance.patch(_scrub), owner)


def _keeping_ours(remove: Callable[..., None]) -> object:
    @wraps(remove)
    def remove_others(self: object, handler_id: int | None = None) -> None:
        remove(self, handler_id)
        if handler_id is None and RUNTIME.configuration:
            _add_ours()

    return remove_others


def _add_ours() -> None:
    _remove("ours")
    level = RUNTIME.configuration.log_level if RUNTIME.configuration else "INFO"
    # A format function keeps loguru from rendering the exception, which `_sink` does itself.
    _handlers["ours"] = logger.add(
        _sink, level=level, format=lambda _: "", colorize=False, backtrace=False, diagnose=False
    )


def _remove(which: str) -> bool:
    with contextlib.suppress(KeyError, ValueError):
        logger.remove(_handlers.pop(which))
        return True
    return False


def _restore_default() -> None:
    # Looked up for each line, because a test runner swaps `sys.stderr`.
    def write(line: str) -> None:
        sys.stderr.write(line)

    _handlers["default"] = logger.add(write, colorize=sys.stderr.isatty())


def _sink(message: "Message") -> None:
    record = message.record
    if record["message"] is not _WITHHELD:
        seconds, level = record["time"].timestamp(), record["level"].name
        publish(seconds, level, record["message"], record["extra"], _traceback(record))


def _traceback(record: "Record") -> str | None:
    exception = record["exception"]
    if exception is None or exception.value is None:
        return None
    if isinstance(exception.value, ScrubbedException):
        return str(exception.value)
    return "".join(traceback.format_exception(*exception))


def _scrub(record: Any) -> None:
    if not RUNTIME.configuration:
        return
    # loguru 0.8 added `template`.
    texts = [name for name in ("message", "template") if name in record]
    try:
        record.update({name: scrub(record[name]) for name in texts})
        record["extra"] = scrub_value(record["extra"], keep_clean_objects=True)
        if current := request_id():
            record["extra"].setdefault("request_id", current)
        is_scrubbed = record["exception"] and record["exception"].type is ScrubbedException
        if not is_scrubbed and (text := _traceback(record)):
            stand_in = ScrubbedException(scrub(text.rstrip()))
            record["exception"] = type(record["exception"])(ScrubbedException, stand_in, None)
    except Exception as error:
        record.update(dict.fromkeys(texts, _WITHHELD), extra={}, exception=None)
        report_drop("logs", "scrub_failed", error)
