"""Requests as real clients and proxies frame them, sent to the gateway and the inspector."""

import json
import select
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from http.client import HTTPResponse
from urllib.parse import urlsplit

import psutil
import pytest

from tellwhy.testing import Reply, ScriptedUpstream
from tests.support.gateway import CHAT, SHARED_KEY, Served, config, connection
from tests.support.otlp import span, traces
from tests.support.processes import Cli, eventually

BODY = json.dumps(CHAT).encode()
LARGE_BODY = json.dumps(CHAT | {"user": "x" * 2**23}).encode()
H2C = "connection: Upgrade, HTTP2-Settings\r\nupgrade: h2c\r\nhttp2-settings: AAEAAEAAAAIAAAAB\r\n"


# As if a release of uvicorn had renamed something that only our own protocol uses.
OTHER_UVICORN = """
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
del HttpToolsProtocol.on_body
"""
ON_BOTH_PATHS = pytest.mark.parametrize("served", ["own", "plain"], indirect=True)


def before_start(cli, code):
    """The environment in which each of the server's processes runs `code` first."""
    (cli.folder / "hooks").mkdir()
    (cli.folder / "hooks/sitecustomize.py").write_text(code)
    return {"PYTHONPATH": "hooks"}


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    with ExitStack() as stack:
        yield cache(lambda path: stack.enter_context(serving(tmp_path_factory.mktemp(path), path)))


@pytest.fixture
def served(servers, request):
    return servers(getattr(request, "param", "own"))


@contextmanager
def serving(folder, path):
    cli = Cli(folder)
    env = before_start(cli, OTHER_UVICORN if path == "plain" else "")
    with ScriptedUpstream() as upstream:
        (cli.folder / "tellwhy.toml").write_text(config(connection("main", upstream.url)))
        served = Served(cli, env={"UPSTREAM_KEY": SHARED_KEY, **env})
        served.upstream, served.key = upstream, served.add_account()[1]
        yield served
        assert served.stop() == 0
    log = served.log_path.read_text()
    assert ("runs on plain uvicorn" in log) == (path == "plain")
    assert "Traceback" not in log.rpartition("runs on plain uvicorn")[2]


def connect(url):
    address = urlsplit(url)
    return socket.create_connection((address.hostname, address.port), timeout=30)


def head(key, size, extra="", path="/v1/chat/completions", version="1.1"):
    length = "transfer-encoding: chunked" if size is None else f"content-length: {size}"
    return (
        f"POST {path} HTTP/{version}\r\nhost: 127.0.0.1\r\nauthorization: Bearer {key}\r\n"
        f"content-type: application/json\r\n{length}\r\n{extra}\r\n"
    ).encode("latin-1")


def read(client):
    response = HTTPResponse(client)
    response.begin()
    response.body = response.read()
    return response


@ON_BOTH_PATHS
@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize("piece", [7, 10_000])
def test_an_offer_of_http2_is_declined_and_the_body_kept(served, chunked, piece):
    body = b"%x\r\n%s\r\n0\r\n\r\n" % (len(BODY), BODY) if chunked else BODY
    request = head(served.key, None if chunked else len(BODY), H2C) + body
    with connect(served.url) as client:
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for _ in range(2):
            calls = len(served.upstream.requests)
            for start in range(0, len(request), piece):
                client.sendall(request[start : start + piece])
            assert read(client).status == 200
            assert [one.body for one in served.upstream.requests[calls:]] == [BODY]


def test_the_inspector_declines_it_too(served):
    request_id = "5f0c2a52-6f6b-4a57-9d1e-0c1f1f6f2a11"
    body = json.dumps(traces(span("from Java", request_id))).encode()
    with connect(served.inspector_url) as client:
        client.sendall(head("", len(body), H2C, "/v1/traces") + body)
        assert read(client).status == 200
    assert [one["name"] for one in served.explain(request_id)["spans"]] == ["from Java"]


@ON_BOTH_PATHS
def test_a_stream_flows_and_a_hang_up_ends_it(served):
    body = json.dumps(CHAT | {"stream": True}).encode()
    key = served.add_account()[1]
    words = [part for word in ("One", "Two", "Three") for part in (Reply.chunk(word), 0.01)]
    served.upstream.script(Reply.stream(*words, ending="stall"), Reply.completion())

    with connect(served.url) as client:
        client.sendall(head(key, len(body)) + body)
        with HTTPResponse(client) as response:
            response.begin()
            while b"Three" not in response.readline():
                pass

    assert served.explain(response.headers["x-request-id"])["outcome"] == "cancelled"


