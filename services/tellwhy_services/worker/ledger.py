"""The health ledger. Whatever is wrong with its file is reported, and never raised.

Records stay plain JSON objects, so that fields from other releases pass through.
"""

import hashlib
import json
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec

from tellwhy import Code, Failure, Kind, scrub
from tellwhy._internal import Evidence, judge, scrub_value
from tellwhy_services.alerts.streaks import Streak, StreakFailure
from tellwhy_services.times import iso
from tellwhy_services.worker.files import replace_json, strict

_MAX_BYTES = 8 * 1024 * 1024
_MAX_RECORDS = 1000
_LOCK_WAIT_S = 2.0
_LOCK_ROUNDS = 15
# RuntimeError covers absurd nesting and a loop of symbolic links.
_PROBLEMS = (OSError, ValueError, RuntimeError)

Record = dict[str, Any]

_TEXT_FIELDS = ("base_url", "key_fingerprint", "failing_since", "last_success_at", "blocked_by")
_ERROR_FIELDS = ("at", "kind", "code", "message", "action", "url", "request_id")


class Ledger:
    """`report` hears of each different problem with the file once."""

    def __init__(
        self, home: Path, report: Callable[[str], object], clock: Callable[[], float] = time.time
    ) -> None:
        self.path = home / "health.json"
        self.clock = clock
        self._report = report
        self._reported: set[str] = set()
        self._lock_is_stuck = False
        self._thread_lock = threading.Lock()

    def read(self) -> dict[str, Any]:
        """The whole ledger, scrubbed; an empty one if it cannot be read."""
        try:
            document: dict[str, Any] = scrub_value(self._load())
            return document
        except _PROBLEMS as error:
            self._report_once("cannot be read", error)
            return _empty()

    def record_failure(self, base_url: str, key: str, failure: Failure | str) -> None:
        def add(records: list[Record]) -> None:
            record = _record_of(records, base_url, key)
            add_failure(record, failure, self.clock())
            record["last_error"] = scrub_value(record["last_error"])

        self._update(add)

    def record_success(self, base_url: str, key: str, sent_at: float) -> None:
        # A busy, healthy worker writes once a second, not once a call.
        with suppress(*_PROBLEMS):
            records = self._load()["keys"]
            if not success_needs_write(_record_of(records, base_url, key), records, self.clock()):
                return
        self._update(
            lambda records: add_success(
                _record_of(records, base_url, key), records, sent_at, self.clock()
            )
        )

    def end_streaks(self) -> None:
        def end(records: list[Record]) -> None:
            for record in records:
                _set_streak(record, Streak())

        self._update(end)

    def _update(self, change: Callable[[list[Record]], None]) -> None:
        try:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with self._thread_lock, self._locked():
                document = self._load_or_start_again()
                change(document["keys"])
                forget_oldest(document["keys"], keep=_MAX_RECORDS)
                replace_json(self.path, document)
        except _PROBLEMS as error:
            self._report_once("cannot be updated", error)

    def _load(self) -> dict[str, Any]:
        if not self.path.is_file():
            return _empty()
        if self.path.stat().st_size > _MAX_BYTES:
            raise ValueError(f"it is over {_MAX_BYTES >> 20} MiB")
        try:
            stored = strict(json.loads(self.path.read_bytes()))
        except RecursionError:
            raise ValueError("it is nested too deeply") from None
        if not isinstance(stored, dict) or not isinstance(stored.get("keys") or [], list):
            raise ValueError("it is not a ledger")
        records = [complete(r) for r in stored.get("keys") or [] if isinstance(r, dict)]
        return _empty() | stored | {"keys": records}

    def _load_or_start_again(self) -> dict[str, Any]:
        try:
            return self._load()
        except ValueError as error:
            kept = self.path.replace(self.path.with_suffix(".broken"))
            self._report_once(f"was broken and is now {kept.name}", error)
            return _empty()

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Hold the lock if it can be had. Without it the worst outcome is a lost count."""
        with ExitStack() as stack:
            try:
                self._take_lock(stack)
                self._lock_is_stuck = False
            except OSError as error:
                self._lock_is_stuck = True
                self._report_once("is updated without its lock", error)
            yield

    def _take_lock(self, stack: ExitStack) -> None:
        # Readers take no lock, and this import would add half to the hook's start-up.
        from filelock import FileLock, Timeout

        lock = FileLock(self.path.with_suffix(".lock"), mode=0o600)
        wait = 0 if self._lock_is_stuck else _LOCK_WAIT_S
        for _ in range(_LOCK_ROUNDS):
            before = self._changed_at()
            try:
                stack.enter_context(lock.acquire(timeout=wait, poll_interval=0.01))
                return
            except Timeout:
                # While the file changes, the lock is busy rather than stuck.
                if self._changed_at() == before:
                    break
        raise TimeoutError("another process holds it")

    def _changed_at(self) -> int | None:
        return self.path.stat().st_mtime_ns if self.path.exists() else None

    def _report_once(self, what: str, error: Exception) -> None:
        if what not in self._reported:
            self._reported.add(what)
            reason = getattr(error, "strerror", None) or error
            self._report(f"The health ledger {self.path} {what}: {reason}")


def _empty() -> dict[str, Any]:
    return {"version": 1, "keys": []}


def _record_of(records: list[Record], base_url: str, key: str) -> Record:
    identity = {"base_url": scrub(base_url), "key_fingerprint": fingerprint(key)}
    for record in records:
        if identity.items() <= record.items():
            return record
    records.append(complete(identity | {"consecutive_failures": 0}))
    return records[-1]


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
    lasting = isinstance(failure, Failure) and _is_lasting(failure)
    streak = _streak_of(record) + Streak.of(StreakFailure(now, lasting=lasting))
    # Kept apart from the last error, so that a passing outage does not hide a spent allowance.
    record["blocked_by"] = error["kind"] if lasting else blocked_by(record)
    record["last_error"] = (record["last_error"] or {}) | error
    _set_streak(record, streak)


def _is_lasting(failure: Failure) -> bool:
    """By the verdict. For `upstream_unavailable`, only `x-should-retry` carries the gateway's."""
    stated = Evidence("service", code=failure.code, cause=failure.cause, reason=failure.reason)
    verdict = judge(stated)
    is_retry_forbidden = bool(failure.code) and verdict.should_retry and not failure.should_retry
    return verdict.lasting or is_retry_forbidden


