"""Alerts, metrics and retention."""

import threading
import time

from sqlalchemy import select

from tellwhy._internal import ConnectionFailure
from tellwhy._runtime.events import CapExhausted, to_wire
from tellwhy_services import alerts
from tellwhy_services.settings.retention import RetentionSection
from tellwhy_services.store import schema
from tellwhy_services.store.events import read_page
from tellwhy_services.store.retention.sweeper import Sweeper
from tellwhy_services.store.writes import append_events
from tests.support.gateway import add_account
from tests.support.records import record_request

DAY = 86_400


def announced(store):
    return [event["event"] for event in read_page(store).events]


def test_an_account_is_announced_once_each_way_and_does_not_flap(settings, store):
    account_id = add_account(settings, store)[0].id
    steps = [
        *(
            (1, "allowance_exhausted", 0),
            (800, "", 0),
            (1000, "", 1),
            (1100, "allowance_exhausted", 1),
        ),
        # One success among failures is no recovery.
        *((1200, None, 1), (1210, "allowance_exhausted", 1), (1500, "", 1), (2500, "", 1)),
        *((3000, None, 1), (3200, "", 2), (9000, "", 2)),
    ]
    for now, outcome, count in steps:
        if outcome != "":
            record_request(store, now, outcome, account_id=account_id)
        alerts.check(settings, store, now)
        assert announced(store) == ["account_dark", "account_recovered"][:count], now


def test_a_connection_is_announced_and_shows_in_the_metrics(client, settings, store):
    dead = (ConnectionFailure("provider", "bad_key"),)
    record_request(
        store, 1, "upstream_unavailable", model="chosen-by-a-caller", connection_failures=dead
    )
    metrics = client.get("/metrics").text
    for now in (1000, 1001):
        alerts.check(settings, store, now)
    record_request(store, 1500, connection="provider")
    for now in (2000, 3000):
        alerts.check(settings, store, now)
    assert announced(store) == ["connection_dark", "connection_recovered"]
    assert 'tellwhy_connection_up{connection="provider"} 0' in metrics
    assert 'tellwhy_requests_total{code="upstream_unavailable"} 1' in metrics
    assert "chosen" not in metrics


def kept(store):
    with store.read() as db:
        return set(db.scalars(select(schema.requests.c.id)))


def test_age_takes_successes_first_and_never_an_undelivered_event(store):
    now = time.time()
    made = {
        (days, code): record_request(store, now - days * DAY, code)
        for days in (1, 10, 40)
        for code in (None, "bad_request")
    }
    with store.write() as db:
        append_events(db, [to_wire(CapExhausted(1, False)) | {"time": "2001-01-01T00:00:00Z"}])

    Sweeper(store, RetentionSection(), ["a sink"], threading.Event()).remove_expired(now)
    assert kept(store) == {made[1, None], made[1, "bad_request"], made[10, "bad_request"]}
    assert len(announced(store)) == 1
    Sweeper(store, RetentionSection(), [], threading.Event()).remove_expired(now)
    assert announced(store) == []


def test_size_takes_successes_before_older_failures(sqlite_store):
    failure = record_request(sqlite_store, time.time() - DAY, "bad_request")
    successes = {
        record_request(sqlite_store, time.time() - 7200 + n, detail="x" * 9000) for n in range(200)
    }
    Sweeper(sqlite_store, RetentionSection(max_size="1MB"), [], threading.Event()).remove_excess()
    assert failure in kept(sqlite_store)
    assert len(successes & kept(sqlite_store)) < 110


def test_a_stray_failure_is_not_announced_and_the_third_is(settings, store):
    account_id = add_account(settings, store)[0].id
    for count in (1, 2, 3):
        record_request(store, count, "rate_limited", account_id=account_id)
        alerts.check(settings, store, DAY)
        assert len(announced(store)) == (count == 3)
