"""The checks. Each says whether a record gives it anything to judge, and then judges it."""

import re
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from tellwhy import Code, Kind
from tellwhy._internal import find_secrets, scrub_emails
from tellwhy_lint.findings import Description
from tellwhy_services.audit.records import Record

MAX_REMEMBERED = 200_000
_LONGEST_SENTENCE = 2000
_STATUS_OF = {code.value: code.status for code in Code}
_HOPELESS = {
    *(kind for kind in Kind if not kind.retryable),
    *(c for c in Code if not c.kind.retryable),
}
_BARE = re.compile(r"""provider error\.?(?:\\?["']| \(req [^)]{1,128}\)|\s*$)""")


class Memory:
    """What earlier records said. The oldest is forgotten, so that any input fits."""

    def __init__(self) -> None:
        self.forgot = False
        self._known: OrderedDict[Hashable, Any] = OrderedDict()

    def recall(self, *key: Hashable) -> Any:
        return self._known.get(hash(key))

    def keep(self, value: object, *key: Hashable) -> None:
        self._known[hash(key)] = value
        if len(self._known) > MAX_REMEMBERED:
            self._known.popitem(last=False)
            self.forgot = True


@dataclass(frozen=True)
class Check(Description):
    needs: str
    applies: Callable[[Record], object]
    judge: Callable[[Record, Memory], str | None]


def _secret(record: Record, _: Memory) -> str | None:
    kinds = find_secrets(record.text)
    return f"This record holds a secret: {', '.join(kinds)}." if kinds else None


def _email(record: Record, _: Memory) -> str | None:
    return (
        "This event holds an e-mail address." if scrub_emails(record.text) != record.text else None
    )


def _bad_gateway(record: Record, _: Memory) -> str | None:
    return "A service answered 502." if record.status == 502 else None


def _anonymous(record: Record, _: Memory) -> str | None:
    parts = {"request id": record.request_id, "code": record.code}
    missing = " and no ".join(name for name, value in parts.items() if not value)
    return f"This failure has no {missing}." if missing else None


def _wrong_status(record: Record, _: Memory) -> str | None:
    if (right := _STATUS_OF.get(record.code or "")) is None:
        return "This failure's code is none of the six."
    # A stream that breaks has already sent its 200.
    if record.status in (right, 200):
        return None
    return f"{record.code} went out as {record.status}, and its status is {right}."


def _hopeless_retry(record: Record, memory: Memory) -> str | None:
    named = next((name for name in (record.code, record.kind) if name in _HOPELESS), None)
    hopeless = named or (record.should_retry is False and "a failure that said not to retry")
    if record.is_retry_line:
        retried = hopeless
    else:
        memory.keep(hopeless or "", "attempt", record.call, record.attempt)
        is_followed = memory.recall("attempt", record.call, record.attempt + 1) is not None
        retried = memory.recall("attempt", record.call, record.attempt - 1) or (
            is_followed and hopeless
        )
    return f"A call was retried after {retried}." if retried else None


def _repeated_error(record: Record, memory: Memory) -> str | None:
    # A worker's line has a kind. It and the gateway each write one, perhaps into one file.
    key = ("errors", record.request_id, record.service, record.kind is None)
    memory.keep(count := (memory.recall(*key) or 0) + 1, *key)
    return f"Request {record.request_id} has more than one ERROR line." if count == 2 else None


def _disagreement(record: Record, memory: Memory) -> str | None:
    this = (record.sentence or "")[-_LONGEST_SENTENCE:]
    earlier, was_exact = memory.recall("sentence", record.request_id) or (None, False)
    if record.exact or earlier is None:
        memory.keep((this, record.exact), "sentence", record.request_id)
    if earlier is None or not (was_exact or record.exact):
        return None
    if this.endswith(earlier) or earlier.endswith(this):
        return None
    return f"Request {record.request_id} has another sentence in an earlier record."


def _bare(record: Record, _: Memory) -> str | None:
    is_bare = _BARE.search(record.text.lower())
    return 'This says "Provider error" and no cause.' if is_bare else None


CHECKS = (
    Check(
        code="TW201",
        name="recorded-secret",
        summary="A secret in a log, a span or an event.",
        why="Telemetry is kept for long, copied to vendors and read by many people.",
        instead="Replace the secret, and put its source behind `tellwhy.configure`.",
        needs="records",
        applies=lambda _: True,
        judge=_secret,
    ),
    Check(
        code="TW202",
        name="email-in-event",
        summary="An e-mail address in an analytics event.",
        why="Events go to third parties.",
        instead="Send the account's id, through `tellwhy.emit`.",
        needs="events",
        applies=lambda record: record.is_event,
        judge=_email,
    ),
    Check(
        code="TW203",
        name="sent-502",
        summary="A 502 that a service sent.",
        why="Callers read 502 as temporary: they retry and drop the body.",
        instead="Diagnose the failure and answer with its code.",
        needs="statuses that were sent",
        applies=lambda record: record.status,
        judge=_bad_gateway,
    ),
    Check(
        code="TW204",
        name="anonymous-failure",
        summary="A failure with no request id or no code.",
        why="Support cannot find it, and the caller cannot tell what to do.",
        instead="Raise `tellwhy.Failure` under `tellwhy.Middleware`.",
        needs="failures in JSON or spans",
        applies=lambda record: record.is_answer,
        judge=_anonymous,
    ),
    Check(
        code="TW205",
        name="code-and-status",
        summary="A code that disagrees with its status.",
        why="SDKs retry by the status, and workers by the code.",
        instead="Answer through `tellwhy.error_response`, which chooses the status.",
        needs="codes with their status",
        applies=lambda record: record.code and record.status,
        judge=_wrong_status,
    ),
    Check(
        code="TW206",
        name="hopeless-retry",
        summary="A retry of a failure that cannot pass.",
        why="It costs time and quota, and delays the sentence.",
        instead="Retry only if `failure.should_retry` is true, and in one layer.",
        needs="retry lines or client spans",
        applies=lambda record: record.is_retry_line or record.call,
        judge=_hopeless_retry,
    ),
    Check(
        code="TW207",
        name="repeated-error",
        summary="Several ERROR lines of one service for one failure.",
        why="One failure becomes many alerts.",
        instead="Log it once, where it is answered. `tellwhy lint` finds the others.",
        needs="ERROR lines with a request id",
        applies=lambda record: record.is_error_line and record.request_id,
        judge=_repeated_error,
    ),
    Check(
        code="TW208",
        name="sentences-disagree",
        summary="Surfaces that word one failure differently.",
        why="Support and the customer no longer read the same thing.",
        instead="Carry `failure.sentence`, and never reword it.",
        needs="sentences with a request id",
        applies=lambda record: record.sentence and record.request_id,
        judge=_disagreement,
    ),
    Check(
        code="TW209",
        name="bare-provider-error",
        summary='A bare "Provider error".',
        why="A wrong port, a firewall and a DNS typo all look the same.",
        instead="Give the exception itself to `tellwhy.describe_failure`.",
        needs="records",
        applies=lambda _: True,
        judge=_bare,
    ),
)
