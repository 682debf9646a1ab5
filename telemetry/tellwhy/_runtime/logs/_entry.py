"""One log record as our sinks get it."""

import threading
from collections.abc import Mapping
from typing import Any

from opentelemetry.trace import get_current_span

from tellwhy._context import current_request
from tellwhy._runtime.outlets import LOGS, deliver, report_drop, timestamp
from tellwhy._scrubbing import scrub, scrub_emails, scrub_value

WITHHELD = "[This record was withheld: it could not be scrubbed.]"


class _Progress(threading.local):
    # Lets the `logging` side see that the application's own bridge to loguru got there first.
    published = False


progress = _Progress()


def publish(
    seconds: float, level: str, message: str, extra: Mapping[str, Any], exception: str | None
) -> None:
    progress.published = True
    try:
        entry = _entry(seconds, level, message, extra, exception)
    except Exception as error:
        report_drop("logs", "scrub_failed", error)
    else:
        deliver("logs", LOGS.receivers, entry)


def _entry(
    seconds: float, level: str, message: str, extra: Mapping[str, Any], exception: str | None
) -> dict[str, Any]:
    entry: dict[str, Any] = {"time": timestamp(seconds), "level": level, "message": scrub(message)}
    for name, value in scrub_value(extra).items():
        if value is not None:
            entry.setdefault(name, value)
    if isinstance(detail := entry.get("detail"), str):
        entry["detail"] = scrub_emails(detail)
    if request := current_request.get():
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
