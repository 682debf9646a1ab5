"""What an error's concepts mean together. The first row that applies decides.

In a pattern, `A B` means that the two stand within a few words of each other, in either order.
`A+B` means side by side, `A~B` in one sentence, and `A&B` anywhere in the error. `A|B` is either.

A message often names several things: a rate limit advertises a paid plan, and a spent balance says
that the account is suspended. So each meaning stands above those that it tends to mention.
"""

from tellwhy._diagnosis.concepts import Meaning
from tellwhy._errors.codes import Scope
from tellwhy._errors.reasons import Reason


def _but(*statuses: int) -> frozenset[int]:
    return frozenset(range(100, 1000)).difference(statuses)


_REJECTED = (400, 422)
_UNEXPLAINED = (400, 412, 422)
_NOT_LIMITED = _but(402, 429)
_NOT_ABOUT_THE_ACCOUNT = _but(401, 402, 403, 429)

_AMOUNT = "LIMIT|QUOTA|BUDGET|THROTTLED|SPENT|OVER|TOO_MANY|TOO_LONG|USAGE"
_CAPPED = "KEY|TOKEN+LIMIT|QUOTA|BUDGET"
_HIT_A_SHORT_WINDOW = "MINUTE~OVER|THROTTLED|SPENT"
_NO_MODEL = "MODEL~NOT_FOUND|RETIRED"

