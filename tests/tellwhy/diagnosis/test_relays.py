"""Errors behind another gateway. LiteLLM's shapes are those of version 1.108."""

import json

import pytest

from tellwhy import Reason, Scope, diagnose


def error(message, **fields):
    return json.dumps({"error": {"message": message, **fields}})


def via_litellm(kind, message, **fields):
    tail = "\n\nLiteLLM: model group 'm' failed with the error above. No fallback was attempted."
    return error(f"litellm.{kind}: {kind}: OpenAIException - {message}{tail}", **fields)


BUDGET = "Budget has been exceeded! Key=a Current cost: 2, Max budget: 1"
NEW_API = {"X-Oneapi-Request-Id": "1"}


@pytest.mark.parametrize(
    ("status", "body", "reason", "scope"),
    [
        (429, error(BUDGET, type="budget_exceeded", code="429"), "key_cap", "key"),
        (400, error(BUDGET, type="auth_error"), "key_cap", "key"),
        (
            429,
            error("ExceededBudget: Key over 1d budget.", type="budget_exceeded"),
            "key_cap",
            "key",
        ),
        (401, error("Invalid proxy server token.", type="token_not_found_in_db"), "bad_key", "key"),
        (400, error("Authentication Error - Expired Key.", type="expired_key"), "bad_key", "key"),
        (401, error("Authentication Error, Key is blocked.", type="auth_error"), "bad_key", "key"),
        (401, error("LiteLLM Virtual Key expected. Received=a***b"), "bad_key", "key"),
        (401, error("No.", type="team_model_access_denied"), "forbidden", "model"),
        (
            403,
            error("The model 'x' is not available for this API key, or the model name is invalid."),
            "forbidden",
            "model",
        ),
        *(
            (
                429,
                error(f"litellm.RateLimitError: Rate limit exceeded for {whom} Current limit: 1"),
                "throttled",
                "model",
            )
            for whom in ("api_key: ab.", "REDACTED", "model_per_REDACTED", "[redacted]")
        ),
        (403, error("token quota is not enough", type="new_api_error"), "key_cap", "key"),
        (
            402,
            error("Insufficient credits", metadata={"provider_name": None}),
            "no_balance",
            "balance",
        ),
    ],
)
def test_a_gateways_own_decision_is_not_relayed(status, body, reason, scope):
    diagnosis = diagnose(status, body, NEW_API if "new_api" in body else {})
    assert (diagnosis.reason, diagnosis.scope, diagnosis.relayed) == (reason, scope, False)


@pytest.mark.parametrize(
    ("status", "body", "headers", "reason"),
    [
        (403, via_litellm("APIError", "Key limit exceeded (total limit)."), {}, "key_cap"),
        (429, via_litellm("RateLimitError", BUDGET, type="throttling_error"), {}, "key_cap"),
        (401, via_litellm("AuthenticationError", "No."), {}, "bad_key"),
        (429, error("No deployments available - crossed budget: 2 >= 1"), {}, "shared_budget"),
        (400, error("Your credit balance is too low"), {"x-litellm-model-id": "1"}, "no_balance"),
        (429, error("No.", type="insufficient_quota"), NEW_API, "no_balance"),
        (401, error("bad response status code 401", type="upstream_error"), {}, "bad_key"),
        (
            429,
            error("Provider returned error", metadata={"raw": "余额不足", "provider_name": "Z"}),
            {},
            "no_balance",
        ),
    ],
)
def test_what_happened_behind_a_gateway_is_relayed(status, body, headers, reason):
    diagnosis = diagnose(status, body, headers)
    assert (diagnosis.reason, diagnosis.relayed) == (reason, True)


ADVICE = "'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead."


@pytest.mark.parametrize(
    "body",
    [
        error(ADVICE),
        via_litellm("BadRequestError", ADVICE),
        via_litellm("BadRequestError", f"Error code: 400 - { ({'error': {'message': ADVICE}}) }"),
        error(
            f"litellm.BadRequestError: AnthropicException - {error(ADVICE, type='a')}. Received "
            "Model Group=m\nAvailable Model Group Fallbacks=None"
        ),
        error("Provider returned error", metadata={"raw": error(ADVICE), "provider_name": "Azure"}),
        error(f"{ADVICE} (request id: 20260101) (request id: 20260102)"),
    ],
)
def test_the_quote_has_none_of_a_relays_wrapping(body):
    diagnosis = diagnose(400, body)
    assert (diagnosis.quote, diagnosis.facts) == (ADVICE, {"parameter": "max_tokens"})
    assert (diagnosis.reason, diagnosis.scope) == (Reason.INVALID_PARAMETER, Scope.REQUEST)
