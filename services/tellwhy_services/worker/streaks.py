"""What the ledger holds for one base URL and key, and how a call changes it.

Records stay plain JSON objects, so that fields from other releases pass through.
"""

import hashlib
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from tellwhy import Code, Failure, Kind
from tellwhy_services.times import iso

Record = dict[str, Any]

# Failures that last until a person acts.
BLOCKING_KINDS = (Kind.QUOTA_EXHAUSTED, Kind.AUTH_INVALID)
FAILURES_BEFORE_WARNING = 3

_TEXT_FIELDS = ("base_url", "key_fingerprint", "failing_since", "last_success_at", "blocked_by")
_ERROR_FIELDS = ("at", "kind", "code", "message", "action", "url", "request_id")
_NO_STREAK = {"consecutive_failures": 0, "failing_since": None, "blocked_by": None}


def fingerprint(key: str) -> str:
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()[:16]


def _count(value: object) -> int | None:
    digits = str(value).removesuffix(".0")
    return int(digits) if digits.isdecimal() and len(digits) < 20 else None


def complete(stored: Record) -> Record:
    """The record with every field of ours. One that is missing or of the wrong type is null."""
    count, error = stored.get("consecutive_failures"), stored.get("last_error")
    if isinstance(error, str):
        error = {"message": error}
    return _with_texts(stored, _TEXT_FIELDS) | {
        "consecutive_failures": _count(count),
        "last_error": _with_texts(error, _ERROR_FIELDS) if isinstance(error, dict) else None,
    }


def add_failure(record: Record, failure: Failure | str, now: float) -> None:
    error = dict.fromkeys(_ERROR_FIELDS) | {"at": iso(now), "message": str(failure)}
    if isinstance(failure, Failure):
        error |= {name: getattr(failure, name) for name in _ERROR_FIELDS if name != "at"}
    if not record["consecutive_failures"]:
        record.update(_NO_STREAK, failing_since=iso(now))
    record["consecutive_failures"] += 1
    record["last_error"] = (record["last_error"] or {}) | error
    if error["kind"] in BLOCKING_KINDS:
        # Kept apart from the last error, so that a passing outage does not hide a spent allowance.
        record["blocked_by"] = error["kind"]


def add_success(record: Record, records: Sequence[Record], sent_at: float, now: float) -> None:
    record["last_success_at"] = iso(now)
    # A slow call that was let in before the cap was hit says nothing about the cap.
    if not (blocked_by(record) and sent_at < last_failure_time(record) <= now):
        end_streak(record)
    for other in _replaced_by(record, records):
        end_streak(other)


def is_success_news(record: Record, records: Sequence[Record], now: float) -> bool:
    """Whether a success would change more than the last one's time, by under a second."""
    is_recent = 0 <= now - (read_time(record["last_success_at"]) or 0) < 1
    return bool(record["consecutive_failures"] or _replaced_by(record, records) or not is_recent)


def forget_oldest(records: list[Record], keep: int) -> None:
    """Drop the records that have been idle longest, those without a warning first."""
    if len(records) > keep:
        records.sort(key=lambda record: (needs_warning(record), _last_call_time(record)))
        del records[:-keep]


def end_streak(record: Record) -> None:
    record.update(_NO_STREAK)


def blocked_by(record: Record) -> str | None:
    if not record["consecutive_failures"]:
        return None
    kinds = (last_error(record)["kind"], record["blocked_by"])
    return next((kind for kind in kinds if kind in BLOCKING_KINDS), None)


def needs_warning(record: Record) -> bool:
    count = record["consecutive_failures"] or 0
    return count >= FAILURES_BEFORE_WARNING or blocked_by(record) is not None


def last_error(record: Record) -> Record:
    return record["last_error"] or dict.fromkeys(_ERROR_FIELDS)


def last_failure_time(record: Record) -> float:
    return read_time(last_error(record)["at"]) or 0


def read_time(text: str | None) -> float | None:
    try:
        return datetime.fromisoformat(text or "").timestamp()
    except (ValueError, OverflowError, OSError):
        return None


def _last_call_time(record: Record) -> float:
    return max(last_failure_time(record), read_time(record["last_success_at"]) or 0)


def _replaced_by(record: Record, records: Sequence[Record]) -> list[Record]:
    others = (other for other in records if other is not record)
    return [o for o in others if o["base_url"] == record["base_url"] and _is_refused(o)]


def _is_refused(record: Record) -> bool:
    # An inactive subscription has a good key, and another account's success does not pay for it.
    unpaid = last_error(record)["code"] == Code.SUBSCRIPTION_INACTIVE
    return blocked_by(record) == Kind.AUTH_INVALID and not unpaid


def _with_texts(stored: Record, names: Sequence[str]) -> Record:
    texts = {name: stored[name] for name in names if isinstance(stored.get(name), str)}
    return stored | dict.fromkeys(names) | texts
