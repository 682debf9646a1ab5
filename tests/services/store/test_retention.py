import threading
import time
import uuid

import pytest
from loguru import logger
from sqlalchemy import func, select

from tellwhy._internal import Call, CapExhausted, RequestRecord
from tellwhy_services.settings import Settings
from tellwhy_services.settings.inspector import RetentionSection
from tellwhy_services.store import schema, usage
from tellwhy_services.store.clock import READING_INTERVAL_S
from tellwhy_services.store.events import read_page
from tellwhy_services.store.recorder import Recorder
from tellwhy_services.store.requests import add_requests
from tellwhy_services.store.retention import Pressure, Sweeper, read_pressure
from tellwhy_services.store.rows import OwnSpan
from tellwhy_services.store.writes import append_events, insert_new
from tests.support.gateway import add_account
from tests.support.records import record_request

DAY = 86_400
MB = 1_000_000


def sweeper(store, *sinks, **limits):
    return Sweeper(store, RetentionSection(**limits), list(sinks), threading.Event())


def run(job, seconds):
    for _ in range(seconds // READING_INTERVAL_S):
        job.step()


def column(store, wanted):
    with store.read() as db:
        return sorted(db.scalars(select(wanted)))


def kept(store, beginning=""):
    return [one for one in column(store, schema.requests.c.id) if one.startswith(beginning)]


def pressure(store):
    with store.read() as db:
        return read_pressure(db)


def fill(store, name, count, ago_s, **fields):
    """Records of about a kilobyte, one second apart."""
    start = time.time() - ago_s
    records = [
        RequestRecord(f"{name}-{n:05}", start + n, detail="x" * 800, **fields) for n in range(count)
    ]
    with store.write() as db:
        add_requests(db, records)
    return records


def add_owners(store, created_at, count=1):
    note = {"account_id": "a", "connection": "main", "own_key": False, "created_at": created_at}
    with store.write() as db:
        rows = [{"id": uuid.uuid4().hex, **note} for _ in range(count)]
        insert_new(db, schema.stored_responses, rows)


@pytest.fixture
def warnings():
    lines = []
    handler = logger.add(lambda line: lines.append(line.record["message"]), level="WARNING")
    yield lines
    logger.remove(handler)


def test_age_takes_successes_first_and_never_an_undelivered_event(store):
    now = time.time()
    for days in (1, 10, 40):
        at = now - days * DAY
        record_request(store, at, id=f"served-{days}")
        record_request(store, at, "bad_request", id=f"failed-{days}")
        record_request(store, at, id=f"covered-{days}", calls=(Call(at, 1, "failed"), Call(at)))
    with store.write() as db:
        append_events(db, [CapExhausted(1, False).to_wire() | {"time": "2001-01-01T00:00:00Z"}])

    sweeper(store, "a sink").remove_expired(now)
    assert kept(store) == ["covered-1", "covered-10", "failed-1", "failed-10", "served-1"]
    assert column(store, schema.failed_calls.c.request_id) == ["covered-1", "covered-10"]
    assert len(read_page(store).events) == 1
    sweeper(store).remove_expired(now)
    assert read_page(store).events == []


def test_age_takes_owners_of_old_responses_and_idle_accounts_that_are_not_ours(store):
    now = time.time()
    ours = add_account(Settings(), store)[0].id
    idle = {"kind": "account", "updated_at": now, "state": "{}"}
    streaks = [(ours, False), ("from-spans", False), ("dark", True)]
    with store.write() as db:
        insert_new(db, schema.streaks, [idle | {"subject": s, "watched": w} for s, w in streaks])
    for days in (0, 2):
        add_owners(store, now + days * DAY)

    sweeper(store).remove_expired(now + 32 * DAY)

    assert column(store, schema.stored_responses.c.created_at) == [now + 2 * DAY]
    assert column(store, schema.streaks.c.subject) == [ours, "dark"]


def test_size_thins_the_oldest_successes_and_keeps_every_failure_and_count(store, warnings):
    fill(store, "own failure", 500, 3 * DAY, code="bad_request")
    fill(store, "their failure", 1500, 3 * DAY, code="bad_request", service="shop")
    successes = fill(store, "success", 6000, DAY)

    sweeper(store, max_size="6MB").remove_excess(time.time())

    left = kept(store, "success")
    assert (len(kept(store)) - len(left), warnings) == (2000, [])
    assert 1200 < len(left) < 3500
    assert left == [one.id for one in successes[-len(left) :]]
    assert sum(column(store, schema.request_counts.c["count"])) == 8000
    assert pressure(store) == Pressure(pytest.approx(successes[-len(left)].time, abs=1))
    if store.path:
        with store.read() as db:
            assert usage.bytes_on_disk(db) < 6 * MB

    sweeper(store).remove_expired(time.time() + 7 * DAY)
    assert pressure(store) == Pressure()


def test_one_sweep_reaches_the_size_though_kept_failures_leave_pages_partly_empty(
    sqlite_store, warnings
):
    start = time.time() - DAY
    records = [
        RequestRecord(
            str(uuid.uuid4()), start + n, detail="x" * 300, code=None if n % 20 else "bad_request"
        )
        for n in range(30_000)
    ]
    with sqlite_store.write() as db:
        add_requests(db, records)

    sweeper(sqlite_store, max_size="3MB").remove_excess(time.time())

    assert {one.id for one in records if one.code} < set(kept(sqlite_store))
    with sqlite_store.read() as db:
        assert (usage.bytes_on_disk(db) < 3 * MB, warnings) == (True, [])


def test_failures_lose_their_spans_before_any_is_removed(sqlite_store, warnings):
    recorder, now = Recorder(sqlite_store), time.time()
    for n, record in enumerate(fill(sqlite_store, "failure", 2000, DAY, code="bad_request"), 1):
        attributes = {"tellwhy.request_id": record.id, "text": "x" * 800}
        recorder.add_span(OwnSpan(n, n, None, "POST", "server", n, n, attributes))
    assert recorder.write_waiting()

    sweeper(sqlite_store, max_size="4MB").remove_excess(now)
    assert len(kept(sqlite_store)) == 2000 > len(column(sqlite_store, schema.spans.c.seq))
    sweeper(sqlite_store, max_size="2MB").remove_excess(now)
    assert kept(sqlite_store)[-1] == "failure-01999" and len(kept(sqlite_store)) < 2000
    assert pressure(sqlite_store).failures_since
    assert "The oldest failures are removed early" in warnings[-1]


def test_a_flood_of_received_failures_pushes_out_none_of_the_gateways_records(sqlite_store):
    fill(sqlite_store, "own success", 10, 2 * DAY)
    fill(sqlite_store, "own failure", 300, 2 * DAY, code="bad_request")
    fill(sqlite_store, "theirs", 3000, DAY, code="bad_request", service="shop")
    sweeper(sqlite_store, max_size="2MB").remove_excess(time.time())
    assert len(kept(sqlite_store, "own")) == 310
    assert 500 < len(kept(sqlite_store, "theirs")) < 1500


def test_owners_of_responses_push_out_no_failure_and_the_operator_is_warned(store, warnings):
    add_owners(store, time.time(), 30_000)
    fill(store, "failure", 500, DAY, code="bad_request")

    sweeper(store, max_size="2MB").remove_excess(time.time())

    assert (len(kept(store)), len(column(store, schema.stored_responses.c.id))) == (500, 30_000)
    assert pressure(store) == Pressure(over_size=True)
    assert ["larger than retention.max_size" in line for line in warnings] == [True]
    sweeper(store).remove_excess(time.time())
    assert pressure(store) == Pressure()


def test_a_sample_measures_a_thinned_table(store, monkeypatch):
    fill(store, "old", 4000, DAY, code="bad_request")
    fill(store, "new", 1000, 3600)
    with store.write() as db:
        db.execute(
            schema.requests.delete().where(
                schema.requests.c.seq % 7 > 0, schema.requests.c.seq < 4000
            )
        )
        sets = usage.row_sets([], time.time())
        exact = usage.measure(db, sets, MB)
        monkeypatch.setattr(usage, "_SAMPLE_ROWS", 200)
        monkeypatch.setattr(usage, "_SAMPLE_RUNS", 100)
        sampled = usage.measure(db, sets, MB)
    assert sampled != exact
    assert dict(sampled) == pytest.approx(dict(exact), rel=0.1)


def test_a_clock_that_is_ahead_for_a_moment_expires_nothing_and_its_records_are_re_dated(
    store, monkeypatch
):
    real, job = time.time, sweeper(store)
    record_request(store, real() - 6.5 * DAY, id="nearly expired")
    with monkeypatch.context() as ahead:
        ahead.setattr(time, "time", lambda: real() + DAY)
        run(job, seconds=30)
        call = Call(time.time(), connection="main", operation="chat")
        record_request(store, time.time(), "rate_limited", id="misdated", calls=(call,))
    run(job, seconds=40)

    assert kept(store) == ["misdated", "nearly expired"]
    for latest in (
        schema.requests.c.time,
        schema.request_counts.c.minute,
        schema.call_batches.c.minute,
    ):
        assert real() - 120 < column(store, func.max(latest))[0] <= real()
    assert sum(column(store, schema.request_counts.c["count"])) == 2


@pytest.mark.parametrize(
    ("right_for_s", "behind_s", "ages_s"),
    [
        (0, DAY, [0, 3600]),
        (0, 400 * DAY, [0]),
        pytest.param(0, 1200, range(0, 1800, 200), id="steady traffic"),
        pytest.param(600, 3600, [0], id="set back while running"),
    ],
)
def test_a_clock_that_is_behind_re_dates_nothing(
    sqlite_store, monkeypatch, right_for_s, behind_s, ages_s
):
    now, job = time.time(), sweeper(sqlite_store)
    for age_s in ages_s:
        record_request(sqlite_store, now - age_s)
    run(job, right_for_s)
    monkeypatch.setattr(time, "time", lambda: now - behind_s)
    run(job, seconds=70)
    assert column(sqlite_store, schema.requests.c.time) == sorted(now - age for age in ages_s)
