import time

import jsonschema
import pytest

from tellwhy_services.demo.day import fill
from tellwhy_services.store.accounts import Accounts
from tellwhy_services.store.encryption import decrypt
from tests.support.records import record_request

ADMIN = {"authorization": "Bearer the-admin-token-000001"}


@pytest.fixture
def settings(settings, monkeypatch):
    monkeypatch.setenv("TELLWHY_ADMIN_TOKEN", ADMIN["authorization"].split()[1])
    return settings


def test_each_answer_fits_the_openapi_document_and_each_page_renders(client, settings, store):
    fill(settings, store, time.time())
    document, (failure,) = (
        client.get("/openapi.json").json(),
        client.get("/api/failures?limit=1").json()["failures"],
    )
    for path, methods in document["paths"].items():
        if "get" in methods:
            known = failure["account_id" if "accounts" in path else "request_id"]
            response = client.get(path.replace("{id}", known), params={"q": failure["sentence"]})
            schema = methods["get"]["responses"]["200"]["content"]["application/json"]["schema"]
            assert response.status_code == 200, path
            jsonschema.validate(response.json(), schema | {"components": document["components"]})
            if "dark" not in path and "overview" not in path:
                page = client.get(
                    path.removeprefix("/api").replace("{id}", known), params={"q": known}
                )
                assert (page.status_code, "<main" in page.text) == (200, True), path


def test_the_overview_counts_and_failures_page_without_gaps(client, store):
    now = time.time()
    made = [record_request(store, now - 60, "rate_limited", model="a") for _ in range(5)]
    record_request(store, now - 7200, "bad_request", model="b")
    record_request(store, now)

    overview = client.get("/api/overview?since=1h").json()
    assert (
        overview["requests"],
        overview["failures"]["rate_limited"],
        overview["causes"][0]["count"],
    ) == (6, 5, 5)
    listed, before = [], ""
    while before is not None:
        page = client.get(
            "/api/failures", params={"since": "1h", "limit": 2, "before": before}
        ).json()
        listed, before = listed + [one["request_id"] for one in page["failures"]], page["next"]
    assert listed == made[::-1]
    assert len(client.get("/api/failures?model=b").json()["failures"]) == 1


def test_a_billing_system_manages_an_account(client, settings, store):
    created = client.post(
        "/api/accounts", headers=ADMIN, json={"name": "Ann", "status": "trialing"}
    )
    path = f"/api/accounts/{created.json()['id']}"
    plan = {
        "status": "active",
        "limit_usd": 30,
        "connection": "provider",
        "upstream_key": " fake-own-key-0002\n",
    }
    changed = client.patch(path, headers=ADMIN, json=plan)
    account = Accounts(store, settings).find("Ann")

    assert (created.status_code, account.limit_usd, decrypt(account.sealed_upstream_key)) == (
        201,
        30,
        "fake-own-key-0002",
    )
    assert "fake-own" not in changed.text + client.get(path).text
    assert client.post("/api/accounts", headers=ADMIN, json={"name": "Ann"}).status_code == 409
    assert client.post(f"{path}/rotate", headers=ADMIN).json()["key"] != created.json()["key"]
    assert [client.delete(path, headers=ADMIN).status_code for _ in range(2)] == [200, 404]


@pytest.mark.parametrize(
    ("path", "body", "status", "named"),
    [
        ("/api/failures?limit=0", None, 400, "limit"),
        ("/api/failures?since=yesterday", None, 400, "time span"),
        ("/api/failures?code=502", None, 400, "not a code"),
        ("/api/requests/%00", None, 404, "No single request"),
        ("/api/accounts", '{"name": "A", "limit": 1}', 400, "limit"),
        ("/api/accounts", '{"name": "A", "limit_usd": 1}', 400, "upstream key"),
        ("/api/accounts", " " * 2**20, 413, "KiB"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_mistake_is_named(client, path, body, status, named):
    response = client.post(path, headers=ADMIN, content=body) if body else client.get(path)
    assert (response.status_code, named in response.json()["detail"]) == (status, True)
