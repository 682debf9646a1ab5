"""The standard `logging` module: records are cleaned before any handler, ours or not, sees them."""

import logging
import sys
import traceback
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from tellwhy._runtime.logs._entry import progress, publish
from tellwhy._runtime.outlets import is_due, report_drop
from tellwhy._scrubbing import scrub, scrub_value

_BUILT_IN = frozenset(vars(logging.makeLogRecord({}))) | {"message", "asctime"}


class _Handler(logging.Handler):
    def createLock(self) -> None:
        # Sinks are called without a lock, as one of them may log through loguru, which has its own.
        self.lock = None

    def handle(self, record: logging.LogRecord) -> bool:
        # An exporter whose backend is down repeats itself several times for each batch.
        is_repeat = record.name.startswith("opentelemetry.") and not is_due(
            (record.pathname, record.lineno)
        )
        if not (progress.published or is_repeat):
            extra = {"logger": record.name, **_extra(record)}
            extra.pop("color_message", None)
            publish(record.created, record.levelname, _message(record), extra, _traceback(record))
        return True


_HANDLER = _Handler()


def adopt_logging(level: str) -> None:
    _guard_handlers()
    _HANDLER.setLevel(level)
    root = logging.getLogger()
    for handler in root.handlers[:]:
        if handler is _HANDLER or _is_default_console(handler):
            root.removeHandler(handler)
    root.addHandler(_HANDLER)


def _is_default_console(handler: logging.Handler) -> bool:
    """What `basicConfig` adds. It would print each record a second time."""
    return type(handler) is logging.StreamHandler and handler.stream is sys.stderr


@cache
def _guard_handlers() -> None:
    # A filter covers one logger or handler, and a record factory runs before `extra` is added.
    call_handlers: Callable[..., None] = logging.Logger.callHandlers

    @wraps(call_handlers)
    def guarded(self: logging.Logger, record: logging.LogRecord) -> None:
        try:
            _clean(record)
        except Exception as error:
            report_drop("logs", "scrub_failed", error)
            return
        progress.published = False
        call_handlers(self, record)

    logging.Logger.callHandlers = guarded  # type: ignore[method-assign]


def _clean(record: logging.LogRecord) -> None:
    # Arguments keep their shape where they can: uvicorn's formatter, for one, unpacks them.
    record.args = scrub_value(record.args, keep_clean_objects=True)
    message = _message(record)
    if (cleaned := scrub(message)) != message:
        record.msg, record.args = cleaned, ()
    vars(record).update(scrub_value(_extra(record), keep_clean_objects=True))
    if (text := _traceback(record)) and (cleaned := scrub(text)) != text:
        record.exc_info, record.exc_text = None, cleaned.rstrip()
    record.stack_info = record.stack_info and scrub(record.stack_info)


def _message(record: logging.LogRecord) -> str:
    try:
        return record.getMessage()
    except (TypeError, ValueError, KeyError):
        return f"{record.msg} {record.args}"


def _extra(record: logging.LogRecord) -> dict[str, Any]:
    return {name: value for name, value in vars(record).items() if name not in _BUILT_IN}


def _traceback(record: logging.LogRecord) -> str | None:
    if record.exc_info and record.exc_info[1]:
        return "".join(traceback.format_exception(*record.exc_info))
    return record.exc_text
