"""What is stored of a request reads back whole, and a success takes little room."""

import random
import sqlite3
import time
import uuid
from contextlib import closing
from pathlib import Path

import pytest
from msgspec.structs import replace
from sqlalchemy import select

from tellwhy._internal import Call, Evidence, RequestRecord, judge
from tellwhy_services.store import schema
from tellwhy_services.store.opening import open_sqlite
from tellwhy_services.store.packed_spans import read_packed_spans
from tellwhy_services.store.recorder import Recorder
from tellwhy_services.store.records import CALL_FIELDS
from tellwhy_services.store.requests import add_requests, read_requests, revise_requests
from tellwhy_services.store.rows import OwnSpan, span_row

OVERLOADED = judge(Evidence("service", reason="overloaded"))


def test_every_field_of_a_call_is_stored():
    assert sorted(CALL_FIELDS) == sorted(Call.__struct_fields__)


def test_calls_and_verdicts_read_back_exactly_and_failed_calls_follow_a_revision(store):
    now = time.time()
    failed = Call(
        now, 0.3, "failed", "main", "m", "chat", status=529, verdict=OVERLOADED, detail="é"
    )
    served = Call(
        now + 0.3, 1.1, "served", "spare", "m", "chat", first_output_s=0.2, input_tokens=0
    )
    hang = Call(now, 9.0, "abandoned", "main", silent_s=8.5)
    covered = RequestRecord(
        "covered", now, 2.0, service="s", connection="spare", key_id="k", calls=(failed, served)
    )
    records = [
        covered,
        RequestRecord("failed", now, calls=(failed,), **RequestRecord.verdict_fields(OVERLOADED)),
        RequestRecord("hung", now, cancelled=True, calls=(hang,)),
        RequestRecord("stopped", now, cancelled=True, calls=(replace(hang, silent_s=0.1),)),
        RequestRecord("no call", now, connection="main", imported=True),
    ]

    def failed_calls(db):
        return set(db.execute(select(*schema.failed_calls.c["request_id", "covered", "reason"])))

    with store.write() as db:
        add_requests(db, records)
        assert read_requests(db, [one.id for one in records]) == {one.id: one for one in records}
        others = {("failed", False, "overloaded"), ("hung", False, None)}
        assert failed_calls(db) == {("covered", True, "overloaded"), *others}
        revise_requests(db, [replace(covered, calls=(served,))])
        assert failed_calls(db) == others


def test_rows_of_release_234a4a4_read_with_a_verdict_and_a_call(tmp_path):
    dump = Path(__file__).parents[2] / "release/fixtures/234a4a4/sqlite.sql"
    with closing(sqlite3.connect(tmp_path / "old.db")) as db:
        db.executescript(dump.read_text(encoding="utf-8"))
    with open_sqlite(tmp_path / "old.db") as store, store.read() as db:
        records = read_requests(db, db.scalars(select(schema.requests.c.id)).all()).values()
    assert {
        (
            one.reason,
            one.fault,
            one.lasting,
            *[(c.outcome, c.connection, c.operation) for c in one.calls],
        )
        for one in records
    } == {
        (None, None, False, ("served", "main", "chat")),
        ("bad_key", "operator", True, ("failed", "spare", "chat")),
        ("subscription_past_due", "customer", True),
        ("unknown_key", "customer", True),
        ("context_too_long", "customer", False, ("failed", "main", "chat")),
        ("key_cap", "customer", True, ("failed", "main", "chat")),
        ("no_balance", "operator", True, ("failed", None, "chat")),
    }
    assert all(call.verdict.fault == one.fault for one in records if one.code for call in one.calls)


def test_packed_spans_read_back_as_they_were_however_they_vary(store):
    chance, recorder, spans, ids = random.Random(1), Recorder(store), [], []
    for _ in range(200):
        trace, server, client = (chance.getrandbits(bits) for bits in (128, 64, 64))
        tokens, at = chance.choice([None, 0, 1, 443]), time.time() - chance.choice([0, 9000])
        record = RequestRecord(
            str(uuid.uuid4()),
            at,
            1,
            f"{trace:032x}",
            chance.choice([None, f"{server:016x}"]),
            output_tokens=tokens,
        )
        varying = {
            "tellwhy.request_id": record.id,
            "tokens": tokens or 0,
            "port": 443,
            "stream": chance.random() < 0.5,
            "finish": chance.choice([["stop"], ["length", "é"]]),
            chance.choice(["id", "other"]): chance.choice(["same", uuid.uuid4().hex]),
        }
        start_ns = int(at * 1e6) * 1000
        events = chance.choice([None] * 9 + [[{"name": "e", "time": at, "attributes": {}}]])
        pair = [
            OwnSpan(
                trace,
                client,
                server,
                "chat",
                "client",
                start_ns + 5000,
                start_ns + 9000,
                varying,
                events=events,
            ),
            OwnSpan(
                trace,
                server,
                chance.choice([None, 7]),
                "POST",
                "server",
                start_ns,
                start_ns + 10**9,
                {"tellwhy.request_id": record.id},
            ),
        ]
        recorder.add_span(pair[0])
        recorder.add_request(record)
        recorder.add_span(pair[1])
        spans += map(span_row, pair)
        ids.append(record.id)
    assert recorder.write_waiting()

    with store.read() as db:
        packed = read_packed_spans(db, ids)
        rows = db.execute(select(*schema.spans.c[*spans[0]])).mappings().all()
    assert len(rows) == 2 * sum(bool(span["events"]) for span in spans)
    found = {span["span_id"]: dict(span) for span in [*packed, *rows]}
    for span in spans:
        assert found[span["span_id"]] == span | {"time": pytest.approx(span["time"], abs=1e-5)}