MEANINGS = (
    Meaning(
        "content",
        Reason.CONTENT_REFUSED,
        "MODERATION, SAFETY REFUSED|HARMFUL, CONTENT|PAYLOAD HARMFUL, SAFETY+FAILED|REQUIRED",
        unless="ACCOUNT BLOCKED, ACCOUNT+HARMFUL, HARMFUL PARAMETER|PATH, "
        "DATA_POLICY, SANCTION, MINUTE, THROTTLED, TIMED_OUT, "
        "MODERATION|SAFETY UNAVAILABLE|DOWN, MEDIA UNSUPPORTED|UNPARSED&PARAMETER",
    ),
    Meaning("content", Reason.CONTENT_REFUSED, "CONTENT~REFUSED|FAILED", statuses=[451]),
    # A relay locks out whoever keeps sending a bad key.
    Meaning(
        "bad-key", Reason.BAD_KEY, "KEY|TOKEN|TOKENS+INVALID", statuses=[429], unless="DATABASE"
    ),
    Meaning(
        "client",
        Reason.FORBIDDEN,
        "CLIENT RETIRED|UNSUPPORTED|UNAUTHORIZED|NOT_ALLOWED|LACKS",
        statuses=_but(400, 422, 429),
        unless="PARAMETER|FEATURE|ADDRESS|KEY",
    ),
    # A blocked region, even if the message offers a paid plan as the way round it.
    Meaning(
        "region",
        Reason.REGION_BLOCKED,
        "REGION UNSUPPORTED|UNAVAILABLE|BLOCKED|NOT_ALLOWED|DENIED|LACKS, REGION+FAILED",
        unless="PARAMETER, MODEL NOT_FOUND, PASSING",
    ),
    # A size limit is the request's fault, even if a plan sets it or it comes as a 401 or a 403.
    Meaning(
        "size-limit",
        Reason.CONTEXT_TOO_LONG,
        "INPUT+TOKENS|TOKEN LIMIT",
        statuses=[401, 403],
        unless="MINUTE|DAY|WEEK|MONTH|QUOTA|THROTTLED",
    ),
    Meaning("size-limit", Reason.UNKNOWN_MODEL, "MODEL+TOO_LARGE", statuses=[400, 401, 403]),
    # A server's own disk or memory has quotas too.
    Meaning("server-fault", Reason.SERVER_ERROR, "STORAGE+QUOTA", statuses=_but(429)),
    # Money and allowances.
    Meaning("held-by-requests", Reason.THROTTLED, "IN_FLIGHT"),
    Meaning(
        "daily-key-cap", Reason.DAILY_CAP, f"{_CAPPED}~DAY, BUDGET DAY", Scope.KEY, unless="MINUTE"
    ),
    Meaning(
        "weekly-key-cap",
        Reason.WEEKLY_CAP,
        f"{_CAPPED}~WEEK, BUDGET WEEK",
        Scope.KEY,
        unless="MINUTE",
    ),
    Meaning(
        "key-cap",
        Reason.KEY_CAP,
        f"{_CAPPED} OVER|SPENT, KEY USAGE|MONEY|MONTH LIMIT|QUOTA~OVER|SPENT,"
        "BUDGET OVER|SPENT, BUDGET+NO",
        unless="MINUTE, THROTTLED&SHORT_WAIT, CONTEXT, PARAMETER BUDGET, PLAN|FEATURE+BUDGET,"
        "BUDGET INVALID",
    ),
    Meaning(
        "no-balance",
        Reason.NO_BALANCE,
        "UNPAID, MONEY SPENT|EXPIRED, MONEY+NO|NOT|LOW|REQUIRED, MONEY LOW&TOP_UP,"
        "BILLING+NO|REQUIRED|INVALID|MISSING|BLOCKED|NOT_ALLOWED|FAILED|REFUSED|EXPIRED|NOT_FOUND,"
        "BILLING LIMIT OVER, BILLING REQUIRED",
        unless="MINUTE, DAY~SPENT|OVER, PAID REQUIRED, BILLING REQUIRED&PASSING|THROTTLED",
    ),
    Meaning("no-balance", Reason.NO_BALANCE, "MONEY OVER", unless="THROTTLED|MINUTE|DAY"),
    Meaning(
        "sanction",
        Reason.ACCOUNT_BLOCKED,
        "SANCTION",
        unless="MONEY|MINUTE|QUOTA, PASSING&THROTTLED",
    ),
    Meaning(
        "not-in-plan",
        Reason.FORBIDDEN,
        "MODEL PLAN|PAID REQUIRED",
        Scope.MODEL,
        statuses=[403],
        unless="MONEY|BILLING",
    ),
    Meaning(
        "paid-feature",
        Reason.QUOTA_SPENT,
        "PAID REQUIRED|SPENT, PAID+NO, BILLING|MONEY REQUIRED&MODEL",
        Scope.REQUEST,
        unless="THROTTLED, MINUTE, DAY, PARAMETER",
    ),
    Meaning(
        "daily-cap",
        Reason.DAILY_CAP,
        f"DAY~{_AMOUNT}",
        statuses=_but(404, 413),
        unless=f"{_HIT_A_SHORT_WINDOW}, PARAMETER INVALID",
    ),
    Meaning(
        "weekly-cap",
        Reason.WEEKLY_CAP,
        f"WEEK~{_AMOUNT}",
        statuses=_but(404, 413),
        unless=f"{_HIT_A_SHORT_WINDOW}, PARAMETER INVALID",
    ),
    Meaning("long-wait", Reason.QUOTA_SPENT, "LONG_WAIT", Scope.MODEL, statuses=[429]),
    Meaning("long-wait", Reason.QUOTA_SPENT, "LONG_WAIT&THROTTLED|QUOTA|LIMIT", Scope.MODEL),
    # The provider's own lack of room, however much it sounds like a throttle.
    Meaning(
        "no-capacity",
        Reason.OVERLOADED,
        "BUSY, CAPACITY+NO|FULL, CAPACITY OVER|SPENT|UNAVAILABLE, CAPACITY REQUIRED SERVER,"
        "MODEL|SERVER STARTING",
        statuses=_but(402),
        unless="MINUTE, FAULT&STARTING, QUOTA SPENT|OVER|NO&BUSY",
    ),
    Meaning(
        "no-capacity",
        Reason.OVERLOADED,
        "SERVER UNAVAILABLE",
        statuses=[429],
        unless="LIMIT|MINUTE|THROTTLED",
    ),
    Meaning("short-window", Reason.THROTTLED, "MINUTE", unless="CONTEXT, MONTH+LIMIT|QUOTA"),
    Meaning(
        "plan-cap",
        Reason.QUOTA_SPENT,
        "USAGE+LIMIT, USAGE LIMIT OVER, MONTH~LIMIT|QUOTA|SPENT|OVER,"
        "PLAN EXPIRED|SPENT, PLAN INVALID, PLAN+NO|BLOCKED&TOP_UP, PRICE~LIMIT~OVER,"
        "PLAN LIMIT|QUOTA|USAGE~OVER|SPENT, USAGE+SPENT, MONTH+THROTTLED",
        Scope.KEY,
        statuses=_but(404, 410, 413),
        unless="CONTEXT, KEY EXPIRED, TOO_LARGE, PLAN~THROTTLED&PASSING, SHORT_WAIT&PASSING,"
        "PLAN INVALID&PARAMETER|FEATURE",
    ),
    # A message that says something is disabled, or gives a time of day, is no throttle.
    Meaning(
        "stopped-at-a-limit",
        Reason.QUOTA_SPENT,
        "LIMIT OVER~DOWN|BLOCKED, LIMIT OVER&RESET",
        Scope.MODEL,
        statuses=[400, 403, 429],
        unless="THROTTLED|PASSING|SHORT_WAIT|CONTEXT|ADDRESS",
    ),
    # Google's wording is the same for a minute's quota as for a day's. Its wait tells them apart.
    Meaning("short-wait", Reason.THROTTLED, "SHORT_WAIT&QUOTA|THROTTLED|USAGE", statuses=_but(503)),
    Meaning(
        "passing-402", Reason.THROTTLED, "PASSING|SHORT_WAIT", statuses=[402], unless="QUOTA|TOP_UP"
    ),
    Meaning("context", Reason.CONTEXT_TOO_LONG, "CONTEXT", statuses=_NOT_LIMITED, unless="FAULT"),
    Meaning(
        "context",
        Reason.CONTEXT_TOO_LONG,
        "INPUT|TOKENS TOO_LONG, INPUT TOKENS~OVER|MUST|TOO_LARGE, INPUT OVER TOKENS,"
        "INPUT~TOKENS LOW, TOO_LONG~LIMIT|FULL|MODEL",
        statuses=_NOT_LIMITED,
        unless="THROTTLED|QUOTA|PASSING|USAGE, PATH TOO_LONG, PARAMETER MUST",
    ),
    Meaning(
        "context",
        Reason.CONTEXT_TOO_LONG,
        "TOKENS OVER",
        statuses=_REJECTED,
        unless="THROTTLED|QUOTA|PASSING|USAGE|ACCOUNT|PLAN|KEY|PARAMETER",
    ),
    Meaning(
        "too-large",
        Reason.TOO_LARGE,
        "PAYLOAD|INPUT TOO_LARGE, SIZE OVER|TOO_LARGE, PAYLOAD+TOO_LONG",
        unless="PARAMETER+TOO_LARGE",
    ),
    Meaning("quota", Reason.QUOTA_SPENT, "QUOTA~OVER|SPENT, QUOTA NO", unless="THROUGHPUT"),
    Meaning(
        "no-capacity",
        Reason.OVERLOADED,
        "THROTTLED|TOO_MANY",
        statuses=[503, 529],
        unless="ACCOUNT",
    ),
    Meaning(
        "throttled",
        Reason.THROTTLED,
        "THROTTLED, THROUGHPUT&OVER, TOO_MANY+CONNECTION, TOO_MANY|TOO_LONG&PASSING",
        unless="DATABASE",
    ),
    Meaning("top-up", Reason.NO_BALANCE, "TOP_UP", unless="REGION, KEY INVALID|EXPIRED"),
    # A relay whose database is down calls every key invalid.
    Meaning(
        "dependency-down",
        Reason.SERVER_ERROR,
        "DATABASE FAILED|DOWN|UNREACHABLE|UNAVAILABLE|TIMED_OUT|TOO_MANY|BLOCKED, "
        "LOGIN+FAILED~UNREACHABLE|TIMED_OUT|DATABASE, LOGIN SERVER UNAVAILABLE",
    ),
    # A relay says "model not found" when it has no working route to the model, or no price for it.
    Meaning(
        "no-capacity",
        Reason.OVERLOADED,
        "CHANNEL+NO, NO+SERVER+CHANNEL",
        statuses=_NOT_ABOUT_THE_ACCOUNT,
    ),
    Meaning(
        "relay-not-set-up",
        Reason.SERVER_ERROR,
        "CHANNEL+NOT_FOUND, CHANNEL~FAILED&NOT_FOUND,"
        "PRICE MISSING, PRICE+NOT|NOT_FOUND|FAILED, PRICE~OPERATOR",
        statuses=_NOT_ABOUT_THE_ACCOUNT,
        unless="PARAMETER|PATH",
    ),
    # Authentication and permissions.
    Meaning("unverified", Reason.FORBIDDEN, "UNVERIFIED", Scope.REQUEST, unless="KEY, PARAMETER"),
    Meaning("not-set-up", Reason.FORBIDDEN, "NOT_SET_UP|DATA_POLICY", Scope.MODEL, unless="PATH"),
    Meaning(
        "account",
        Reason.ACCOUNT_BLOCKED,
        "ACCOUNT BLOCKED, ACCOUNT+EXPIRED|HARMFUL, PLAN+BLOCKED",
        unless="KEY|TOKEN+BLOCKED, PARAMETER BLOCKED, ADDRESS",
    ),
    Meaning("model-not-allowed", Reason.FORBIDDEN, "MODEL DENIED", Scope.MODEL, statuses=[403]),
    Meaning(
        "model-not-allowed",
        Reason.FORBIDDEN,
        "MODEL~DENIED|UNAUTHORIZED, PLAN DENIED, MODEL+NOT_ALLOWED|BLOCKED,"
        "MODEL~UNAVAILABLE|UNSUPPORTED~KEY|PLAN|ACCOUNT, PLAN|KEY|ACCOUNT LACKS MODEL,"
        "PLAN+NOT_ALLOWED|LACKS",
        Scope.MODEL,
        unless=f"{_NO_MODEL}, KEY+INVALID|EXPIRED, PARAMETER, PASSING&UNAVAILABLE",
    ),
    Meaning(
        "bad-key",
        Reason.BAD_KEY,
        "KEY INVALID|EXPIRED|MISSING|NOT_FOUND|BLOCKED, KEY+NO|NOT|REQUIRED|UNAVAILABLE|FAILED,"
        "TOKEN EXPIRED, TOKEN+BLOCKED, KEY UNAVAILABLE, ACCOUNT+NOT_FOUND|INVALID,"
        "LOGIN+FAILED|INVALID|MISSING|REQUIRED|EXPIRED|NO|NOT, UNAUTHORIZED",
        unless="PARAMETER+NOT_FOUND|UNSUPPORTED, DENIED&NOT_ALLOWED, SERVER PASSING UNAVAILABLE,"
        "ACCOUNT+INVALID&DENIED",
    ),
    Meaning(
        "bad-key",
        Reason.BAD_KEY,
        "TOKEN+INVALID|NOT_FOUND|MISSING|UNAVAILABLE",
        unless="PARAMETER|JSON|NAME|PATH|UNPARSED",
    ),
    # The key travels in a header, so a rule about its form is not about the caller's body.
    Meaning(
        "bad-key",
        Reason.BAD_KEY,
        "KEY MALFORMED|REQUIRED|UNSUPPORTED|UNPARSED",
        statuses=_UNEXPLAINED,
        unless="PARAMETER|PATH|FEATURE",
    ),
    # Unknown models and routes.
    Meaning(
        "stored-object", Reason.BAD_REQUEST, "STORED NOT_FOUND|EXPIRED", statuses=[*_REJECTED, 404]
    ),
    Meaning(
        "model",
        Reason.UNKNOWN_MODEL,
        "MODEL NOT_FOUND, MODEL&RETIRED, MODEL+INVALID|UNSUPPORTED|NO",
        statuses=_NOT_LIMITED,
        unless="FAULT, PARAMETER|PATH NOT_FOUND|RETIRED|UNSUPPORTED, ROUTE MODEL NOT_FOUND SERVER,"
        "MODEL+NO FEATURE|PARAMETER",
    ),
    Meaning(
        "model",
        Reason.UNKNOWN_MODEL,
        "MODEL UNAVAILABLE",
        statuses=[400, 404, 410, 422],
        unless="PASSING, PARAMETER|FEATURE UNAVAILABLE",
    ),
    # Outages.
    Meaning("stream-cut", Reason.BROKEN_STREAM, "STREAM CUT", unless="TIMED_OUT, PARAMETER"),
    Meaning("timed-out", Reason.TIMEOUT, "TIMED_OUT", statuses=_but(400, 401, 402, 422, 429)),
    Meaning(
        "timed-out",
        Reason.TIMEOUT,
        "TIMED_OUT",
        statuses=_REJECTED,
        unless="PARAMETER|REQUIRED|INVALID",
    ),
    Meaning(
        "unreachable",
        Reason.UNREACHABLE,
        "UNREACHABLE, SERVER|MODEL DOWN",
        statuses=_NOT_LIMITED,
        unless="DEAD, PARAMETER, DOWN~FAULT",
    ),
    Meaning(
        "stream-cut", Reason.BROKEN_STREAM, "CONNECTION|CLIENT CUT, EOF", unless="JSON, UNPARSED"
    ),
    Meaning("garbled", Reason.UNUSABLE_RESPONSE, "GARBLED", unless="GARBLED PARAMETER"),
    Meaning("crashed", Reason.SERVER_ERROR, "SERVER|MODEL DEAD, DEAD+FEATURE"),
    Meaning(
        "server-fault",
        Reason.SERVER_ERROR,
        "FAULT|STORAGE",
        statuses=_but(401, 402, 403, 429, 504, 529),
        unless="MALFORMED, PARAMETER|FEATURE UNSUPPORTED|LACKS",
    ),
    # Local servers send every exception as a 400.
    Meaning(
        "server-fault",
        Reason.SERVER_ERROR,
        "SERVER_WORK FAILED, SERVER_WORK+NOT, SETUP NO|MISSING",
        statuses=_UNEXPLAINED,
        unless="PARAMETER|PATH|MEDIA|JSON|MALFORMED, SERVER_WORK PAYLOAD",
    ),
    # What is wrong with the request. Local servers and relays send these as 500 too.
    Meaning(
        "unparseable",
        Reason.UNPARSEABLE,
        "JSON UNPARSED, JSON+INVALID",
        statuses=_REJECTED,
        unless="PARAMETER|MALFORMED|SERVER",
    ),
    Meaning("unparseable", Reason.UNPARSEABLE, "JSON UNPARSED&PAYLOAD", statuses=[400, 500]),
    Meaning(
        "bad-attachment",
        Reason.INVALID_PARAMETER,
        "MEDIA UNPARSED|INVALID|UNSUPPORTED",
        statuses=_NOT_ABOUT_THE_ACCOUNT,
        unless="MEDIA SERVER",
    ),
    Meaning(
        "route",
        Reason.UNKNOWN_ROUTE,
        "ROUTE+NOT_FOUND|INVALID|UNSUPPORTED|NOT_ALLOWED|MUST",
        statuses=[400, 404, 405, 501],
        unless="FEATURE|PARAMETER|MODEL",
    ),
    Meaning("route", Reason.UNKNOWN_ROUTE, "LACKS", statuses=[501]),
    Meaning(
        "unsupported",
        Reason.INVALID_PARAMETER,
        "MALFORMED, PARAMETER|FEATURE|PATH UNSUPPORTED|LACKS, MODEL+LACKS,"
        "PARAMETER|PATH INVALID|NOT_ALLOWED, PARAMETER+MISSING|REQUIRED|NOT_FOUND|MUST,"
        "PATH MUST|REQUIRED|MISSING, PARAMETER REQUIRED, FEATURE+RETIRED, TURN NO|NOT|MUST",
        statuses=_NOT_ABOUT_THE_ACCOUNT,
    ),
)

