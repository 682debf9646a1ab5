"""One record for each request, however its trace arrives."""

import json
import time
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tellwhy_services.alerts import watch
from tellwhy_services.errors import StoreUnavailable
from tellwhy_services.ingest import loading
from tellwhy_services.queries.connections import list_connections
from tellwhy_services.store import received
from tellwhy_services.store.database import try_lock_aggregates
from tests.services.ingest.conftest import Inspector
from tests.support.otlp import Trace, export_request
from tests.support.records import record_request

ANN = {"tellwhy.account_id": "ann"}
SPENT = {"tellwhy.error.code": "allowance_exhausted"}
CHAT = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "m"}
CAPPED = ("Error", "Key limit exceeded (total limit).")


def two_requests(trace, account):
    """A caller's two calls. One fails after two tries of an inner service, and one succeeds."""
    caller = trace.span(1, {}, service="caller", took=20)
    failing = trace.server(502, parent=caller, service="shop", took=9)
    spans = [caller, failing]
    for at, status, raised in ((1, 500, None), (4, 403, CAPPED)):
        call = trace.call(failing, status, at=at, took=2)
        spans += [call, trace.server(status, account, parent=call, service="llm", raised=raised)]
    spans.append(trace.span(1, {"litellm.call_id": f"id-{trace.id[::-1]}"}, parent=failing))
    return [*spans, trace.server(parent=caller, service="shop", at=10, took=5)]


def test_any_order_and_batches_give_the_same_records(on_each_database):
    inspector = on_each_database

    @settings(max_examples=12)
    @given(st.permutations(range(8)), st.integers(1, 4))
    def check(order, size):
        trace = Trace()
        spans = two_requests(trace, {"user.id": trace.id})
        batches = [[spans[n] for n in order[at : at + size]] for at in range(0, 8, size)]
        for batch in (*batches, batches[0]):
            inspector.send(*batch)
        records = inspector.records()
        assert [
            (one.id, one.service, one.reason) for one in records if one.trace_id == trace.id
        ] == [
            (f"id-{trace.id[::-1]}", "shop", "key_cap"),
            (f"{trace.id}-{spans[-1]['spanId']}", "shop", None),
        ]
        assert inspector.counted() == (len(records), len(records))
        assert inspector.dark()[trace.id] == ("upstream_unavailable", 1)

    check()


def test_each_request_of_a_trace_shows_its_own_spans(inspector):
    trace = Trace()
    inspector.send(*two_requests(trace, ANN))
    failed, served = (inspector.explain(record.id) for record in inspector.records())
    assert (len(failed.spans), len(served.spans)) == (7, 2)


def test_a_parent_that_never_comes_is_not_waited_for_and_one_that_does_takes_over(inspector):
    trace = Trace()
    outer = trace.server(200, ANN, took=5)
    call = trace.call(outer, 402)
    inspector.send(trace.server(402, ANN | SPENT, parent=call, service="inner"))
    assert inspector.dark() == {"ann": ("allowance_exhausted", 1)}
    inspector.send(outer, call)
    inspector.settle()
    assert [(one.service, one.code) for one in inspector.records()] == [("shop", None)]
    assert (inspector.dark(), inspector.counted(), inspector.events()) == ({}, (1, 1), [])


def test_a_late_child_says_whose_success_it_was(inspector):
    inspector.send(Trace().server(402, ANN | SPENT))
    trace = Trace(ago=9)
    inspector.send(server := trace.server())
    inspector.send(trace.span(1, {"metadata.user_api_key_user_id": "ann"}, parent=server))
    assert (inspector.dark(), inspector.counted()) == ({}, (2, 2))


@pytest.mark.parametrize("step", [1, -1])
def test_one_request_id_in_two_traces_is_one_request(inspector, step):
    known = {"tellwhy.request_id": "r-0001"}
    for span in [Trace("outer").server(200, known, took=2), Trace().server(503, known)][::step]:
        inspector.send(span)
    assert [(one.service, one.code) for one in inspector.records()] == [("outer", None)]
    assert inspector.counted() == (1, 1)


