"""The start-up warning: a streak of failures, in the envelope's own words."""

import logging
import time
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from pathlib import Path

from tellwhy import Kind, register_secret, scrub
from tellwhy._internal import one_line
from tellwhy_services.times import in_words
from tellwhy_services.worker.ledger import (
    Ledger,
    Record,
    blocked_by,
    fingerprint,
    last_error,
    last_failure_time,
    needs_warning,
    read_time,
)
from tellwhy_services.worker.settings import API_KEY, BASE_URL, from_env, home_folder, tidy_url

_MAX_PART_LENGTH = 700
_ABANDONED_AFTER_S = 86_400
_GENERIC_ADVICE = f"Check that the key ({API_KEY}) and the base URL ({BASE_URL}) are right."
_QUOTA_ADVICE = "Add credit or raise the key's limit at the provider, or wait until it resets."


def with_warning(text: str = "", *, home: Path | str | None = None) -> str:
    """`text`, followed by the warning if there is one. Last is where it stays on screen."""
    ledger = open_ledger(home, logging.getLogger("tellwhy.worker").warning)
    now = time.time()
    warning = render(current_warnings(ledger.read()["keys"], now), now)
    return f"{text.rstrip()}\n\n{warning}" if text.strip() and warning else warning or text


def open_ledger(home: Path | str | None, report: Callable[[str], object]) -> Ledger:
    """The ledger for showing. The key in the environment is scrubbed from what it gives."""
    if key := from_env(API_KEY):
        register_secret(key)
    return Ledger(home_folder(home), report)


def current_warnings(records: Iterable[Record], now: float) -> list[Record]:
    """The records that call for a warning, the latest last.

    A mistyped URL never succeeds, so one that is neither configured nor still tried drops out.
    """
    failing = (
        record
        for record in filter(needs_warning, records)
        if _is_configured(record) or now - last_failure_time(record) < _ABANDONED_AFTER_S
    )
    return sorted(failing, key=last_failure_time)


def _is_configured(record: Record) -> bool:
    """Whether the record fits the base URL and key in the environment; an unset one fits all."""
    url, key = from_env(BASE_URL), from_env(API_KEY)
    return (not url or record["base_url"] in (None, scrub(tidy_url(url)))) and (
        not key or record["key_fingerprint"] in (None, fingerprint(key))
    )


def render(records: Iterable[Record], now: float, *, provider_text: bool = True) -> str:
    """Without `provider_text`, a failure with no code is named by its kind alone."""
    return "\n\n".join(_render_one(record, now, provider_text) for record in records)


def _render_one(record: Record, now: float, provider_text: bool) -> str:
    error = last_error(record)
    if not (provider_text or error["code"]):
        kind = error["kind"] if error["kind"] in list(Kind) else "unclassified"
        error = dict.fromkeys(error) | {"message": f"{kind} (the user was shown its text)"}
    spent = blocked_by(record) == Kind.QUOTA_EXHAUSTED
    parts = {
        "Latest error": error["message"],
        "What to do": error["action"] or (_QUOTA_ADVICE if spent else _GENERIC_ADVICE),
        "Link": error["url"],
        "Request id": error["request_id"],
    }
    lines = [f"{name}: {one_line(text, _MAX_PART_LENGTH)}" for name, text in parts.items() if text]
    return "\n".join([_headline(record, now), *lines])


def _headline(record: Record, now: float) -> str:
    count = record["consecutive_failures"]
    target = one_line(record["base_url"] or "the gateway", 200)
    headline = f"tellwhy: calls to {target} have failed "
    headline += "once" if count == 1 else f"{count} times in a row"
    since = read_time(record["failing_since"])
    if since is not None and 0 <= since <= now:
        moment = datetime.fromtimestamp(since, UTC)
        headline += f" since {moment:%Y-%m-%d %H:%M} UTC ({in_words(now - since)} ago)"
    return f"{headline}."
