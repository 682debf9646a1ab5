"""The records of `logging`: scrubbed for the app's own handlers, and copied into our log."""

import copy
import logging
import re
import sys
import traceback
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any

from tellwhy._errors.context import work_context
from tellwhy._runtime.logs import publish
from tellwhy._runtime.state import RUNTIME, report_drop
from tellwhy._scrubbing import MARK, scrub, scrub_value
from tellwhy._scrubbing.shapes import names_secret

_BUILT_IN = frozenset(vars(logging.makeLogRecord({}))) | {"message", "asctime"}
# How gunicorn names a header among its arguments: `{x-api-key}i`.
_HEADER_ATOM = re.compile(r"\{(.{1,100})\}[ioe]")


class _Handler(logging.Handler):
    def createLock(self) -> None:
        # Sinks are called without a lock, as one of them may log through loguru, which has its own.
        self.lock = None

    def handle(self, record: logging.LogRecord) -> bool:
        if RUNTIME.thread.published:
            return True
        message, extra = _message(record), {"logger": record.name, **_extra(record)}
        if isinstance(record.msg, Mapping) and "event" in record.msg:
            # structlog hands over its event as a dictionary.
            extra |= record.msg
            message = str(extra.pop("event"))
        # uvicorn adds the message again in colour, and structlog its own objects.
        fields = {
            name: value
            for name, value in extra.items()
            if name != "color_message" and not str(name).startswith("_")
        }
        is_printed = any(
            _writes_to_stderr(handler) and record.levelno >= handler.level
            for handler in logging.root.handlers
        )
        publish(
            record.created,
            record.levelname,
            message,
            fields,
            _traceback(record),
            is_printed=is_printed,
        )
        return True


_HANDLER = _Handler()


def install(level: str) -> None:
    # A filter covers one logger or handler, and a record factory runs before `extra` is added.
    RUNTIME.patch(logging.Logger, "handle", _scrubbing_first)
    _HANDLER.setLevel(level)
    root = logging.getLogger()
    for handler in root.handlers[:]:
        # Ours replaces what `basicConfig` adds. A formatter of the app's choice stays.
        is_plain = handler.formatter is None or type(handler.formatter) is logging.Formatter
        if is_plain and _writes_to_stderr(handler):
            root.removeHandler(handler)
            RUNTIME.undo.callback(root.addHandler, handler)
    if _HANDLER not in root.handlers:
        RUNTIME.undo.callback(root.removeHandler, _HANDLER)
    # Last, so that it sees whether a handler before it has passed the record to loguru.
    root.removeHandler(_HANDLER)
    root.addHandler(_HANDLER)


def _writes_to_stderr(handler: logging.Handler) -> bool:
    return type(handler) is logging.StreamHandler and handler.stream in (sys.stderr, sys.__stderr__)


def _is_repeat(record: logging.LogRecord) -> bool:
    """OpenTelemetry complains again for each batch, and Flask and Django log what a door logs."""
    if RUNTIME.thread.printing:
        return True
    if record.name.startswith("opentelemetry."):
        return not RUNTIME.is_due((record.pathname, record.lineno))
    work = work_context.get()
    if not (work and work.unhandled and isinstance(record.exc_info, tuple)):
        return False
    return record.exc_info[1] is work.unhandled


def _scrubbing_first(handle: Callable[..., None]) -> object:
    @wraps(handle)
    def scrub_and_handle(self: logging.Logger, record: logging.LogRecord) -> None:
        if (
            self.name.startswith("opentelemetry.exporter.")
            and RUNTIME.thread.exporter_muted.is_set()
        ):
            return
        # Asked first, because scrubbing may take the exception out of the record.
        is_repeat = _is_repeat(record)
        try:
            if RUNTIME.configuration:
                _scrub(record)
                # Celery, `dictConfig` and others empty the root logger's list of handlers.
                if _HANDLER not in logging.root.handlers:
                    logging.root.addHandler(_HANDLER)
        except Exception as error:
            report_drop("logs", "scrub_failed", error)
            return
        RUNTIME.thread.published = is_repeat
        handle(self, record)

    return scrub_and_handle


def _scrub(record: logging.LogRecord) -> None:
    """Formatters unpack `msg` and `args`, so both keep their shape."""
    if not isinstance(record.msg, str):
        record.msg = _scrubbed(record.msg)
    record.args = _scrubbed(record.args)
    if isinstance(record.msg, str):
        # A secret may show only where the two meet, as in "password=%s".
        message = _message(record)
        if (cleaned := scrub(message)) != message:
            _replace_message(record, cleaned)
    vars(record).update(scrub_value(_extra(record), keep_clean_objects=True))
    if (text := _traceback(record)) and (cleaned := scrub(text)) != text:
        record.exc_info, record.exc_text = None, cleaned.rstrip()
    record.stack_info = record.stack_info and scrub(record.stack_info)


def _replace_message(record: logging.LogRecord, cleaned: str) -> None:
    def if_shown(argument: object) -> object:
        return argument if str(argument) in cleaned else MARK

    args = record.args
    record.msg = cleaned.replace("%", "%%") if args else cleaned
    if isinstance(args, Mapping):
        record.args = _like(args, {name: if_shown(value) for name, value in args.items()})
    elif args:
        record.args = tuple(map(if_shown, args))
        # Each of these takes an argument and prints nothing.
        record.msg += "%.0s" * len(args)


def _scrubbed(value: Any) -> Any:
    cleaned = scrub_value(value, keep_clean_objects=True)
    if not isinstance(value, dict):
        return cleaned
    headers = (match for name in value if (match := _HEADER_ATOM.fullmatch(str(name))))
    if hidden := {one[0]: MARK for one in headers if names_secret(one[1])}:
        cleaned = cleaned | hidden
    return value if cleaned is value else _like(value, cleaned)


def _like(original: Mapping[str, object], items: dict[str, object]) -> dict[str, object]:
    """gunicorn's subclass of dict answers for headers that a request did not have."""
    if not isinstance(original, dict):
        return items
    same_kind = copy.copy(original)
    same_kind.clear()
    same_kind.update(items)
    return same_kind


def _message(record: logging.LogRecord) -> str:
    try:
        return record.getMessage()
    except (TypeError, ValueError, KeyError):
        return f"{record.msg} {record.args}"


def _extra(record: logging.LogRecord) -> dict[str, Any]:
    return {name: value for name, value in vars(record).items() if name not in _BUILT_IN}


def _traceback(record: logging.LogRecord) -> str | None:
    if isinstance(record.exc_info, tuple) and record.exc_info[1]:
        return "".join(traceback.format_exception(*record.exc_info))
    return record.exc_text
