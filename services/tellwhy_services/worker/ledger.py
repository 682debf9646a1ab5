"""The health ledger's file. Whatever is wrong with it is reported, and never raised."""

import json
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from tellwhy import Failure, scrub
from tellwhy._internal import scrub_value
from tellwhy_services.worker import streaks
from tellwhy_services.worker.files import replace_json, strict
from tellwhy_services.worker.streaks import Record

_MAX_BYTES = 8 * 1024 * 1024
_MAX_RECORDS = 1000
_LOCK_WAIT_S = 2.0
_LOCK_ROUNDS = 15
# RuntimeError covers absurd nesting and a loop of symbolic links.
_PROBLEMS = (OSError, ValueError, RuntimeError)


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
        self._threads_turn = threading.Lock()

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
            streaks.add_failure(record, failure, self.clock())
            record["last_error"] = scrub_value(record["last_error"])

        self._update(add)

    def record_success(self, base_url: str, key: str, sent_at: float) -> None:
        # A busy, healthy worker writes once a second, not once a call.
        with suppress(*_PROBLEMS):
            records = self._load()["keys"]
            if not streaks.is_success_news(
                _record_of(records, base_url, key), records, self.clock()
            ):
                return
        self._update(
            lambda records: streaks.add_success(
                _record_of(records, base_url, key), records, sent_at, self.clock()
            )
        )

    def end_streaks(self) -> None:
        def end(records: list[Record]) -> None:
            for record in records:
                streaks.end_streak(record)

        self._update(end)

    def _update(self, change: Callable[[list[Record]], None]) -> None:
        try:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with self._threads_turn, self._locked():
                document = self._load_or_start_again()
                change(document["keys"])
                streaks.forget_oldest(document["keys"], keep=_MAX_RECORDS)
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
        records = [streaks.complete(r) for r in stored.get("keys") or [] if isinstance(r, dict)]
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
    identity = {"base_url": scrub(base_url), "key_fingerprint": streaks.fingerprint(key)}
    for record in records:
        if identity.items() <= record.items():
            return record
    records.append(streaks.complete(identity | {"consecutive_failures": 0}))
    return records[-1]
