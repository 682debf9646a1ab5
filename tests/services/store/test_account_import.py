import json
import time
from urllib.parse import quote

import pytest
from sqlalchemy import insert, select
from starlette.testclient import TestClient

from tellwhy_services.errors import InputError, NotFound
from tellwhy_services.inspector.app import create_app
from tellwhy_services.settings import Settings
from tellwhy_services.settings.gateway import Rate
from tellwhy_services.store import schema
from tellwhy_services.store.accounts import Accounts, Key, RowErrors, Status, hash_key, repository
from tests.support.gateway import SECRET, config, connection
from tests.support.processes import eventually
from tests.support.records import record_request

ANN, BOB, CY = (f"sk-fake-key-of-{name}-0123456789" for name in ("ann", "bob", "cy"))
OWN = {"upstream_key": "fake-own-upstream-key-0002", "connection": "provider"}
SETTINGS = Settings(
    connections=[
        {"name": "provider", "base_url": "http://127.0.0.1:1/v1"},
        {"name": "theirs", "base_url": "http://127.0.0.1:1/v1", "forward_keys": True},
    ]
)


def hashed(key):
    return hash_key(key.encode())


def active(account):
    return {key.hash: key.name for key in account.active_keys}


@pytest.fixture
def accounts(store, monkeypatch):
    monkeypatch.setenv("TELLWHY_SECRET_KEY", SECRET)
    return Accounts(store, SETTINGS)


def load(accounts, *rows, **options):
    outcomes = accounts.import_rows(dict(enumerate(rows, start=1)), **options)
    return [outcome.result for outcome in outcomes.values()]


def test_a_second_run_writes_nothing_and_a_later_one_only_what_differs(accounts):
    rows = [
        {"id": "cus_1", "name": "Ann", "key": ANN, "rate_limit": Rate(10, 5), "limit_usd": 30},
        {"name": "Bob", "key_sha256": hashed(BOB).upper(), **OWN},
        {"id": "42", "name": "Cy", "status": Status.PENDING},
    ]
    assert load(accounts, *rows, dry_run=True) == ["added"] * 3
    assert accounts.all() == []
    assert load(accounts, *rows) == ["added"] * 3
    ann, bob, cy = accounts.all()
    assert (ann.id, *active(ann), ann.rate_limit) == ("cus_1", hashed(ANN), Rate(10, 5))
    assert (bob.keys, cy.keys) == ((Key(hashed(BOB), minted=False),), ())

    assert load(accounts, *rows) == ["unchanged"] * 3
    assert accounts.changed_after(cy.revision) == []

    later = [{"id": "cus_1", "name": "Ann Ltd", "key": CY}, {"name": "Bob", "key": BOB}]
    assert load(accounts, *later) == ["updated", "unchanged"]
    (ann,) = accounts.changed_after(cy.revision)
    assert (ann.name, ann.limit_usd, *active(ann)) == ("Ann Ltd", 30, hashed(CY))


def test_rows_with_one_id_are_one_customers_keys(accounts):
    def rows(**keys):
        return [
            {"id": "cus_1", "name": "Ann", "key": key, "key_name": n} for n, key in keys.items()
        ]

    seen = [accounts.add_forwarded(hashed(key)) for key in (ANN, BOB)]
    assert load(accounts, *rows(web=ANN, mobile=BOB)) == ["updated"]
    (ann,) = accounts.all()
    assert active(ann) == {hashed(ANN): "web", hashed(BOB): "mobile"}
    assert [one.name for one in accounts.changed_after(seen[1].revision)] == [None, None, "Ann"]

    _, added, _ = accounts.add_key("cus_1", None)
    assert load(accounts, *rows(mobile=BOB, web=ANN)) == ["unchanged"]
    load(accounts, *rows(mobile=CY))
    assert list(active(accounts.find("Ann"))) == [hashed(ANN), added.hash, hashed(CY)]

    accounts.revoke_key("cus_1", "mobile")
    with pytest.raises(RowErrors) as raised:
        load(accounts, *rows(web=ANN, mobile=CY))
    assert list(raised.value.problems) == [2]


def test_unnamed_keys_are_replaced_together_and_a_name_alone_joins_no_rows(accounts):
    def rows(*keys, **more):
        return [{"name": "Ann", "key": key, **more} for key in keys]

    with pytest.raises(RowErrors, match="If they are one customer"):
        load(accounts, *rows(ANN, BOB))
    load(accounts, *rows(ANN, BOB, id="1"))
    load(accounts, *rows(BOB, CY, id="1"))
    assert list(active(accounts.find("1"))) == [hashed(BOB), hashed(CY)]


