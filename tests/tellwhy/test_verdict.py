"""Evidence in, Verdict out."""

import json

import pytest

from tellwhy import Failure, diagnose
from tellwhy._diagnosis.exceptions import diagnose_text
from tellwhy._verdict.judge import Evidence, judge
from tellwhy._verdict.wording import Plan, failure_from_evidence, verdict_of

UNAVAILABLE = "upstream_unavailable"
UNNAMED = "Budget has been exceeded! Current cost: 2, Max budget: 1"
GROUP = "Budget has been exceeded! Model access group=a Current cost: 2, Max budget: 1"
TEAM = "Budget has been exceeded! Team=a Current cost: 2, Max budget: 1"
BLOCKED = "Authentication Error, Team=a is blocked. Update via `/team/unblock` if you're an admin."
RELAYED = "litellm.APIError: OpenAIException - Key limit exceeded"
OWN, FORWARDED = {"key": "own"}, {"key": "forwarded", "router": True}
OURS = UNAVAILABLE, "operator", True
THEIRS = UNAVAILABLE, "upstream", False
ALLOWANCE = "allowance_exhausted", "customer", True
REQUEST = "bad_request", "customer", False


def said(status, message, origin="provider", **known):
    diagnosis = diagnose(status, json.dumps({"error": {"message": message}}))
    return Evidence(origin, diagnosis, status, **known)


@pytest.mark.parametrize(
    ("evidence", "reason", "outcome"),
    [
        (said(403, "Key limit exceeded"), "key_cap", OURS),
        (said(403, "Key limit exceeded", **OWN), "key_cap", ALLOWANCE),
        (said(402, "Insufficient credits", **OWN, shared_balance=True), "no_balance", OURS),
        (said(403, RELAYED, **FORWARDED), "key_cap", OURS),
        (said(401, "Invalid API key", **OWN), "bad_key", OURS),
        (said(401, "Bad API key", has_alternative=True), "bad_key", (*OURS[:2], False)),
        (said(401, "Invalid API key", **FORWARDED), "bad_key", ("key_invalid", "customer", True)),
        (said(429, "Slow down"), "throttled", ("rate_limited", "upstream", False)),
        # A server's own trouble is nobody's allowance.
        (said(500, "Disk quota exceeded", **OWN), "server_error", THEIRS),
        (said(500, "Compute quota exceeded", **OWN), "server_error", THEIRS),
        (said(500, "Upstream status 402: Insufficient credits", **OWN), "no_balance", ALLOWANCE),
        # Whose budget it is, in LiteLLM's words.
        (said(422, TEAM, **FORWARDED, met_by_others=True), "key_cap", ALLOWANCE),
        (said(422, GROUP, **FORWARDED, others_served=True), "shared_budget", OURS),
        (said(422, UNNAMED, **FORWARDED), "shared_budget", OURS),
        (said(429, UNNAMED, **FORWARDED, others_served=True), "key_cap", ALLOWANCE),
        (said(400, UNNAMED, **FORWARDED), "key_cap", ALLOWANCE),
        (said(400, UNNAMED, **FORWARDED, met_by_others=True), "shared_budget", OURS),
        # What is known of the route.
        (said(404, ""), "wrong_path", OURS),
        (said(404, "", route_works=True), "bad_request", REQUEST),
        (said(404, "", names_stored=True), "unknown_response", REQUEST),
        (said(400, "Ei käy", met_by_others=True), "refuses_everyone", OURS),
        (said(400, "Invalid image", met_by_others=True), "invalid_parameter", REQUEST),
        (said(404, "The model is retired", met_by_others=True), "unknown_model", REQUEST),
        (
            Evidence("provider", diagnose_text("getaddrinfo ENOTFOUND a")),
            "unreachable",
            (*OURS[:2], False),
        ),
        (Evidence("provider", diagnose_text("", "httpx.ReadTimeout")), "timeout", THEIRS),
        (
            Evidence("provider", diagnose_text("top_p must be under 1", "openai.APIError")),
            "invalid_parameter",
            REQUEST,
        ),
        # Another gateway's own admission, and a service's own failures.
        (
            said(401, "Invalid API key", "admission"),
            "unknown_key",
            ("key_invalid", "customer", True),
        ),
        (said(422, TEAM, "admission"), "key_cap", ALLOWANCE),
        (said(403, "Permission denied", "service"), "crash", (*OURS[:2], False)),
        (Evidence("service", code="allowance_exhausted"), None, ALLOWANCE),
        (Evidence("service", code=UNAVAILABLE), None, THEIRS),
        (said(402, "Insufficient credits", "service", code=UNAVAILABLE), "no_balance", OURS),
        (said(429, "Slow down", "service", code="bad_request"), None, REQUEST),
    ],
)
def test_the_verdict(evidence, reason, outcome):
    verdict = judge(evidence)
    assert (verdict.reason, (verdict.code, verdict.fault, verdict.lasting)) == (reason, outcome)


def test_a_blocked_team_is_not_told_to_copy_a_fresh_key():
    failure = failure_from_evidence(said(401, BLOCKED, **FORWARDED))
    assert (failure.code, failure.should_retry) == ("key_invalid", False)
    assert "is blocked" in failure.message
    assert "Contact support" in failure.action


def test_the_envelope_has_a_reason_only_where_it_is_the_customers_own():
    theirs = failure_from_evidence(said(403, "Key limit exceeded", **OWN), Plan(limit_usd=30))
    ours = failure_from_evidence(said(403, "Key limit exceeded"))
    assert "$30" in theirs.message
    assert theirs.envelope()["error"]["reason"] == "key_cap"
    assert "reason" not in ours.envelope()["error"]


def test_only_an_outage_is_worded_as_a_known_incident():
    outage, refusal = (
        failure_from_evidence(said(status, ""), since="12:03 UTC") for status in (503, 401)
    )
    assert "since 12:03 UTC" in outage.message
    assert "12:03" not in refusal.message


def test_a_failure_that_a_service_raises_has_a_verdict_too():
    assert verdict_of(Failure(None, "No.", cause="quota"))[:5] == (
        UNAVAILABLE,
        "quota",
        None,
        *OURS[1:],
    )
    assert verdict_of(Failure("subscription_inactive")).lasting
