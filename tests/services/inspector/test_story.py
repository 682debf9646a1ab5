"""A request's story claims no more than the store proves."""

import re
import time

import pytest

from tellwhy._internal import REASONS, Call, Evidence, RequestRecord, judge
from tellwhy_services.advice import what_to_check
from tellwhy_services.queries.connections import list_connections
from tellwhy_services.queries.search import explain
from tellwhy_services.queries.story import advice_for_request
from tellwhy_services.settings import Settings
from tests.support import otlp
from tests.support.gateway import add_account
from tests.support.records import record_request

START = time.time() - 600
TRACE = {"trace_id": "ab" * 16}


@pytest.fixture
def store(sqlite_store):
    return sqlite_store


def call(store, *starts, numbered=True, **fields):
    """One call's attempts, each of which takes a second and may be retried."""
    alike = {"account_id": "acct_1", "model": "m", "body_bytes": 80, "should_retry": True} | fields
    return [
        record_request(
            store,
            START + start,
            "upstream_unavailable",
            duration_s=1,
            attempt=number if numbered else None,
            **alike,
        )
        for number, start in enumerate(starts)
    ]


def attempts(store, request_id):
    story = explain(store, request_id)
    return [one.request_id for one in story.attempts], story.attempts_proven


@pytest.mark.parametrize(
    ("shared", "proven"), [(TRACE, True), ({"client_request_id": "job-1"}, True), ({}, False)]
)
def test_calls_that_follow_each_other_keep_their_own_attempts(store, shared, proven):
    for made in [call(store, 0, 2, 4, **shared), call(store, 10, 12, 14, **shared)]:
        assert [attempts(store, one) for one in made] == [(made, proven)] * 3


@pytest.mark.parametrize("shared", [TRACE, {}])
def test_calls_that_retry_side_by_side_are_never_mixed(store, shared):
    for starts in ((0, 2, 4), (0.1, 1.9, 4.1)):
        made = call(store, *starts, **shared)
    assert [attempts(store, one)[0] for one in made] == [[one] for one in made]


def test_a_trace_of_its_own_tells_a_call_from_its_twin(store):
    made = call(store, 0, 2, 4, **TRACE)
    call(store, 0.1, 1.9, 4.1, trace_id="cd" * 16)
    call(store, 0.1, 1.9, account_id="acct_2", **TRACE)
    assert attempts(store, made[1]) == (made, True)


def test_without_the_sdks_numbers_only_a_callers_id_hints_at_a_retry(store):
    apart = call(store, 0, 2, 4, numbered=False, **TRACE)
    assert [attempts(store, one)[0] for one in apart] == [[one] for one in apart]
    made = call(store, 20, 22, numbered=False, client_request_id="job-1")
    assert attempts(store, made[0]) == (made, False)


def test_a_cause_from_the_status_alone_is_a_guess_on_the_page_and_the_terminal(
    client, cli, store, store_toml
):
    (cli.folder / "tellwhy.toml").write_text(store_toml)
    fields = {"cause": "request", "reason": "bad_request", "upstream_status": 400}
    fields["fault"] = "customer"
    guessed = record_request(store, START, "bad_request", basis="status", **fields)
    known = record_request(store, START, "bad_request", basis="field", **fields)

    for shown in (client.get(f"/requests/{guessed}").text, cli("explain", guessed).stdout):
        assert "guess from the status 400 alone" in shown
        assert ("Probably the customer" in shown, "True cause" in shown) == (True, False)
    assert "guess" not in client.get(f"/requests/{known}").text.lower()


def test_advice_names_the_account_in_a_command_that_can_be_run(client, settings, store):
    account = add_account(settings, store, "<b>Ann's</b> $(shop)")[0]
    reason = {"reason": "subscription_past_due", "account_id": account.id}
    request_id = record_request(store, START, "subscription_inactive", **reason)

    advice = client.get(f"/api/requests/{request_id}").json()["what_to_check"]
    page = client.get(f"/requests/{request_id}").text

    assert """`tellwhy accounts set '<b>Ann'"'"'s</b> $(shop)' --status active`""" in advice
    assert "<code>tellwhy accounts set &#39;&lt;b&gt;Ann" in page
    assert "`" not in page


def test_every_reason_has_advice_that_names_its_account_and_connection():
    for reason in REASONS:
        advice = what_to_check(reason, connection="{main}", account="Ann")
        assert (advice[-1], "ACCOUNT" in advice) == (".", False), reason
        assert advice.count("base_url") == advice.count("base_url of connection {main}"), reason


@pytest.mark.parametrize("own_key", [True, False])
def test_another_services_failure_gets_no_advice_about_our_gateway(store, own_key):
    told = {}
    failures = [(reason, None) for reason in REASONS]
    failures += [("unreachable", code) for code in ("ECONNREFUSED", "ETIMEDOUT", "EMFILE")]
    for reason, transport_code in failures:
        known = {"reason": reason, "transport_code": transport_code, "own_key": own_key}
        request_id = record_request(store, START, "upstream_unavailable", service="shop", **known)
        told[reason, transport_code] = explain(store, request_id).what_to_check or ""
    assert not re.findall(r"tellwhy|gateway|base_url|_env|connection\w* would", str(told))
    assert ("own key" if own_key else "with which shop calls") in told["bad_key", None]
    assert told["no_balance", None] == "Top up the account at the provider."


