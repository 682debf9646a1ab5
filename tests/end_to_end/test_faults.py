"""The promises under faults, with real processes."""

import contextlib
import json
import signal
import socket
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import psutil
import pytest

from tellwhy.testing import Reply, ScriptedUpstream
from tests.support.gateway import CHAT, config, connection
from tests.support.load import ids, load
from tests.support.processes import eventually

OWN_KEY = "fake-own-upstream-key-0002"


@pytest.fixture
def stored(cli):
    def column(query):
        with contextlib.closing(sqlite3.connect(cli.folder / ".tellwhy/tellwhy.db")) as db:
            return [value for (value,) in db.execute(query)]

    return column


def capped_key(gateway, upstream):
    upstream.script(Reply.capped_key(), key=OWN_KEY)
    return gateway.add_account(upstream_key=OWN_KEY)[1]


@pytest.mark.parametrize("workers", [1, 2])
def test_sigterm_lets_streams_finish_and_loses_nothing(serve, upstream, stored, workers):
    gateway = serve(None, "--workers", workers)
    capped, key = capped_key(gateway, upstream), gateway.add_account()[1]
    upstream.script(Reply.stream(Reply.chunk("Hi"), 2.0, Reply.chunk("", "stop")))
    with ThreadPoolExecutor() as pool, load(*[(gateway.url, capped)] * 3) as answers:
        eventually(lambda: len(answers) > 50)
        stream = pool.submit(gateway.chat, key, stream=True)
        eventually(lambda: any(request.key != OWN_KEY for request in upstream.requests))
        gateway.process.terminate()
        assert '"stop"' in stream.result().text
        assert gateway.process.wait(60) == 0

    assert set(stored("SELECT request_id FROM events")) >= ids(answers)
    everything = ids(answers) | {stream.result().headers["x-request-id"]}
    assert set(stored("SELECT id FROM requests")) >= everything
    assert set(stored("SELECT request_id FROM spans GROUP BY 1 HAVING count(*) = 2")) >= ids(
        answers
    )
    assert len(gateway.explain(stream.result().headers["x-request-id"])["spans"]) == 2


def test_what_outlasts_the_grace_period_ends_in_the_envelope(serve, upstream, stored):
    gateway = serve(config(connection("main", upstream.url), gateway="grace_s = 1"))
    upstream.script(Reply.stream(Reply.chunk("Hi"), ending="stall"))
    with ThreadPoolExecutor() as pool:
        stream = pool.submit(gateway.chat, gateway.add_account()[1], stream=True)
        eventually(lambda: upstream.requests)
        gateway.process.terminate()
        assert '"code":"upstream_unavailable"' in stream.result().text
    assert (gateway.process.wait(60), stored("SELECT reason FROM requests")) == (0, ["shutdown"])


def test_kill_9_costs_at_most_the_last_second(serve, upstream, stored):
    gateway = serve()
    with load(*[(gateway.url, capped_key(gateway, upstream))] * 2) as answers:
        eventually(lambda: answers and answers[-1][0] - answers[0][0] > 2)
        killed_at = time.time()
        gateway.process.kill()
    assert stored("PRAGMA integrity_check") == ["ok"]
    assert set(stored("SELECT request_id FROM events")) >= ids(answers, killed_at - 1) != set()


def test_a_locked_store_delays_nobody_and_is_written_afterwards(serve, cli, upstream, stored):
    gateway = serve()
    key = capped_key(gateway, upstream)
    with contextlib.closing(sqlite3.connect(cli.folder / ".tellwhy/tellwhy.db")) as other:
        other.execute("BEGIN IMMEDIATE")
        responses = [gateway.chat(key) for _ in range(5)]
        eventually(
            lambda: any("Writing to the store fails" in one["message"] for one in gateway.log())
        )
        assert stored("SELECT id FROM events") == []
    assert {response.status_code for response in responses} == {402}
    eventually(lambda: len(stored("SELECT id FROM events")) == 5)


def test_a_store_that_cannot_grow_is_written_once_it_can(serve, cli, upstream, stored):
    gateway = serve()
    key, process = capped_key(gateway, upstream), psutil.Process(gateway.process.pid)
    if not hasattr(process, "rlimit"):
        pytest.skip("another process's file size cannot be limited here")
    # As on a full disk, each write beyond the start of a file fails.
    process.rlimit(psutil.RLIMIT_FSIZE, (16_384, psutil.RLIM_INFINITY))
    assert [gateway.chat(key).status_code for _ in range(3)] == [402] * 3
    eventually(lambda: any("Writing to the store fails" in one["message"] for one in gateway.log()))
    process.rlimit(psutil.RLIMIT_FSIZE, (psutil.RLIM_INFINITY,) * 2)
    eventually(lambda: len(stored("SELECT id FROM events")) == 3)


