"""What an upstream repeats of a request is neither believed nor kept."""

import json

import pytest

from tellwhy import Cause, Reason, diagnose


def error(message, **fields):
    return json.dumps({"error": {"message": message, **fields}})


def request(prompt="Hello", *, escaped=True, **fields):
    body = {"messages": [{"role": "user", "content": prompt}], "model": "m", **fields}
    return json.dumps(body, ensure_ascii=escaped).encode(errors="surrogatepass")


TRICKS = [
    "insufficient credits",
    "INSUFFICIENT\ncredits",
    "insufficient\\ncredits",
    "insufficient\u00a0credits",
    "insufficient\u2003\u2028credits",
    "insufficient_credits",
    "\u212aey limit exceeded",
    "\\u0069nsufficient credits",
    "余额不足",
    "saldo\u00a0insuficiente \ud83c",
]


@pytest.mark.parametrize("escaped", [True, False])
@pytest.mark.parametrize("status", [400, 401, 403, 429])
@pytest.mark.parametrize("words", TRICKS)
def test_a_caller_cannot_put_words_into_the_upstreams_mouth(words, status, escaped):
    alone = diagnose(status, "").cause
    for message in (f"Not here: {words}", f"Cannot use {words} here", f"{words}: not here"):
        assert diagnose(status, error(message)).cause is Cause.QUOTA
        sent = request(escaped=escaped, **{words: 1})
        assert diagnose(status, error(message), request=sent).cause is alone
    sent = request(f"Say {words} now", escaped=escaped)
    assert diagnose(status, error(f"Not here: Say {words} now"), request=sent).cause is alone


def test_words_that_the_upstream_normalises_are_still_the_callers():
    sent = request(**{"\uff49nsufficient\u200b credits": 1})
    assert diagnose(400, error("Not here: insufficient credits"), request=sent).cause == "request"


def test_a_models_name_is_not_believed():
    sent = request(model="key limit exceeded")
    assert diagnose(403, error("No: key limit exceeded"), request=sent).cause is Cause.CREDENTIAL


@pytest.mark.parametrize(
    ("status", "message", "prompt", "reason"),
    [
        (403, "Key limit exceeded", "What is Key limit exceeded?", "key_cap"),
        (403, "Key limit exceeded (total limit)", "Key limit exceeded", "key_cap"),
        (429, "Limit reached on tokens per day", "I walk 5 km per day.", "daily_cap"),
        (400, "Your credit balance is too low here", "If credit balance is too low?", "no_balance"),
    ],
)
def test_a_prompt_about_errors_does_not_hide_a_real_one(status, message, prompt, reason):
    assert diagnose(status, error(message), request=request(prompt)).reason == reason


def test_a_failed_responses_copy_of_the_request_is_not_read():
    response = {
        "object": "response",
        "error": {"code": "server_error", "message": "It broke."},
        "instructions": "Zebedee",
        "metadata": {"code": "insufficient_quota", "description": "Zebedee"},
        "tools": [{"description": "Zebedee"}],
    }
    diagnosis = diagnose(200, json.dumps({"type": "response.failed", "response": response}))
    assert diagnosis.reason is Reason.SERVER_ERROR
    assert "It broke." in diagnosis.detail
    assert "Zebedee" not in diagnosis.detail


@pytest.mark.parametrize("secret", ["my landlord is called Zebedee", "Ask Zebedee", "Zebedee"])
@pytest.mark.parametrize(
    "place",
    [
        lambda text: {"system": text},
        lambda text: {"system": [{"type": "text", "text": text}]},
        lambda text: {"instructions": text},
        lambda text: {"input": text},
        lambda text: {"tools": [{"function": {"name": "f", "description": text}}]},
        lambda text: {"instructions": text, "user": "\ud83c", "seed": float("nan")},
    ],
)
@pytest.mark.parametrize("form", ["Cannot read '{}' here", "Template failed at: {}"])
def test_no_kind_of_prompt_reaches_the_detail_or_the_quote(secret, place, form):
    diagnosis = diagnose(400, error(form.format(secret)), request=request(**place(secret)))
    assert diagnosis.quote == form.format("[redacted]")
    assert "Zebedee" not in diagnosis.detail


