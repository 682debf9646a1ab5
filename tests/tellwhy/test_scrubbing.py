import base64
import html
import json
import string
import subprocess
import sys
from contextlib import contextmanager
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tellwhy import Failure, register_pattern, register_secret, scrub
from tellwhy._errors.catalogue import ENTRIES
from tellwhy._scrubbing import scrub_attributes, scrub_emails, scrubbed_excerpt
from tellwhy._scrubbing.shapes import _MAY_HAVE_SHAPE, SHAPES, lower_case, screen
from tellwhy._work.work import Work, current_work

RANDOM = "a1B2c3D4e5F6g7H8i9J0k1L2m3N4o5P6q7R8"


@pytest.mark.parametrize(
    "shape",
    [
        *(
            "sk-{}",
            "sk-ant-api03-{}",
            "sk-or-v1-{}",
            "gsk_{}",
            "xai-{}",
            "hf_{}",
            "AIza{}",
            "tw_{}",
        ),
        *("vck_{}", "tvly-dev-{}", "AQ.Ab8{}", "pcsk_7aBc_{}", "pa-{}", "LLM|1234567890|{}"),
        *(
            "newco_live_{0}{0}",
            "0123456789abcdef0123456789abcdef.{}",
            "--api-key {}",
            "-token '{}'",
        ),
        *("ghp_{}", "xoxb-{}", "whsec_{}", "Bearer {}", "Basic {}", "eyJhbGciOiJI.{}.c2ln"),
        *("password={}", '{{"api_key": "{}"}}', "{{'x-api-key': '{}'}}", "('authorization', '{}')"),
        *("https://ann:{}@db.example/x", "https://a.example/?key={}&page=2"),
        "https://hooks.slack.com/services/T01/B01/{}",
        "-----BEGIN RSA PRIVATE KEY-----\n{}\n-----END RSA PRIVATE KEY-----",
        '{{\\"client_secret\\": \\"{}\\"}}',
        "{{'loc': ['body'], 'input': 'a prompt with {}'}}",
    ],
)
def test_a_credential_is_removed_by_its_shape_and_leaves_a_mark(shape):
    scrubbed = scrub(f"before {shape.format(RANDOM)} after")
    assert RANDOM[:8] not in scrubbed
    assert ("[redacted]" in scrubbed, scrubbed[:7], scrubbed[-6:]) == (True, "before ", " after")


@pytest.mark.parametrize(
    "text",
    [
        "--max-tokens 200000 --api-key-env OPENAI_KEY --cache-key build-2024 --eos-token END",
        f"resp_{RANDOM * 2} chatcmpl-{RANDOM * 2} user_{RANDOM[:32]} spa-Treatment-Booking-2026-A",
        "max_tokens: 200000, prompt_tokens=9000, token: 12",
        "model meta-llama/Llama-3.3-70B-Instruct-Turbo on task-runner-12345678",
        "(req 3e9f1f38-e113-4a6e-a9a8-02b717cbcc16) req_011CSHoEeqs5C35K2UUqR7Fy",
        "Invalid API key: see https://provider.example/account/api-keys?page=2",
        "Send it as Authorization: Bearer YOUR_KEY",
        '{"cause": "credential", "tellwhy.error.code": "key_invalid"}',
        *(Failure.from_catalogue(entry).sentence for entry in ENTRIES),
    ],
)
def test_what_a_diagnosis_needs_is_kept(text):
    assert scrub(text) == text


def test_a_registered_secret_is_removed_in_any_spelling():
    secret = 'horse/battery+"staple"/é-0042-plinth'
    assert scrub(secret) == secret
    register_secret(secret)
    encoded = [base64.b64encode(f"{lead}{secret}".encode()).decode() for lead in ("", "a", "ab")]
    for spelling in (
        secret,
        quote(secret, safe=""),
        json.dumps(secret),
        f"{secret[:16]}...",
        *encoded,
    ):
        assert spelling not in scrub(f"said {spelling} then")
        assert "battery" not in scrub(spelling)


def test_a_users_pattern_is_added():
    register_pattern(r"ticket-(?P<secret>\d{9})")
    assert scrub("see ticket-123456789.") == "see ticket-[redacted]."
    with pytest.raises(ValueError, match="empty"):
        register_pattern("x*")


@given(st.text(), st.text())
def test_no_surroundings_hide_a_key(before, after):
    assert RANDOM not in scrub(f"{before} sk-{RANDOM} {after}")


@contextmanager
def presenting(*keys):
    token = current_work.set(Work("id", secrets=keys))
    try:
        yield
    finally:
        current_work.reset(token)


SPELLINGS = {
    "plain": str,
    "url": quote,
    "form": quote_plus,
    "json": json.dumps,
    "repr": repr,
    "html": html.escape,
    "json in json": lambda key: json.dumps(json.dumps(key)),
    "base64": lambda key: base64.b64encode(f"user:{key}".encode()).decode(),
}


