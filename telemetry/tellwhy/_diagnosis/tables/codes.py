"""Structured fields that settle the matter, whatever the status and the wording say.

A code that providers use loosely, such as `invalid_request_error`, belongs in `statuses`.
"""

from tellwhy._diagnosis.rule import Rule
from tellwhy._errors.codes import Scope
from tellwhy._errors.reasons import Reason

# Not sent by a provider: `classify` works these out from the numbers and fields of an error.
SHORT_WAIT = "tellwhy.short_wait"
LONG_WAIT = "tellwhy.long_wait"
OVER_THE_WHOLE_LIMIT = "tellwhy.over_the_whole_limit"
DAILY_QUOTA = "tellwhy.daily_quota"
MINUTE_QUOTA = "tellwhy.minute_quota"

DAILY = (
    r"\bdaily\b",
    r"(?:per|/|\ba|by)[ _-]?day",
    r"\b[rt]pd\b",
    "per 86400 ?s",
    "[每今当单]日",
    "每天",
)
WEEKLY = (r"\bweekly\b", r"(?:per|/|\ba)[ _-]?week", "[每本]周")
_KEY_LIMITS = (
    *("openrouter_key_limit", "openrouter_guardrail_budget", "token_limit_exceeded"),
    *("budget_exceeded", "allowance_exhausted"),
)

DECISIVE = (
    # Temporary, although the status or the code speaks of money.
    Rule("in-flight-budget", Reason.THROTTLED, codes=["openrouter_in_flight_budget"]),
    Rule(
        "token-rate-link",
        Reason.THROTTLED,
        says=["error-code#token-limit", "^allocated quota exceeded"],
    ),
    Rule(
        "throttling-code",
        Reason.THROTTLED,
        codes=["Throttling.AllocationQuota", "Throttling.RateQuota", "Throttling.BurstRate"],
        unless=["free", "hour", "week", "month"],
    ),
    # Waiting cannot help a request that is larger than the whole window.
    Rule("never-fits", Reason.TOO_LARGE, statuses=[413, 429], codes=[OVER_THE_WHOLE_LIMIT]),
    Rule("daily-quota-id", Reason.DAILY_CAP, codes=[DAILY_QUOTA]),
    Rule("zero-quota", Reason.QUOTA_SPENT, says=[r"\blimit:? 0\b(?!\.\d)"], scope=Scope.MODEL),
    Rule("minute-quota-id", Reason.THROTTLED, codes=[MINUTE_QUOTA]),
    # Less would be served, so this must not shut the connection for smaller requests.
    Rule(
        "cannot-afford",
        Reason.KEY_CAP,
        says=["more credits, or fewer.{0,200}(?:/keys|key with a higher)"],
        scope=Scope.REQUEST,
    ),
    Rule(
        "cannot-afford-balance",
        Reason.NO_BALANCE,
        says=["more credits, or fewer", "can only afford", "预扣费"],
        scope=Scope.REQUEST,
    ),
    Rule("daily-key-limit", Reason.DAILY_CAP, codes=_KEY_LIMITS, says=DAILY, scope=Scope.KEY),
    Rule("weekly-key-limit", Reason.WEEKLY_CAP, codes=_KEY_LIMITS, says=WEEKLY, scope=Scope.KEY),
    Rule("key-limit-code", Reason.KEY_CAP, codes=_KEY_LIMITS, unless=["context", "max_tokens"]),
    Rule(
        "balance-code",
        Reason.NO_BALANCE,
        codes=[
            *("insufficient_quota", "billing_hard_limit_reached", "billing_not_active"),
            *("openrouter_credits", "openrouter_workspace_budget", "billing_error", "Arrearage"),
            *("BILLING_DISABLED", "exceeded_current_quota_error", "AccountOverdueError"),
            *("insufficient_user_quota", "1113", "1008", "30001"),
        ],
        unless=["per (?:min|sec)", r"\b[rt]pm\b", "key limit exceeded", "in.flight"],
    ),
    Rule(
        "plan-limit-code",
        Reason.QUOTA_SPENT,
        codes=["usage_limit_reached", "SetLimitExceeded", "1308", "1309", "2056"],
        scope=Scope.KEY,
    ),
    Rule(
        "context-code",
        Reason.CONTEXT_TOO_LONG,
        codes=["context_length_exceeded", "exceed_context_size_error", "1261"],
    ),
    Rule(
        "content-code",
        Reason.CONTENT_REFUSED,
        codes=[
            *("content_filter", "content_policy_violation", "ResponsibleAIPolicyViolation"),
            *("data_inspection_failed", "sensitive_words_detected", "prompt_blocked", "refusal"),
            *("moderation_blocked", "PROHIBITED_CONTENT", "1301", "1026", "1027"),
        ],
    ),
    Rule(
        "key-code",
        Reason.BAD_KEY,
        codes=["invalid_api_key", "API_KEY_INVALID", "key_invalid", "UnrecognizedClientException"],
    ),
    Rule(
        "account-code",
        Reason.ACCOUNT_BLOCKED,
        codes=["account_deactivated", "CONSUMER_SUSPENDED", "subscription_inactive"],
    ),
    Rule("region-code", Reason.REGION_BLOCKED, codes=["unsupported_country_region_territory"]),
    Rule(
        "overload-code",
        Reason.OVERLOADED,
        codes=[
            *("overloaded_error", "engine_overloaded_error", "provider_overloaded", "NoCapacity"),
            *("MODEL_CAPACITY_EXHAUSTED", "ModelNotReadyException", "queue_exceeded"),
        ],
    ),
    Rule("database-code", Reason.SERVER_ERROR, statuses=[401, 503], codes=["no_db_connection"]),
    Rule(
        "parameter-code",
        Reason.INVALID_PARAMETER,
        codes=["unknown_parameter", "unsupported_parameter", "extra_forbidden", "invalid_value"],
        unless=["must be verified"],
    ),
)