@pytest.mark.parametrize("key", ["http.request.header.x-request-id", "tellwhy.request_id"])
@pytest.mark.parametrize("service", ["shop", "other"])
def test_an_id_that_another_account_sends_too_replaces_no_record(on_each_database, key, service):
    inspector = on_each_database
    theirs = Trace().server(402, {key: "job-7", "user.id": "bob"} | SPENT)
    for span in (theirs, Trace(service).server(200, {key: "job-7"} | ANN, took=9)) * 2:
        inspector.send(span)
    assert [(one.account_id, one.client_request_id) for one in inspector.records()] == [
        ("bob", None),
        ("ann", "job-7"),
    ]
    assert (inspector.dark(), inspector.counted()) == ({"bob": ("allowance_exhausted", 1)}, (2, 2))


def chat(trace, parent, status=200, attributes=None, **more):
    return trace.call(parent, status, CHAT | (attributes or {}), **more)


def outcomes(inspector):
    return [(one.code, [call.outcome for call in one.calls]) for one in inspector.records()]


def test_a_call_counts_at_once_and_joins_its_work_when_that_ends(on_each_database):
    inspector, trace = on_each_database, Trace()
    job = trace.span(5, ANN, took=9)
    inspector.send(chat(trace, job, 503), chat(trace, job, at=2))
    assert outcomes(inspector) == [("upstream_unavailable", ["failed"]), (None, ["served"])]
    inspector.send(job)
    assert outcomes(inspector) == [(None, ["failed", "served"])]
    assert (inspector.records()[0].span_id, inspector.counted()) == (job["spanId"], (1, 1))


@pytest.mark.parametrize("step", [1, -1])
def test_a_scripts_calls_to_a_traced_server_are_separate_requests(inspector, step):
    trace = Trace("script")
    spans = [script := trace.span(1, {}, took=9)]
    for at, status in enumerate((400, 200, 400, 400, 200)):
        call = chat(trace, script, status, at=at)
        spans += [call, trace.server(status, ANN, parent=call, service="llm", at=at)]
    for span in spans[::step]:
        inspector.send(span)
    assert [(one.service, one.status, one.span_id) for one in inspector.records()] == [
        ("llm", status, span["spanId"])
        for status, span in zip((400, 200, 400, 400, 200), spans[2::2], strict=True)
    ]


@pytest.mark.parametrize("step", [1, -1])
def test_a_batch_over_several_accounts_is_work_for_each(inspector, step):
    trace = Trace()
    batch = trace.span(5, {}, took=9)
    capped = chat(trace, batch, 403, ANN | {"tellwhy.own_key": True}, raised=CAPPED)
    for span in [batch, capped, chat(trace, batch, 200, {"user.id": "bob"}, at=2)][::step]:
        inspector.send(span)
    inspector.settle()
    assert [one.account_id for one in inspector.records()] == ["ann", "bob"]
    assert (list(inspector.dark()), len(inspector.events())) == (["ann"], 1)


def test_a_queued_job_is_not_part_of_the_request_that_queued_it(inspector):
    trace, known = Trace(), ANN | {"tellwhy.request_id": "r-0001"}
    request = trace.server(202, known, path="/reports")
    task = trace.span(5, {}, parent=(queued := trace.span(4, {}, parent=request)), at=5)
    job = trace.span(5, known | {"tellwhy.work": "job"}, parent=task, at=5)
    inspector.send(request, queued, task, job, chat(trace, job, 503, at=5))
    assert outcomes(inspector) == [(None, []), ("upstream_unavailable", ["failed"])]
    assert [one.client_request_id for one in inspector.records()] == [None, "r-0001"]


def test_a_frozen_replica_holds_up_only_its_own_trace(postgres_store, monkeypatch):
    monkeypatch.setattr(loading, "_LOCKED_TRACE_WAITS_S", (0,))
    inspector, held, free = Inspector(postgres_store), Trace().server(), Trace().server()
    with postgres_store.write() as frozen:
        assert not received.try_lock_traces(frozen, [held["traceId"]])
        assert try_lock_aggregates(frozen)
        with pytest.raises(StoreUnavailable):
            inspector.send(held, free)
        assert [one.trace_id for one in inspector.records()] == [free["traceId"]]
    inspector.send(held, free)
    assert inspector.counted() == (2, 2)


@pytest.mark.parametrize("gateway_first", [True, False])
def test_the_gateways_record_is_the_only_one(on_each_database, gateway_first):
    inspector, trace, capped = on_each_database, Trace(), ANN | SPENT

    def gateway():
        known = {"trace_id": trace.id, "upstream_request_id": "call-9", "account_id": "ann"}
        return record_request(inspector.store, trace.start, "key_invalid", **known)

    request_id = gateway() if gateway_first else None
    inspector.send(
        trace.server(402, capped), Trace().server(402, capped | {"litellm.call_id": "call-9"})
    )
    request_id = request_id or gateway()
    inspector.send(Trace().server(402, capped | {"tellwhy.request_id": request_id}, took=9))
    inspector.settle()
    assert [(one.id, one.service) for one in inspector.records()] == [(request_id, None)]
    assert (inspector.dark(), inspector.events()) == ({"ann": ("key_invalid", 1)}, [])
    assert inspector.counted() == (1, 1)


