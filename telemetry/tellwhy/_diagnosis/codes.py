"""What is known by a code or a provider's own phrase, and last of all by the status.

A code that is made of plain words needs no row: `meanings` reads it as it reads a message.
"""

from tellwhy._diagnosis.rule import Rule
from tellwhy._errors.codes import Scope
from tellwhy._errors.reasons import Reason

# Not sent by a provider: `classify` works these out from the numbers and fields of an error.
OVER_THE_WHOLE_LIMIT = "tellwhy.over_the_whole_limit"
DAILY_QUOTA = "tellwhy.daily_quota"

_KEY_LIMITS = (
    *("openrouter_key_limit", "openrouter_guardrail_budget", "token_limit_exceeded"),
    *("budget_exceeded", "allowance_exhausted", "pre_consume_token_quota_failed"),
)
_UNNAMED_BUDGET = "budget has been exceeded! current cost"
_LITELLM_OWNERS = ("key", "team", "user", "customer", "org", "project", "agent")

# These settle the matter, whatever the status and the rest of the wording say.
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
        unless=["free|hour|week|month"],
    ),
    # Waiting cannot help a request that is larger than the whole window.
    Rule("never-fits", Reason.TOO_LARGE, statuses=[200, 413, 429], codes=[OVER_THE_WHOLE_LIMIT]),
    # The state of one Messages thread, from which the SDK recovers by sending the whole history.
    Rule(
        "thread-state",
        Reason.BAD_REQUEST,
        codes=[
            *("thread_not_found", "thread_already_continued", "thread_continue_in_flight"),
            *("thread_fingerprint_mismatch", "thread_unsupported_request"),
        ],
    ),
    # Google lists every quota that is spent. A daily one outlasts those of a minute.
    Rule("daily-quota-id", Reason.DAILY_CAP, codes=[DAILY_QUOTA]),
    # The balance still covers a smaller request, so this must not start a cooldown.
    Rule(
        "cannot-afford",
        Reason.KEY_CAP,
        says=["more credits, or fewer.{0,200}(?:/keys|key with a higher)"],
        scope=Scope.REQUEST,
    ),
    Rule(
        "cannot-afford-balance",
        Reason.NO_BALANCE,
        says=["more credits, or fewer|can only afford|^prompt tokens limit exceeded", "预扣费"],
        scope=Scope.REQUEST,
    ),
    # LiteLLM names a budget's owner, unless the budget is the proxy's own. Old versions, which
    # answer 400, never name one. The scope is then unknown, and `judge` goes by other keys' calls.
    Rule(
        "shared-budget",
        Reason.SHARED_BUDGET,
        says=["budget has been exceeded! (?:model access group|tag)=|- crossed budget"],
    ),
    Rule(
        "unnamed-budget",
        Reason.KEY_CAP,
        statuses=[400, 401],
        says=[_UNNAMED_BUDGET],
        scope=Scope.UNKNOWN,
    ),
    Rule("unnamed-budget", Reason.SHARED_BUDGET, says=[_UNNAMED_BUDGET], scope=Scope.UNKNOWN),
    Rule(
        "daily-key-limit",
        Reason.DAILY_CAP,
        codes=_KEY_LIMITS,
        says=[r"\bdaily\b(?![-_])"],
        scope=Scope.KEY,
    ),
    Rule(
        "weekly-key-limit",
        Reason.WEEKLY_CAP,
        codes=_KEY_LIMITS,
        says=[r"\bweekly\b(?![-_])"],
        scope=Scope.KEY,
    ),
    Rule("key-limit-code", Reason.KEY_CAP, codes=_KEY_LIMITS, unless=["context|max_tokens"]),
    # LiteLLM goes on to name the key, which could be any words.
    Rule("key-cap", Reason.KEY_CAP, says=["^budget has been exceeded|^exceededbudget"]),
    Rule(
        "balance-code",
        Reason.NO_BALANCE,
        codes=[
            *("insufficient_quota", "billing_not_active", "billing_error", "openrouter_credits"),
            *("openrouter_workspace_budget", "exceeded_current_quota_error"),
            *("insufficient_user_quota", "1113", "1008", "30001"),
        ],
        unless=[r"per (?:min|sec|day)|\b[rt]pm\b|key limit exceeded|in.flight|daily|free tier"],
    ),
    # OpenAI's sentence when a relay has dropped its code. Google uses it for every quota.
    Rule(
        "openai-quota",
        Reason.NO_BALANCE,
        says=[r"exceeded your current quota.{0,200}platform\.openai\.com"],
    ),
    Rule(
        "plan-limit-code",
        Reason.QUOTA_SPENT,
        codes=["SetLimitExceeded", "blocked_api_access", "1308", "1309", "2056"],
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
            *("content_filter", "prompt_blocked", "refusal", "SAFETY", "1301", "1026", "1027"),
            *("bio_policy", "misalignment_policy_violation", "image_content_policy_violation"),
        ],
    ),
    # The rest of the codes that the openai SDK lists for a failed response.
    Rule("image-size-code", Reason.TOO_LARGE, codes=["image_too_large", "image_file_too_large"]),
    Rule(
        "image-code",
        Reason.INVALID_PARAMETER,
        codes=[
            *("invalid_image", "invalid_image_format", "invalid_base64_image", "invalid_image_url"),
            *("image_too_small", "image_parse_error", "invalid_image_mode", "empty_image_file"),
            *("unsupported_image_media_type", "failed_to_download_image", "image_file_not_found"),
        ],
    ),
    Rule("residency-code", Reason.BAD_REQUEST, codes=["data_residency_mismatch"]),
    Rule(
        "key-code",
        Reason.BAD_KEY,
        codes=[
            *("invalid_api_key", "API_KEY_INVALID", "key_invalid", "expired_key"),
            *("token_not_found_in_db", "UnrecognizedClientException", "IncompleteSignature"),
            "InvalidSignatureException",
        ],
    ),
    Rule(
        "model-access-code",
        Reason.FORBIDDEN,
        codes=[f"{owner}_model_access_denied" for owner in _LITELLM_OWNERS],
        scope=Scope.MODEL,
    ),
    # It goes on to list the names of models, which could be any words.
    Rule(
        "model-not-allowed",
        Reason.FORBIDDEN,
        says=["not allowed to access model|is not available for this api key"],
        scope=Scope.MODEL,
    ),
    Rule(
        "overload-code",
        Reason.OVERLOADED,
        codes=["overloaded_error", "engine_overloaded_error", "MODEL_CAPACITY_EXHAUSTED"],
    ),
    # LiteLLM puts the team's or the project's id, which could be any words, before this.
    Rule("blocked-team", Reason.ACCOUNT_BLOCKED, says=["is blocked. update via `/\\w+/u[np]"]),
    Rule("unreachable-code", Reason.UNREACHABLE, codes=["do_request_failed"]),
    Rule("database-code", Reason.SERVER_ERROR, statuses=[401, 503], codes=["no_db_connection"]),
    # LiteLLM with no database knows its master key only.
    Rule("bad-key", Reason.BAD_KEY, says=["^no connected db|litellm virtual key expected"]),
    Rule(
        "parameter-code",
        Reason.INVALID_PARAMETER,
        codes=[
            *("unknown_parameter", "unsupported_parameter", "extra_forbidden", "invalid_value"),
            *("invalid_function_parameters", "invalid_type", "missing_required_parameter"),
            "convert_request_failed",
        ],
        unless=["must be verified"],
    ),
    # The model wrote a bad tool call, and the message repeats what it wrote.
    Rule("generation-code", Reason.BAD_REQUEST, codes=["tool_use_failed", "json_validate_failed"]),
    # llama.cpp says "input" of what its model wrote.
    Rule("bad-generation", Reason.SERVER_ERROR, says=["^failed to parse input at pos "]),
    # These go on to quote the caller, or some other server's answer.
    Rule(
        "quotes-the-caller",
        Reason.INVALID_PARAMETER,
        statuses=[200, 400, 422, 424],
        says=[
            r"^(?:unknown|unrecogni[sz]ed|unsupported|unexpected|extra) (?:request )?"
            r"(?:param|field|argu)|^invalid (?:value|type|schema|image|file)\b",
            r"(?:download|fetch|retriev|access)(?:e|ing)? (?:the )?"
            r"(?:image|file|url|media|https?:)",
            "mcp server",
        ],
    ),
    Rule(
        "no-endpoint-for-request",
        Reason.INVALID_PARAMETER,
        says=["^no endpoints found that (?:support|can handle|satisfy)"],
    ),
    Rule(
        "no-endpoint",
        Reason.UNKNOWN_MODEL,
        says=["^no (?:endpoints found for|allowed providers)|not found for account"],
    ),
    Rule(
        "route", Reason.UNKNOWN_ROUTE, says=[r"^(?:error )?cannot (?:post|get) /|^invalid url \("]
    ),
    # How nginx, Apache and Go answer a base URL that has http in place of https.
    Rule(
        "wrong-scheme",
        Reason.UNREACHABLE,
        statuses=[400],
        says=[
            r"\bhttp (?:request )?(?:was sent )?to (?:an )?(?:https|ssl-enabled) (?:port|server)"
        ],
    ),
    # llama.cpp sends this as a 500.
    Rule("unparseable", Reason.UNPARSEABLE, says=[r"json\.exception\.parse_error"]),
    # How JSON parsers say where they stopped.
    Rule(
        "unparseable",
        Reason.UNPARSEABLE,
        statuses=[400, 422],
        says=[r"^[\w ',\\]{1,80}(?:: line \d+ column \d+ \(char|\bJSON at position \d)"],
    ),
    Rule("zero-quota", Reason.QUOTA_SPENT, says=[r"\blimit:? 0\b(?!\.\d)"], scope=Scope.MODEL),
)

