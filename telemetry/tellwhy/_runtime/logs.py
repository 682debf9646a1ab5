"""Logs from loguru and from `logging`, scrubbed and written as one stream."""

import json
import logging
import math
import os
import sys
import traceback
from collections.abc import Callable, Mapping
from functools import wraps
from typing import TYPE_CHECKING, Any

from loguru import logger
from opentelemetry.trace import get_current_span

from tellwhy._context import telemetry_context
from tellwhy._errors.codes import Code
from tellwhy._errors.context import request_id
from tellwhy._errors.failure import Failure
from tellwhy._runtime.state import RUNTIME, deliver, report_drop, timestamp
from tellwhy._scrubbing import scrub, scrub_emails, scrub_value
from tellwhy._text import one_line, printable

LOG_RECORD_UID = "log.record.uid"
WITHHELD = "[This record was withheld: it could not be scrubbed.]"


def install(level: str) -> None:
    _adopt_loguru(level)
    _adopt_logging(level)


def publish(
    seconds: float, level: str, message: str, extra: Mapping[str, Any], exception: str | None
) -> None:
    RUNTIME.thread.published = True
    try:
        entry = _entry(seconds, level, message, extra, exception)
    except Exception as error:
        report_drop("logs", "scrub_failed", error)
        return
    deliver("logs", RUNTIME.logs.all, entry)
    if (configuration := RUNTIME.configuration) and configuration.export_log:
        deliver("logs", [configuration.export_log], entry)


def log_record_uid(entry: Mapping[str, Any]) -> str:
    """The same for a line that is stored at its source and for its copy that arrives over OTLP."""
    return entry.uid if isinstance(entry, _Entry) else os.urandom(16).hex()


class _Entry(dict[str, Any]):
    """A log record as sinks get it. Its id is beside its fields, so that it is not printed."""

    uid = ""

    def copy(self) -> "_Entry":
        copy = _Entry(self)
        copy.uid = self.uid
        return copy


def _entry(
    seconds: float, level: str, message: str, extra: Mapping[str, Any], exception: str | None
) -> dict[str, Any]:
    entry = _Entry(time=timestamp(seconds), level=level, message=scrub(message))
    entry.uid = os.urandom(16).hex()
    for name, value in scrub_value(extra).items():
        if value is not None:
            entry.setdefault(name, value)
    if isinstance(detail := entry.get("detail"), str):
        entry["detail"] = scrub_emails(detail)
    if request := telemetry_context.get():
        entry.setdefault("request_id", request.id)
        if request.account_id:
            entry.setdefault("account_id", scrub_value(request.account_id, emails=True))
    span = get_current_span().get_span_context()
    if span.is_valid:
        entry.setdefault("trace_id", f"{span.trace_id:032x}")
        entry.setdefault("span_id", f"{span.span_id:016x}")
    if exception:
        entry["exception"] = scrub(exception.rstrip())
    return entry


_NOT_AS_FIELDS = frozenset({"time", "level", "message", "exception", "trace_id", "span_id"})
_AS_UTF8 = json.JSONEncoder(ensure_ascii=False).encode


def write_to_stderr(entry: dict[str, Any]) -> None:
    stream = sys.stderr
    if stream.isatty():
        line = _as_text(entry)
    else:
        # Where the stream allows it, a pasted sentence is found in the log as it was typed.
        line = _AS_UTF8(entry) if stream.encoding == "utf-8" else json.dumps(entry)
    stream.write(printable(line).replace("\u2028", r"\u2028").replace("\u2029", r"\u2029") + "\n")
    stream.flush()


def _as_text(entry: dict[str, Any]) -> str:
    message = entry["message"]
    fields = [
        f"{name}={value}"
        for name, value in entry.items()
        if name not in _NOT_AS_FIELDS and not (name == "request_id" and str(value) in message)
    ]
    line = f"{entry['time'][11:19]}Z {entry['level']:<7} "
    line += "  ".join(map(one_line, (message, *fields)))
    # Indented, so that no text inside an exception can pass for a record of its own.
    return "\n    ".join((line, *str(entry.get("exception", "")).splitlines()))


if TYPE_CHECKING:
    from loguru import Message, Record

# loguru has no public way to read its handlers or its patcher.
_core: Any = logger._core  # type: ignore[attr-defined]
_DEFAULT_HANDLER = 0


class ScrubbedException(Exception):
    """Stands in for a logged exception, whose frames would let a sink print their variables."""


def log_failure(failure: Failure, crash: BaseException | None = None) -> None:
    """The one line of a failed request. Safe for any sink, with or without `configure`."""
    level = "ERROR" if failure.code is Code.UPSTREAM_UNAVAILABLE else "WARNING"
    known = {"code": failure.code, "detail": failure.detail}
    fields = {name: scrub_emails(scrub(str(value))) for name, value in known.items() if value}
    stand_in = None
    if crash is not None:
        stand_in = ScrubbedException(scrub("".join(traceback.format_exception(crash)).rstrip()))
    logger.bind(**fields).opt(exception=stand_in).log(level, "{}", scrub(failure.sentence))