@ON_BOTH_PATHS
def test_pipelined_requests_are_all_answered_and_only_a_few_are_held_at_once(served):
    probe, count = b"GET /healthz HTTP/1.1\r\nhost: a\r\n\r\n", 7000
    memory = psutil.Process(served.process.pid).memory_info

    with ExitStack() as stack, ThreadPoolExecutor(8) as pool:
        before = memory().rss
        clients = [stack.enter_context(connect(served.url)) for _ in range(8)]
        for client in clients:
            pool.submit(client.sendall, probe * count)
        assert {client.recv(1, socket.MSG_PEEK) for client in clients} == {b"H"}
        # Parsed at once, these would take over 100 MiB.
        assert memory().rss - before < 30 << 20

    with connect(served.url) as client, client.makefile("rb") as answers:
        client.sendall(probe * 300 + probe.replace(b"a\r", b"a\r\nconnection: close\r"))
        assert answers.read().count(b'{"status":"ok"}') == 301


def test_of_many_large_unfinished_heads_the_oldest_are_dropped(served):
    def is_closed(client):
        with suppress(ConnectionResetError):
            return client.recv(1) == b""
        return True

    with ExitStack() as stack:
        clients = [stack.enter_context(connect(served.url)) for _ in range(70)]
        for client in clients:
            client.sendall(b"GET /healthz HTTP/1.1\r\nx: " + b"y" * 20_000)
        dropped = eventually(lambda: len(one := select.select(clients, [], [], 0)[0]) == 6 and one)
        assert all(map(is_closed, dropped))
        kept = next(client for client in clients if client not in dropped)
        kept.sendall(b"\r\n\r\n")
        assert read(kept).status == 200


@ON_BOTH_PATHS
@pytest.mark.parametrize(
    "extra",
    [
        f"cookie: session={'a' * 64_000}\r\nx-forwarded-client-cert: {'b' * 60_000}\r\n",
        "".join(f"x-header-{number}: {number}\r\n" for number in range(2000)),
        "x-title: Caf\xe9\r\nx_under_score: 1\r\nx-empty:\r\nX-Twice: a\r\nx-twice: b\r\n",
    ],
    ids=["large", "many", "odd"],
)
def test_large_many_and_odd_headers_are_served(served, extra):
    with connect(served.url) as client:
        for _ in range(4):
            client.sendall(head(served.key, len(BODY), extra) + BODY)
            assert read(client).status == 200


@pytest.mark.parametrize("extra", ["", H2C], ids=["plain", "h2c"])
def test_a_client_that_expects_100_continue_gets_it_even_before_a_refusal(served, extra):
    go_on = b"HTTP/1.1 100 Continue\r\n\r\n"
    with connect(served.url) as client:
        for key, status in [(served.key, 200), ("tw_wrong", 401), (served.key, 200)]:
            client.sendall(head(key, len(BODY), f"Expect: 100-continue\r\n{extra}"))
            assert client.recv(len(go_on)) == go_on
            client.sendall(BODY)
            assert read(client).status == status


@pytest.mark.parametrize(
    ("extra", "version"), [("", "1.1"), ("connection: close\r\n", "1.1"), ("", "1.0")]
)
def test_a_client_that_is_refused_while_it_uploads_can_read_why(served, extra, version):
    with connect(served.url) as client:
        client.sendall(head("tw_wrong", len(LARGE_BODY), extra, version=version) + LARGE_BODY)
        assert json.loads(read(client).body)["error"]["code"] == "key_invalid"


@pytest.mark.parametrize(
    ("sent", "words"),
    [
        (b"\x16\x03\x01\x02\x00\x01", "not valid HTTP"),
        (head("key", 1, "content-length: 2\r\n"), "not valid HTTP"),
        (b"GET / HTTP/1.1\r\nx: ".ljust((256 << 10) + 1, b"y"), "over 256 KiB"),
        (b"GET / HTTP/1.1\r\n" + b"x:\r\n" * 4097 + b"\r\n", "more than 4096"),
    ],
    ids=["tls", "two lengths", "endless head", "countless headers"],
)
def test_what_cannot_be_read_as_a_request_gets_the_envelope(served, sent, words):
    with connect(served.url) as client:
        client.sendall(sent)
        error = json.loads((response := read(client)).body)["error"]
    assert (response.status, error["code"]) == (400, "bad_request")
    assert words in error["message"]
    assert error["request_id"] == response.headers["x-request-id"]
