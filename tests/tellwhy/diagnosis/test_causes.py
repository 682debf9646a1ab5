"""Each meaning, in the shapes that providers give it. The labels are model-labelled."""

import json
import re
from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.types.responses import ResponseError

from tellwhy import Reason, Rule, Scope, diagnose
from tellwhy._diagnosis import vocabulary
from tellwhy.testing import Reply


def error(message, **fields):
    return json.dumps({"error": {"message": message, **fields}})


def google(quota_id):
    violation = {"violations": [{"quotaId": quota_id}]}
    return error("You exceeded your current quota.", details=[violation, {"retryDelay": "31s"}])


MEANINGS = {
    "no_balance": [
        (403, error("A deposit is required before any call")),
        (403, error("The project is in dunning")),
        (400, error("You are out of extra usage")),
        (400, error("Saldo insuficiente para completar la solicitud")),
        (400, error("Недостаточно средств")),
        (400, error("残高が不足しています")),
        (400, error("잔액이 부족합니다")),
        (403, error("You have no active credits")),
        (403, error("A valid credit card is required")),
        (403, error("NOT_ENOUGH_BALANCE")),
        (401, "Negative credit balance"),
        (403, error("Insufficient credits")),
        (429, error("Check your plan.", code="insufficient_quota")),
        (
            400,
            error(
                "Your credit balance is too low to access the API.", type="invalid_request_error"
            ),
        ),
        (403, error("Your team doesn't have any credits yet.")),
        (429, error("The team has used all available credits or reached its spending limit.")),
        (412, error("Account acme is suspended, possibly for failure to pay past invoices.")),
        (400, '{"code": "Arrearage", "message": "Access denied."}'),
        (200, '{"base_resp": {"status_code": 1008, "status_msg": ""}}'),
        (403, '{"code": 30011, "msg": "账户余额不足"}'),
        (500, error("No.", type="wallet_balance_depleted")),
        (502, error("upstream said: " + json.dumps(error("No.", code="insufficient_quota")))),
    ],
    "key_cap": [
        (429, error("No deployment available: budget exceeded for this model name")),
        (400, error("This project is out of budget")),
        (403, error("This API key has reached its spending limit")),
        (403, error("Key limit exceeded (monthly limit). Manage it at https://p.example/keys")),
        (401, "Key limit exceeded"),
        (403, error("litellm.APIError: OpenAIException - Key limit exceeded (total limit)")),
        (400, error("ExceededBudget: Team over budget. Spend=11, Budget=10")),
        (402, error("No.", metadata={"limit_source": "openrouter_key_limit"})),
        (401, error("该令牌额度已用尽")),
    ],
    "daily_cap": [
        (429, error("Your quota for the day is spent")),
        (429, error("次数已达上限 明天恢复")),
        (429, error("今日免费额度已用完")),
        (429, error("Превышен дневной лимит запросов")),
        (403, error("Key limit exceeded (daily limit)")),
        (429, google("GenerateRequestsPerDayPerProject")),
        (429, '{"message": "Too many tokens per day, please wait before trying again."}'),
        (429, error("Rate limit of 50 per 86400s exceeded. Please wait 100 seconds.")),
        (429, error("You have used up your daily free allocation of 10,000 neurons")),
    ],
    "weekly_cap": [(403, error("Key limit exceeded (weekly limit)"))],
    "quota_spent": [
        (429, error("You hit your limit, which resets at noon")),
        (403, error("This team does not have a valid plan")),
        (402, "No available seat is left"),
        (429, error("You reached the limit that you set, so the service is paused")),
        (403, error("Your subscription has expired")),
        (429, error("Rate limit exceeded. Try again in about an hour.")),
        (429, error("Your 5-hour limit is reached")),
        (429, error("Usage credits are required for this model")),
        (402, ""),
        (400, error("You have reached your specified API usage limits.")),
        (429, '{"message": "A trial key is limited to 1000 API calls / month."}'),
        (429, error("Usage limit reached for 5 hour.")),
        (429, error("Token rate limit exceeded. Please retry after 43200 seconds.")),
        (403, '{"statusCode": 403, "message": "Out of call volume quota."}'),
        (429, error("Quota exceeded for metric requests, limit: 0. Please retry in 9s.")),
        (429, error("Free allocated quota exceeded.", code="Throttling.AllocationQuota")),
    ],
    "throttled": [
        (200, error("使用量超出频率限制")),
        (429, error("You hit your limit, which resets in 20 seconds")),
        (429, error("This client is not allowed more requests")),
        (429, error("Rate limit exceeded. Add credits to raise your limits.")),
        (429, error("Too many requests. Your free plan allows 5 an hour.")),
        (429, error("Usage limit exceeded, retry in 10 seconds")),
        (429, error("Throttled to prevent abuse. Try again later.")),
        (429, error("Rate limit exceeded")),
        (429, "<html><title>429 Too Many Requests</title></html>"),
        (429, b"\xff\xfe"),
        (
            402,
            error("Insufficient credits", metadata={"limit_source": "openrouter_in_flight_budget"}),
        ),
        (402, error("The last payment is being settled. Try again shortly.")),
        (429, google("GenerateRequestsPerMinutePerProject")),
        (429, error("You exceeded your current quota. Please retry in 21.5s.")),
        (429, error("Tokens per minute limit exceeded", code="token_quota_exceeded")),
        (429, '{"message": "A trial key is limited to 10 API calls / minute."}'),
        (429, error("Resource has been exhausted (e.g. check quota).")),
        (429, error("Rate limit reached on tokens per min: Limit 900, Used 800, Requested 200.")),
        (400, '{"message": "Too many tokens, please wait.", "code": "ThrottlingException"}'),
        (500, error("Error code: 429 - {'error': {'message': 'No.'}}")),
        (200, error("No.", type="rate_limit_error")),
    ],
    "bad_key": [
        (429, error("Too many tries with invalid tokens. Wait 60 seconds.")),
        (400, error("The auth token must be passed in a header")),
        (400, error("Could not parse the API key")),
        (400, error("La clave de API ha caducado")),
        (400, error("Der API-Schlüssel ist abgelaufen")),
        (400, error("APIキーの有効期限が切れています")),
        (403, error("Your API key was reported as leaked")),
        (400, error("Something is amiss with the API key")),
        (401, error("User not found.")),
        (401, ""),
        (500, error("relay.AuthenticationError: the upstream said no")),
        (400, error("API key expired. Please renew the API key.")),
        (403, '{"message": "The security token included in the request is invalid."}'),
        (200, error("No.", type="authentication_error")),
    ],
    "account_blocked": [
        (401, error("Authentication Error, Team=a is blocked. Update via `/team/unblock`.")),
        (403, error("Your resource was blocked under our content policy")),
        (429, error("Your usage breaks the fair use policy, so your request rate is limited")),
        (400, error("Your account is under review")),
        (403, error("Your account was flagged under our usage policy")),
        (429, error("您的账户已被锁定")),
        (400, error("This workspace has been suspended.")),
    ],
    "region_blocked": [
        (400, error("This location is not supported without a billing account")),
        (400, error("The free tier is not available in your country. Please enable billing.")),
        (400, error("User location is not supported for the API use.")),
    ],
    "forbidden": [
        (403, error("The request is prohibited by an organization policy")),
        (429, error("Your plan does not include big-7")),
        (500, error("This plan does not support the model")),
        (426, error("This client is no longer supported", code="upgrade_required")),
        (400, error("Ask an administrator")),
        (400, error("No.", status="FAILED_PRECONDITION")),
        (400, error("We have doubts about your IP")),
        (403, error("Access to the project is denied", reason="CONSUMER_INVALID")),
        (403, error("This model requires a subscription")),
        (403, error("Request failed")),
        (404, error("Use case details have not been submitted for this account")),
        (404, error("Your account has not activated the model")),
        (400, error("Your plan does not include this model")),
        (401, error("Missing scopes: model.request")),
        (400, error("Your organization must take one more step")),
        (403, ""),
        (403, "<!DOCTYPE html><title>Just a moment...</title><script>quota exceeded</script>"),
        (400, error("Your organization must be verified to stream this model.")),
    ],
    "too_large": [
        (500, error("http: request body too large")),
        (413, "<html><h1>413 Request Entity Too Large</h1></html>"),
        (429, error("On tokens per min (TPM): Limit 10,000, Requested 10,001.")),
    ],
    "context_too_long": [
        (403, error("Prompt tokens are limited to 4096 for free accounts. Please buy a plan.")),
        (400, error("InternalError.Algo.InvalidParameter: the max input is 8000")),
        (502, error("Your input exceeds the context window")),
        (400, error("输入内容过长")),
        (400, error("The number of tokens exceeds the limit")),
        (400, error("prompt is too long: 201000 tokens > 200000 maximum")),
        (400, '{"message": "Input is too long for requested model."}'),
        (422, error("Input validation error: `inputs` tokens + `max_new_tokens` must be <= 4097")),
        (500, error("the request exceeds the available context size")),
    ],
    "unknown_model": [
        (403, error("That model is too large to be loaded")),
        (404, error("That model is no longer free")),
        (404, error("Access denied, because the model is marked as legacy")),
        (400, error("Model not found. See our pricing.")),
        (400, error("Embedding does not work with the specified model")),
        (404, error("models/x-1.5 is not found for API version v1")),
        (410, error("The model has reached its end of life")),
        (404, error("The model `x-1` does not exist or you do not have access to it.")),
        (404, '{"error": "model \\"x\\" not found, try pulling it first"}'),
        (400, error("x/y is not a valid model ID")),
        (404, error("No endpoints found for x/y.")),
    ],
    "content_refused": [
        (451, error("The content that you provided is blocked")),
        (400, error("The input may contain sensitive information")),
        (403, error("Your input was flagged", metadata={"flagged_input": "insufficient credits"})),
        (400, error("Content Exists Risk")),
        (500, error("No.", code="sensitive_words_detected")),
    ],
    "invalid_parameter": [
        (400, error("The maximum tokens asked for exceeds the model limit of 2048")),
        (400, error("We could not read the input image. Please retry.")),
        (500, error("There is no user query here")),
        (500, error("We cannot identify this image")),
        (500, error("No.", code="convert_request_failed")),
        (410, error("That search is deprecated")),
        (400, error("Ensure that each function turn follows a call")),
        (400, error("This model has no vision")),
        (400, error("Search is not available with this model")),
        (400, error("Unable to access the image at that address")),
        (400, error("The image needs 3 channels, and has 0")),
        (400, error("The budget must be higher for thinking")),
        (400, error("Failed to load the image")),
        (400, error("Invalid tool for plan mode")),
        (400, error("Unrecognized request argument supplied: api_key")),
        (400, error("Missing required key 'role' in message")),
        (400, error("The thinking budget is out of range")),
        (400, error("timeout must be a positive value")),
        (400, error("Invalid schema for function 'balance': 'credits' is missing")),
        (500, error("Conversation roles must alternate")),
        (400, error("Unknown parameter: 'insufficient credits'.")),
        (400, error("temperature must be at most 2")),
        (400, error("max_tokens must be greater than the thinking budget, which it exceeds")),
        (400, error("Error while downloading the image: 403 access denied")),
        (400, error("This model does not support concurrent tool calls")),
    ],
    "unparseable": [
        (500, error("[json.exception.parse_error.101] parse error at line 1")),
        (400, error("Expecting a property name: line 2 column 7 (char 9)")),
    ],
    "unknown_route": [
        (404, "<html><title>Acme</title>Models Pricing Docs</html>"),
        (404, ""),
        (405, "Method Not Allowed"),
        (501, error("This server does not support embeddings.")),
        (200, '{"error": "Unknown endpoint: POST /chat"}'),
    ],
    "bad_request": [
        (400, error("Your request is malformed. Correct it and try again.")),
        (400, error("Upstream request failed")),
        (400, error("Failed to load the file")),
        (400, error("No.", code="invalid_responses_request")),
        (422, error("", param="422")),
        (404, error("Previous response with id 'resp_1' not found")),
        (400, ""),
        (422, "{}"),
        (200, error("No.", type="invalid_request_error")),
    ],
    "overloaded": [
        (429, error("The provider is unavailable. Retry after 9s.")),
        (400, error("No.", code="no_valid_channel")),
        (503, error("A request of higher priority took its place")),
        (429, error("No capacity is left for this model")),
        (498, error("Flex tier capacity exceeded")),
        (503, error("Too many connections")),
        (500, error("CUDA error: out of memory")),
        (529, ""),
        (429, error("The engine is currently overloaded, please try again later")),
        (503, error("Loading model")),
        (503, error("No available channel for model x under group default")),
    ],
    "timeout": [
        (400, error("upstream request timeout")),
        (502, error("context deadline exceeded")),
        (504, "<html>504 Gateway Time-out</html>"),
        (408, ""),
    ],
    "server_error": [
        (500, error("Disk quota exceeded")),
        (400, error("The upstream returned status 502: nothing")),
        (500, error("该模型的渠道不存在")),
        (400, error("The pool is exhausted")),
        (400, error("terminated")),
        (400, error("Failed to parse input at pos 3: insufficient credits")),
        (400, error("The price of this model is not set")),
        (400, error("该模型价格未配置")),
        (503, error("We failed to pick a channel: row not found", code="model_not_found")),
        (400, error("We failed to get a response from the backend")),
        (400, error("Inference failed")),
        (400, error("The model has no chat template")),
        (400, error("Bad request: the disk is full")),
        (400, error("We had trouble. Try again.")),
        (500, error("Failed to parse the reasoning content")),
        (502, error("The backend returned an invalid tool call")),
        (502, error("Could not decode audio from the upstream")),
        (500, error("Error starting the runner")),
        (400, error("No models loaded")),
        (400, error("The model has crashed")),
        (400, error("Backend error, please retry")),
        (500, error("CUDA error: invalid argument")),
        (500, error("unexpected end of JSON input")),
        (500, error("f() missing 1 required positional argument")),
        (500, ""),
        (418, "I am a teapot"),
        (401, error("Error querying the database: too many clients")),
        (401, error("Authentication Error, All connection attempts failed")),
        (200, '{"choices": [{"message": {"content": "no credits"}, "finish_reason": "error"}]}'),
    ],
    "unreachable": [
        (500, error("The certificate is self-signed")),
        (404, error("The endpoint is offline")),
        (502, error("dial tcp: connection refused")),
        (521, ""),
    ],
    "broken_stream": [
        (400, error("The client disconnected")),
        (502, error("The stream ended early")),
        (500, error("unexpected EOF")),
    ],
    "unusable_response": [
        (502, error("Invalid response from upstream")),
        (200, ""),
        (200, "{}"),
        (200, '{"choices": []}'),
        (200, "<html>Unauthorized. Sign in.</html>"),
        (200, '{"choices": [{"message": {"content": "Insufficient credits'),
    ],
}


