"""Keys, subscriptions and the rate limit, in that order, ahead of any upstream call."""

import gzip
import json
import random
import uuid
import zlib

import pytest
from sqlalchemy import text

from tellwhy_services.gateway.body import zstd
from tellwhy_services.store.accounts import Accounts, Status
from tests.support.gateway import CHAT, connection
from tests.support.processes import eventually


def code(response):
    return response.json()["error"]["code"]


@pytest.mark.parametrize(
    "headers", [{}, {"authorization": "Bearer"}, {"authorization": "Bearer tw_of-nobody-at-all"}]
)
def test_a_missing_or_unknown_key_gets_the_whole_envelope(gateway, upstream, headers):
    response = gateway.http.post(f"{gateway.url}/v1/chat/completions", json=CHAT, headers=headers)

    assert response.status_code == 401
    assert response.json() == {
        "error": {
            "code": "key_invalid",
            "message": "Your Acme API key is not recognised.",
            "action": "Copy a fresh one from the dashboard.",
            "url": "https://acme.example/dashboard",
            "type": "authentication_error",
            "param": None,
            "reason": "unknown_key" if "tw_" in str(headers) else "missing_key",
            "request_id": str(uuid.UUID(response.headers["x-request-id"])),
        }
    }
    assert response.headers["cache-control"] == "private, no-store"
    assert response.headers["x-should-retry"] == "false"
    assert upstream.requests == []


@pytest.mark.parametrize(
    ("status", "says", "asks"),
    [
        ("past_due", "past due", "card"),
        ("cancelled", "cancelled", "Resubscribe"),
        ("pending", "not active", "billing"),
        ("none", "not active", "billing"),
    ],
)
def test_an_inactive_subscription_says_which_kind(gateway, upstream, status, says, asks):
    _, key = gateway.add_account(status=status)

    response = gateway.chat(key, model=None)

    assert (response.status_code, code(response)) == (402, "subscription_inactive")
    assert says in response.json()["error"]["message"]
    assert asks in response.json()["error"]["action"]
    assert upstream.requests == []


def test_a_trial_is_served_as_soon_as_it_is_added(gateway):
    assert gateway.chat(gateway.add_account(status="trialing")[1]).status_code == 200


def test_changes_to_an_account_apply_without_a_restart(gateway):
    accounts = Accounts(gateway.store, gateway.settings)
    assert gateway.chat(gateway.key).status_code == 200

    accounts.change(gateway.account.id, status=Status.PAST_DUE)
    eventually(lambda: gateway.chat(gateway.key).status_code == 402)

    _, new_key = accounts.rotate(gateway.account.id)
    assert gateway.chat(new_key).status_code == 402
    assert gateway.chat(gateway.key).status_code == 401

    accounts.remove(gateway.account.id)
    eventually(lambda: gateway.chat(new_key).status_code == 401)


def test_the_key_that_we_know_is_used_and_each_is_revoked_alone(gateway):
    accounts = Accounts(gateway.store, gateway.settings)
    _, key, secret = accounts.add_key(gateway.account.id, "web")

    assert gateway.chat("a-sign-in-token", {"x-api-key": secret}).status_code == 200

    accounts.revoke_key(gateway.account.id, key.id)
    refused = eventually(lambda: (one := gateway.chat(secret)).status_code == 401 and one)
    assert gateway.story(refused)[0].account_id == gateway.account.id
    assert gateway.chat(secret, {"x-api-key": gateway.key}).status_code == 200


@pytest.mark.parametrize("header", [{"upgrade": "websocket"}, {"sec-websocket-key": "a2V5"}])
def test_a_websocket_is_declined_with_426_and_is_no_failure(gateway, header):
    response = gateway.ask("GET", "/v1/responses", headers={"connection": "Upgrade", **header})

    assert response.status_code == 426
    assert gateway.chat(gateway.key).status_code == 200
    assert [row.code for row in eventually(lambda: gateway.rows("requests"))] == [None]


def test_a_route_that_is_not_served_is_recorded_as_a_side_call(start, upstream):
    gateway = start(connection("main", upstream.url, 'protocols = ["chat"]'))
    probe = gateway.http.head(f"{gateway.url}/")
    others = [gateway.ask("POST", path) for path in ("/api/event_logging/batch", "/v1/responses")]

    records = [gateway.story(response)[0] for response in (probe, *others)]

    assert {(one.reason, one.inference) for one in records} == {("unknown_route", False)}
    assert [one.account_id for one in records] == [None, gateway.account.id, gateway.account.id]


def test_a_compressed_body_goes_upstream_as_it_was_written(gateway, upstream):
    noise = random.Random(1).randbytes(300_000).hex()
    for user in ("Hi", noise, " " * (1 << 20)):
        body = json.dumps(CHAT | {"user": user}).encode()
        for name, codec in {"gzip": gzip, "deflate": zlib, "zstd": zstd}.items():
            whole = codec.compress(body)
            statuses = [
                gateway.ask(
                    "POST", "/v1/chat/completions", headers={"content-encoding": name}, content=one
                ).status_code
                for one in (whole[:-2], whole + b"more", body, whole)
            ]
            assert (statuses, upstream.requests[-1].body == body) == ([400, 400, 400, 200], True)


def test_the_rate_limit_is_per_account_and_says_how_long_to_wait(start, upstream):
    gateway = start(gateway='rate_limit = "2/minute"')

    *served, refused = (gateway.chat(gateway.key) for _ in range(3))

    assert [response.status_code for response in served] == [200, 200]
    assert (refused.status_code, code(refused)) == (429, "rate_limited")
    assert refused.headers["x-should-retry"] == "true"
    assert 1 <= int(refused.headers["retry-after"]) <= 30
    assert f"Wait {refused.headers['retry-after']} second" in refused.json()["error"]["action"]
    assert len(upstream.requests) == 2
    assert gateway.chat(gateway.add_account()[1]).status_code == 200


def test_an_unreadable_store_is_never_called_a_bad_key(gateway):
    def rename(old, new):
        with gateway.store.write() as db:
            db.execute(text(f"ALTER TABLE {old} RENAME TO {new}"))

    rename("accounts", "away")
    assert code(gateway.chat("tw_perhaps-added-a-moment-ago")) == "upstream_unavailable"
    gateway.clock.advance(240)
    assert gateway.chat(gateway.key).status_code == 200

    gateway.clock.advance(61)
    assert code(gateway.chat(gateway.key)) == "upstream_unavailable"
    probes = {"readyz": 503, "health/readiness": 503, "healthz": 200, "health/liveliness": 200}
    assert {one: gateway.http.get(f"{gateway.url}/{one}").status_code for one in probes} == probes

    rename("away", "accounts")
    assert gateway.chat(gateway.key).status_code == 200
    assert code(gateway.chat("tw_perhaps-added-a-moment-ago")) == "key_invalid"
    assert gateway.http.get(f"{gateway.url}/readyz").status_code == 200


def test_the_id_is_always_minted_and_the_callers_own_is_recorded(gateway):
    response = gateway.chat(gateway.key, {"x-request-id": "mine-1"})

    record, spans, _ = gateway.story(response)
    assert uuid.UUID(record.id).version == 4
    assert record.client_request_id == "mine-1"
    assert spans["server"].attributes["tellwhy.client_request_id"] == "mine-1"
