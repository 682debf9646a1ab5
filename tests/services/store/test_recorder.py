import time

from sqlalchemy import select, text

from tellwhy._internal import RequestRecord
from tellwhy_services.store import schema
from tellwhy_services.store.recorder import Recorder


def rows(store, table):
    with store.read() as db:
        return db.execute(select(table)).all()


def record(request_id, code=None, **values):
    return RequestRecord(request_id, time.time(), code=code, **values)


def rename(store, old, new):
    with store.write() as db:
        db.execute(text(f"ALTER TABLE {old} RENAME TO {new}"))


def test_while_the_store_is_away_successes_push_out_no_failure_and_all_are_counted(store):
    recorder = Recorder(store, queue_size=3)
    rename(store, "requests", "away")
    for number in range(10):
        recorder.add_request(record(f"ok-{number}"))
    recorder.add_request(record("failed", "rate_limited"))
    assert not recorder.write_waiting()
    failing_for_s = store.unwritable_for_s()
    assert not recorder.write_waiting()
    assert store.unwritable_for_s() > failing_for_s > 0

    rename(store, "away", "requests")
    assert (recorder.write_waiting(), store.unwritable_for_s()) == (True, 0)

    assert {row.id for row in rows(store, schema.requests)} == {"failed", "ok-0", "ok-1", "ok-2"}
    totals = {(row.metric, row.label): row.value for row in rows(store, schema.totals)}
    assert (totals["requests", "ok"], totals["requests", "rate_limited"]) == (10, 1)
    assert totals["dropped", "requests store_backlog"] >= 7


def test_a_record_that_the_database_refuses_costs_no_other(store):
    recorder = Recorder(store)
    for request in (record("a"), record("refused", model="\ud800"), record("b")):
        recorder.add_request(request)

    assert recorder.write_waiting()

    assert {row.id for row in rows(store, schema.requests)} == {"a", "b"}