def add_success(record: Record, records: Sequence[Record], sent_at: float, now: float) -> None:
    record["last_success_at"] = iso(now)
    for one in (record, *_replaced_by(record, records)):
        streak = _streak_of(one)
        # A failure that lies in the future came before the clock was set back.
        if streak.latest and streak.latest.at > now:
            streak = Streak()
        _set_streak(one, streak.after(sent_at))


def _streak_of(record: Record) -> Streak:
    if not (count := record["consecutive_failures"]):
        return Streak()
    with suppress(msgspec.ValidationError):
        streak = msgspec.convert(record.get("streak"), Streak)
        if streak.failures == count and streak.latest:
            return streak
    # Another release wrote this, and kept only the first failure's time and the last one's.
    last = last_failure_time(record)
    first = min(read_time(record["failing_since"]) or last, last)
    lasting = {"at": last, "lasting": True} if blocked_by(record) else None
    fields = {"bursts": [(last, first, count)], "latest": {"at": last}, "latest_lasting": lasting}
    return msgspec.convert(fields, Streak)


def _set_streak(record: Record, streak: Streak) -> None:
    record["consecutive_failures"] = streak.failures
    record["failing_since"] = iso(streak.since) if streak.since else None
    if not streak.latest_lasting:
        record["blocked_by"] = None
    record.pop("streak", None)
    if streak.failures:
        record["streak"] = msgspec.to_builtins(streak)


def success_needs_write(record: Record, records: Sequence[Record], now: float) -> bool:
    """Whether a success would change more than the last one's time, by under a second."""
    is_recent = 0 <= now - (read_time(record["last_success_at"]) or 0) < 1
    return bool(record["consecutive_failures"] or _replaced_by(record, records) or not is_recent)


def forget_oldest(records: list[Record], keep: int) -> None:
    """Drop the records that have been idle longest, those without a warning first."""
    if len(records) > keep:
        records.sort(key=lambda record: (needs_warning(record), _last_call_time(record)))
        del records[:-keep]


def blocked_by(record: Record) -> str | None:
    """The kind of its latest lasting failure, if no success has cleared that."""
    return record["blocked_by"] if record["consecutive_failures"] else None


def needs_warning(record: Record) -> bool:
    return _streak_of(record).counts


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
