"""The checks, and the auditor that runs them on each entry.

Their advice is for the owner of any gateway, so it names no function of ours.
"""

import re
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from tellwhy import Code, Kind, scrub
from tellwhy._internal import find_secrets, scrub_emails
from tellwhy_lint.findings import Description, Finding, Span
from tellwhy_services.audit.entries import Entry

MAX_FINDINGS_A_CHECK = 1000
MAX_REMEMBERED = 200_000
_MAX_SENTENCE_LENGTH = 2000
_STATUS_OF = {code.value: code.status for code in Code}
_HOPELESS = {
    *(kind for kind in Kind if not kind.retryable),
    *(c for c in Code if not c.kind.retryable),
}
_BARE = re.compile(r"""provider error\.?(?:\\?["']| \(req [^)]{1,128}\)|\s*$)""")


class Memory:
    """What earlier entries said. The older half is forgotten when it is full, so any input fits."""

    def __init__(self) -> None:
        self.forgot = False
        self._newer: dict[int, Any] = {}
        self._older: dict[int, Any] = {}

    def recall(self, key: Hashable) -> Any:
        known = self._newer.get(short := hash(key))
        return self._older.get(short) if known is None else known

    def keep(self, key: Hashable, value: object) -> None:
        self._newer[hash(key)] = value
        if len(self._newer) * 2 > MAX_REMEMBERED:
            self.forgot |= bool(self._older)
            self._older, self._newer = self._newer, {}


@dataclass(frozen=True)
class Check(Description):
    """`run` gives a finding's message, `PASSED`, or None if the entry lacks what it `needs`."""

    needs: str
    run: Callable[[Entry, Memory], str | None]


PASSED = ""


class Auditor:
    """`found` counts by code, also past the findings that are kept."""

    def __init__(self) -> None:
        self.entries = 0
        self.findings: list[Finding] = []
        self.found: Counter[str] = Counter()
        self.memory = Memory()
        self._supported: set[str] = set()

    def take(self, source: str, row: int, entry: Entry) -> None:
        self.entries += 1
        entry.service = entry.service or source
        memory = self.memory
        # Most lines of a log give most checks nothing to do.
        is_special = entry.is_event or entry.status or entry.is_retry_line or entry.call
        is_plain = entry.is_screened and not is_special and self.entries > 1
        for check in _OF_PLAIN_LINES if is_plain else CHECKS:
            if (message := check.run(entry, memory)) is not None:
                self._supported.add(check.code)
                if message:
                    self._note(check, message, source, row)

    def unsupported(self) -> list[Check]:
        """The checks to which no entry gave what they need."""
        return [check for check in CHECKS if check.code not in self._supported]

    def _note(self, check: Check, message: str, source: str, row: int) -> None:
        self.found[check.code] += 1
        if self.found[check.code] <= MAX_FINDINGS_A_CHECK:
            # One line of code writes the same fault again and again, whatever the request.
            cause = check.summary if message.startswith("Request ") else message
            # Never with the entry itself, which may hold a secret.
            span, message = Span(row, 1, row, 1), scrub(message)
            self.findings.append(Finding(scrub(source), span, check.code, message, cause=cause))


def _secret(entry: Entry, _: Memory) -> str:
    if not entry.is_screened and (kinds := find_secrets(entry.text)):
        return f"This record holds a secret: {', '.join(kinds)}."
    return PASSED


def _email(entry: Entry, _: Memory) -> str | None:
    if not entry.is_event:
        return None
    return (
        PASSED if scrub_emails(entry.text) == entry.text else "This event holds an e-mail address."
    )


def _bad_gateway(entry: Entry, _: Memory) -> str | None:
    if not entry.status:
        return None
    return "A service answered 502." if entry.status == 502 else PASSED


def _anonymous(entry: Entry, _: Memory) -> str | None:
    if not entry.is_failure:
        return None
    if not (entry.code or entry.has_other_code):
        return f"This failure has no {'code' if entry.request_id else 'request id and no code'}."
    return PASSED if entry.request_id else "This failure has no request id."


def _wrong_status(entry: Entry, _: Memory) -> str | None:
    if not entry.code or not entry.status:
        return None
    if (right := _STATUS_OF.get(entry.code)) is None:
        return "This failure's code is none of the six."
    # A stream that breaks has already sent its 200.
    if entry.status in (right, 200):
        return PASSED
    return f"{entry.code} went out as {entry.status}, and its status is {right}."


