"""What the gateway concludes from several calls, which no single error can tell it."""

import pytest

from tellwhy.testing import Reply
from tellwhy_services.gateway import circuit_breaker
from tellwhy_services.store.accounts import Accounts
from tests.support.gateway import CHAT, connection
from tests.support.processes import free_port

IN_FINNISH = "Avaimesi voimassaolo on päättynyt, viite {}."


def told(response):
    return response.json()["error"]["code"], response.headers["x-should-retry"]


@pytest.mark.parametrize("reply", [Reply(404), Reply(405), Reply(405, "<h1>405 Not Allowed</h1>")])
def test_a_wrong_path_is_the_operators_fault_and_the_next_connection_takes_over(
    pair, upstream, spare, reply
):
    upstream.script(reply)

    first, second = pair.chat(pair.key), pair.chat(pair.key)

    assert (told(first), second.status_code) == (("upstream_unavailable", "true"), 200)
    record, _, (line,) = pair.story(first)
    assert (record.reason, line.level) == ("wrong_path", "ERROR")
    assert (len(upstream.requests), len(spare.requests)) == (1, 1)


def test_a_route_that_an_upstream_lacks_cools_nothing_else(pair, upstream, spare):
    upstream.script(Reply(404), Reply.completion())

    assert pair.ask("POST", "/v1/messages", json=CHAT).status_code == 503
    assert pair.chat(pair.key).status_code == 200
    assert pair.ask("POST", "/v1/messages", json=CHAT).status_code == 200

    assert [one.path for one in upstream.requests] == ["/v1/messages", "/v1/chat/completions"]
    assert [one.as_json()["route"] for one in pair.troubles()] == ["POST /v1/messages"]


def test_a_bare_404_is_the_requests_while_the_route_works_for_others(gateway, upstream):
    upstream.script(Reply.completion(), Reply(404))
    gateway.chat(*gateway.keys(1))

    assert told(gateway.chat(gateway.key)) == ("bad_request", "false")
    gateway.clock.advance(61)
    assert told(gateway.chat(gateway.key)) == ("upstream_unavailable", "false")


def test_made_up_models_do_not_crowd_out_real_ones(gateway, upstream, monkeypatch):
    monkeypatch.setattr(circuit_breaker, "_MAX_MODEL_ROWS", 5)
    (flooder,) = gateway.keys(1)
    upstream.script(Reply.throttled(60))
    gateway.chat(gateway.key, model="before")
    for number in range(20):
        gateway.chat(flooder, model=f"made-up-{number}")
    gateway.chat(gateway.key, model="after")

    assert [gateway.chat(gateway.key, model=m).status_code for m in ("before", "after")] == [
        429
    ] * 2
    assert (len(upstream.requests), len(gateway.troubles())) == (22, 5)


def test_three_accounts_with_one_bad_request_and_nobody_served_is_not_their_fault(
    gateway, upstream
):
    upstream.script(lambda _: Reply.error(400, IN_FINNISH.format(f"r{len(upstream.requests)}x")))
    ann, bob, eve = gateway.keys(3)

    codes = [told(gateway.chat(key))[0] for key in (ann, ann, ann, bob, eve, ann)]

    assert codes == ["bad_request"] * 4 + ["upstream_unavailable"] * 2
    assert gateway.troubles()[0].reason == "refuses_everyone"
    upstream.script(Reply.completion(), Reply.error(400, IN_FINNISH.format("r9x")))
    assert [gateway.chat(key).status_code for key in (bob, ann)] == [200, 400]


def test_a_connection_that_serves_others_is_never_said_to_refuse_everyone(gateway, upstream):
    bad = Reply.error(400, IN_FINNISH)
    upstream.script(lambda one: bad if one.json().get("user") else Reply.completion())

    for key in gateway.keys(4):
        assert told(gateway.chat(key, user="bad"))[0] == "bad_request"
        assert gateway.chat(gateway.key).status_code == 200


def retired(request):
    if request.json()["model"] == "old":
        return Reply.error(404, "The model `old` has been deprecated and does not exist")
    return Reply.completion()


def test_a_retired_model_stays_the_callers_to_change(gateway, upstream):
    upstream.script(retired)

    answers = [gateway.chat(key, model="old") for key in gateway.keys(5)]

    assert {told(answer) for answer in answers} == {("bad_request", "false")}
    assert {answer.json()["error"]["reason"] for answer in answers} == {"unknown_model"}
    assert gateway.chat(gateway.key).status_code == 200


def test_a_backup_that_still_has_a_retired_model_takes_it_over(pair, upstream, spare):
    upstream.script(retired)
    statuses = []

    for key in pair.keys(4):
        statuses += [pair.chat(key, model="old").status_code, pair.chat(key).status_code]
    pair.clock.advance(31)
    probe = pair.chat(pair.key, model="old")

    assert statuses == [400, *[200] * 7]
    assert [(one.connection, one.outcome) for one in pair.calls(probe)] == [
        ("main", "failed"),
        ("spare", "served"),
    ]
    assert {one.json()["model"] for one in spare.requests} == {"old"}


