"""The one way in for request records: the gateway's own, and those made from received spans."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace
from sqlalchemy import select

from tellwhy._internal import RequestRecord
from tellwhy_services.alerts import watch
from tellwhy_services.queries.dark import dark_accounts
from tellwhy_services.settings import load_settings
from tellwhy_services.store import schema, tally
from tellwhy_services.store.events import read_page
from tellwhy_services.store.requests import add_requests, read_requests, revise_requests
from tests.support.gateway import config, connection

DAY = 86_400
CAP = {"code": "allowance_exhausted", "cause": "quota", "reason": "key_cap", "lasting": True}


@pytest.fixture
def settings(tmp_path):
    (path := tmp_path / "tellwhy.toml").write_text(config(connection("main", "http://127.0.0.1:1")))
    return load_settings(path)


def record(request_id, ago_s=0, **fields):
    return RequestRecord(request_id, time.time() - ago_s, **{"account_id": "theirs"} | fields)


def write(store, *records, with_=add_requests):
    with store.write() as db:
        return [one.id for one in with_(db, records)]


def dark(settings, store):
    found = dark_accounts(settings, store, time.time() + 100, for_s=0).accounts
    return [(one.account_id, one.code, one.failures) for one in found]


def counted(store):
    """By code in the minutes' counts, and the sum in the metrics."""
    counts = {}
    with store.read() as db:
        for code, count in db.execute(select(*schema.request_counts.c["code", "count"])):
            counts[code] = counts.get(code, 0) + count
        return counts, sum(tally.read_totals(db)[tally.REQUESTS].values())


def announced(settings, store):
    watch.check(settings, store, time.time() + DAY)
    return [(event["event"], event["account_id"]) for event in read_page(store).events]


def test_replicas_that_write_the_same_records_at_once_in_any_order_count_each_once(settings, store):
    records = [record(f"served-{n}", 100 + n, own_key=True) for n in range(20)]
    records += [record(f"capped-{n}", 90 + n, own_key=True, **CAP) for n in range(0, 40, 2)]
    records.append(record("hung-up", cancelled=True))

    def replica(seed):
        mine = random.Random(seed).sample(records, len(records))
        return [id_ for start in range(0, 41, 7) for id_ in write(store, *mine[start : start + 7])]

    with ThreadPoolExecutor() as pool:
        new = [id_ for ids in pool.map(replica, range(3)) for id_ in ids]

    tally.count_backlog(store)
    assert sorted(new) == sorted(one.id for one in records)
    assert counted(store) == ({"": 20, "allowance_exhausted": 20, "cancelled": 1}, 41)
    assert dark(settings, store) == [("theirs", "allowance_exhausted", 6)]


def test_a_late_cause_revises_a_received_record_without_counting_it_twice(settings, store):
    vague = record("r", service="shop", code="upstream_unavailable", cause="outage")
    assert (write(store, vague), dark(settings, store)) == (["r"], [])
    precise = replace(vague, **CAP)

    assert write(store, precise) == []
    assert [write(store, precise, with_=revise_requests) for _ in range(2)] == [["r"], []]

    assert counted(store) == ({"allowance_exhausted": 1}, 1)
    assert dark(settings, store) == [("theirs", "allowance_exhausted", 1)]
    assert announced(settings, store) == [("account_dark", "theirs")]


def test_successes_that_turn_out_to_be_parts_of_failures_count_once_each(settings, sqlite_store):
    inner = [record(f"inner-{n}", 30 - n, service="auth") for n in range(2)]
    write(sqlite_store, record("before", 50, service="shop", **CAP), *inner)
    outer = [replace(one, id=f"outer-{one.id}", service="shop", **CAP) for one in inner]

    with sqlite_store.write() as db:
        revise_requests(db, outer, {f"outer-{one.id}": one.id for one in inner})

    assert dark(settings, sqlite_store) == [("theirs", "allowance_exhausted", 3)]


@pytest.mark.parametrize("step", [1, -1], ids=["own first", "received first"])
def test_a_received_record_never_overrules_the_gateways_own(settings, store, step):
    write(store, record("before", 50, **CAP))
    own = record("r", 10, **CAP)
    received = record("r", 10, service="shop")

    for one in (own, received)[::step]:
        write(store, one)
    write(store, received, with_=revise_requests)

    with store.read() as db:
        assert read_requests(db, ["r"]) == {"r": own}
    assert counted(store) == ({"allowance_exhausted": 2}, 2)
    assert dark(settings, store) == [("theirs", "allowance_exhausted", 2)]
