"""From an error to its diagnosis: structured fields first, wording second, status last."""

import re
from collections.abc import Iterator, Mapping, Sequence

from tellwhy._diagnosis import waits
from tellwhy._diagnosis.details import safe_facts, token_counts
from tellwhy._diagnosis.error_body import Report, code_key, read_report
from tellwhy._diagnosis.headers import Headers, lower_names
from tellwhy._diagnosis.request import SentRequest
from tellwhy._diagnosis.result import Diagnosis
from tellwhy._diagnosis.rule import Rule
from tellwhy._diagnosis.tables import codes, statuses, wording
from tellwhy._errors.codes import Cause
from tellwhy._errors.reasons import Reason
from tellwhy._scrubbing import scrub, scrub_emails
from tellwhy._text import one_line

_LONGEST_DETAIL = 500
_SHORT_WAIT_S = 120
_LONG_WAIT_S = 3600
# An upstream sends these before it reads a request's content, so they do not repeat it.
_ABOUT_THE_ACCOUNT = (401, 402, 403, 429)
_WORD_BREAK = re.compile(r"[_.:-]|(?<=[a-z])(?=[A-Z])")
_UNUSABLE = Rule("unusable-answer", Reason.UNUSABLE_RESPONSE)


def classify(
    status: int, body: bytes, headers: Headers | None, rules: Sequence[Rule], request: bytes | None
) -> Diagnosis:
    found, report, sent = lower_names(headers), read_report(status, body), SentRequest(request)
    if error_type := found.get("x-amzn-errortype"):
        report.codes.append(error_type.partition(":")[0][:80])
    said_wait = waits.wait_in_body(report, found)
    if 200 <= status < 300 and not _holds_an_error(report):
        rule, said = _UNUSABLE, _what_came_instead(report, body)
    else:
        rule = next(
            rule
            for rule, ground in _matches(report, rules, sent, said_wait)
            if rule.reason.cause is Cause.REQUEST
            or status in _ABOUT_THE_ACCOUNT
            or not sent.holds(ground)
        )
        said = _said(report, sent)
    reason = rule.reason
    return Diagnosis(
        reason.cause,
        reason,
        rule.scope or reason.scope,
        _wait(found, said_wait, reason),
        one_line(f"status {status}: {said}", _LONGEST_DETAIL),
        rule.name,
        safe_facts(reason, report, sent),
    )


def _matches(
    report: Report, own_rules: Sequence[Rule], sent: SentRequest, wait: float | None
) -> Iterator[tuple[Rule, str]]:
    """Every rule that applies, the most telling first. The last always does."""
    keys = {*map(code_key, report.codes), *_signs(report, wait)}
    text = sent.without_model(report.text)
    # A code that we have never seen is usually made of words that we have.
    spelled_out = _WORD_BREAK.sub(" ", " | ".join(report.codes[:40]))
    for table, words in (
        (own_rules, text),
        (codes.DECISIVE, text),
        (wording.RULES, text),
        (wording.RULES if spelled_out else (), spelled_out),
        (statuses.RULES, text),
    ):
        for rule in table:
            for ground in rule._grounds(report.status, keys, words):
                yield rule, ground


def _signs(report: Report, wait: float | None) -> Iterator[str]:
    """What only arithmetic shows, as codes that a rule can ask for."""
    if wait is not None and wait <= _SHORT_WAIT_S:
        yield code_key(codes.SHORT_WAIT)
    if wait is not None and wait >= _LONG_WAIT_S:
        yield code_key(codes.LONG_WAIT)
    if "requested" in report.text.lower():
        counts = token_counts(report)
        if counts.get("tokens", 0) > counts.get("limit", 0) > 0:
            yield code_key(codes.OVER_THE_WHOLE_LIMIT)
    for window, sign in (("PerDay", codes.DAILY_QUOTA), ("PerMinute", codes.MINUTE_QUOTA)):
        if any(window in code for code in report.codes):
            yield code_key(sign)


def _wait(headers: Mapping[str, str], said: float | None, reason: Reason) -> float | None:
    for wait in (waits.wait_in_headers(headers), said):
        if wait is not None:
            return wait
    return waits.wait_until_reset(headers) if reason.cause is Cause.RATE else None


def _holds_an_error(report: Report) -> bool:
    if report.is_json:
        numbered = any(code.isdecimal() and code not in ("0", "200") for code in report.codes)
        return bool(report.words or numbered or "error" in report.codes)
    # Half of a JSON document, or a long text, may be a completion.
    return not report.is_page and 0 < len(report.text) < 200 and report.text[0] not in '{["'


def _what_came_instead(report: Report, body: bytes) -> str:
    if report.is_page:
        return f"a web page came in place of an answer: {scrub_emails(report.text[:1000])}"
    if report.is_json:
        return "the answer holds no result"
    return f"the answer is not JSON ({len(body)} bytes)" if body.strip() else "the answer is empty"


def _said(report: Report, sent: SentRequest) -> str:
    words = sent.without_prompt(scrub_emails(report.text)[: _LONGEST_DETAIL + 200])
    if words and not report.is_json:
        return words
    telling = (
        code
        for code in report.codes
        if code not in ("error", str(report.status)) and "/" not in code
    )
    names = [code for code in dict.fromkeys(telling) if code not in words][:2]
    tail = f"[{scrub_emails(scrub(', '.join(names)))}]" if names else ""
    return f"{words} {tail}".strip() or "no message"
