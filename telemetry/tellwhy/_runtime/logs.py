"""The one stream of scrubbed log entries, into which loguru and `logging` both feed."""

import json
import os
import sys
from collections.abc import Mapping
from typing import Any

from loguru import logger
from opentelemetry.trace import get_current_span

from tellwhy._errors.codes import Code
from tellwhy._errors.context import work_context
from tellwhy._errors.failure import Failure
from tellwhy._runtime.state import RUNTIME, deliver, report_drop, timestamp
from tellwhy._scrubbing import scrub, scrub_emails, scrub_value
from tellwhy._text import one_line, printable


def publish(
    seconds: float,
    level: str,
    message: str,
    extra: Mapping[str, Any],
    exception: str | None,
    *,
    is_printed: bool = False,
) -> None:
    """`is_printed` says that a handler of the app's own has written it to stderr."""
    RUNTIME.thread.published = True
    try:
        entry = _entry(seconds, level, message, extra, exception)
    except Exception as error:
        report_drop("logs", "scrub_failed", error)
        return
    sinks = RUNTIME.logs.all
    deliver(
        "logs", [one for one in sinks if one is not write_to_stderr] if is_printed else sinks, entry
    )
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
    if work := work_context.get():
        entry.setdefault("request_id", work.id)
        if work.account_id:
            entry.setdefault("account_id", scrub_value(work.account_id, emails=True))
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
        is_utf8 = getattr(stream, "encoding", None) == "utf-8"
        line = _AS_UTF8(entry) if is_utf8 else json.dumps(entry)
    line = printable(line).replace("\u2028", r"\u2028").replace("\u2029", r"\u2029")
    # Celery replaces stderr with an object that logs what is written to it.
    RUNTIME.thread.printing = True
    try:
        stream.write(line + "\n")
        stream.flush()
    finally:
        RUNTIME.thread.printing = False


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


class ScrubbedException(Exception):
    """Stands in for a logged exception, whose frames would let a sink print their variables."""


def log_failure(failure: Failure, scrubbed_traceback: str | None = None) -> None:
    """The one line of a failed request. Safe for any sink, with or without `configure`."""
    level = "ERROR" if failure.code is Code.UPSTREAM_UNAVAILABLE else "WARNING"
    known = {"code": failure.code, "detail": failure.detail}
    fields = {name: scrub_emails(scrub(str(value))) for name, value in known.items() if value}
    bound = logger.bind(**fields)
    if scrubbed_traceback:
        bound = bound.opt(exception=ScrubbedException(scrubbed_traceback))
    # With no arguments, loguru does not read the message as a format string.
    bound.log(level, scrub(failure.sentence))
