import time
from functools import partial

import jsonschema
import pytest
from starlette.testclient import TestClient

from tellwhy._internal import Call, Evidence, judge
from tellwhy_services.demo.day import Day
from tellwhy_services.errors import InputError, SetupError, StoreUnavailable
from tellwhy_services.inspector.app import create_app
from tellwhy_services.store import schema
from tellwhy_services.store.accounts import Accounts
from tellwhy_services.store.encryption import decrypt
from tests.support.gateway import add_account
from tests.support.records import record_request

ADMIN = {"authorization": "Bearer the-admin-token-000001"}


@pytest.fixture
def settings(settings, monkeypatch):
    monkeypatch.setenv("TELLWHY_ADMIN_TOKEN", ADMIN["authorization"].split()[1])
    return settings


def test_a_request_is_answered_with_exactly_these_values(client, settings, store):
    """Written out, because the OpenAPI document is made from the same types as the answers."""
    account = add_account(settings, store, "Ann")[0]
    recorded = {
        "duration_s": 0.25,
        "status": 503,
        "cause": "outage",
        "reason": "unreachable",
        "sentence": "It is down. (req 1)",
        "detail": "cannot connect",
        "account_id": account.id,
        "connection": "provider",
        "model": "m",
        "trace_id": "ab" * 16,
    }
    only_in_the_story = {"transport_code": "ENOTFOUND", "route": "/v1/responses", "stream": True}
    only_in_the_story["fault"] = "operator"
    code = "upstream_unavailable"
    request_id = record_request(store, 1_700_000_000.5, code, **recorded, **only_in_the_story)
    listed = recorded | {
        "request_id": request_id,
        "time": "2023-11-14T22:13:20.500Z",
        "summary": "The upstream's host name does not resolve",
        "outcome": "failed",
        "code": code,
        "account_name": "Ann",
        "basis": None,
        "service": None,
    }

    assert client.get("/api/failures").json() == {
        "failures": [listed],
        "next": None,
        "previous": None,
        "total": 1,
        "offset": 0,
        "not_stored": 0,
    }
    story = client.get(f"/api/requests/{request_id}").json()
    assert story.items() >= (listed | only_in_the_story).items()
    assert story["verdict_from"] == "gateway"
    assert story["attempts"] == [listed | {"number": 1}]
    assert "base_url of connection provider" in story["what_to_check"]


def test_the_openapi_document_tells_what_the_server_does(client, settings, store):
    Day(settings, store, time.time(), hours=0.25).fill()
    document = client.get("/openapi.json").json()
    for component in document["components"]["schemas"].values():
        component["additionalProperties"] = False
    (failure,) = client.get("/api/failures?limit=1&code=allowance_exhausted").json()["failures"]

    (incident,) = client.get("/api/incidents?open=true").json()["incidents"]
    ids = {"accounts": failure["account_id"], "incidents": incident["id"]}
    key_id = client.get(f"/api/requests/{failure['request_id']}").json()["key_id"]

    def assert_documented(operation, response):
        responses = operation["responses"]
        told = responses.get(str(response.status_code), responses["default"])["content"]
        shape = told[response.headers["content-type"]]["schema"]
        jsonschema.validate(response.json(), shape | {"components": document["components"]})

    served = [route for route in client.app.routes if route.path.startswith("/api/")]
    assert len(served) == sum(map(len, document["paths"].values()))
    # Removing comes last, and a key is revoked before its account is rotated or removed.
    last = ("revoke_key", "rotate_key", "remove_account")
    for route in sorted(served, key=lambda one: last.index(one.name) if one.name in last else -1):
        (method,) = route.methods - {"HEAD"}
        operation = document["paths"][route.path_format][method.lower()]
        known = ids.get(route.path.split("/")[2], failure["request_id"])
        path = route.path_format.format(id=known, key_id=key_id)
        call = partial(client.request, method, path, headers=ADMIN)
        query = [one for one in operation["parameters"] if one["in"] == "query"]
        required = {one["name"]: failure["sentence"] for one in query if one["required"]}
        field = "note" if "acknowledge" in path else "name"
        body = {field: f"By {method}"} if "requestBody" in operation else None

        response = call(params=required, json=body)
        assert str(response.status_code) in operation["responses"], route.path
        assert_documented(operation, response)
        if required or body:
            assert call(json=body and {field: 1}).status_code == 400, route.path
        for one in query:
            if "minimum" in one["schema"]:
                refused = call(params=required | {one["name"]: one["schema"]["minimum"] - 1})
                assert (refused.status_code, one["name"] in refused.text) == (400, True)
                assert_documented(operation, refused)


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
    assert (listed, page["total"], page["offset"]) == (made[::-1], 5, 4)
    back = client.get(
        "/api/failures", params={"since": "1h", "limit": 2, "after": page["previous"]}
    )
    assert [one["request_id"] for one in back.json()["failures"]] == listed[2:4]
    assert len(client.get("/api/failures?model=b").json()["failures"]) == 1