def _hopeless_retry(entry: Entry, memory: Memory) -> str | None:
    if not entry.is_retry_line and not entry.call:
        return None
    named = next((name for name in (entry.code, entry.kind) if name in _HOPELESS), None)
    hopeless = named or (entry.should_retry is False and "a failure that said not to retry")
    if entry.is_retry_line:
        retried = hopeless
    else:
        memory.keep((entry.call, entry.attempt), hopeless or "")
        is_followed = memory.recall((entry.call, entry.attempt + 1)) is not None
        retried = memory.recall((entry.call, entry.attempt - 1)) or (is_followed and hopeless)
    return f"A call was retried after {retried}." if retried else PASSED


def _repeated_error(entry: Entry, memory: Memory) -> str | None:
    if not entry.is_error_line or not entry.request_id:
        return None
    # A worker's line has a kind. It and the gateway each write one, perhaps into one file.
    key = (entry.request_id, entry.service, entry.kind is None)
    memory.keep(key, count := (memory.recall(key) or 0) + 1)
    return f"Request {entry.request_id} has more than one ERROR line." if count == 2 else PASSED


def _disagreement(entry: Entry, memory: Memory) -> str | None:
    if not entry.sentence or not entry.request_id:
        return None
    this = entry.sentence[-_MAX_SENTENCE_LENGTH:]
    earlier, was_exact = memory.recall(entry.request_id) or (None, False)
    if entry.exact or earlier is None:
        memory.keep(entry.request_id, (this, entry.exact))
    if (
        earlier is None
        or not (was_exact or entry.exact)
        or this.endswith(earlier)
        or earlier.endswith(this)
    ):
        return PASSED
    return f"Request {entry.request_id} has another sentence in an earlier record."


def _bare(entry: Entry, _: Memory) -> str:
    if (
        not entry.is_screened
        and _BARE.search(entry.text.lower())
        and not entry.may_quote_a_provider
    ):
        return 'This says "Provider error" and no cause.'
    return PASSED


CHECKS = (
    Check(
        code="TW201",
        name="recorded-secret",
        summary="A secret in a log, a span or an event.",
        why="Telemetry is kept for long, copied to vendors and read by many people.",
        instead="Revoke the secret, and redact it in the code that wrote this record.",
        needs="records",
        run=_secret,
    ),
    Check(
        code="TW202",
        name="email-in-event",
        summary="An e-mail address in an analytics event.",
        why="Events go to third parties.",
        instead="Send the account's id.",
        needs="events",
        run=_email,
    ),
    Check(
        code="TW203",
        name="sent-502",
        summary="A 502 that a service sent.",
        why="Callers read 502 as temporary: they retry and drop the body.",
        instead="Answer by the cause: 402 for a spent budget, 429 for a limit, 503 for an outage.",
        needs="statuses that were sent",
        run=_bad_gateway,
    ),
    Check(
        code="TW204",
        name="anonymous-failure",
        summary="A failure with no request id or no code.",
        why="Support cannot find it, and the caller cannot tell what to do.",
        instead="Record a `request_id` that the caller also gets, and a `code` for the cause.",
        needs="failures in JSON or spans",
        run=_anonymous,
    ),
    Check(
        code="TW205",
        name="code-and-status",
        summary="A code that disagrees with its status.",
        why="SDKs retry by the status, and workers by the code.",
        instead="Choose the status from the code, in the one place that builds errors.",
        needs="codes with their status",
        run=_wrong_status,
    ),
    Check(
        code="TW206",
        name="hopeless-retry",
        summary="A retry of a failure that cannot pass.",
        why="It costs time and quota, and delays the sentence.",
        instead="Retry only rate limits and outages, in one layer, and obey `x-should-retry`.",
        needs="retry lines or client spans",
        run=_hopeless_retry,
    ),
    Check(
        code="TW207",
        name="repeated-error",
        summary="Several ERROR lines of one service for one failure.",
        why="One failure becomes many alerts.",
        instead="Log it once, where it is answered. `tellwhy lint` finds the others.",
        needs="ERROR lines with a request id",
        run=_repeated_error,
    ),
    Check(
        code="TW208",
        name="sentences-disagree",
        summary="Surfaces that word one failure differently.",
        why="Support and the customer no longer read the same thing.",
        instead="Word a failure once, and pass that text on unchanged.",
        needs="sentences with a request id",
        run=_disagreement,
    ),
    Check(
        code="TW209",
        name="bare-provider-error",
        summary='A bare "Provider error".',
        why="A wrong port, a firewall and a DNS typo all look the same.",
        instead="Add the error's own message and its transport code, such as ECONNREFUSED.",
        needs="records",
        run=_bare,
    ),
)
_OF_PLAIN_LINES = [
    each for each in CHECKS if each.run in (_anonymous, _repeated_error, _disagreement)
]
