"""What the gateway concludes from several calls, which no single error can tell it."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest

from tellwhy.testing import Reply
from tellwhy_services.gateway import circuit_breaker
from tellwhy_services.store.accounts import Accounts
from tests.support.gateway import CHAT, connection
from tests.support.processes import eventually, free_port

IN_FINNISH = "Avaimesi voimassaolo on päättynyt, viite {}."


def told(response):
    return response.json()["error"]["code"], response.headers["x-should-retry"]


def keys(gateway, count):
    return [gateway.add_account()[1] for _ in range(count)]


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
    gateway.chat(*keys(gateway, 1))

    assert told(gateway.chat(gateway.key)) == ("bad_request", "false")
    gateway.clock.advance(61)
    assert told(gateway.chat(gateway.key)) == ("upstream_unavailable", "false")


def test_words_alone_shut_a_connection_for_one_account_and_then_for_all(gateway, upstream):
    ann, bob, eve = keys(gateway, 3)
    capped = Reply.error(403, "Key limit exceeded (total limit)")
    upstream.script(capped, Reply.completion(), capped)

    assert [gateway.chat(key).status_code for key in (ann, ann, bob)] == [503, 503, 200]
    assert len(upstream.requests) == 2
    assert [gateway.chat(key).status_code for key in (ann, bob, eve)] == [503] * 3
    assert len(upstream.requests) == 4


@pytest.mark.parametrize("status", [400, 403])
def test_a_callers_own_words_touch_nobody_else(gateway, upstream, status):
    name = "insufficient\N{NO-BREAK SPACE}credits"
    upstream.script(Reply.error(status, f"Rejected field: {name}"), Reply.completion())

    assert gateway.chat(*keys(gateway, 1), **{name: 1}).is_error
    assert gateway.chat(gateway.key).status_code == 200


def test_made_up_models_do_not_crowd_out_real_ones(gateway, upstream, monkeypatch):
    monkeypatch.setattr(circuit_breaker, "_MAX_MODEL_ROWS", 5)
    (flooder,) = keys(gateway, 1)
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
    ann, bob, eve = keys(gateway, 3)

    codes = [told(gateway.chat(key))[0] for key in (ann, ann, ann, bob, eve, ann)]

    assert codes == ["bad_request"] * 4 + ["upstream_unavailable"] * 2
    assert gateway.troubles()[0].reason == "refuses_everyone"
    upstream.script(Reply.completion(), Reply.error(400, IN_FINNISH.format("r9x")))
    assert [gateway.chat(key).status_code for key in (bob, ann)] == [200, 400]


def test_a_connection_that_serves_others_is_never_said_to_refuse_everyone(gateway, upstream):
    bad = Reply.error(400, IN_FINNISH)
    upstream.script(lambda one: bad if one.json().get("user") else Reply.completion())

    for key in keys(gateway, 4):
        assert told(gateway.chat(key, user="bad"))[0] == "bad_request"
        assert gateway.chat(gateway.key).status_code == 200


def test_three_unknown_models_are_three_typos_even_if_only_their_digits_differ(gateway, upstream):
    upstream.script(lambda one: Reply.error(404, f"The model {one.json()['model']} does not exist"))

    codes = [told(gateway.chat(key, model=f"gpt-{n}"))[0] for n, key in enumerate(keys(gateway, 3))]

    assert codes == ["bad_request"] * 3


def test_what_is_plainly_each_callers_own_fault_stays_theirs(gateway, upstream):
    accounts = keys(gateway, 4)
    for reply in (
        Reply.context_too_long(),
        Reply.error(400, "Unsupported parameter: 'max_tokens'"),
    ):
        upstream.script(reply)

        assert {told(gateway.chat(key, max_tokens=9))[0] for key in accounts} == {"bad_request"}


def test_a_connection_on_which_callers_give_up_is_passed_over(pair, upstream, spare):
    upstream.script(Reply.silent())
    body = b'{"model": "m"}'
    head = f"POST /v1/chat/completions HTTP/1.1\r\nhost: a\r\nauthorization: Bearer {pair.key}\r\n"

    for count in (1, 2, 3):
        with socket.create_connection(("127.0.0.1", httpx2.URL(pair.url).port)) as caller:
            caller.sendall(f"{head}content-length: {len(body)}\r\n\r\n".encode() + body)
            eventually(lambda count=count: len(upstream.requests) == count)
            pair.clock.advance(10)
        eventually(lambda count=count: len(pair.rows("requests", cancelled=True)) == count)

    assert pair.chat(pair.key).status_code == 200
    assert (len(spare.requests), pair.troubles()[0].reason) == (1, "not_answering")
    assert all(row.unanswered_s for row in pair.rows("requests", cancelled=True))


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/responses", "/v1/messages"])
@pytest.mark.parametrize("has_output", [False, True])
def test_an_opening_event_is_no_answer(pair, upstream, spare, route, has_output):
    opening, *rest = Reply.streamed_completion(route=route).body
    if route == "/v1/chat/completions":
        opening = Reply.chunk("")
    upstream.script(Reply.stream(opening, 0.01, *rest[:-2] * has_output, ending="stall"))
    asked = {"json": CHAT | {"stream": True}, "headers": {"x-api-key": pair.key}}

    for count in (1, 2, 3):
        with pair.http.stream("POST", pair.url + route, **asked) as response:
            lines = response.iter_lines()
            next(line for line in lines if ("there" if has_output else "data:") in line)
            pair.clock.advance(10)
        eventually(lambda count=count: len(pair.rows("requests", cancelled=True)) == count)

    is_unanswered = [bool(row.unanswered_s) for row in pair.rows("requests", cancelled=True)]
    assert is_unanswered == [not has_output] * 3
    assert [one.reason for one in pair.troubles()] == ([] if has_output else ["not_answering"])


def test_a_request_that_no_upstream_took_goes_to_the_next_connection(start, spare):
    refusing = connection("main", f"http://127.0.0.1:{free_port()}/v1")
    gateway = start(refusing + connection("spare", spare.url))

    response = gateway.chat(gateway.key)

    record, _, lines = gateway.story(response)
    assert (response.status_code, record.connection, record.code, lines) == (200, "spare", None, [])
    tries = gateway.rows("spans", request_id=record.id, kind="client")
    assert {one.attributes["tellwhy.connection"]: one.status for one in tries} == {
        "main": "error",
        "spare": "unset",
    }
    assert gateway.troubles()[0].transport_code == "ECONNREFUSED"


def test_a_pooled_socket_that_is_closed_as_we_use_it_cools_nothing(gateway, upstream):
    closed = Reply(None, ending="cut")
    upstream.script(Reply.completion(), closed, Reply.completion(), closed)

    assert [gateway.chat(gateway.key).status_code for _ in range(2)] == [200, 200]
    assert (len(upstream.requests), gateway.troubles()) == (3, [])
    # A new socket was not stale, so that upstream may have taken the request.
    assert (gateway.chat(gateway.key).status_code, len(upstream.requests)) == (503, 4)


def test_a_later_429_of_the_same_burst_does_not_shut_out_who_was_told_first(gateway, upstream):
    both_arrived, first_is_told = threading.Barrier(2), threading.Event()

    def answer(request):
        both_arrived.wait(30)
        assert request.json()["user"] == "first" or first_is_told.wait(30)
        return Reply.throttled(20)

    upstream.script(answer, answer, Reply.completion())
    with ThreadPoolExecutor() as pool:
        first, _ = (pool.submit(gateway.chat, gateway.key, user=u) for u in ("first", "second"))
        assert first.result().headers["retry-after"] == "20"
        gateway.clock.advance(10)
        first_is_told.set()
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
