"""Waits, facts and the operator's line; and the caller's side of a response."""

import json

import pytest

from tellwhy import Code, Failure, Kind, diagnose, failure_from_response

KEY = "sk-" + "a1B2c3D4" * 6
NOW = "Sat, 26 Dec 2026 10:00:00 GMT"


def error(message, **fields):
    return json.dumps({"error": {"message": message, **fields}})


@pytest.mark.parametrize(
    ("headers", "body", "seconds"),
    [
        ({"Retry-After": "7"}, "Try again in 50s", 7),
        ({"retry-after": "7", "retry-after-ms": "1500"}, "", 1.5),
        ({"retry-after": "86400"}, "", 86_400),
        ({"retry-after": "Sat, 26 Dec 2026 10:00:30 GMT", "date": NOW}, "", 30),
        ({"retry-after": "Sat, 26 Dec 2026 09:00:00 GMT", "date": NOW}, "", 0),
        ({"retry-after": "soon"}, "Please try again in 1m2.5s.", 62.5),
        ({"retry-after": "-1"}, "", None),
        ({"retry-after": "inf"}, "", None),
        ({"x-ratelimit-reset-tokens": "6m0s", "x-ratelimit-remaining-tokens": "0"}, "", 360),
        ({"x-ratelimit-reset-tokens": "6m0s", "x-ratelimit-remaining-tokens": "9"}, "", None),
        ({"x-ratelimit-reset": "1798279212000", "date": NOW}, "", 12),
        ({}, error("No.", details=[{"retryDelay": "26s"}]), 26),
        ({}, error("No.", retry_after=3), 3),
        ({}, "Please try again in 250ms", 0.25),
        ({}, "Please wait 2 minutes before retrying", 120),
        ({}, "请在 30 秒后重试", 30),
        ({}, "If you created it within the last 5 minutes, try later", None),
    ],
)
def test_the_wait_is_read_wherever_it_stands(headers, body, seconds):
    assert diagnose(429, body, headers).retry_after == seconds


@pytest.mark.parametrize(
    ("body", "facts"),
    [
        (
            error("prompt is too long: 201000 tokens > 200000 maximum"),
            {"tokens": 201_000, "limit": 200_000},
        ),
        (
            error(
                "The input token count (9001) exceeds the maximum number of tokens allowed (9000)."
            ),
            {"tokens": 9001, "limit": 9000},
        ),
        (error("It is over the context limit: 188,059 + 20000 > 200000"), {"limit": 200_000}),
        (error("Request body too large. Max size: 4000000 bytes"), {}),
        (error("Unsupported parameter: 'top_k'."), {"parameter": "top_k"}),
        (error("It is required.", param="messages[0].role"), {"parameter": "messages[0].role"}),
        (error("Unknown parameter: 'internal_route'."), {}),
        (error("Too small.", param="max_output_tokens"), {"parameter": "max_output_tokens"}),
        (error("Missing required parameter: 'input'."), {"parameter": "input"}),
        (
            error("thinking.enabled.budget_tokens: Input should be greater than 1024"),
            {"parameter": "thinking.enabled.budget_tokens"},
        ),
        (error("messages.1.content: Field required"), {"parameter": "messages.1.content"}),
        (error("adaptive thinking is not supported on this model"), {"parameter": "thinking"}),
        (error("It is required.", param="see https://evil.example"), {}),
    ],
)
def test_only_numbers_and_the_callers_own_names_are_facts(body, facts):
    request = b'{"model": "m", "top_k": 1, "messages": [{"role": ""}]}'
    assert diagnose(400, body, request=request).facts == facts


def test_the_detail_is_one_scrubbed_line():
    detail = diagnose(
        401, error(f"Bad key\n{KEY} of ann@example.com \x1b[2J" + "word " * 900)
    ).detail
    assert detail.startswith("status 401: Bad key [redacted] of ")
    assert len(detail) <= 500
    assert not any(part in detail for part in ("ann@", "\x1b", "\n"))


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ('{"error": {"message": "Half \\ud83c an emoji", "score": NaN}}', "Half \ufffd an emoji"),
        ('\ufeff{"error": {"message": "Two\nlines"}}', "Two lines"),
        ("{'error': {'message': 'A Python dict'}}", "A Python dict"),
        ('{"error": {"hint": "The only words"}}', "The only words"),
        ('{"error": {"reason": "A sentence in place of a code"}}', "A sentence in place of a code"),
        ('{"error": {"code": "models/gone"}}', "[models/gone]"),
        (error("word " * 200, code="E7"), "… [E7]"),
    ],
)
def test_the_detail_keeps_what_the_provider_did_say(body, said):
    assert diagnose(500, body).detail.endswith(said)