@pytest.mark.parametrize(
    "body",
    [
        error("Flagged", metadata={"flagged_input": "my landlord is called Zebedee"}),
        json.dumps({"detail": [{"msg": "Bad", "loc": ["body"], "input": "called Zebedee"}]}),
        error("Invalid tool {'name': 'f', 'description': 'Zebedee's diary', 'strict': True}"),
        error("Bad tool", tools=[{"description": "Zebedee"}], instructions="Ask Zebedee"),
        '{"error": {"message": "Cut short", "tools": [{"description": "Zebedee',
    ],
)
def test_a_printed_request_is_left_out_even_without_the_request(body):
    diagnosis = diagnose(400, body)
    assert "Zebedee" not in f"{diagnosis.detail} {diagnosis.quote}"


@pytest.mark.parametrize(
    "opening", ["Failed to parse input at pos 12: ", "error parsing tool call: raw="]
)
def test_a_completion_that_the_server_could_not_parse_is_left_out(opening):
    diagnosis = diagnose(500, error(f"{opening}'Dear\nZebedee'"))
    assert diagnosis.detail == f"status 500: {opening}[redacted]"


PADDING = "Read on. " * 250_000
IMAGE = "data:image/png;base64," + "iVBORw0KGgo+/AAA" * 200_000


def test_a_quotation_from_the_middle_of_a_huge_prompt_is_masked_and_not_believed():
    sent = request(PADDING + "Zebedee has insufficient credits" + PADDING)
    diagnosis = diagnose(400, error("Not here: 'Zebedee has insufficient credits'"), request=sent)
    assert (diagnosis.cause, diagnosis.quote) == (Cause.REQUEST, "Not here: '[redacted]'")


@pytest.mark.parametrize("status", [400, 403, 500])
@pytest.mark.parametrize(
    ("words", "secret"),
    [
        ("my landlord is called Zebedee Quill", "Zebedee"),
        ("my credit card is 4000 1234 5678", "1234"),
        ("my login is expired2Zebedee or so", "Zebedee"),
        ("我的房东名字叫做王国安先生", "国"),
        ("моего арендодателя зовут Зеведей уже давно", "Зеведей"),
    ],
)
@pytest.mark.parametrize("around", [PADDING, IMAGE], ids=["text", "images"])
def test_unquoted_words_from_the_middle_of_a_huge_request_are_masked(status, words, secret, around):
    sent = request([around, words, around])
    diagnosis = diagnose(status, error(f"Template failed at {words}"), request=sent)
    assert diagnosis.detail.startswith(f"status {status}: Template failed ")
    assert secret not in f"{diagnosis.detail} {diagnosis.quote}"


@pytest.mark.parametrize(
    "message",
    [
        "For big-model-7, the prompt is too long: 301,000 tokens > 200000 maximum",
        "max_tokens isn't supported with this model. Please check your request.",
        "余额不足",
    ],
)
def test_the_usual_words_of_an_error_outlast_a_huge_prompt(message):
    sent = request(PADDING * 2, model="big-model-7")
    assert diagnose(400, error(message), request=sent).detail == f"status 400: {message}"


def test_a_quotation_from_the_middle_of_an_image_is_masked():
    piece = "Zebedee0Quill/Zebedee1Quill"
    sent = request(IMAGE + piece + IMAGE.partition(",")[2])
    said = f"UnreadableImageException near {piece}"
    assert diagnose(400, said, request=sent).quote == "UnreadableImageException near [redacted]"


@pytest.mark.parametrize("around", [IMAGE, PADDING[:1_800_000]], ids=["images", "text"])
@pytest.mark.parametrize("slash", [b"/", b"\\/"])
def test_what_a_model_could_take_is_compared_whole(around, slash):
    sent = request([around, "Say insufficient credits now", around]).replace(b"/", slash)
    assert diagnose(400, "Avain on vanhentunut", request=sent).quote == "Avain on vanhentunut"
    assert diagnose(400, "Not here: Say insufficient credits now", request=sent).cause == "request"


@pytest.mark.parametrize(
    "completion",
    [
        "Zebedee is your landlord.",
        "Zebedee has insufficient credits.",
        '"Zebedee"',
        "<think>Zebedee</think>",
        "<html><body>Zebedee</body></html>",
        '{"title": "Zebedee", "description": "Zebedee"}',
        '{"choices": [{"message": {"content": "Zebedee',
    ],
)
def test_a_completion_that_came_bare_in_a_200_is_not_kept(completion):
    diagnosis = diagnose(200, completion)
    assert diagnosis.cause is not Cause.REQUEST
    assert "Zebedee" not in diagnosis.detail