def test_a_callers_spans_do_not_make_our_gateway_a_connection(configured, monkeypatch):
    main = {"name": "main", "base_url": "http://127.0.0.1:9/v1", "api_key_env": "UPSTREAM_KEY"}
    inspector, trace = configured(connections=[main]), Trace(ago=1)
    called = {"gen_ai.operation.name": "chat", "server.address": "127.0.0.1"}

    def gateway_writes(_):
        record_request(inspector.store, trace.start, trace_id=trace.id, connection="main")

    clock = SimpleNamespace(time=lambda: trace.start + 1, sleep=gateway_writes)
    monkeypatch.setattr(loading, "time", clock)
    inspector.send(trace.call(None, 200, called))
    assert [one.connection for one in inspector.records()] == ["main"]
    listed = list_connections(inspector.settings, inspector.store)
    assert ([one.name for one in listed], inspector.counted()) == (["main"], (1, 1))


def test_probes_scanners_and_work_without_a_model_make_no_record(inspector):
    probe = Trace().server(500, path="/health/liveliness")
    inspector.send(
        probe,
        Trace().span(2, {"http.url": "http://shop/api/healthz?full=1"}, error=True),
        Trace().server(500, {"user_agent.original": "kube-probe/1.31"}, path="/"),
        Trace().server(204, {"http.request.method": "OPTIONS"}),
        Trace().server(404, path="/wp-login.php"),
        Trace().span(1, {}, error=True),
        Trace().call(None, 500),
        Trace().span(5, {}),
    )
    assert inspector.records() == []
    assert inspector.explain(probe["traceId"]).outcome == "failed"


@pytest.mark.parametrize("path", ["/v1/models", "/key/info"])
def test_what_works_on_a_spent_key_ends_no_streak(inspector, path):
    inspector.send(Trace().server(402, ANN | SPENT))
    inspector.send(
        Trace(ago=9).server(200, {"user.id": "ann", "http.request.method": "GET"}, path=path)
    )
    assert list(inspector.dark()) == ["ann"]


@pytest.mark.parametrize("kind", [2, "2", "SPAN_KIND_SERVER"])
def test_a_server_span_is_known_however_its_kind_is_written(inspector, kind):
    inspector.send(Trace().server() | {"kind": kind})
    assert inspector.counted() == (1, 1)


def test_a_trace_of_many_requests_is_not_read_whole_for_each(on_each_database, monkeypatch):
    monkeypatch.setattr(received, "MAX_SPANS_OF_A_TRACE", 4)
    inspector, trace = on_each_database, Trace()
    for at in range(6):
        inspector.send(server := trace.server(502, at=at))
        inspector.send(trace.call(server, 429, at=at))
    assert [one.code for one in inspector.records()] == ["rate_limited"] * 6
    with inspector.store.read() as db:
        assert len(received.read_traces(db, [trace.id])[trace.id]) == 4


def test_a_file_is_history_and_what_is_sent_counts_however_late(cli, inspector):
    old = [Trace(service, ago=1200).server(402, ANN | SPENT) for service in ("shop", "llm")]
    (cli.folder / "old.json").write_text(json.dumps(export_request(*old)))
    data_dir = json.dumps(str(inspector.store.path.parent))
    (cli.folder / "tellwhy.toml").write_text(f"data_dir = {data_dir}")
    assert cli.json("import", "old.json")[0]["spans"] == 2
    assert [one["service"] for one in cli.json("failures", "--service", "llm")] == ["llm"]
    inspector.send(Trace("hung").server(499))
    assert "hung up on 1 request" in cli("failures", "--service", "hung").stderr

    inspector.send(Trace(ago=3 * 3600).server(402, {"tellwhy.account_id": "bob"} | SPENT))
    inspector.settle()
    watch.check(inspector.settings, inspector.store, time.time())
    assert [(one["event"], one["account_id"]) for one in inspector.events()] == [
        ("pro_inference_cap_exhausted", "bob"),
        ("account_dark", "bob"),
    ]