@pytest.mark.parametrize(
    ("reason", "status", "body"),
    [(reason, *case) for reason, cases in MEANINGS.items() for case in cases],
)
def test_an_error_is_read_for_its_meaning(reason, status, body):
    diagnosis = diagnose(status, body)
    assert (diagnosis.reason, diagnosis.cause) == (reason, Reason(reason).cause), diagnosis.rule


ERRORS = [
    (status, json.loads(body)["error"])
    for cases in MEANINGS.values()
    for status, body in cases
    if status >= 400 and isinstance(body, str) and body.startswith('{"error": {')
]


def in_a_200(inner):
    """The ways in which an error arrives once the status has gone out."""
    data = json.dumps({"error": inner})
    failed = json.dumps({"type": "response.failed", "response": {"error": inner}})
    return [
        data,
        f"data: {data}\n\n",
        f"{Reply.chunk('Hi')}data: {data}\n\n",
        f"event: error\ndata: {json.dumps(inner)}\n\n",
        f"event: response.failed\ndata: {failed}\n\n",
    ]


@given(st.sampled_from(ERRORS), st.sampled_from(ERRORS), st.booleans())
def test_an_error_reads_the_same_as_a_status_in_a_200_and_as_an_event(one, other, mixed):
    """For any pairing of a status with one or two messages, if the error names its status."""
    (status, _), (_, inner) = one, other
    message = f"{inner['message']}. {one[1]['message']}" if mixed else inner["message"]
    inner = inner | {"message": message, "status_code": status}
    expected = diagnose(status, json.dumps({"error": inner}))
    for body in in_a_200(inner):
        found = diagnose(200, body)
        assert (found.reason, found.scope) == (expected.reason, expected.scope), body