@pytest.mark.parametrize(
    ("code", "reason", "summary", "advice"),
    [
        ("key_invalid", "bad_key", "refuses the caller's key", "Look it up in the gateway behind"),
        ("allowance_exhausted", "key_cap", "spending limit", "key's budget in the gateway behind"),
        ("upstream_unavailable", "key_cap", "spending limit", "spending limit at the provider"),
        ("upstream_unavailable", "bad_key", "provider refuses", "with which that gateway calls"),
    ],
)
def test_in_front_of_a_gateway_advice_tells_its_keys_from_the_providers(
    store, code, reason, summary, advice
):
    theirs = {"name": "main", "base_url": "http://127.0.0.1:1/v1", "forward_keys": True}
    settings = Settings(connections=[theirs])
    verdict = judge(Evidence("provider", code=code, reason=reason))
    call = Call(START, 1, "failed", "main", "m", "chat", verdict=verdict)
    known = RequestRecord.verdict_fields(verdict) | {"calls": (call,), "operation": "chat"}
    request_id = record_request(store, START, connection="main", own_key=True, **known)

    story = explain(store, request_id, settings)

    assert story.forwarded_key
    with store.read() as db:
        assert advice_for_request(db, request_id, settings) == story.what_to_check
    assert (summary in story.summary, advice in story.what_to_check) == (True, True)
    (connection,) = list_connections(settings, store)
    assert connection.what_to_check == (
        story.what_to_check if code == "upstream_unavailable" else None
    )


def test_two_services_that_were_sent_one_id_keep_their_own_spans(client):
    for service, status in (("shop", 200), ("mail", 503)):
        trace = otlp.Trace(service)
        root = trace.server(status, {"tellwhy.request_id": "job-1", "user.id": service})
        below = trace.call(root, status, {"tellwhy.request_id": "job-1"})
        client.post("/v1/traces", json=otlp.export_request(root, below)).raise_for_status()

    first = client.get("/api/requests/job-1").json()
    (other,) = first["same_id"]
    second = client.get(f"/api/requests/{other['request_id']}").json()

    assert {first["account_id"], second["account_id"]} == {"shop", "mail"}
    for story in (first, second):
        assert [span["service"] for span in story["spans"]] == [story["account_id"]] * 2
    assert "Another account used the same id" in client.get("/requests/job-1").text


@pytest.mark.parametrize(("job_is_stored_first", "latest"), [(0, "failed: The"), (1, "is this")])
def test_a_request_and_its_job_say_how_the_later_ended(client, store, job_is_stored_first, latest):
    request = {"code": None, "status": 202, "trace_id": "ab" * 16}
    job = {"code": "rate_limited", "reason": "throttled", "trace_id": "cd" * 16, "account_id": "a"}
    first, second = [(START, request), (START + 1, job)][:: -1 if job_is_stored_first else 1]
    shared_id = record_request(store, first[0], service="shop", **first[1])
    record_request(store, second[0], service="shop", client_request_id=shared_id, **second[1])
    assert f"The latest {latest}" in client.get(f"/requests/{shared_id}").text


STATED = {"tellwhy.error.code": "upstream_unavailable", "tellwhy.error.sentence": "Try again."}


@pytest.mark.parametrize(
    ("status", "on_the_server_span", "was_sent"),
    [
        (503, STATED, True),
        (503, STATED | {"tellwhy.error.caught": True}, False),
        (503, {}, False),
        (200, STATED, False),
        (500, STATED, False),
    ],
)
def test_a_sentence_is_what_the_customer_saw_only_if_it_went_out(
    client, status, on_the_server_span, was_sent
):
    trace = otlp.Trace()
    server = trace.server(status, on_the_server_span)
    call = trace.call(server, 529, STATED | {"tellwhy.call.outcome": "failed"})
    client.post("/v1/traces", json=otlp.export_request(server, call)).raise_for_status()
    page = client.get(f"/requests/{trace.id}").text
    assert "Try again." in page
    assert ("Customer saw" in page, "already told" in page) == (was_sent, was_sent)


@pytest.mark.parametrize(
    ("service", "status", "was_sent"), [(None, 200, True), ("a job", None, False)]
)
def test_our_gateway_always_sends_its_sentence_and_a_job_never(
    client, store, service, status, was_sent
):
    fields = {"service": service, "status": status, "sentence": "Slow down."}
    page = client.get(f"/requests/{record_request(store, START, 'rate_limited', **fields)}").text
    assert ("Customer saw" in page, "already told" in page) == (was_sent, was_sent)


def test_a_refusal_with_no_model_call_is_not_called_a_success(client):
    trace = otlp.Trace()
    sent = otlp.export_request(trace.server(403, path="/admin/users"))
    client.post("/v1/traces", json=sent).raise_for_status()
    story = client.get(f"/api/requests/{trace.id}").json()
    assert (story["outcome"], story["code"]) == ("failed", None)
    assert story["summary"] == "The service answered 403, and no model call failed"
