"""Health, cooldowns and the choice of a connection."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tellwhy.testing import Reply
from tellwhy_services.store.health import reset_health
from tests.support.gateway import SHARED_KEY
from tests.support.processes import eventually

OWN_KEY = "fake-own-upstream-key-0002"


def words(response):
    error = response.json()["error"]
    return response.status_code, error["message"], response.headers["x-should-retry"]


def cooldown_s(health):
    return round(health.cooldown_until - health.last_error_at)


def test_the_next_request_prefers_a_healthy_connection_until_the_cooldown_ends(
    pair, upstream, spare
):
    upstream.script(Reply.overloaded(), Reply.completion())

    assert pair.chat(pair.key).status_code == 503
    assert spare.requests == []
    (health,) = pair.troubles()
    assert (health.last_error_type, health.last_error_source) == ("outage", "response")
    assert (health.last_status, health.backoff_level) == (503, 1)
    assert "overloaded" in health.last_error

    assert pair.chat(pair.key).status_code == 200
    assert (len(upstream.requests), len(spare.requests)) == (1, 1)

    pair.clock.advance(cooldown_s(health))
    assert pair.chat(pair.key).status_code == 200
    assert (len(upstream.requests), len(spare.requests)) == (2, 1)
    eventually(lambda: pair.troubles() == [])


def test_a_spares_one_failure_does_not_send_everyone_back_to_a_connection_that_is_down(
    pair, upstream, spare
):
    upstream.script(Reply.overloaded())
    spare.script(Reply.completion(), Reply.overloaded(), Reply.completion())
    pair.chat(pair.key)
    pair.clock.advance(5)

    statuses = [pair.chat(pair.key).status_code for _ in range(5)]

    assert statuses == [503, 200, 503, 200, 200]
    assert len(upstream.requests) == 2


def test_a_dead_key_is_worth_a_retry_only_while_another_connection_is_left(pair, upstream, spare):
    upstream.script(Reply.dead_key())
    spare.script(Reply.dead_key())

    hints = [pair.chat(pair.key).headers["x-should-retry"] for _ in range(3)]

    assert hints == ["true", "false", "false"]
    assert (len(upstream.requests), len(spare.requests)) == (1, 1)


def test_with_none_left_an_outage_is_tried_anyway_and_backs_off(gateway, upstream):
    upstream.script(Reply.overloaded())
    lengths = []

    for _ in range(3):
        assert gateway.chat(gateway.key).status_code == 503
        lengths.append(cooldown_s(gateway.troubles()[0]))

    assert lengths == [5, 10, 20]
    assert len(upstream.requests) == 3


@pytest.mark.parametrize("reply", [Reply.dead_key(), Reply.no_credit(), Reply.throttled(30)])
def test_a_cooldown_answers_with_the_original_cause_and_a_probe_turns_nobody_away(
    gateway, upstream, reply
):
    upstream.script(reply)
    first, during = gateway.chat(gateway.key), gateway.chat(gateway.key)

    assert words(during) == words(first)
    assert gateway.story(during)[0].cause == gateway.story(first)[0].cause
    assert len(upstream.requests) == 1

    all_arrived = threading.Barrier(8)
    upstream.script(lambda _: (all_arrived.wait(30), Reply.completion())[1])
    gateway.clock.advance(31)
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(gateway.chat, [gateway.key] * 8))
    assert [answer.status_code for answer in answers] == [200] * 8


def test_a_throttle_parks_only_its_model_and_only_for_its_own_length(gateway, upstream):
    upstream.script(Reply.throttled(60), Reply.completion())
    gateway.chat(gateway.key, model="busy")

    assert gateway.chat(gateway.key, model="other").status_code == 200
    gateway.clock.advance(45)
    assert 1 <= int(gateway.chat(gateway.key, model="busy").headers["retry-after"]) <= 15
    gateway.clock.advance(15)
    assert gateway.chat(gateway.key, model="busy").status_code == 200


def test_a_spent_weekly_cap_is_probed_rarely(gateway, upstream):
    upstream.script(Reply.error(402, "Key limit exceeded (weekly limit)"))

    for _ in range(60):
        assert gateway.chat(gateway.key).headers["x-should-retry"] == "false"
        gateway.clock.advance(120)
        gateway.chat("tw_unknown-so-that-accounts-are-read-again")

    assert len(upstream.requests) == 5


def test_a_burst_raises_the_level_once_and_a_short_cooldown_never_replaces_a_long_one(
    gateway, upstream
):
    all_arrived, long_is_noted = threading.Barrier(5), threading.Event()

    def answer(request):
        all_arrived.wait(30)
        if request.json()["user"] == "capped":
            return Reply.error(402, "Key limit exceeded (weekly limit)")
        return long_is_noted.wait(30) and Reply.error(500, "Internal server error")

    upstream.script(answer)
    with ThreadPoolExecutor(5) as pool:
        users = ["capped", *"abcd"]
        calls = [pool.submit(gateway.chat, gateway.key, user=user) for user in users]
        calls[0].result()
        long_is_noted.set()

    (health,) = gateway.troubles()
    assert (health.backoff_level, health.last_error_type, cooldown_s(health)) == (1, "quota", 300)


@pytest.mark.parametrize(
    ("reply", "own_key"),
    [
        (Reply.context_too_long(), False),
        (Reply.error(404, "The model `gpt-0` does not exist"), False),
        (Reply.error(400, "Unknown parameter: insufficient credits"), False),
        (Reply.capped_key(), True),
        (Reply.dead_key(), True),
        (Reply.throttled(60), True),
        (Reply.overloaded(), True),
    ],
)
def test_one_customer_never_shuts_out_the_others(pair, upstream, spare, reply, own_key):
    _, key = pair.add_account(**({"upstream_key": OWN_KEY} if own_key else {}))
    upstream.script(reply, reply, Reply.completion())

    assert all(pair.chat(key, **{"insufficient credits": 1}).is_error for _ in range(2))

    assert not any(health.cooldown_until for health in pair.troubles())
    assert pair.chat(pair.key).status_code == pair.chat(key).status_code == 200
    assert (len(upstream.requests), spare.requests) == (4, [])


def test_an_own_key_is_served_while_the_shared_key_cools_and_does_not_clear_it(gateway, upstream):
    upstream.script(Reply.dead_key(), key=SHARED_KEY)
    gateway.chat(gateway.key)

    assert gateway.chat(gateway.add_account(upstream_key=OWN_KEY)[1]).status_code == 200
    assert gateway.troubles()[0].last_error_type == "credential"


def test_an_own_key_goes_to_its_own_connection_only(pair, upstream, spare):
    _, key = pair.add_account(upstream_key=OWN_KEY, connection="spare")
    spare.script(Reply.overloaded())

    assert pair.chat(key).status_code == pair.chat(key).status_code == 503
    assert ([request.key for request in spare.requests], upstream.requests) == ([OWN_KEY] * 2, [])


def test_a_cooldown_outlives_a_restart_but_not_a_reset(start, upstream):
    upstream.script(Reply.dead_key(), Reply.completion())
    first = start()
    first.chat(first.key)
    first.stop()

    second = start()
    assert second.chat(second.key).status_code == 503
    assert len(upstream.requests) == 1

    reset_health(second.store, "main")
    eventually(lambda: second.chat(second.key).status_code == 200)


def test_a_corrected_key_is_tried_at_once(start, upstream, monkeypatch):
    upstream.script(Reply.dead_key(), key=SHARED_KEY)
    first = start()
    first.chat(first.key)
    first.stop()

    monkeypatch.setenv("UPSTREAM_KEY", "fake-corrected-key-0003")
    second = start()

    assert second.chat(second.key).status_code == 200