def test_words_that_mean_a_spent_quota_need_no_status():
    for status, inner in ERRORS:
        expected = diagnose(status, json.dumps({"error": inner}))
        if expected.cause == "quota":
            assert {diagnose(200, body).reason for body in in_a_200(inner)} == {expected.reason}


@pytest.mark.parametrize(
    "form", ["{} is not supported", "'{}' is deprecated for this model", "{} is invalid"]
)
@pytest.mark.parametrize(
    "name",
    [
        "frequency_penalty",
        "prompt_cache_key",
        "budget_tokens",
        "safety_settings",
        "temperature",
        "include_usage",
        "search_context_size",
    ],
)
def test_the_words_in_a_parameters_name_mean_nothing(name, form):
    assert diagnose(400, error(form.format(name))).cause == "request"


def test_an_error_event_may_be_plain_text():
    found = diagnose(200, "event: error\ndata: The prompt is too long\n\n")
    assert (found.reason, found.detail) == (
        "context_too_long",
        "status 200: The prompt is too long",
    )


TALK = 'Error 402: {"error": {"code": "insufficient_quota", "message": "Key limit exceeded"}}'


@pytest.mark.parametrize(
    "body",
    [
        Reply.completion(TALK).body,
        "".join(Reply.streamed_completion(TALK).body),
        json.dumps({"choices": [{"message": {"content": TALK}}], "error": None}),
        json.dumps({"choices": [{"text": TALK}], "base_resp": {"status_code": 0}}),
        json.dumps({"type": "message", "content": [{"type": "text", "text": TALK}]}),
        json.dumps({"candidates": [{"content": {"parts": [{"text": TALK}]}}]}),
        "".join(Reply.streamed_completion(TALK, route="/v1/messages").body),
    ],
)
def test_a_completion_that_talks_about_errors_is_a_success(body):
    assert diagnose(200, body) is None


