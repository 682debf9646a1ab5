"""Health, cooldowns and the choice of a connection."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tellwhy.testing import Reply
from tellwhy_services.store.health import reset_health
from tests.support.gateway import SHARED_KEY, connection
from tests.support.processes import eventually

OWN_KEY = "fake-own-upstream-key-0002"
DAY_S = 86_400


def words(response):
    error = response.json()["error"]
    return response.status_code, error["message"], response.headers["x-should-retry"]


def cooldown_s(health):
    return round(health.cooldown_until - health.last_error_at)


def both_fail(gateway, **body):
    """Two new accounts meet the upstream's error, which then holds for everyone."""
    answers = [gateway.chat(key, **body) for key in gateway.keys(2)]
    assert all(answer.is_error for answer in answers)
    return answers[-1]


def test_everyone_prefers_a_healthy_connection_until_the_cooldown_ends(pair, upstream, spare):
    upstream.script(Reply.overloaded(), Reply.overloaded(), Reply.completion())

    both_fail(pair)
    assert spare.requests == []
    (health,) = pair.troubles()
    assert (health.last_error_type, health.last_error_source) == ("outage", "response")
    assert (health.last_status, health.backoff_level) == (503, 1)
    assert "overloaded" in health.last_error

    assert pair.chat(pair.key).status_code == 200
    assert (len(upstream.requests), len(spare.requests)) == (2, 1)

    pair.clock.advance(cooldown_s(health))
    assert pair.chat(pair.key).status_code == 200
    assert (len(upstream.requests), len(spare.requests)) == (3, 1)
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
        both_fail(gateway)
        lengths.append(cooldown_s(gateway.troubles()[0]))

    assert lengths == [5, 10, 20]
    assert len(upstream.requests) == 6


@pytest.mark.parametrize("reply", [Reply.dead_key(), Reply.no_credit(), Reply.throttled(30)])
def test_a_cooldown_answers_with_the_original_cause_and_a_probe_turns_nobody_away(
    gateway, upstream, reply
):
    upstream.script(reply)
    first, during = both_fail(gateway), gateway.chat(gateway.key)

    assert words(during) == words(first)
    assert gateway.story(during)[0].cause == gateway.story(first)[0].cause
    record = gateway.story(during)[0]
    assert (record.connection, record.source, len(upstream.requests)) == ("main", "cooldown", 2)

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


def test_a_burst_raises_the_level_once(gateway, upstream):
    all_arrived = threading.Barrier(6)
    upstream.script(lambda _: (all_arrived.wait(30), Reply.dead_key())[1])

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(gateway.chat, gateway.keys(6)))

    (health,) = gateway.troubles()
    assert (health.backoff_level, cooldown_s(health)) == (1, 30)


def test_an_own_key_is_served_while_the_shared_key_cools_and_does_not_clear_it(gateway, upstream):
    upstream.script(Reply.dead_key(), key=SHARED_KEY)
    both_fail(gateway)

    assert gateway.chat(gateway.add_account(upstream_key=OWN_KEY)[1]).status_code == 200
    assert gateway.troubles()[0].last_error_type == "credential"


def test_an_own_key_goes_to_its_own_connection_only(pair, upstream, spare):
    _, key = pair.add_account(upstream_key=OWN_KEY, connection="spare")
    spare.script(Reply.overloaded())

    assert pair.chat(key).status_code == pair.chat(key).status_code == 503
    assert ([request.key for request in spare.requests], upstream.requests) == ([OWN_KEY] * 2, [])


@pytest.mark.parametrize("allowed", [False, True])
def test_an_own_key_reaches_a_shared_key_only_where_that_is_granted(
    start, upstream, spare, allowed
):
    gateway = start(
        connection("main", upstream.url, 'models = ["small"]') + connection("spare", spare.url)
    )
    _, key = gateway.add_account(upstream_key=OWN_KEY, limit_usd=30, allow_shared_keys=allowed)
    upstream.script(Reply.capped_key())

    assert gateway.chat(key, model="small").status_code == 402
    assert gateway.chat(key, model="large").status_code == (200 if allowed else 400)
    assert [one.key for one in spare.requests] == [SHARED_KEY] * allowed
    assert ("test-model" in gateway.ask("GET", "/v1/models", key).text) is allowed


def test_a_cooldown_outlives_a_restart_but_not_a_reset(start, upstream):
    upstream.script(Reply.dead_key(), Reply.dead_key(), Reply.completion())
    first = start()
    both_fail(first)
    first.stop()

    second = start()
    assert second.chat(second.key).status_code == 503
    assert len(upstream.requests) == 2

    reset_health(second.store, "main")
    eventually(lambda: second.chat(second.key).status_code == 200)


def test_a_corrected_key_is_tried_at_once(start, upstream, monkeypatch):
    upstream.script(Reply.dead_key(), key=SHARED_KEY)
    first = start()
    both_fail(first)
    first.stop()

    monkeypatch.setenv("UPSTREAM_KEY", "fake-corrected-key-0003")
    second = start()

    assert second.chat(second.key).status_code == 200


def test_what_was_noted_while_the_clock_was_ahead_heals_with_the_clock(start, upstream):
    first, second = start(), start()
    upstream.script(Reply.dead_key())
    first.clock.advance(DAY_S)
    both_fail(first)
    second.chat(second.key)
    assert first.troubles()[0].blocking

    first.clock.advance(-DAY_S)
    upstream.script()
    assert [one.chat(one.key).status_code for one in (first, second)] == [200, 200]

    upstream.script(Reply.dead_key())
    both_fail(first)
    assert first.troubles()[0].cooldown_until < first.clock() + 31


@pytest.mark.parametrize("accounts", [1, 2])
def test_a_reset_lifts_any_cooldown_whatever_its_date(gateway, upstream, accounts):
    upstream.script(Reply.dead_key())
    gateway.clock.advance(DAY_S)
    keys = gateway.keys(accounts)
    assert all(gateway.chat(key).is_error for key in keys) and gateway.troubles()
    upstream.script()
    assert gateway.chat(keys[0]).status_code == 503

    reset_health(gateway.store, "main")

    eventually(lambda: gateway.chat(keys[0]).status_code == 200, 20)
