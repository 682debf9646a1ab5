"""The job. The store is real, and the clock is the test's."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from sqlalchemy import func, insert, select

from tellwhy_services.alerts import watch
from tellwhy_services.queries import calls, incidents
from tellwhy_services.queries.connections import list_connections
from tellwhy_services.queries.dark import dark_accounts
from tellwhy_services.queries.status import StatusCache
from tellwhy_services.settings import load_settings
from tellwhy_services.store import activity, observations, schema
from tellwhy_services.store.accounts import Accounts
from tellwhy_services.store.events import read_page
from tellwhy_services.store.requests import add_requests, revise_requests, withdraw_requests
from tests.support.calls import called, refused, traffic
from tests.support.gateway import add_account, config, connection

MINUTE, HOUR, DAY = 60, 3600, 86_400
T = int(time.time() - 3 * DAY) // 60 * 60
DARK, RECOVERED = "account_dark", "account_recovered"
OPENED, RESOLVED = "incident_opened", "incident_resolved"
DOWN, SHOP = "server_error", {"service": "shop"}


@pytest.fixture
def settings(tmp_path):
    """Dark after 900 s, and recovered after 120 s."""
    (path := tmp_path / "tellwhy.toml").write_text(config(connection("main", "http://127.0.0.1:1")))
    return load_settings(path)


def capped(at, account="a", **more):
    return called(at, account, "key_cap", own_key=True, **more)


def write(store, *records, by=add_requests):
    with store.write() as db:
        by(db, records)


def events(store, *names):
    return [
        one for one in read_page(store, limit=5000).events if one["event"] in names or not names
    ]


def announced(store):
    return [one["event"] for one in events(store)]


def play(settings, store, records, until, *, start=T, step=MINUTE, lag=lambda _: 0, replicas=1):
    """Each record arrives `lag` after its end. Gives each new event with the time of its check."""
    waiting = sorted(
        ((one.time + one.duration_s + lag(one), one.id, one) for one in records), reverse=True
    )
    raised, known = [], len(events(store))
    with ThreadPoolExecutor() as pool:
        for now in range(start + 10, until, step):
            arrived = []
            while waiting and waiting[-1][0] <= now:
                arrived.append(waiting.pop()[2])
            write(store, *arrived)
            list(pool.map(lambda at: watch.check(settings, store, at), [now] * replicas))
            raised += [(now - T, name) for name in announced(store)[known + len(raised) :]]
    return raised


def dark(settings, store, now):
    return [(one.account_id, one.failures) for one in dark_accounts(settings, store, now).accounts]


def partial_outage(**more):
    return (
        traffic(T, T + 5 * MINUTE, 40, **more)
        + traffic(T + 5 * MINUTE, T + 10 * MINUTE, 40, share=0.35, **more)
        + traffic(T + 10 * MINUTE, T + 25 * MINUTE, 40, **more)
    )


def test_replicas_that_race_raise_an_incident_once_and_the_replay_agrees(settings, store):
    records = partial_outage()
    raised = play(settings, store, records, T + 26 * MINUTE, replicas=3)

    assert [name for _, name in raised] == [OPENED, RESOLVED]
    assert raised[0][0] <= 8 * MINUTE
    failed = [one for one in records if one.code]
    opened, resolved = events(store)
    assert opened["request_id"] in {one.id for one in failed}
    told = {"kind": "errors", "connection": "main", "model": "big", "cause": "outage"}
    told |= {"requests": len(failed), "accounts": len({one.account_id for one in failed})}
    assert told.items() <= resolved["properties"].items()
    (live,) = incidents.list_incidents(settings, store).incidents
    (again,) = incidents.replay_incidents(settings, store, T + HOUR)
    assert (again.id, again.started_at, again.requests) == (live.id, live.started_at, len(failed))
    assert abs(again.resolved_at - live.resolved_at) < 10
    assert announced(store) == [OPENED, RESOLVED]
    periods = calls.calls_by_period(store, "main", ["big"], T, T + HOUR, 300)
    assert sum(one.failed for one in periods) == len(failed)
    assert sum(one.served for one in periods) == len(records) - len(failed)
    assert periods[0].first_output_s == pytest.approx(0.5, rel=0.1)


def test_a_providers_incident_neither_explains_nor_ends_the_operators_failure(
    settings, sqlite_store
):
    outage = traffic(T, T + 18 * MINUTE, 40, share=0.5, own_key=True)
    outage += traffic(T + 18 * MINUTE, T + 35 * MINUTE, 40, own_key=True)
    play(settings, sqlite_store, [*outage, called(T + MINUTE, "a", "bad_key")], T + 35 * MINUTE)
    told = [one for one in events(sqlite_store) if one["account_id"] == "a"]
    assert [(one["event"], one["properties"]["incident_id"]) for one in told] == [(DARK, None)]
    assert RESOLVED in announced(sqlite_store)


def test_a_step_that_fails_loses_nothing_and_repeats_nothing(settings, sqlite_store, monkeypatch):
    write(sqlite_store, *traffic(T, T + 5 * MINUTE, 40, share=0.5))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(watch, "_announce_dark", lambda *_: 1 / 0)
        watch.check(settings, sqlite_store, T + 6 * MINUTE)
    for now in (6, 6, 7):
        watch.check(settings, sqlite_store, T + now * MINUTE)
    assert announced(sqlite_store) == [OPENED]


LAGS = {
    "a sender is two hours behind": lambda one: 2 * HOUR + 25,
    "a queue is flushed at once": lambda one: T + 2 * HOUR + 30 - one.time,
    "half come late": lambda one: 2 * HOUR + 90 * (int(one.id[1:]) % 2),
}


@pytest.mark.parametrize("lag", LAGS.values(), ids=LAGS)
def test_what_is_sent_live_counts_however_late(settings, sqlite_store, lag):
    records, start = partial_outage(**SHOP), T + 2 * HOUR
    raised = play(settings, sqlite_store, records, start + 30 * MINUTE, start=start, lag=lag)
    assert [name for _, name in raised] == [OPENED, RESOLVED]
    (incident,) = incidents.list_incidents(settings, sqlite_store).incidents
    assert abs(incident.started_at - T - 5 * MINUTE) <= 2 * MINUTE
    assert incident.requests == pytest.approx(sum(bool(one.code) for one in records), rel=0.1)


def test_the_usual_failures_open_nothing_when_they_come_after_the_successes(settings, sqlite_store):
    records = traffic(T, T + 10 * MINUTE, 400, accounts=100, share=0.02, **SHOP)
    late = {"lag": lambda one: 100 * bool(one.code), "step": 20}
    assert play(settings, sqlite_store, records, T + 10 * MINUTE, **late) == []


def test_an_imported_file_is_only_replayed(settings, sqlite_store):
    write(sqlite_store, *partial_outage(imported=True, **SHOP), capped(T, imported=True, **SHOP))
    before = incidents.replay_incidents(settings, sqlite_store, time.time())
    watch.check(settings, sqlite_store, time.time())
    assert [one.kind for one in before] == ["errors"]
    assert incidents.replay_incidents(settings, sqlite_store, time.time()) == before
    assert (announced(sqlite_store), dark(settings, sqlite_store, T + DAY)) == ([], [("a", 1)])


def test_counts_and_streaks_follow_corrected_records(settings, store):
    served = [called(T + n * 8 * MINUTE, **SHOP) for n in range(1, 4)]
    wrong = [capped(T, "b", **SHOP), called(T, "c", DOWN, **SHOP)]
    write(store, called(T, "a", DOWN, **SHOP), *served, *wrong)
    watch.check(settings, store, T + 10 * MINUTE)

    failures = [called(one.time, "a", DOWN, id=one.id, **SHOP) for one in served]
    write(store, *failures, capped(T, "c", id=wrong[1].id, **SHOP), by=revise_requests)
    write(store, wrong[0].id, by=withdraw_requests)

    for _ in ("waiting", "added up"):
        (model,) = calls.calls_by_model(store, T, T + HOUR)["main"]
        assert (model.served, model.failed) == (0, 4)
        watch.check(settings, store, T + HOUR)
    assert dark(settings, store, T + HOUR) == [("c", 1), ("a", 4)]


def test_counts_are_exact_and_small_however_many_accounts_and_typos(settings, sqlite_store):
    typos = [called(T, "a", "unknown_model", model=f"typo-{number}") for number in range(9)]
    write(sqlite_store, *typos, *traffic(T, T + 50, 3600, accounts=3000))
    watch.check(settings, sqlite_store, T + 2 * MINUTE)
    with sqlite_store.read() as db:
        served, counts = db.execute(select(*schema.call_counts.c["served", "counts"])).one()
    assert (served, len(counts) < 500) == (3000, True)


def test_a_total_outage_is_one_incident_and_its_accounts_are_over_when_it_is(
    settings, sqlite_store
):
    store, status = sqlite_store, StatusCache(sqlite_store)
    outage = traffic(T, T + 25 * MINUTE, 30, accounts=4, share=1)
    # Too few calls for their model to join the incident.
    outage += [called(T + n * 9 * MINUTE, "rare", DOWN, model="rare") for n in range(3)]
    raised = play(settings, store, outage, T + 25 * MINUTE)

    assert [name for _, name in raised if name != DARK] == [OPENED, "connection_dark"]
    (incident_id,) = {one["properties"]["incident_id"] for one in events(store)}
    listed = dark_accounts(settings, store, T + 25 * MINUTE).accounts
    assert [one.incident_id for one in listed] == [incident_id] * 5
    (main,) = list_connections(settings, store)
    assert (main.state, main.incident_id, main.reason) == ("dark", incident_id, DOWN)
    status.refresh()
    assert [status.incident_on("main", model) is None for model in ("big", "other")] == [
        False,
        True,
    ]

    after = traffic(T + 25 * MINUTE, T + 45 * MINUTE, 30, accounts=2)
    play(settings, store, after, T + 45 * MINUTE, start=T + 25 * MINUTE)

    assert sorted(one["properties"]["served"] for one in events(store, RECOVERED)) == [
        0,
        0,
        0,
        1,
        1,
    ]
    assert {one["properties"]["incident_id"] for one in events(store)} == {incident_id}
    page = dark_accounts(settings, store, T + 45 * MINUTE)
    assert (page.total, page.total_not_yet, page.total_ended) == (0, 0, 3)
    report = incidents.incident_report(settings, store, incident_id)
    assert [one.served_since for one in report.harmed] == [False, False, True, True]
    write(store, called(T + HOUR, "account-0", "context_too_long"))
    assert incidents.incident_report(settings, store, incident_id).harmed == report.harmed
    assert [one.change for one in report.timeline] == ["opened", "dark", "serving", "resolved"]
    assert list_connections(settings, store)[0].state == "ok"


def test_accounts_that_go_dark_together_wait_for_their_incident(tmp_path, sqlite_store):
    (path := tmp_path / "quick.toml").write_text('[alerts]\ndark_after = "20s"')
    outage = traffic(T, T + 3 * MINUTE, 120, accounts=5, share=1)
    play(load_settings(path), sqlite_store, outage, T + 3 * MINUTE, step=10)
    (opened,) = events(sqlite_store, OPENED)
    explained = [one["properties"]["incident_id"] for one in events(sqlite_store, DARK)]
    assert explained == [opened["properties"]["incident_id"]] * 5


def test_a_dark_accounts_event_counts_its_failures_and_has_its_own_advice(settings, sqlite_store):
    later = [called(T + n, "a", DOWN, own_key=True) for n in (10, 20)]
    write(sqlite_store, called(T, "a", "bad_key", own_key=True), *later)
    watch.check(settings, sqlite_store, T + 1000)
    (told,) = (one["properties"] for one in events(sqlite_store, DARK))
    assert (told["failures"], dark(settings, sqlite_store, T + 1000)) == (3, [("a", 3)])
    assert "api_key_env" not in told["what_to_check"]


def test_three_timeouts_by_one_account_darken_only_that_account(settings, sqlite_store):
    hangs = [called(T + n * 8 * MINUTE, "a", "hang") for n in range(3)]
    raised = play(settings, sqlite_store, hangs, T + HOUR, step=300)
    assert [name for _, name in raised] == [DARK]
    assert list_connections(settings, sqlite_store)[0].state == "untried"


def test_a_reset_resolves_a_connections_incident(settings, sqlite_store):
    write(sqlite_store, *traffic(T, T + 20 * MINUTE, 10, accounts=0, share=1))
    watch.check(settings, sqlite_store, T + 21 * MINUTE)
    watch.reset_connection(settings, sqlite_store, "main", T + 22 * MINUTE)
    watch.check(settings, sqlite_store, T + 23 * MINUTE)
    assert announced(sqlite_store) == [OPENED, "connection_dark", RESOLVED, "connection_recovered"]
    assert list_connections(settings, sqlite_store)[0].state == "no_success"


@pytest.mark.parametrize("reason", ["key_cap", DOWN])
@pytest.mark.parametrize("relapse", [[1010], [1010, 1011, 1012], [1191]])
def test_recovery_is_announced_only_after_being_well_for_the_whole_wait(
    settings, sqlite_store, reason, relapse
):
    # The last relapse comes and goes between two checks.
    reasons = dict.fromkeys([10, 500, 910, *relapse], reason) | {
        min(relapse) - 10: None,
        1200: None,
    }
    records = [called(T + at, "a", why, own_key=True) for at, why in reasons.items()]
    raised = play(settings, sqlite_store, records, T + 1400, start=T + 880, step=10)
    assert raised == [(910, DARK), (1320, RECOVERED)]


def test_a_busy_account_recovers_despite_its_usual_few_failures(settings, sqlite_store):
    records = [capped(T - 900, "account-0")]
    records += traffic(T + 20, T + 300, 120, accounts=1, share=0.02, own_key=True)
    raised = play(settings, sqlite_store, records, T + 300, step=20)
    assert [name for _, name in raised] == [DARK, RECOVERED]


@pytest.mark.parametrize("failures", [1, 20])
@pytest.mark.parametrize("mend", ["it moves to its new key", "the connection serves another"])
def test_a_lasting_failure_is_over_once_it_is_disproved_and_has_stopped(
    settings, sqlite_store, mend, failures
):
    times, moves = range(T, T + failures * MINUTE, MINUTE), "new key" in mend
    records = [
        refused(at, "rotated_key", key_id="old")
        if moves
        else refused(at, "wrong_path", connection="main")
        for at in times
    ]
    records.append(called(T + 21 * MINUTE, "a" if moves else "b", key_id="new"))
    raised = play(settings, sqlite_store, records, T + 45 * MINUTE, step=150)
    assert [name for _, name in raised] == [DARK, RECOVERED]
    assert events(sqlite_store)[1]["properties"]["served"] == moves
    assert dark(settings, sqlite_store, T + HOUR) == []


def test_a_mended_account_is_over_and_a_removed_one_is_forgotten(settings, sqlite_store):
    store, now, status = sqlite_store, time.time(), StatusCache(sqlite_store)
    mended, removed = (add_account(settings, store)[0].id for _ in range(2))
    write(store, *(refused(now - HOUR, "subscription_past_due", one) for one in (mended, removed)))
    watch.check(settings, store, now)
    status.refresh()
    assert status.blocked(mended, "any").code == "subscription_inactive"

    with store.write() as db:
        activity.end_spells_of(db, [mended])
    Accounts(store, settings).remove(removed)
    write(store, refused(now, "subscription_past_due", removed))
    for wait in (1, 200, HOUR):
        watch.check(settings, store, now + wait)

    (recovered,) = events(store, RECOVERED)
    assert (recovered["account_id"], recovered["properties"]["served"]) == (mended, False)
    page = dark_accounts(settings, store, now + HOUR)
    assert (page.total, [one.account_id for one in page.ended]) == (0, [mended])
    assert announced(store) == [DARK, DARK, RECOVERED]


@pytest.mark.parametrize("served_at", [1010, 1500], ids=["well at once", "still dark"])
def test_an_alert_under_a_merged_accounts_old_id_ends_when_the_customer_is_served(
    settings, sqlite_store, served_at
):
    store, key_hash = sqlite_store, "ab" * 32
    old = Accounts(store, settings).add_forwarded(key_hash).id
    write(store, capped(T, old))
    watch.check(settings, store, T + 1000)
    Accounts(store, settings).import_rows({1: {"id": "a", "name": "Ann", "key_sha256": key_hash}})

    served = called(T + served_at, own_key=True)
    raised = play(settings, store, [served], T + 1700, start=T + 1000, step=10)

    assert {now for now, name in raised if name == RECOVERED} == {served_at + 120}
    ids = [old] if served_at == 1010 else [old, "a"]
    told = sorted((one["event"], one["account_id"]) for one in events(store))
    assert told == sorted((name, id_) for name in (DARK, RECOVERED) for id_ in ids)


def test_a_clock_that_was_a_day_ahead_hides_nothing_afterwards(settings, sqlite_store, monkeypatch):
    store, now = sqlite_store, time.time()
    with monkeypatch.context() as patch, store.write() as db:
        patch.setattr(observations, "time", SimpleNamespace(time=lambda: now + DAY))
        seen = observations.Observations()
        seen.add(called(now + DAY, own_key=True))
        seen.add(capped(now + DAY, "b"))
        seen.write(db)
    watch.check(settings, store, now + DAY + 70)

    write(store, capped(now), called(now, "b", own_key=True))
    write(store, *traffic(now - 300, now, 30, share=1))
    watch.check(settings, store, now + 70)

    assert (announced(store), dark(settings, store, now + 1000)[0]) == ([OPENED], ("a", 1))
    assert "b" not in dict(dark(settings, store, now + 2 * DAY))


def test_the_job_waits_for_a_clock_that_has_jumped_to_come_back(settings, monkeypatch):
    leads, checked = iter([0, DAY, 0, 0]), []
    clock = SimpleNamespace(monotonic=time.monotonic, thread_time=time.thread_time, lead=0)
    clock.time = lambda: time.time() + clock.lead

    def wait(seconds):
        """The clock is a day ahead for the length of one wait between checks."""
        if seconds >= 2:
            clock.lead = next(leads, 0)

    monkeypatch.setattr(watch, "time", clock)
    monkeypatch.setattr(watch, "check", lambda *given: checked.append(given[-1]))
    watch.job(settings, None)(SimpleNamespace(wait=wait, is_set=lambda: len(checked) == 4))
    assert max(checked) <= time.time()


def test_streaks_and_alerts_of_format_0005_carry_over(settings, store):
    """These rows are as release 0.1 wrote them, and as one of its replicas may write them again."""

    def old_replica_writes(kind, name, part, announced_since=None, **failure):
        latest = {"at": T, "lasting": True, "request_id": "old", **failure}
        streak = {"bursts": [[T, T, 1]], "latest": latest, "latest_lasting": latest}
        state = {"subject": [kind, name], part: streak, "total_failures": 1, "witnessed_at": T}
        row = {"kind": kind, "subject": name}
        with store.write() as db:
            values = {"may_count": True, "updated_at": T, "state": json.dumps(state)}
            db.execute(insert(schema.activity), row | values)
            if announced_since:
                db.execute(insert(schema.alerts), row | {"since": T, "fired_at": T + 900})

    cap = {"code": "allowance_exhausted", "cause": "quota", "reason": "key_cap"}
    old_replica_writes("account", "a", "on_key", T, **cap)
    old_replica_writes("connection", "main", "on_key", T, cause="credential", reason="bad_key")
    for _ in ("before the job has run", "and after"):
        assert dark(settings, store, T + HOUR) == [("a", 1)]
        assert list_connections(settings, store)[0].state == "dark"
        watch.check(settings, store, T + HOUR)
    assert announced(store) == []

    old_replica_writes("account", "b", "on_key", **cap)
    records = [called(T + HOUR, own_key=True), called(T + HOUR, "b")]
    play(settings, store, records, T + HOUR + 200, start=T + HOUR)

    told = [(one["event"], one["account_id"]) for one in events(store)]
    assert told == [(DARK, "b"), ("connection_recovered", None), (RECOVERED, "a")]
    with store.read() as db:
        assert db.scalar(select(func.count()).select_from(schema.activity)) == 0
