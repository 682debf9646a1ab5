"""More than the gateway should take."""

from concurrent.futures import ThreadPoolExecutor
from threading import Event

from tellwhy.testing import Reply
from tellwhy_services.gateway import app
from tellwhy_services.settings.gateway import Rate
from tests.support.processes import eventually


def test_one_account_cannot_fill_the_gateway(start, upstream):
    gateway, may_answer = start(gateway="max_requests = 4"), Event()
    upstream.script(
        lambda one: (one.json()["user"] == "other" or may_answer.wait(60)) and Reply.completion()
    )
    with ThreadPoolExecutor() as pool:
        held = [pool.submit(gateway.chat, gateway.key, user="greedy") for _ in range(2)]
        eventually(lambda: len(upstream.requests) == 2)
        excess = gateway.chat(gateway.key, user="other")
        other = gateway.chat(gateway.add_account()[1], user="other")
        may_answer.set()
    assert (excess.json()["error"]["code"], other.status_code) == ("rate_limited", 200)
    assert [call.result().status_code for call in held] == [200, 200]


def test_a_flood_of_bad_keys_is_counted_but_not_stored(start, monkeypatch):
    monkeypatch.setattr(app, "_STORED_REFUSALS", Rate(3, 3600))
    gateway = start()
    assert {gateway.chat(f"tw_guess_number_{n}").status_code for n in range(20)} == {401}
    assert gateway.story(gateway.chat(gateway.key))[0].code is None
    assert len(gateway.rows("requests", code="key_invalid")) == 3
    assert [row.value for row in gateway.rows("totals", label="key_invalid")] == [20]


def test_readiness_fails_while_draining(gateway):
    assert gateway.http.get(f"{gateway.url}/readyz").status_code == 200
    gateway.gateway.draining = True
    assert [
        gateway.http.get(f"{gateway.url}/{probe}").status_code for probe in ("readyz", "healthz")
    ] == [503, 200]
