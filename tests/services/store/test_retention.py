import threading
import time

from sqlalchemy import select

from tellwhy._internal import RequestRecord
from tellwhy._runtime.events import CapExhausted, to_wire
from tellwhy_services.settings import Settings
from tellwhy_services.settings.inspector import RetentionSection
from tellwhy_services.store import schema
from tellwhy_services.store.events import read_page
from tellwhy_services.store.requests import add_requests
from tellwhy_services.store.responses import Owner, read_owners, write_owners
from tellwhy_services.store.retention import Sweeper
from tellwhy_services.store.writes import append_events
from tests.support.gateway import add_account
from tests.support.records import record_request

DAY = 86_400


def announced(store):
    return [event["event"] for event in read_page(store).events]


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


def test_size_takes_successes_before_older_failures_and_no_more_than_it_must(sqlite_store):
    now = time.time()
    failure = record_request(sqlite_store, now - DAY, "bad_request")
    successes = [RequestRecord(f"{n:03}", now - 7200 + n, detail="x" * 9000) for n in range(200)]
    with sqlite_store.write() as db:
        add_requests(db, successes)
    write_owners(sqlite_store, {"resp_1": Owner("a", "main", False, now - 30 * DAY)})

    Sweeper(sqlite_store, RetentionSection(max_size="1MB"), [], threading.Event()).remove_excess()

    left = sorted(kept(sqlite_store) - {failure})
    assert failure in kept(sqlite_store)
    # The gateway's share is 750 KB, of which the empty tables take about 200.
    assert 45 <= len(left) <= 750_000 / 9000
    assert left == [record.id for record in successes[-len(left) :]]
    assert list(read_owners(sqlite_store, ["resp_1"])) == ["resp_1"]


def test_received_records_push_out_none_of_the_gateways(sqlite_store):
    own = record_request(sqlite_store, time.time() - DAY)
    received = [
        RequestRecord(str(n), time.time(), service="shop", code="bad_request", detail="x" * 9000)
        for n in range(200)
    ]
    with sqlite_store.write() as db:
        add_requests(db, received)
    Sweeper(sqlite_store, RetentionSection(max_size="1MB"), [], threading.Event()).remove_excess()
    assert own in kept(sqlite_store)
    assert 50 < len(kept(sqlite_store)) < 112


def test_age_takes_owners_of_old_responses_and_idle_accounts_that_are_not_ours(store):
    now = time.time()
    ours = add_account(Settings(), store)[0].id
    for account_id in (ours, "from-spans"):
        record_request(store, now, account_id=account_id)
    write_owners(store, {f"{days}": Owner("a", "main", False, now + days * DAY) for days in (0, 2)})

    Sweeper(store, RetentionSection(), [], threading.Event()).remove_expired(now + 32 * DAY)

    assert list(read_owners(store, ["0", "2"])) == ["2"]
    with store.read() as db:
        assert db.scalars(select(schema.activity.c.subject)).all() == [ours]