def test_a_list_says_how_many_counted_failures_have_no_record(client, store):
    kept, deleted = (record_request(store, time.time(), "key_invalid") for _ in range(2))
    with store.write() as db:
        db.execute(schema.requests.delete().filter_by(id=deleted))
    overview = client.get("/api/overview").json()
    page = client.get("/api/failures", params={"since": overview["since"]}).json()
    assert (overview["failures"]["key_invalid"], page["not_stored"]) == (2, 1)
    assert [one["request_id"] for one in page["failures"]] == [kept]


def test_a_connections_failures_include_those_that_a_backup_covered(client, store):
    now = time.time()
    verdict = judge(Evidence("provider", reason="overloaded"))
    failed = Call(now, 0.1, "failed", "provider", "m", "chat", verdict=verdict)
    served = Call(now, 0.2, "served", "backup", "m", "chat", stream=True, first_output_s=0.16)
    covered = record_request(store, now, connection="backup", model="m", calls=(failed, served))
    lost = record_request(store, now - 1, "rate_limited", connection="provider")
    record_request(store, now, "key_invalid", reason="missing_key", inference=False)

    def listed(**wanted):
        return client.get("/api/failures", params=wanted).json()["failures"]

    first, second = listed(connection="provider", since="1h")
    assert (first["request_id"], second["request_id"]) == (covered, lost)
    assert first["summary"] == "The provider is overloaded on provider, but a later call worked"
    assert (listed(connection="backup"), listed()) == ([], [second])
    models = client.get("/api/models").json()
    assert (models["provider"][0]["covered"], models["backup"][0]["first_output_s"]) == (1, 0.16)
    calls = client.get(f"/api/requests/{covered}").json()["calls"]
    assert [(one["connection"], one["fault"]) for one in calls] == [
        ("provider", "upstream"),
        ("backup", None),
    ]


def test_only_the_admin_token_acknowledges(client, store):
    lasting = {"account_id": "ann/1", "lasting": True, "fault": "customer", "operation": "chat"}
    record_request(store, time.time() - 3600, "allowance_exhausted", **lasting)
    path, note = "/api/accounts/ann/1/acknowledge", {"note": "Sales has called."}
    assert client.post(path, json=note).status_code == 401
    assert client.post(path.removeprefix("/api"), data=note).status_code == 403
    assert client.get("/api/dark").json()[0]["acknowledged"] is None
    assert client.post(path, json={"note": "x" * 1001}, headers=ADMIN).status_code == 400
    assert client.post(path, json=note, headers=ADMIN).status_code == 200
    assert client.get("/api/dark").json()[0]["acknowledged"]["note"] == note["note"]
    assert client.post("/api/incidents/inc_0/acknowledge", headers=ADMIN).status_code == 404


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
    record_request(store, time.time(), account_id=account.id)
    assert [client.delete(path, headers=ADMIN).status_code for _ in range(2)] == [200, 404]
    assert client.get(path).status_code == 404

    record_request(store, time.time(), "key_invalid", account_id="team/7", service="shop")
    seen = client.get("/api/accounts/team%2F7").json()
    assert (seen["registered"], seen["name"], seen["dark"]["code"]) == (False, None, "key_invalid")


@pytest.mark.parametrize(
    ("error", "status"), [(SetupError, 500), (StoreUnavailable, 503), (InputError, 400)]
)
def test_each_error_has_its_status_in_the_api_and_on_a_page(
    settings, sqlite_store, monkeypatch, error, status
):
    def refuse():
        raise error("Mend `this`.")

    client = TestClient(create_app(settings, sqlite_store), base_url="http://localhost")
    monkeypatch.setattr(sqlite_store, "read", refuse)
    answer, page = client.get("/api/overview"), client.get("/")
    assert (answer.status_code, answer.json()["detail"]) == (status, "Mend `this`.")
    assert (page.status_code, "Mend <code>this</code>." in page.text) == (status, True)


@pytest.mark.parametrize(
    ("path", "body", "status", "named"),
    [
        ("/api/failures?limit=0", None, 400, "limit"),
        ("/api/failures?since=lately", None, 400, "time span"),
        ("/api/failures?since=1h&until=2h", None, 400, "backwards"),
        ("/api/failures?before=1", None, 400, "next"),
        ("/api/failures?account=nobody", None, 404, "nobody"),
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
