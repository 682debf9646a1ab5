"""What one account's call must not do to another's."""

import socket

import httpx2
import pytest

from tellwhy import diagnose
from tellwhy._internal import Evidence, judge
from tellwhy.testing import Reply
from tellwhy_services.gateway.cooldown import FailedCall, cooled
from tellwhy_services.store.health import Health
from tests.support.gateway import connection
from tests.support.processes import eventually

OWN_KEY = "fake-own-upstream-key-0002"
CANNOT_AFFORD = Reply.error(402, "This request requires more credits, or fewer max_tokens.")
NO_MEDIA = {"type": "permission_error", "message": "Media URLs are disabled."}
RELAYED = {"code": 402, "message": "Provider returned error", "metadata": {"provider_name": "X"}}
# One request can draw each of these from a connection that is well.
DRAWN = [
    Reply.error(401, "This authentication style is incompatible with the beta header."),
    Reply.json(403, {"error": NO_MEDIA | {"code": "organization_media_urls_disabled"}}),
    Reply.json(402, {"error": RELAYED}),
    Reply.error(429, "This request would exceed your rate limit.", {"retry-after": "30"}),
    Reply.capped_key(),
    Reply.overloaded(),
    Reply(404),
    Reply(500),
    Reply(None, [0.2], ending="cut"),
    Reply(200, ""),
]


def test_what_one_account_meets_neither_refuses_nor_moves_another(start, upstream, spare):
    only = start()
    pair = start(connection("main", upstream.url) + connection("spare", spare.url))
    spare.script(Reply(500))

    for gateway in (only, pair):
        for reply in DRAWN:
            (drawer,) = gateway.keys(1)
            upstream.script(reply)
            assert all(gateway.chat(drawer).is_error for _ in range(3))
            upstream.script()
            assert gateway.chat(gateway.key).status_code == 200, reply


@pytest.mark.parametrize("reply", [Reply.dead_key(), Reply.throttled(30), Reply(500), Reply(404)])
def test_it_holds_for_all_once_a_second_account_meets_it_with_nobody_served(
    pair, upstream, spare, reply
):
    ann, bob, eve, dan = pair.keys(4)

    for key in (ann, bob):
        upstream.script(reply, Reply.completion())
        assert pair.chat(key).is_error
        assert pair.chat(pair.key).status_code == 200
        pair.clock.advance(61)
    assert spare.requests == []

    upstream.script(reply)
    assert [pair.chat(key).is_error for key in (eve, dan, pair.key)] == [True, True, False]


def test_one_account_cannot_renew_a_cooldown_for_all(gateway, upstream):
    ann, bob = gateway.keys(2)
    upstream.script(*[Reply.dead_key()] * 3, Reply.completion())
    assert [gateway.chat(key).status_code for key in (ann, bob, gateway.key)] == [503] * 3

    gateway.clock.advance(31)

    assert [gateway.chat(key).status_code for key in (ann, gateway.key)] == [503, 200]


def test_an_accounts_retry_moves_although_others_are_served_meanwhile(pair, upstream, spare):
    (ann,) = pair.keys(1)
    upstream.script(Reply(500), Reply.completion())

    assert [pair.chat(key).status_code for key in (ann, pair.key, ann)] == [503, 200, 200]
    assert (len(upstream.requests), len(spare.requests)) == (2, 1)


def test_one_models_outage_is_not_hidden_by_the_other_models(pair, upstream, spare):
    upstream.script(lambda one: Reply(500) if one.json()["model"] == "sick" else Reply.completion())

    for key in pair.keys(2):
        assert pair.chat(key, model="sick").is_error
        assert pair.chat(pair.key).status_code == 200

    assert pair.chat(pair.key, model="sick").status_code == 200
    assert [one.json()["model"] for one in spare.requests] == ["sick"]


def test_callers_who_give_up_move_everyone_only_if_they_are_two_accounts(pair, upstream, spare):
    def give_up(key, model):
        body = b'{"model": "%b"}' % model
        head = f"POST /v1/chat/completions HTTP/1.1\r\nhost: a\r\nx-api-key: {key}\r\n"
        count = len(upstream.requests + spare.requests), len(pair.rows("requests", cancelled=True))
        with socket.create_connection(("127.0.0.1", httpx2.URL(pair.url).port)) as caller:
            caller.sendall(f"{head}content-length: {len(body)}\r\n\r\n".encode() + body)
            eventually(lambda: len(upstream.requests + spare.requests) > count[0])
            pair.clock.advance(10)
        eventually(lambda: len(pair.rows("requests", cancelled=True)) > count[1])

    for server in (upstream, spare):
        server.script(lambda one: Reply.silent() if b"slow" in one.body else Reply.completion())
    ann, bob, eve = pair.keys(3)

    for _ in range(3):
        give_up(ann, b"slow")
    assert pair.story(pair.chat(pair.key))[0].connection == "main"

    give_up(bob, b"slow-too")
    give_up(eve, b"slow-as-well")
    assert pair.story(pair.chat(pair.key))[0].connection == "spare"


@pytest.mark.parametrize(
    ("reply", "own_key"),
    [
        (Reply.error(404, "The model `gpt-0` does not exist"), False),
        (Reply.error(400, "Unknown parameter: insufficient credits"), False),
        (Reply.capped_key(), True),
        (Reply.dead_key(), True),
        (Reply.throttled(60), True),
    ],
)
def test_a_bad_request_and_the_state_of_an_own_key_cool_nothing(
    pair, upstream, spare, reply, own_key
):
    _, key = pair.add_account(**({"upstream_key": OWN_KEY} if own_key else {}))
    upstream.script(reply, reply, Reply.completion())

    assert all(pair.chat(key, **{"insufficient credits": 1}).is_error for _ in range(2))

    assert pair.troubles() == []
    assert pair.chat(key).status_code == 200
    assert (len(upstream.requests), spare.requests) == (3, [])


@pytest.mark.parametrize("reply", [Reply.context_too_long(), CANNOT_AFFORD])
def test_a_failure_of_one_request_leaves_the_only_connection_open(gateway, upstream, reply):
    upstream.script(reply, Reply.completion())
    assert gateway.chat(gateway.key).is_error
    assert gateway.troubles() == []
    assert gateway.chat(gateway.key).status_code == 200


def test_the_operators_low_balance_is_not_the_customers_allowance(start, upstream):
    gateway = start(connection("main", upstream.url, "shared_balance = true"))
    upstream.script(CANNOT_AFFORD)
    assert gateway.chat(gateway.add_account(upstream_key="fake-own-key-0002")[1]).status_code == 503


def test_one_calls_cookie_never_rides_on_another(start, upstream):
    # A client keeps cookies for a name, but not for a bare address.
    gateway = start(connection("main", upstream.url.replace("127.0.0.1", "localhost")))
    upstream.script(Reply(200, Reply.completion().body, {"set-cookie": "session=ann"}))
    assert "set-cookie" not in gateway.chat(gateway.key).headers
    gateway.chat(gateway.key)
    assert "cookie" not in upstream.requests[1].headers


def test_a_short_block_never_replaces_a_long_one():
    weekly, dead = (
        FailedCall(judge(Evidence("provider", diagnose(403, said))), said, "response", 0)
        for said in ("Key limit exceeded (weekly limit)", "User not found.")
    )
    capped = cooled(weekly, Health("main"), now=1)
    assert cooled(dead, capped, now=2) == capped
