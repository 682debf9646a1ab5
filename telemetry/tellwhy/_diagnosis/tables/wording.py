"""What an error's words mean, whoever wrote them. The first row that applies decides.

A message often names several things: a rate limit advertises a paid plan, and a spent balance says
that the account is suspended. So each meaning stands above those that it tends to mention.
"""

from tellwhy._diagnosis.rule import Rule
from tellwhy._diagnosis.tables import phrases as says
from tellwhy._diagnosis.tables.codes import DAILY, LONG_WAIT, SHORT_WAIT, WEEKLY
from tellwhy._errors.codes import Scope
from tellwhy._errors.reasons import Reason

_LIMITED = (200, 400, 402, 403, 429, 500, 503)
_NOT_THROTTLED = [status for status in range(200, 600) if status not in (402, 429)]

RULES = (
    # These go on to quote the caller, so nothing after them counts.
    Rule(
        "quotes-the-caller", Reason.INVALID_PARAMETER, statuses=[400, 422], says=says.UNKNOWN_FIELD
    ),
    Rule("content", Reason.CONTENT_REFUSED, says=says.CONTENT_REFUSED, unless=says.ACCOUNT_BLOCKED),
    Rule("model-not-allowed", Reason.FORBIDDEN, says=says.MODEL_NOT_ALLOWED, scope=Scope.MODEL),
    # Money and allowances.
    Rule("held-by-requests", Reason.THROTTLED, says=says.HELD_BY_OTHER_REQUESTS),
    Rule("daily-key-cap", Reason.DAILY_CAP, says=[r"key limit exceeded \(daily"], scope=Scope.KEY),
    Rule("weekly-key-cap", Reason.WEEKLY_CAP, says=[r"key limit exceeded \(week"], scope=Scope.KEY),
    Rule("key-cap", Reason.KEY_CAP, says=says.KEY_CAP, unless=says.SHORT_WINDOW),
    Rule("no-balance", Reason.NO_BALANCE, says=says.NO_BALANCE, unless=says.SHORT_WINDOW),
    Rule("paid-feature", Reason.QUOTA_SPENT, says=says.PAID_FEATURE, scope=Scope.REQUEST),
    Rule("too-large", Reason.TOO_LARGE, says=says.TOO_LARGE, unless=says.CONTEXT_TOO_LONG),
    Rule(
        "daily-cap", Reason.DAILY_CAP, statuses=_LIMITED, says=DAILY, unless=says.HIT_SHORT_WINDOW
    ),
    Rule(
        "weekly-cap",
        Reason.WEEKLY_CAP,
        statuses=_LIMITED,
        says=WEEKLY,
        unless=says.HIT_SHORT_WINDOW,
    ),
    Rule("no-capacity", Reason.OVERLOADED, says=says.NO_CAPACITY, unless=says.SHORT_WINDOW),
    Rule("long-wait", Reason.QUOTA_SPENT, statuses=[429], codes=[LONG_WAIT], scope=Scope.MODEL),
    Rule("short-window", Reason.THROTTLED, says=says.SHORT_WINDOW, unless=says.CONTEXT_TOO_LONG),
    Rule("plan-cap", Reason.QUOTA_SPENT, says=says.PLAN_CAP, scope=Scope.KEY),
    # Google's wording is the same for a minute's quota as for a day's. Its wait tells them apart.
    Rule("short-wait", Reason.THROTTLED, statuses=[402, 429], codes=[SHORT_WAIT]),
    Rule("passing-402", Reason.THROTTLED, statuses=[402], says=says.PASSING, unless=says.QUOTA),
    Rule("context", Reason.CONTEXT_TOO_LONG, statuses=_NOT_THROTTLED, says=says.CONTEXT_TOO_LONG),
    Rule("quota", Reason.QUOTA_SPENT, says=says.QUOTA, unless=says.THROUGHPUT_QUOTA),
    Rule(
        "throttled", Reason.THROTTLED, says=says.THROTTLED, statuses=[200, 400, 403, 429, 500, 503]
    ),
    # A relay whose database is down calls every key invalid.
    Rule("dependency-down", Reason.SERVER_ERROR, says=says.DEPENDENCY_DOWN),
    Rule("region", Reason.REGION_BLOCKED, says=says.REGION_BLOCKED),
    Rule("account", Reason.ACCOUNT_BLOCKED, says=says.ACCOUNT_BLOCKED),
    Rule("unverified", Reason.FORBIDDEN, says=says.UNVERIFIED, scope=Scope.REQUEST),
    Rule("bad-key", Reason.BAD_KEY, says=says.BAD_KEY),
    Rule("model", Reason.UNKNOWN_MODEL, statuses=_NOT_THROTTLED, says=says.UNKNOWN_MODEL),
    Rule("route", Reason.UNKNOWN_ROUTE, statuses=[200, 400, 404, 405], says=says.UNKNOWN_ROUTE),
    Rule("not-permitted", Reason.FORBIDDEN, statuses=_NOT_THROTTLED, says=says.NOT_PERMITTED),
    Rule("unparseable", Reason.UNPARSEABLE, statuses=[400, 422, 500], says=says.UNPARSEABLE),
    Rule(
        "unsupported",
        Reason.INVALID_PARAMETER,
        statuses=[200, 400, 404, 422, 500, 501],
        says=says.UNSUPPORTED,
    ),
    Rule("parameter", Reason.INVALID_PARAMETER, statuses=[400, 422], says=says.BAD_PARAMETER),
    Rule(
        "timed-out", Reason.TIMEOUT, statuses=[200, 400, 403, *range(500, 600)], says=says.TIMED_OUT
    ),
)