# Codes that say no more than a status does. With these, an error inside a 200, a 500 or a stream
# reads as it would have with its own status.
STATUS_OF_CODE = {
    401: (
        "authentication_error",
        "authentication",
        "auth_error",
        "UNAUTHENTICATED",
        "1004",
        "2049",
    ),
    402: ("payment_required",),
    403: ("permission_error", "PERMISSION_DENIED", "AccessDeniedException"),
    429: ("rate_limit_error", "throttling_error", "RESOURCE_EXHAUSTED", "1302", "1303"),
    413: ("request_too_large",),
    404: ("not_found_error", "NOT_FOUND"),
    400: (
        *("invalid_request_error", "invalid_request", "INVALID_ARGUMENT", "BadRequestError"),
        *("ValidationException", "bad_request", "bad_request_error", "unprocessable"),
        *("invalid_prompt", "2013"),
    ),
    500: ("api_error", "server_error", "internal_server_error", "internal_error", "INTERNAL"),
}

# The last resort. Any other status is a server error.
BY_STATUS = {
    400: Reason.BAD_REQUEST,
    401: Reason.BAD_KEY,
    402: Reason.QUOTA_SPENT,
    403: Reason.FORBIDDEN,
    404: Reason.UNKNOWN_ROUTE,
    413: Reason.TOO_LARGE,
    422: Reason.BAD_REQUEST,
    429: Reason.THROTTLED,
    529: Reason.OVERLOADED,
    **dict.fromkeys((408, 504, 522, 524), Reason.TIMEOUT),
    **dict.fromkeys((521, 523, 525, 526, 530), Reason.UNREACHABLE),
    **dict.fromkeys(range(300, 400), Reason.UNUSABLE_RESPONSE),
}
