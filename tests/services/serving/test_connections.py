"""Requests as real clients and proxies frame them, sent to the gateway and the inspector."""

import json
import socket
from http.client import HTTPResponse
from urllib.parse import urlsplit

import pytest

from tellwhy.testing import ScriptedUpstream
from tests.support.gateway import CHAT, SHARED_KEY, Served, config, connection
from tests.support.otlp import span, traces
from tests.support.processes import Cli

BODY = json.dumps(CHAT).encode()
LARGE_BODY = json.dumps(CHAT | {"user": "x" * 2**23}).encode()
H2C = "connection: Upgrade, HTTP2-Settings\r\nupgrade: h2c\r\nhttp2-settings: AAEAAEAAAAIAAAAB\r\n"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    cli = Cli(tmp_path_factory.mktemp("connections"))
    with ScriptedUpstream() as upstream:
        (cli.folder / "tellwhy.toml").write_text(config(connection("main", upstream.url)))
        served = Served(cli, env={"UPSTREAM_KEY": SHARED_KEY})
        served.upstream, served.key = upstream, served.add_account()[1]
        yield served
        assert served.stop() == 0
    assert "Traceback" not in served.log_path.read_text()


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
    ],
    ids=["tls", "two lengths", "endless head"],
)
def test_what_cannot_be_read_as_a_request_gets_the_envelope(served, sent, words):
    with connect(served.url) as client:
        client.sendall(sent)
        error = json.loads((response := read(client)).body)["error"]
    assert (response.status, error["code"]) == (400, "bad_request")
    assert words in error["message"]
    assert error["request_id"] == response.headers["x-request-id"]
