"""GET /v1/status."""

import time

import pytest

from tellwhy.testing import Reply
from tellwhy_services.alerts.incident import Incident
from tellwhy_services.gateway import status
from tellwhy_services.store.accounts import Accounts, Status
from tellwhy_services.store.incidents import write_incidents
from tests.support.gateway import connection
from tests.support.processes import eventually

OWN_KEY = "fake-own-upstream-key-0002"


@pytest.fixture(autouse=True)
def _quick_refresh(monkeypatch):
    monkeypatch.setattr(status, "_REFRESH_S", 0.02)


def status_of(gateway, key):
    gateway.recorder.write_waiting()
    response = gateway.ask("GET", "/v1/status", key)
    assert response.status_code == 200
    return response.json()


def becomes(gateway, key, wanted):
    return eventually(lambda: (found := status_of(gateway, key))["status"] == wanted and found)


def open_incident(gateway, name, *models):
    began = time.time() - 60
    times = {"started_at": began, "opened_at": began + 30}
    incident = Incident(id="inc_1", kind="errors", connection=name, models=list(models), **times)
    with gateway.store.write() as db:
        write_incidents(db, [incident])
    return began


def test_an_incident_shows_to_those_whose_models_it_touches_and_names_no_connection(
    start, upstream, spare
):
    gateway = start(
        connection("provider-a", upstream.url, 'models = ["big*"]') + connection("b", spare.url),
        gateway='rate_limit = "1/hour"',
    )
    _, elsewhere = gateway.add_account(upstream_key=OWN_KEY, connection="b")
    assert status_of(gateway, gateway.key) == {"status": "ok", "incidents": [], "blocked": None}

    began = open_incident(gateway, "provider-a", "big")

    found = becomes(gateway, gateway.key, "degraded")
    (shown,) = found["incidents"]
    assert (shown["id"], shown["kind"], shown["models"]) == ("inc_1", "errors", ["big"])
    assert time.strftime("%H:%M UTC", time.gmtime(began)) in shown["message"]
    assert "provider-a" not in str(found)
    assert status_of(gateway, elsewhere)["status"] == "ok"
    upstream.script(Reply(500))
    assert shown["message"] in gateway.chat(gateway.key, model="big").json()["error"]["message"]


def test_a_blocked_account_is_told_why_until_it_is_mended(gateway, upstream):
    accounts = Accounts(gateway.store, gateway.settings)
    account, key = gateway.add_account(upstream_key=OWN_KEY, limit_usd=30)
    upstream.script(Reply.capped_key())
    refused = gateway.chat(key).json()["error"]

    assert becomes(gateway, key, "blocked")["blocked"].items() <= refused.items()
    accounts.change(account.id, limit_usd=60)
    becomes(gateway, key, "ok")
    accounts.change(account.id, status=Status.PAST_DUE)
    assert "past due" in becomes(gateway, key, "blocked")["blocked"]["message"]
    assert gateway.ask("GET", "/v1/status", "tw_of-nobody").status_code == 401


def test_a_revoked_key_does_not_block_its_accounts_other_keys(gateway):
    accounts = Accounts(gateway.store, gateway.settings)
    _, key, secret = accounts.add_key(gateway.account.id, "web")
    accounts.revoke_key(gateway.account.id, "web")

    record, _, _ = gateway.story(eventually(lambda: (one := gateway.chat(secret)).is_error and one))

    cache = gateway.gateway._statuses._cache
    eventually(lambda: cache.blocked(record.account_id, record.key_id))
    assert (record.key_id, status_of(gateway, gateway.key)["status"]) == (key.id, "ok")


def test_a_forwarded_key_that_we_have_never_seen_is_checked_upstream(start, upstream):
    gateway = start(connection("main", upstream.url, "forward_keys = true"))
    upstream.script(Reply.json(401, {"error": {"message": "Invalid API key"}}), key="sk-made-up")

    assert status_of(gateway, "sk-of-a-customer")["status"] == "ok"
    assert gateway.ask("GET", "/v1/status", "sk-made-up").status_code == 401


def test_a_forwarded_key_learns_only_of_the_models_that_its_upstream_lists_for_it(start, upstream):
    gateway = start(connection("main", upstream.url, "forward_keys = true"))
    gateway.add_account(key=(key := "sk-of-a-customer-0123456789"))
    open_incident(gateway, "main", "open/big", "tuned-for-bob")

    def lists(*names):
        upstream.script(Reply.json(200, {"data": [{"id": name} for name in names]}))

    lists("open/*", "small")
    assert becomes(gateway, key, "degraded")["incidents"][0]["models"] == ["open/big"]
    lists("small")
    assert status_of(gateway, key)["status"] == "ok"
    upstream.script(Reply(500))
    assert becomes(gateway, key, "degraded")["incidents"][0]["models"] == []