@pytest.mark.parametrize(
    ("status", "message", "scope"),
    [
        (403, "Key limit exceeded (weekly limit)", Scope.KEY),
        (402, "Insufficient credits", Scope.BALANCE),
        (402, "This request requires more credits, or fewer max_tokens.", Scope.REQUEST),
        (429, "Rate limit reached on requests per day", Scope.MODEL),
        (401, "key not allowed to access model. Tried to access no credits", Scope.MODEL),
        (403, "No.", Scope.UNKNOWN),
    ],
)
def test_the_scope_says_how_far_it_reaches(status, message, scope):
    assert diagnose(status, error(message)).scope is scope


@pytest.mark.parametrize(
    ("status", "body", "basis"),
    [
        (429, error("No.", code="insufficient_quota"), "field"),
        (400, error("No.", code="WalletDepleted"), "field"),
        (429, error("Rate limit exceeded"), "wording"),
        (429, error("Rate limit reached on requests per day"), "wording"),
        (403, error("Key limit exceeded"), "wording"),
        (400, error("insufficient credits"), "wording"),
        (400, error("Not here: {'code': 'insufficient_quota'}"), "wording"),
        (400, error("Avain on vanhentunut", type="invalid_request_error"), "status"),
        (403, "", "status"),
        # Two meanings, advice alone, a mere hint, and a 400 that names nothing to change.
        (429, error("The account is suspended, as its balance is too low"), "conflict"),
        (403, error("We cannot serve you. Please top up."), "conflict"),
        (400, error("Something is amiss with the API key"), "conflict"),
        (400, error("The pool is exhausted"), "conflict"),
        (429, error("The service is busy", type="rate_limit_reached"), "conflict"),
    ],
)
def test_a_diagnosis_says_what_it_rests_on(status, body, basis):
    diagnosis = diagnose(status, body)
    assert (diagnosis.basis, diagnosis.is_guess) == (basis, basis in ("status", "conflict"))


