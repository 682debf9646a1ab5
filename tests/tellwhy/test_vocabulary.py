"""The six codes, the sentence, the envelope and the catalogue."""

import json

import pytest

import tellwhy
from tellwhy import Catalogue, Code, Failure
from tellwhy._errors.catalogue import ENTRIES

LINKS = {"dashboard_url": "https://acme.example/dashboard", "support_url": "mailto:a@acme.example"}


def test_the_six_codes():
    assert {code: (code.status, code.kind, code.kind.retryable) for code in Code} == {
        "allowance_exhausted": (402, "quota_exhausted", False),
        "key_invalid": (401, "auth_invalid", False),
        "subscription_inactive": (402, "auth_invalid", False),
        "rate_limited": (429, "rate_limit", True),
        "upstream_unavailable": (503, "transient", True),
        "bad_request": (400, "unrecoverable", False),
    }
    with pytest.raises(ValueError, match="Use one of: allowance_exhausted"):
        Failure("bad_gateway")


@pytest.mark.parametrize(
    ("parts", "request_id", "sentence"),
    [
        (("M.", "A.", "https://u"), "id", "M. — A. https://u (req id)"),
        (("M.", "A."), None, "M. — A."),
        (("M.", None, "https://u"), None, "M. https://u"),
        (("M.",), "id", "M. (req id)"),
    ],
)
def test_the_sentence_leaves_out_missing_parts(parts, request_id, sentence):
    assert str(Failure("bad_request", *parts, request_id=request_id)) == sentence


@pytest.mark.parametrize("code", Code)
def test_an_envelope_is_read_back_word_for_word(code):
    response = tellwhy.error_response(code)

    error = json.loads(response.body)["error"]
    assert list(error) == ["code", "message", "action", "request_id"]
    assert (response.status_code, response.headers["x-request-id"]) == (
        code.status,
        error["request_id"],
    )
    assert response.headers.get("retry-after") == ("60" if code == "rate_limited" else None)
    read = tellwhy.failure_from_response(response.status_code, response.body, response.headers)
    assert read.envelope() == {"error": error}


def test_a_providers_own_words_are_not_passed_on():
    theirs = tellwhy.failure_from_response(403, '{"error": {"message": "Key limit exceeded"}}')

    response = tellwhy.error_response(theirs)

    assert (response.status_code, response.headers["x-should-retry"]) == (503, "false")
    assert b"limit" not in response.body


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize("known", [True, False])
def test_every_entry_reads_cleanly_and_survives_the_scrubber(entry, known):
    facts = {fact: "12" for fact in ENTRIES[entry].facts if known or fact == "wait"}
    words = Catalogue(name="Acme" if known else None, **LINKS).word(entry, facts)

    sentence = str(Failure(words.code, words.message, words.action, words.url))

    assert words.action
    assert not any(debris in sentence for debris in ("{", "[", "  ", " .", "None"))
    assert tellwhy.scrub(sentence) == sentence


def test_an_override_changes_only_its_part():
    override = {"allowance_exhausted": {"message": "Spent[: {amount}]. See mailto:a@acme.example."}}

    words = Catalogue(**LINKS, overrides=override).word("allowance_exhausted", {"amount": "$3"})

    assert words.message == "Spent: $3. See mailto:a@acme.example."
    assert "next billing cycle" in words.action


@pytest.mark.parametrize(
    ("override", "told"),
    [
        ({"url": "https://acme.example/dashboard/else"}, "not one of the product's links"),
        ({"action": "Go to HTTPS://else.example."}, "not one of the product's links"),
        ({"message": "Go to else.example/pay"}, "not one of the product's links"),
        ({"message": "{amount} is gone"}, "is not known"),
        ({"message": " "}, "it is empty"),
        ({"title": "x"}, "no such part"),
    ],
)
def test_a_bad_override_is_refused(override, told):
    with pytest.raises(ValueError, match=told):
        Catalogue(**LINKS, overrides={"key_invalid": override})