@pytest.mark.parametrize(
    ("message", "quote"),
    [
        ("top_k is not allowed. See https://p.example/docs for more.", "top_k is not allowed."),
        ("top_k is not allowed, see p.example/docs", "top_k is not allowed, see"),
        ("top_k is not allowed. Write to ann@example.com.", "top_k is not allowed."),
        (f"top_k is wrong for {KEY}", "top_k is wrong for [redacted]"),
        ("top_k is wrong in org-Ab12Cd34", "top_k is wrong in [redacted]"),
        ("top_k is wrong in project `acme`", "top_k is wrong in project [redacted]"),
        ("top_k is wrong. Request ID: 0217abc", "top_k is wrong."),
        ("messages.0.content.1.text: Field required", "messages.0.content.1.text: Field required"),
        ("https://p.example/docs", None),
        ("", None),
        ("Insufficient credits", None),
    ],
)
def test_the_quote_is_fit_for_a_customer(message, quote):
    assert diagnose(400, error(message)).quote == quote


def test_the_quote_is_bounded():
    assert 300 < len(diagnose(400, error("top_k is wrong " * 500)).quote) <= 400


@pytest.mark.parametrize("folded", [False, True])
@pytest.mark.parametrize("wrap", ["{}", "data: {}\n\n"])
def test_an_envelope_is_carried_word_for_word(folded, wrap):
    sent = Failure(Code.KEY_INVALID, "Rate limit.", "Do it.", "https://a.example", request_id="r-1")
    body = wrap.format(json.dumps(sent.envelope(fold_message=folded)))
    read = failure_from_response(200, body, {"x-request-id": "another"})
    assert (read.code, read.kind, read.envelope()) == (
        sent.code,
        Kind.AUTH_INVALID,
        sent.envelope(),
    )


def test_a_providers_error_keeps_its_message_and_has_no_code():
    read = failure_from_response(403, error(f"Key limit exceeded for {KEY}"), {"request-id": "r-2"})
    assert (read.code, read.kind, read.request_id) == (None, Kind.QUOTA_EXHAUSTED, "r-2")
    assert (
        read.message == "Upstream quota exhausted (status 403): Key limit exceeded for [redacted]"
    )
    assert failure_from_response(500, "x" * 999).message.endswith(f"): {'x' * 300}")


@pytest.mark.parametrize(
    "message",
    [
        "'top_k' is not supported by deployment acme-prod-7 in eastus2.",
        "'top_k' is not supported by the deployment 'acmeprod' (Sweden Central).",
        "The acme-prod deployment in us-east-1 does not support 'top_k'.",
        "'top_k' is not supported for model group=acme_prod in region europe-west4.",
        "'top_k' does not work with the specified model, acme-prod-eastus2-embed.",
        "'top_k' is invalid at /openai/deployments/acme-prod/chat/completions",
        "The deployment acmeprod does not support 'top_k'.",
        "'top_k' is not supported by ft:small:acme:legal:9xYz12.",
        "'top_k' is not supported by gpt-4o. Deployment name: acme-prod-7.",
        "Model `acme-prod-7` does not support 'top_k'.",
    ],
)
def test_a_quote_names_no_deployment_or_region_that_the_caller_did_not(message):
    body = json.dumps({"error": {"message": message}})
    quote = diagnose(400, body, request=b'{"model": "small-1", "top_k": 1}').quote
    assert "'top_k'" in quote
    assert not any(word in quote.lower() for word in ("acme", "east", "west", "sweden"))


def test_a_quote_keeps_the_model_that_the_caller_named():
    body = json.dumps({"error": {"message": "Model `small-1` does not support 'top_k'."}})
    assert "small-1" in diagnose(400, body, request=b'{"model": "small-1", "top_k": 1}').quote


@pytest.mark.parametrize(
    "prompt", ["hunter2", "my_secret_plan_for_monday", "sell it all", "秘密の計画です"]
)
def test_a_code_that_repeats_the_prompt_is_not_kept(prompt):
    request = json.dumps({"messages": [{"role": "user", "content": prompt}]}).encode()
    body = json.dumps({"error": {"message": "No.", "code": prompt, "type": "invalid_prompt"}})
    detail = diagnose(400, body, request=request).detail
    assert prompt not in detail
    assert "invalid_prompt" in detail
