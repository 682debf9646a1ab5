"""What the pages say for each way in. The browser's tests cover how they behave."""

import re
import time

import pytest
from starlette.testclient import TestClient

from tellwhy._internal import RequestRecord
from tellwhy_services.inspector.app import create_app
from tellwhy_services.settings import Settings
from tellwhy_services.store.accounts import Accounts
from tellwhy_services.store.requests import add_requests
from tellwhy_services.store.writes import append_events
from tests.support.gateway import add_account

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