# Tried only when no meaning applies. One that overrules the status is a guess.
HINTS = (
    Meaning("not-permitted", Reason.FORBIDDEN, "DENIED", statuses=_but(401, 402, 429)),
    Meaning(
        "unavailable",
        Reason.SERVER_ERROR,
        "SERVER|MODEL UNAVAILABLE, PASSING",
        statuses=[*_REJECTED, 404, 500, 502, 503],
        unless="PARAMETER|PATH, MEDIA&INPUT, FEATURE+UNAVAILABLE",
    ),
    Meaning(
        "parameter",
        Reason.INVALID_PARAMETER,
        "PARAMETER|PATH|PARAM_FIELD|UNSUPPORTED|LACKS,"
        "NAME|FEATURE|MODEL|TIMED_OUT MUST|MISSING|REQUIRED, NAME+INVALID",
        statuses=_REJECTED,
    ),
    Meaning("model", Reason.UNKNOWN_MODEL, "MODEL", statuses=[404, 410]),
    # Whatever else is said of these, the caller's request is not at fault.
    Meaning(
        "about-money",
        Reason.QUOTA_SPENT,
        "MONEY|BILLING|QUOTA|BUDGET",
        statuses=_UNEXPLAINED,
        unless="BUDGET MUST|INVALID",
    ),
    Meaning("about-the-key", Reason.BAD_KEY, "KEY|LOGIN", statuses=_UNEXPLAINED),
    Meaning(
        "about-the-account",
        Reason.FORBIDDEN,
        "ACCOUNT|PLAN|OPERATOR|ADDRESS|PRECONDITION",
        statuses=_UNEXPLAINED,
        unless="END_USER, PLAN INVALID",
    ),
    # A complaint about a medium or a feature shows that the server parsed the request.
    Meaning(
        "about-the-request",
        Reason.INVALID_PARAMETER,
        "MEDIA, FEATURE~NO|NOT|MUST|INVALID|UNPARSED|NOT_FOUND|NOT_ALLOWED|UNAVAILABLE|BLOCKED",
        statuses=_REJECTED,
    ),
)


def _concepts(names: str) -> set[str]:
    return set(names.split())


# Advice to wait, or to shorten the prompt, says what the error is. An offer of a plan never does.
TELLING_ADVICE = _concepts("PASSING RETRY CONTEXT")
UPSELL = _concepts("PAID PLAN")
# A 400 counts as a server error if it names other concepts, and none of these.
ABOUT_THE_REQUEST = _concepts(
    "INPUT CONTENT PAYLOAD TOKENS JSON MODEL ROUTE FEATURE NAME PATH STORED SIZE INVALID MUST"
    " MISSING REQUIRED NOT_FOUND UNPARSED TOO_LONG TOO_LARGE TOO_MANY HARMFUL PARAMETER"
)
SAYS_NOTHING = _concepts("FAILED SERVER NO NOT FULL")