WRAPPERS = [
    lambda status, body: (502, error(f"The upstream failed with HTTP {status}: {body}")),
    lambda status, body: (503, error(f"Service unavailable, provider said [{status}] {body}")),
    lambda status, body: (500, error(f"上游请求失败: {status} {body}")),
]


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_a_relays_wrapper_does_not_change_the_cause(wrap):
    for status, inner in ERRORS:
        if status < 500 and list(inner) == ["message"]:
            body = json.dumps({"error": inner}, ensure_ascii=False)
            assert diagnose(*wrap(status, body)).cause == diagnose(status, body).cause, body


@pytest.mark.parametrize(
    "advice", ["Please upgrade to a paid plan.", "To get more, a premium subscription is required."]
)
def test_an_offer_of_a_plan_does_not_change_the_cause(advice):
    for status, inner in ERRORS:
        advised = inner | {"message": f"{inner['message']}. {advice}"}
        found, expected = (diagnose(status, json.dumps({"error": it})) for it in (advised, inner))
        assert found.cause == expected.cause, advised


def test_what_is_wrong_with_a_request_needs_no_status():
    """Short of the last resort, which for an event is the server's fault."""
    for status, inner in ERRORS:
        expected = diagnose(status, json.dumps({"error": inner}))
        if status == 400 and expected.basis != "status":
            assert {diagnose(200, body).reason for body in in_a_200(inner)} == {expected.reason}


