"""When alerts open and close. The store is real, and the clock is the test's."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tellwhy._internal import ConnectionFailure, RequestRecord
from tellwhy_services import alerts
from tellwhy_services.queries.connections import list_connections
from tellwhy_services.settings import load_settings
from tellwhy_services.store.accounts import Accounts
from tellwhy_services.store.events import read_page
from tellwhy_services.store.requests import add_requests
from tests.support.gateway import add_account, config, connection
from tests.support.records import record_request

CAP, OUTAGE, SERVED = "allowance_exhausted", "upstream_unavailable", None
DARK, RECOVERED = "account_dark", "account_recovered"


@pytest.fixture
def settings(tmp_path):
    """Dark after 900 s, and recovered after 120 s."""
    (path := tmp_path / "tellwhy.toml").write_text(config(connection("main", "http://127.0.0.1:1")))
    return load_settings(path)


def announced(store):
    return [event["event"] for event in read_page(store).events]


def play(settings, store, calls, until, start=10):
    """`calls` has codes by their time. Gives each event with the check that raised it."""
    raised = []
    for now in range(start, until, 10):
        for at in filter(lambda at: now - 10 < at <= now, calls):
            record_request(store, at, calls[at], account_id="a")
        alerts.check(settings, store, now)
        raised += [(now, name) for name in announced(store)[len(raised) :]]
    return raised


@pytest.mark.parametrize("code", [CAP, OUTAGE])
@pytest.mark.parametrize("relapse", [[1010], [1010, 1011, 1012], [1191]])
def test_recovery_is_announced_only_after_being_well_for_the_whole_wait(
    settings, sqlite_store, code, relapse
):
    # The last relapse comes and goes between two checks.
    first_success = min(relapse) - 10
    calls = dict.fromkeys([10, 11, 12], code) | {first_success: SERVED}
    calls |= dict.fromkeys(relapse, code) | {1200: SERVED}
    assert play(settings, sqlite_store, calls, 1400) == [(910, DARK), (1320, RECOVERED)]


def test_an_account_that_keeps_relapsing_does_not_flap(settings, sqlite_store):
    calls = dict.fromkeys([10, 11, 12], OUTAGE)
    calls |= {at: SERVED if at % 100 else OUTAGE for at in range(950, 2000, 50)}
    assert play(settings, sqlite_store, calls, 2000) == [(910, DARK)]


def test_a_busy_account_recovers_despite_its_usual_few_failures(settings, sqlite_store):
    record_request(sqlite_store, 1, CAP, account_id="a")
    for now in range(1000, 1300, 10):
        alerts.check(settings, sqlite_store, now)
        calls = [RequestRecord(f"{now}-{n}", now + n / 10, 2, account_id="a") for n in range(50)]
        calls.append(RequestRecord(f"{now}", now + 5, account_id="a", code="rate_limited"))
        with sqlite_store.write() as db:
            add_requests(db, calls)
    assert announced(sqlite_store) == [DARK, RECOVERED]


def test_the_third_stray_failure_is_announced_once_by_replicas_that_race(settings, store):
    for count in (1, 2, 3):
        record_request(store, count, "rate_limited", account_id="a")
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda _: alerts.check(settings, store, 1000), range(3)))
        assert announced(store) == [DARK] * (count == 3)


def test_a_removed_account_is_neither_dark_nor_recovered(settings, sqlite_store):
    account_id = add_account(settings, sqlite_store)[0].id
    record_request(sqlite_store, 1, CAP, account_id=account_id)
    alerts.check(settings, sqlite_store, 1000)
    Accounts(sqlite_store, settings).remove(account_id)
    record_request(sqlite_store, 2, CAP, account_id=account_id)
    for now in (2000, 3000):
        alerts.check(settings, sqlite_store, now)
    assert announced(sqlite_store) == [DARK]


def test_a_connection_through_all_its_states(settings, store):
    def failure(reason):
        return {"code": OUTAGE, "connection_failures": (ConnectionFailure("main", reason),)}

    hang = {"cancelled": True, "unanswered_s": 10}
    steps = [
        (1, None, "never_called", 0),
        (2, hang, "no_success", 0),
        (3, {}, "ok", 0),
        (4, failure("server_error"), "untried", 0),
        # A blip days later starts afresh.
        *[(200_000 + n, failure("server_error"), ["untried", "failing"][n], 0) for n in (0, 1)],
        (200_010, {}, "ok", 0),
        *[(200_020 + n, hang, ["ok", "ok", "not_answering"][n], 0) for n in range(3)],
        (201_000, None, "dark", 1),
        (201_001, {}, "ok", 1),
        (201_200, failure("bad_key"), "failing", 1),
        (201_300, {}, "ok", 1),
        (201_420, None, "ok", 2),
    ]
    for now, fields, state, events in steps:
        if fields is not None:
            record_request(store, now, connection="main", **fields)
        alerts.check(settings, store, now)
        assert list_connections(settings, store, now)[0].state == state, now
        assert announced(store) == ["connection_dark", "connection_recovered"][:events], now


@pytest.mark.parametrize("served_at", [1010, 1500], ids=["well at once", "still dark"])
def test_an_alert_under_a_merged_accounts_old_id_ends_when_the_customer_is_served(
    settings, sqlite_store, served_at
):
    accounts, key_hash = Accounts(sqlite_store, settings), "ab" * 32
    old = accounts.add_forwarded(key_hash).id
    record_request(sqlite_store, 10, CAP, account_id=old)
    alerts.check(settings, sqlite_store, 1000)
    accounts.import_rows({1: {"id": "a", "name": "Ann", "key_sha256": key_hash}})

    raised = play(settings, sqlite_store, {served_at: SERVED}, 1700, start=1010)

    assert {now for now, name in raised if name == RECOVERED} == {served_at + 120}
    events = [(one["event"], one["account_id"]) for one in read_page(sqlite_store).events]
    ids = [old] if served_at == 1010 else [old, "a"]
    assert sorted(events) == sorted((name, id_) for name in (DARK, RECOVERED) for id_ in ids)