def test_a_silent_trace_backend_holds_up_no_request(serve, stored):
    with ScriptedUpstream() as backend:
        backend.script(Reply.silent())
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": backend.url, "OTEL_BSP_SCHEDULE_DELAY": "10"}
        gateway = serve(
            env=env | {"OTEL_BSP_MAX_QUEUE_SIZE": "8", "OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "2"}
        )
        key = gateway.add_account()[1]
        assert {gateway.chat(key).status_code for _ in range(30)} == {200}
        assert not backend.abandoned
        dropped = 'tellwhy_telemetry_dropped_total{reason="'
        eventually(lambda: dropped in gateway.http.get(f"{gateway.inspector_url}/metrics").text)
    eventually(lambda: len(stored("SELECT id FROM requests")) == 30)


def test_a_slow_or_endless_request_is_dropped(serve, upstream):
    gateway = serve(config(connection("main", upstream.url), gateway="client_timeout_s = 1"))
    key, address = gateway.add_account()[1], urlsplit(gateway.url)
    head = f"POST /v1/chat/completions HTTP/1.1\r\nauthorization: Bearer {key}\r\n".encode()

    def answer_to(sent):
        with socket.create_connection((address.hostname, address.port), timeout=30) as client:
            try:
                client.sendall(sent)
                return client.recv(4096)
            except ConnectionError:
                return b""

    assert answer_to(b"") == answer_to(head) == answer_to(head + b"x: " + b"y" * 2**24) == b""
    body = json.dumps(CHAT).encode()
    assert answer_to(head + b"content-length: 999\r\n\r\n" + body).startswith(b"HTTP/1.1 400")
    assert gateway.chat(key).status_code == 200


def test_workers_share_one_limit_and_are_replaced(serve, upstream):
    toml = config(connection("main", upstream.url), gateway='rate_limit = "10/hour"')
    gateway = serve(toml, "--workers", 2)
    parent = psutil.Process(gateway.process.pid)

    def workers():
        return [child for child in parent.children() if child.net_connections("tcp")]

    def served(key):
        return sum(gateway.chat(key, {"connection": "close"}).status_code == 200 for _ in range(8))

    key = gateway.add_account()[1]
    first, second = eventually(lambda: len(found := workers()) == 2 and found)
    counts = []
    gateway.http.get(f"{gateway.url}/healthz", headers={"connection": "close"})
    for resting in (first, second):
        resting.suspend()
        try:
            counts.append(served(key))
        finally:
            resting.resume()
    assert counts == [8, 2]

    first.kill()
    eventually(lambda: not first.is_running())
    eventually(lambda: len(workers()) == 2 and first not in workers())
    family = parent.children(recursive=True)
    gateway.stop(signal.SIGKILL)
    eventually(lambda: not any(map(_is_alive, family)))


def _is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


def test_spans_can_go_to_a_backend_instead_of_the_store(serve, upstream):
    with ScriptedUpstream() as backend:
        backend.script(Reply(200))
        toml = config(connection("main", upstream.url), gateway="store_spans = false")
        gateway = serve(toml, env={"OTEL_EXPORTER_OTLP_ENDPOINT": backend.url})
        story = gateway.explain(gateway.chat("tw_not_one_of_ours").headers["x-request-id"])
        gateway.stop()
    assert (story["code"], story["spans"]) == ("key_invalid", [])
    assert story["request_id"].encode() in backend.requests[0].body


def test_a_client_that_stops_reading_is_dropped(serve, upstream):
    gateway = serve(config(connection("main", upstream.url), gateway="client_timeout_s = 1"))
    upstream.script(Reply.stream(*[Reply.chunk("x" * 2**20)] * 100, ending="stall"))
    headers = {"authorization": f"Bearer {gateway.add_account()[1]}"}
    url, body = f"{gateway.url}/v1/chat/completions", CHAT | {"stream": True}
    with gateway.http.stream("POST", url, headers=headers, json=body) as response:
        eventually(lambda: upstream.abandoned)
        assert gateway.explain(response.headers["x-request-id"])["outcome"] == "cancelled"