@settings(max_examples=500)
@given(st.sampled_from(list(SPELLINGS)), st.text(string.punctuation + "ab1é", max_size=12))
def test_a_presented_key_of_any_shape_is_removed_even_from_a_text_known_as_clean(spelling, middle):
    key = f"left{middle}Center{middle}right"
    said = SPELLINGS[spelling](key)
    scrub(said)
    # As the middleware reads a header.
    with presenting(key.encode().decode("latin-1")):
        scrubbed = [scrub(said), *scrub_attributes({"a": said}).values()]
        scrubbed += scrub_attributes({"a": (said,)})["a"]
    for one in scrubbed:
        assert "[redacted]" in one and "Center" not in one


def test_a_presented_key_cannot_erase_our_attributes():
    attributes = {"tellwhy.account_id": "acme", "correct-horse-battery": 1}
    with presenting(*attributes):
        assert scrub_attributes(attributes) == {"tellwhy.account_id": "acme", "[redacted]": 1}


@pytest.mark.parametrize(
    "unit", ["sk-", "eyJ", "://a:", "Bearer ", "%41", "%252541", "\\", "a@", "a%40", "***", "Aa"]
)
def test_a_megabyte_of_near_misses_is_survived(unit):
    """Anything quadratic would outlast the test's timeout."""
    text = "Invalid port: '" + unit * (1_000_000 // len(unit)) + f"*\n' sk-{RANDOM}"
    assert RANDOM not in scrub_emails(scrub(text))


@pytest.mark.parametrize(
    "key", ["X" * 12 + "a" * 16_000, "a" * 20 + "X" * 99], ids=["end", "start"]
)
def test_a_key_that_repeats_itself_is_no_way_to_stall(key):
    with presenting(key):
        assert "X" not in scrub("a" * 500_000 + key[:60])


def test_an_excerpt_shows_no_part_of_a_secret_that_its_cut_has_spoilt():
    for length in range(440, 500):
        text = f"sk-{'A' * length} https://ann:{RANDOM}@db.example " + "%41" * 80_000
        assert RANDOM[:4] not in scrubbed_excerpt(text)
    assert scrubbed_excerpt("a\nb " * 60_000, 9) == "a b a b…"


def test_an_address_in_a_url_is_removed():
    assert scrub_emails("?to=ann%40example.com&cc=bo@example.org") == "?to=[redacted]&cc=[redacted]"


@given(st.sampled_from(SHAPES), st.data())
def test_the_quick_screen_lets_every_hint_through(shape, data):
    hint = data.draw(st.sampled_from(shape.hints))
    text = data.draw(st.text()) + hint.upper() + data.draw(st.text())
    assert screen(other for one in SHAPES for other in one.hints).search(lower_case(text))
    assert _MAY_HAVE_SHAPE.search(f" {hint}")
    assert len(lower_case(text)) == len(text)


HOST = f"""
import logging, sys
from loguru import logger
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
import tellwhy

theirs = TracerProvider()
theirs.add_span_processor(SimpleSpanProcessor(InMemorySpanExporter()))
trace.set_tracer_provider(theirs)
logger.add(sys.stdout, serialize=True)
logging.basicConfig(stream=sys.stdout)
tellwhy.configure("host", span_exporters=[ConsoleSpanExporter()])

key = "sk-" + "{RANDOM}"[::-1]
link = trace.Link(trace.SpanContext(1, 1, False), {{"linked": key}})
try:
    with trace.get_tracer("t").start_as_current_span(key, attributes={{"a": key}}, links=[link]):
        raise RuntimeError(key) from ValueError(key)
except RuntimeError:
    logger.exception(key + " {{}}", key, extra_field=key)
    logging.exception("standard %s", key)
"""


def test_every_exit_of_a_host_app_is_scrubbed_and_the_rest_is_named(cli):
    ran = subprocess.run([sys.executable, "-c", HOST], env=cli.env, capture_output=True, text=True)
    said = ran.stdout + ran.stderr
    assert ran.returncode == 0, said
    for part in (
        "extra_field",
        "standard [redacted]",
        '"linked": "[redacted]"',
        "spans that are not scrubbed",
    ):
        assert part in said
    assert RANDOM[::-1][:10] not in said


@pytest.mark.parametrize(
    "command",
    [
        "vllm serve --api-key plainword --port 1",
        "Command '['tool', '--api-key', 'plainword']' returned 1",
        'tool --password "two plainword" --port 1',
        "tool --api-keys \\\n  plainword",
        "curl -u me:plainword9 localhost",
    ],
)
def test_a_command_lines_credential_is_removed_whatever_it_looks_like(command):
    assert "plainword" not in scrub(command)


@pytest.mark.parametrize("sequence", [list, tuple])
@pytest.mark.parametrize("flag", ["--api-key", "--openai_api_key", "--key", "-password", "--token"])
def test_the_argument_after_a_credentials_flag_is_removed(sequence, flag):
    arguments = sequence(["serve", flag, "X", "--max-tokens", "5"])
    (cleaned,) = scrub_attributes({"process.command_args": arguments}).values()
    assert cleaned == sequence(["serve", flag, "[redacted]", "--max-tokens", "5"])


def test_a_key_that_is_all_hex_digits_is_not_taken_for_an_id():
    request_id = "cd613efc-d8fc-4afc-91fc-584a2265b1f5"
    assert scrub("fc-" + "a1" * 16) == "[redacted]"
    assert scrub(f"{request_id} fc-{'a1' * 16}") == f"{request_id} [redacted]"
