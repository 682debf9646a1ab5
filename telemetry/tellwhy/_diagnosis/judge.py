"""From an error to its diagnosis."""

from collections.abc import Sequence

from tellwhy._diagnosis.headers import Headers, lower_names
from tellwhy._diagnosis.report import read_report
from tellwhy._diagnosis.rule import Rule
from tellwhy._diagnosis.verdict import Diagnosis, Reason
from tellwhy._scrubbing import scrub, scrub_emails
from tellwhy._text import one_line

_RULES = (
    Rule("key-cap", Reason.KEY_CAP, says=["key limit exceeded"]),
    Rule("no-balance", Reason.NO_BALANCE, says=["insufficient credits", "negative credit"]),
    Rule("no-balance-code", Reason.NO_BALANCE, codes=["insufficient_quota"]),
    Rule("context", Reason.CONTEXT_TOO_LONG, says=["context length"]),
    Rule("status-402", Reason.QUOTA_SPENT, statuses=[402]),
    Rule("status-401", Reason.BAD_KEY, statuses=[401]),
    Rule("status-403", Reason.FORBIDDEN, statuses=[403]),
    Rule("status-429", Reason.THROTTLED, statuses=[429]),
    Rule("status-400", Reason.BAD_REQUEST, statuses=[400, 404, 413, 422]),
    Rule("unrecognised", Reason.SERVER_ERROR),
)


def judge(
    status: int, body: bytes, headers: Headers | None, rules: Sequence[Rule], request: bytes | None
) -> Diagnosis:
    report = read_report(status, body)
    rule = next(rule for rule in (*rules, *_RULES) if rule.matches(report))
    wait = lower_names(headers).get("retry-after", "")
    detail = one_line(scrub_emails(scrub(f"status {status}: {report.text}")), 500)
    reason = rule.reason
    hint = float(wait) if wait.isdecimal() else None
    return Diagnosis(reason.cause, reason, rule.scope or reason.scope, hint, detail, rule.name)