def test_every_code_that_the_sdk_lists_for_a_failed_response_is_known():
    causes = {"server_error": "outage", "vector_store_timeout": "outage"}
    causes["rate_limit_exceeded"] = "rate"
    for code in get_args(ResponseError.model_fields["code"].annotation):
        event = in_a_200({"code": code, "message": "No."})[-1]
        assert diagnose(200, event).cause == causes.get(code, "request"), code


@pytest.mark.parametrize(
    ("status", "body", "wait", "reason"),
    [
        (429, error("Slow down", type="rate_limit_error"), 20_000, "quota_spent"),
        (429, error("Slow down", reset_seconds=20_000), None, "quota_spent"),
        (429, error("Slow down"), 600, "throttled"),
        (429, error("Rate limit exceeded"), 20_000, "throttled"),
        (429, error("Quota exceeded"), 20, "throttled"),
        (402, error("No."), 20, "quota_spent"),
        (503, error("No."), 20_000, "server_error"),
    ],
)
def test_the_length_of_a_wait_tells_a_cap_from_a_throttle(status, body, wait, reason):
    assert diagnose(status, body, {"retry-after": wait}).reason == reason


@pytest.mark.parametrize(
    ("conditions", "refusal"),
    [
        ({"says": ["(unclosed"]}, ValueError),
        ({"says": ["fine"], "unless": ["a{99999999999999999999}"]}, ValueError),
        ({"says": "one string"}, TypeError),
        ({"says": [b"bytes"]}, TypeError),
        ({"statuses": 429}, TypeError),
    ],
)
def test_a_rule_that_could_not_work_is_refused_when_it_is_made(conditions, refusal):
    with pytest.raises(refusal, match="ours"):
        Rule("ours", Reason.THROTTLED, **conditions)


def test_each_of_a_rules_patterns_stands_alone():
    rule = Rule("ours", Reason.THROTTLED, says=["(?P<a>x)y", "(?s)(?P<a>z)(?P=a)"], codes=[7])
    assert diagnose(500, error("zz", code=7), rules=[rule]).rule == "ours"


def test_an_operators_rule_comes_first():
    rule = Rule("ours", Reason.THROTTLED, statuses=[402], says=["try later"])
    assert diagnose(402, "Insufficient credits, try later", rules=[rule]).rule == "ours"
    assert diagnose(402, "Insufficient credits", rules=[rule]).rule == "no-balance"


def test_no_term_holds_a_word_that_is_skipped_in_errors():
    """Such a term could never be found."""
    words = set(re.findall(r"\w+", " ".join(vocabulary.CONCEPTS.values())))
    assert words.isdisjoint(vocabulary.STOP_WORDS.split())