def _adopt_loguru(level: str) -> None:
    if default := _core.handlers.get(_DEFAULT_HANDLER):
        # Set aside, because a handler that `remove` has stopped cannot be put back.
        _set_loguru_handler(_DEFAULT_HANDLER, None)
        RUNTIME.undo.callback(_set_loguru_handler, _DEFAULT_HANDLER, default)
    if RUNTIME.loguru_handler is None:
        RUNTIME.undo.callback(_remove_our_loguru_handler)
    _remove_our_loguru_handler()
    # A format function keeps loguru from rendering the exception, which `_sink` does itself.
    RUNTIME.loguru_handler = logger.add(
        _sink, level=level, format=lambda _: "", colorize=False, backtrace=False, diagnose=False
    )
    if not isinstance(_core.patcher, _Patcher):
        logger.configure(patcher=_Patcher(_core.patcher))
        RUNTIME.undo.callback(_remove_our_patcher)


def _set_loguru_handler(number: int, handler: object) -> None:
    with _core.lock:
        handlers = {key: one for key, one in {**_core.handlers, number: handler}.items() if one}
        _core.min_level = min((one.levelno for one in handlers.values()), default=math.inf)
        _core.handlers = handlers


def _remove_our_loguru_handler() -> None:
    if RUNTIME.loguru_handler in _core.handlers:
        logger.remove(RUNTIME.loguru_handler)
    RUNTIME.loguru_handler = None


def _remove_our_patcher() -> None:
    if isinstance(_core.patcher, _Patcher):
        _core.patcher = _core.patcher.earlier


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
        self.earlier = earlier

    def __call__(self, record: "Record") -> None:
        if self.earlier:
            self.earlier(record)
        if _core.handlers.keys() <= {RUNTIME.loguru_handler}:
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


_BUILT_IN = frozenset(vars(logging.makeLogRecord({}))) | {"message", "asctime"}


class _Handler(logging.Handler):
    def createLock(self) -> None:
        # Sinks are called without a lock, as one of them may log through loguru, which has its own.
        self.lock = None

    def handle(self, record: logging.LogRecord) -> bool:
        # An exporter whose backend is down repeats itself several times for each batch.
        is_repeat = record.name.startswith("opentelemetry.") and not RUNTIME.is_due(
            (record.pathname, record.lineno)
        )
        if not (RUNTIME.thread.published or is_repeat):
            extra = {"logger": record.name, **_extra(record)}
            extra.pop("color_message", None)
            publish(
                record.created,
                record.levelname,
                _message(record),
                extra,
                _traceback_standard(record),
            )
        return True


_HANDLER = _Handler()


def _adopt_logging(level: str) -> None:
    # A filter covers one logger or handler, and a record factory runs before `extra` is added.
    RUNTIME.patch(logging.Logger, "callHandlers", _scrubbing_first)
    _HANDLER.setLevel(level)
    root = logging.getLogger()
    for handler in filter(_is_default_console, root.handlers[:]):
        root.removeHandler(handler)
        RUNTIME.undo.callback(root.addHandler, handler)
    if _HANDLER not in root.handlers:
        RUNTIME.undo.callback(root.removeHandler, _HANDLER)
    # Last, so that it sees whether a handler before it has passed the record to loguru.
    root.removeHandler(_HANDLER)
    root.addHandler(_HANDLER)


def _is_default_console(handler: logging.Handler) -> bool:
    """What `basicConfig` adds. It would print each record a second time."""
    return type(handler) is logging.StreamHandler and handler.stream is sys.stderr


def _scrubbing_first(call_handlers: Callable[..., None]) -> object:
    @wraps(call_handlers)
    def scrub_and_call_handlers(self: logging.Logger, record: logging.LogRecord) -> None:
        if RUNTIME.thread.exporter_is_muted and self.name.startswith("opentelemetry.exporter."):
            return
        try:
            if RUNTIME.configuration:
                _clean_standard(record)
        except Exception as error:
            report_drop("logs", "scrub_failed", error)
            return
        RUNTIME.thread.published = False
        call_handlers(self, record)

    return scrub_and_call_handlers


def _clean_standard(record: logging.LogRecord) -> None:
    # Arguments keep their shape where they can: uvicorn's formatter, for one, unpacks them.
    record.args = scrub_value(record.args, keep_clean_objects=True)
    message = _message(record)
    if (cleaned := scrub(message)) != message:
        record.msg, record.args = cleaned, ()
    vars(record).update(scrub_value(_extra(record), keep_clean_objects=True))
    if (text := _traceback_standard(record)) and (cleaned := scrub(text)) != text:
        record.exc_info, record.exc_text = None, cleaned.rstrip()
    record.stack_info = record.stack_info and scrub(record.stack_info)


def _message(record: logging.LogRecord) -> str:
    try:
        return record.getMessage()
    except (TypeError, ValueError, KeyError):
        return f"{record.msg} {record.args}"


def _extra(record: logging.LogRecord) -> dict[str, Any]:
    return {name: value for name, value in vars(record).items() if name not in _BUILT_IN}


def _traceback_standard(record: logging.LogRecord) -> str | None:
    if record.exc_info and record.exc_info[1]:
        return "".join(traceback.format_exception(*record.exc_info))
    return record.exc_text