def test_a_budget_that_names_nobody_is_a_keys_own_once_another_key_is_served(start, upstream):
    theirs = f'[[connections]]\nname = "main"\nbase_url = "{upstream.url}"\nforward_keys = true\n'
    gateway = start(theirs)
    said = "Budget has been exceeded! Current cost: 30.02, Max budget: 30.0"
    spent = Reply.json(429, {"error": {"message": said, "type": "budget_exceeded"}})
    upstream.script(spent, key="ann")

    assert [gateway.chat(key).status_code for key in ("ann", "bob", "ann")] == [503, 200, 402]


def test_a_failure_during_an_incident_says_since_when_it_is_known(gateway, upstream):
    proxy = gateway.gateway._proxy
    proxy.incident_since = lambda connection, model: 43_380 if model == "sick" else None
    upstream.script(Reply(500))

    sick, other = (gateway.chat(gateway.key, model=name).text for name in ("sick", "other"))

    assert "that we know of, since 1970-01-01 12:03 UTC" in sick
    assert "that we know of" not in other


def test_what_is_plainly_each_callers_own_fault_stays_theirs(gateway, upstream):
    accounts = gateway.keys(4)
    for reply in (
        Reply.context_too_long(),
        Reply.error(400, "Unsupported parameter: 'max_tokens'"),
    ):
        upstream.script(reply)

        assert {told(gateway.chat(key, max_tokens=9))[0] for key in accounts} == {"bad_request"}


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/responses", "/v1/messages"])
@pytest.mark.parametrize("has_output", [False, True])
def test_an_opening_event_is_no_answer(gateway, upstream, route, has_output):
    opening, *rest = Reply.streamed_completion(route=route).body
    if route == "/v1/chat/completions":
        opening = Reply.chunk("")
    upstream.script(Reply.stream(opening, 0.05, *rest[:-2] * has_output, ending="stall"))
    asked = {"json": CHAT | {"stream": True}, "headers": {"x-api-key": gateway.key}}

    with gateway.http.stream("POST", gateway.url + route, **asked) as response:
        lines = response.iter_lines()
        next(line for line in lines if ("there" if has_output else "data:") in line)
        gateway.clock.advance(10)

    (call,) = gateway.calls(response)
    assert (call.outcome, call.connection, call.model) == ("abandoned", "main", "test-model")
    assert [one.reason for one in gateway.troubles()] == ([] if has_output else ["not_answering"])
    if has_output:
        assert call.first_output_s >= 0.05
        assert call.silent_s <= call.duration_s - call.first_output_s
    else:
        assert (call.first_output_s, call.silent_s) == (None, pytest.approx(call.duration_s, abs=1))


def test_a_request_that_no_upstream_took_goes_to_the_next_connection(start, spare):
    refusing = connection("main", f"http://127.0.0.1:{free_port()}/v1")
    gateway = start(refusing + connection("spare", spare.url))

    response = gateway.chat(gateway.key)

    record, _, lines = gateway.story(response)
    assert (response.status_code, record.connection, record.code, lines) == (200, "spare", None, [])
    tries = [span for span in gateway.spans(record.id) if span.kind == "client"]
    assert {one.attributes["tellwhy.connection"]: one.status for one in tries} == {
        "main": "error",
        "spare": "unset",
    }
    failed, served = gateway.calls(response)
    assert (failed.verdict.reason, failed.transport_code) == ("unreachable", "ECONNREFUSED")
    assert (served.outcome, served.output_tokens) == ("served", 3)
    # No request can cause that, so it holds for everyone at once.
    assert len(gateway.calls(gateway.chat(*gateway.keys(1)))) == 1


def test_a_later_429_does_not_shut_out_who_was_told_first(gateway, upstream):
    upstream.script(Reply.throttled(20), Reply.throttled(20), Reply.completion())

    assert gateway.chat(gateway.key).headers["retry-after"] == "20"
    gateway.clock.advance(10)
    assert [gateway.chat(key).status_code for key in gateway.keys(2)] == [429, 429]
    gateway.clock.advance(10)

    assert gateway.chat(gateway.key).status_code == 200


def test_a_refusal_belongs_to_its_account(gateway):
    _, new_key = Accounts(gateway.store, gateway.settings).rotate(gateway.account.id)
    assert gateway.chat(new_key).status_code == 200

    answers = gateway.chat(gateway.key), gateway.ask("POST", "/v1/audio/speech", new_key)

    records = [gateway.story(answer)[0] for answer in answers]
    assert [(one.code, one.reason, one.account_id) for one in records] == [
        ("key_invalid", "rotated_key", gateway.account.id),
        ("bad_request", "unknown_route", gateway.account.id),
    ]


@pytest.mark.parametrize(
    "page",
    [
        "<html><head><title>400 The plain HTTP request was sent to HTTPS port</title></head>",
        "Client sent an HTTP request to an HTTPS server.\n",
        "<html><h1>Bad Request</h1><p>Reason: You're speaking plain HTTP to an SSL-enabled "
        "server port.<br /></p></html>",
    ],
)
def test_http_in_place_of_https_is_the_operators_fault(pair, upstream, page):
    upstream.script(Reply(400, page))

    assert [pair.chat(pair.key).status_code for _ in range(2)] == [503, 200]