def test_every_bad_row_is_named_and_nothing_is_imported(accounts):
    load(accounts, {"id": "cus_1", "name": "Ann", "key": ANN})
    before = accounts.all()
    rows = {
        "": {"id": "cus_2", "name": "Bob", "key": BOB},
        "Line 1 has the same id": {"id": "cus_2", "name": "Other"},
        "Line 1 has the same name": {"name": "Bob"},
        "Line 1 gives this account another name": {"id": "cus_2", "name": "Bo", "key": CY},
        "on line 1 has this key": {"name": "A", "key_sha256": hashed(BOB)},
        "cus_1 has this key": {"name": "B", "key": ANN},
        "cus_1 is already named so": {"id": "cus_3", "name": "Ann"},
        "has this name as its id": {"name": "cus_1"},
        "has this id as its name": {"id": "Ann", "name": "C"},
        "too short": {"name": "D", "key": "sk-1234"},
        "masked": {"name": "E", "key": "sk-fake-********************6789"},
        "Keep one": {"name": "F", "key": CY, "key_sha256": hashed(CY)},
        "64 hexadecimal digits": {"name": "G", "key_sha256": CY},
        "hash of an empty text": {"name": "H", "key_sha256": hashed("")},
        "e-mail address": {"id": "ann@acme.example", "name": "I"},
        "or a key": {"id": CY, "name": "J", "key": CY},
        "The name holds the key": {"name": CY, "key": CY},
        "Give key or key_sha256": {"name": "L", "key_name": "web"},
        "No connection is named": {"name": "K", **OWN, "connection": CY},
    }

    with pytest.raises(RowErrors) as raised:
        load(accounts, *rows.values())

    problems = raised.value.problems
    assert list(problems) == list(range(2, len(rows) + 1))
    for told, problem in zip(list(rows)[1:], problems.values(), strict=True):
        assert told in problem
        assert "sk-" not in problem
    assert accounts.all() == before


def test_an_old_file_does_not_bring_back_a_rotated_key_or_its_limit(accounts):
    row = {"id": "cus_1", "name": "Ann", "key": ANN}
    load(accounts, row | {"limit_usd": 30})
    rotated, _ = accounts.rotate("cus_1")
    assert (rotated.keys[0].minted, rotated.limit_usd) == (True, None)

    with pytest.raises(RowErrors, match="stays revoked"):
        load(accounts, row)
    with pytest.raises(InputError, match="A limit only words the message"):
        accounts.change("cus_1", limit_usd=30)


def test_a_key_that_only_the_upstream_can_replace_is_not_rotated(store):
    accounts = Accounts(store, Settings(connections=SETTINGS.connections[1:]))
    with pytest.raises(InputError, match="Replace the key at the upstream"):
        accounts.rotate(accounts.add_forwarded(hashed(ANN)).id)


@pytest.mark.parametrize("known_before", [False, True])
def test_a_forwarded_keys_past_follows_it_to_the_operators_id(accounts, store, known_before):
    if known_before:
        load(accounts, {"id": "cus_1", "name": "Ann", "key": BOB})
    seen = accounts.add_forwarded(hashed(ANN))
    cap = {"code": "allowance_exhausted", "cause": "quota", "reason": "key_cap", "own_key": True}
    record_request(store, time.time() - 5, account_id=seen.id, **cap)
    with store.write() as db:
        owned = {"account_id": seen.id, "connection": "theirs", "own_key": True, "created_at": 1}
        db.execute(insert(schema.stored_responses).values(id="resp_1", **owned))

    assert load(accounts, {"id": "cus_1", "name": "Ann", "key": ANN}) == ["updated"]

    gone, ann = accounts.changed_after(seen.revision)
    assert (gone.id, gone.keys, ann.id, *active(ann)) == (seen.id, (), "cus_1", hashed(ANN))
    assert accounts.all() == [ann] == [accounts.add_forwarded(hashed(ANN))]
    with store.read() as db:
        for table in (schema.requests, schema.stored_responses):
            assert db.scalars(select(table.c.account_id)).all() == ["cus_1"]

    # A gateway uses the old id until it next reads the accounts.
    record_request(store, time.time() - 1, account_id=seen.id, **cap)
    dark = TestClient(create_app(SETTINGS, store), "http://localhost").get("/api/dark?for=0").json()
    assert [(one["account_id"], one["code"]) for one in dark] == [("cus_1", cap["code"])]


def test_only_a_change_that_mends_or_cancels_an_account_ends_its_dark_spell(accounts, store):
    client = TestClient(create_app(SETTINGS, store), "http://localhost")
    cap = {"code": "allowance_exhausted", "cause": "quota", "reason": "key_cap", "own_key": True}
    changes = {
        "renamed": {"name": "Other"},
        "late": {"status": Status.PAST_DUE},
        "faster": {"rate_limit": Rate(1, 1)},
        "paying": {"status": Status.ACTIVE},
        "cancelled": {"status": Status.CANCELLED},
        "raised": {"limit_usd": 60},
        "rekeyed": {"upstream_key": "fake-other-upstream-key"},
        "shared": {"upstream_key": None},
    }
    for name in changes:
        accounts.add(id=name, name=name, status=Status.TRIALING, limit_usd=30, **OWN)
        record_request(store, time.time() - 5, account_id=name, **cap)

    load(accounts, *({"id": name, "name": name} | one for name, one in changes.items()))

    dark = client.get("/api/dark?for=0").json()
    assert {one["account_id"] for one in dark} == {"renamed", "late", "faster"}


