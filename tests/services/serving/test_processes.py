"""How `tellwhy serve` shares out its connections, and how it stops."""

import contextlib
import json
import signal
import sqlite3
from http.client import HTTPResponse

import psutil
import pytest

from tellwhy.testing import Reply
from tests.services.serving.test_connections import OTHER_UVICORN, before_start, connect, head, read
from tests.support.gateway import CHAT, config, connection
from tests.support.processes import eventually

STREAM = json.dumps(CHAT | {"stream": True}).encode()
SOONER = """
import sys
if "serve" in sys.orig_argv:
    from tellwhy_services.serving import process
    process._LAST_WRITES_S = 2
"""


def status_of(gateway, path):
    """On a new connection, as a load balancer asks. None once the port is closed."""
    with contextlib.suppress(ConnectionError), connect(gateway.url) as client:
        client.sendall(f"GET {path} HTTP/1.1\r\nhost: a\r\n\r\n".encode())
        return read(client).status


def workers_of(gateway, count):
    """Waits until each of them serves."""
    parent = psutil.Process(gateway.process.pid)

    def serving():
        children = [one for one in parent.children() if one.net_connections("tcp")]
        with contextlib.ExitStack() as clients:
            for _ in range(8 * count):
                client = clients.enter_context(connect(gateway.url))
                client.sendall(b"GET /healthz HTTP/1.1\r\n\r\n")
                read(client)
            return len(children) == count and all(map(callers_of, children)) and children

    return eventually(serving, 90)


def callers_of(process):
    return sum(one.status == psutil.CONN_ESTABLISHED for one in process.net_connections("tcp"))


@pytest.mark.parametrize(("workers", "hook"), [(1, OTHER_UVICORN), (2, "")], ids=["plain", "own"])
def test_after_sigterm_readiness_fails_while_requests_are_still_served(
    serve, cli, upstream, workers, hook
):
    toml = config(connection("main", upstream.url), gateway="drain_s = 600\ngrace_s = 600")
    gateway = serve(toml, "--workers", workers, env=before_start(cli, hook))
    key = gateway.add_account()[1]
    assert status_of(gateway, "/readyz") == 200
    gateway.process.terminate()
    eventually(lambda: {status_of(gateway, "/readyz") for _ in range(4)} == {503})
    response = gateway.chat(key)
    assert (response.status_code, response.headers["connection"]) == (200, "close")
    assert status_of(gateway, "/healthz") == 200
    assert gateway.stop(signal.SIGINT) == 0
    assert gateway.explain(response.headers["x-request-id"])["code"] is None


@pytest.mark.parametrize(
    ("probe", "number"), [("/readyz", signal.SIGINT), ("/healthz", signal.SIGTERM)]
)
def test_with_no_load_balancer_to_wait_for_it_stops_at_once(serve, upstream, probe, number):
    limits = "drain_s = 600\ngrace_s = 600"
    gateway = serve(config(connection("main", upstream.url), gateway=limits), "--only", "gateway")
    assert status_of(gateway, probe) == 200
    assert gateway.stop(number) == 0


def test_a_store_that_hangs_delays_the_end_only_briefly_and_fails_the_exit(serve, cli, upstream):
    toml = config(connection("main", upstream.url), gateway="grace_s = 1")
    gateway = serve(toml, "--only", "gateway", env=before_start(cli, SOONER))
    key = gateway.add_account()[1]
    with contextlib.closing(sqlite3.connect(cli.folder / ".tellwhy/tellwhy.db")) as other:
        other.execute("BEGIN IMMEDIATE")
        assert gateway.chat(key).status_code == 200
        assert gateway.stop() == 1
    assert any("were not stored" in one["message"] for one in gateway.log())


def test_workers_share_connections_evenly_and_a_frozen_one_holds_up_nothing(serve, cli, upstream):
    toml = config(connection("main", upstream.url), gateway="grace_s = 0")
    env = before_start(cli, SOONER)
    gateway = serve(toml, "--only", "gateway", "--workers", 2, env=env)
    workers = workers_of(gateway, 2)
    with contextlib.ExitStack() as clients:
        # All are waiting when the workers wake, as after a burst: the first could take every one.
        for worker in workers:
            worker.suspend()
        for _ in range(400):
            clients.enter_context(connect(gateway.url))
        for worker in workers:
            worker.resume()
        eventually(lambda: sum(map(callers_of, workers)) >= 400)
        assert min(map(callers_of, workers)) > 150

    workers[0].suspend()
    with contextlib.ExitStack() as clients:
        for _ in range(300):
            clients.enter_context(connect(gateway.url))
        assert status_of(gateway, "/healthz") == 200
    assert gateway.stop() == 1
    assert any("A worker did not stop" in one["message"] for one in gateway.log())


def test_a_low_limit_on_open_files_is_said_and_the_excess_refused_in_good_order(
    serve, cli, upstream
):
    limit = "import resource\nresource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))"
    gateway = serve(env=before_start(cli, limit))
    assert any("limit of 256 open files" in one["message"] for one in gateway.log())
    keys = [gateway.add_account()[1] for _ in range(10)]
    upstream.script(Reply.stream(Reply.chunk("Hi"), ending="stall"))

    def status(client):
        response = HTTPResponse(client)
        response.begin()
        if response.status != 200:
            assert json.loads(response.read())["error"]["request_id"]
        return response.status

    with contextlib.ExitStack() as stack:
        # Connections that send nothing must give way to those that do.
        for _ in range(100):
            stack.enter_context(connect(gateway.url))
        clients = [stack.enter_context(connect(gateway.url)) for _ in range(280)]
        for number, client in enumerate(clients):
            client.sendall(head(keys[number % 10], len(STREAM)) + STREAM)
        statuses = list(map(status, clients))
        assert gateway.http.get(f"{gateway.inspector_url}/healthz").status_code == 200
    assert set(statuses) - {429, 503} == {200}
    assert statuses.count(200) == len(upstream.requests) > 50
    assert "Too many open files" not in gateway.log_path.read_text()
