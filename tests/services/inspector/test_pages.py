"""What the pages say for each way in. The browser's tests cover how they behave."""

import html
import re
import time

import pytest
from starlette.testclient import TestClient

from tellwhy._internal import RequestRecord
from tellwhy_services.inspector.app import create_app
from tellwhy_services.settings import Settings
from tellwhy_services.store.accounts import Accounts
from tellwhy_services.store.requests import add_requests
from tellwhy_services.store.schema import sequences
from tellwhy_services.store.writes import append_events
from tests.support.gateway import add_account
from tests.support.records import record_request

MAIN = {"name": "main", "base_url": "http://127.0.0.1:1/v1"}
IN_FRONT = [MAIN | {"forward_keys": True}]


@pytest.fixture
def store(sqlite_store):
    return sqlite_store


def client_for(store, connections):
    app = create_app(Settings(connections=connections), store)
    return TestClient(app, base_url="http://localhost:4318")


@pytest.mark.parametrize(
    ("connections", "first_step"),
    [
        ([MAIN], "tellwhy accounts add"),
        (IN_FRONT, "a key that your own gateway knows"),
        ([], "OTEL_EXPORTER_OTLP_ENDPOINT=http://localhost:4318\n"),
    ],
)
def test_an_empty_store_is_explained_for_its_own_way_in(settings, store, connections, first_step):
    client = client_for(store, connections)
    assert first_step in client.get("/").text
    for page in ("/", "/accounts"):
        assert ("accounts add" in client.get(page).text) == (connections == [MAIN])


def test_a_forwarded_key_is_not_called_shared(settings, store):
    theirs = Accounts(store, settings).add_forwarded("ab" * 32).id
    ours = add_account(settings, store)[0].id
    client = client_for(store, IN_FRONT)
    assert "forwarded to main" in client.get(f"/accounts/{theirs}").text
    assert "<dd>shared" in client.get(f"/accounts/{ours}").text


@pytest.mark.parametrize(
    ("name", "value", "shown"),
    [
        ("since", "2026-03-01T10:30:00.871234+01:00", "since</span> 2026-03-01 09:30:00 UTC"),
        ("since", "0001-01-01T00:00:00+23:00", "0001-01-01T00:00:00+23:00"),
        ("since", "<last week>", "&lt;last week&gt;"),
        ("dark_for_s", 83.076, "dark for</span> 1 minute 23 seconds"),
        ("dark_for_s", "long", "dark for s</span> long"),
        ("limit_usd", 30.0, "limit</span> $30"),
        ("trialing", False, "trialing</span> no"),
    ],
)
def test_an_events_values_are_shown_in_words(client, store, name, value, shown):
    event = {"id": "1", "event": "paused", "time": "2026-03-02T00:00:00Z", "account_id": None}
    with store.write() as db:
        append_events(db, [event | {"request_id": None, "properties": {name: value}}])
    assert shown in client.get("/events").text


def test_beside_a_spike_stray_failures_stay_a_small_part_of_their_bar(client, store):
    quiet, codes = time.time() - 7200, ["rate_limited", "bad_request", *[None] * 98]
    records = [RequestRecord(f"quiet-{n}", quiet, code=code) for n, code in enumerate(codes)]
    records += [RequestRecord(f"spike-{n}", quiet + 3600, cancelled=True) for n in range(5000)]
    with store.write() as db:
        add_requests(db, records)
    drawn = re.findall(r'<rect class="(\w+)".*? height="([\d.]+)%"', client.get("/").text)
    heights = {code: float(height) for code, height in drawn}
    assert 0 < heights["rate_limited"] + heights["bad_request"] < heights["ok"] / 5


def test_pages_say_when_records_were_thinned(client, store):
    record_request(store, time.time(), account_id="ann")
    pages = ("/", "/accounts/ann", "/search?q=nothing")
    assert not any("were thinned" in client.get(page).text for page in pages)
    with store.write() as db:
        db.execute(sequences.insert().values(name="retention.successes_since", value=1_700_000_000))
    assert all(
        "2023-11-14 22:13:20 UTC</time> were thinned" in client.get(one).text for one in pages
    )


def test_a_request_links_to_its_trace_and_names_its_key_and_the_status_that_went_out(
    settings, store
):
    account = add_account(settings, store)[0]
    _, key, _ = Accounts(store, settings).add_key(account.id, name="mobile app")
    known = {"account_id": account.id, "key_id": key.id, "status": 200, "upstream_status": 429}
    request_id = record_request(store, time.time(), "rate_limited", trace_id="ab" * 16, **known)
    linked = Settings(
        inspector={"trace_url": 'https://grafana.example/explore?q={"id":"{trace_id}"}'}
    )
    client = TestClient(create_app(linked, store), base_url="http://localhost")

    page = html.unescape(client.get(f"/requests/{request_id}").text)

    assert f'https://grafana.example/explore?q={{"id":"{"ab" * 16}"}}' in page
    assert f"mobile app ({key.id})" in page
    assert "200 went out, although the work failed. The provider answered 429." in page