def test_ids_can_be_added_to_accounts_that_were_imported_without(accounts):
    load(accounts, {"name": "Ann", "key": ANN, "status": Status.CANCELLED})
    assert load(accounts, {"id": "cus_1", "name": "Ann", "key": ANN}) == ["updated"]
    assert [(one.id, one.status) for one in accounts.all()] == [("cus_1", "cancelled")]


def test_a_change_made_while_an_import_is_planned_is_kept(accounts, monkeypatch):
    load(accounts, {"name": "Ann", "key": ANN})
    plan = repository.ChangeSet.add_or_change_all

    def plan_then_cancel(self, rows):
        monkeypatch.setattr(repository.ChangeSet, "add_or_change_all", plan)
        accounts.change("Ann", status=Status.CANCELLED)
        return plan(self, rows)

    monkeypatch.setattr(repository.ChangeSet, "add_or_change_all", plan_then_cancel)
    load(accounts, {"name": "Ann", "rate_limit": Rate(1, 1)})

    ann = accounts.find("Ann")
    assert (ann.status, ann.rate_limit) == ("cancelled", Rate(1, 1))


def test_the_api_takes_the_same_fields_and_ids_of_any_shape(accounts, store, monkeypatch):
    monkeypatch.setenv("TELLWHY_ADMIN_TOKEN", "fake-admin-token-0123456789")
    headers = {"authorization": "Bearer fake-admin-token-0123456789"}
    client = TestClient(create_app(SETTINGS, store), "http://localhost", headers=headers)

    for account_id in ("42", "auth0|5f7c", "gid://shop/Customer/7", "Zoë #1? 5%"):
        given = {"id": account_id, "name": "Ann", "key": ANN, "rate_limit": "5/second"}
        created = client.post("/api/accounts", json=given)
        assert created.json().items() >= (given | {"key": None}).items()
        again = client.post("/api/accounts", json={"id": account_id, "name": "Other"})
        assert again.status_code == 409

        path = f"/accounts/{quote(account_id, safe='')}"
        client.patch(f"/api{path}", json={"key_sha256": hashed(BOB), "rate_limit": None})
        stored = accounts.find(account_id)
        assert (*active(stored), stored.rate_limit) == (hashed(BOB), None)
        request_id = record_request(store, time.time(), "rate_limited", account_id=account_id)
        assert request_id in client.get("/api/failures", params={"account": account_id}).text
        assert request_id in client.get(path).text
        assert client.post(f"/api{path}/rotate").json()["id"] == account_id
        added = client.post(f"/api{path}/keys", json={"name": "web"}).json()
        assert active(accounts.find(account_id))[hashed(added["key"])] == "web"
        left = client.delete(f"/api{path}/keys/{added['key_id']}").json()["keys"]
        assert [key["name"] for key in left if key["active"]] == [None]
        assert client.delete(f"/api{path}").status_code == 200
        with pytest.raises(NotFound):
            accounts.find(account_id)

    short = client.post("/api/accounts", json={"name": "Bob", "key": "sk-1234"})
    assert (short.status_code, "sk-1234" in short.text) == (400, False)


def test_a_running_gateway_serves_imported_keys_at_their_own_rates(serve, cli, upstream):
    gateway = serve(config(connection("main", upstream.url), gateway="drain_s = 0"))
    good = f"id,name,key,rate_limit\ncus_1,Ann,{ANN},1/hour\ncus_2,Bob,{BOB},\n"

    refused = cli("accounts", "import", "-", input=f"{good}cus_3,Cy,sk-1234,\ncus_4,Di,{CY},a\n")
    assert refused.returncode == 2
    assert ["line 4" in refused.stderr, "line 5" in refused.stderr] == [True, True]
    assert "sk-" not in refused.stdout + refused.stderr
    planned = json.loads(cli("accounts", "import", "-", "--dry-run", "--json", input=good).stdout)
    assert [change["name"] for change in planned["changes"]] == ["Ann", "Bob"]
    assert gateway.chat(ANN).status_code == 401

    imported = cli("accounts", "import", "-", "--json", input=good)

    assert json.loads(imported.stdout) == {"added": 2, "updated": 0, "unchanged": 0}
    assert [gateway.chat(key).status_code for key in (ANN, ANN, BOB, BOB)] == [200, 429, 200, 200]
    assert cli.json("accounts", "set", "cus_1", "--no-rate-limit")["rate_limit"] is None
    eventually(lambda: gateway.chat(ANN).status_code == 200)
    stored = b"".join(path.read_bytes() for path in (cli.folder / ".tellwhy").iterdir())
    assert ANN.encode() not in stored

    del cli.env["TELLWHY_SECRET_KEY"]
    own_key = ("--connection", "main", "--upstream-key-env", "UPSTREAM_KEY")
    unshared = cli("accounts", "set", "cus_1", *own_key)
    assert unshared.returncode == 2
    assert "a secret from TELLWHY_SECRET_KEY, and this process has none" in unshared.stderr
    assert list(cli.home.rglob("secret.key")) == []
