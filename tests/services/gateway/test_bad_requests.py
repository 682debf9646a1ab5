import json
import socket

import pytest

from tellwhy_services.gateway.body import MAX_REQUEST_BYTES
from tests.support.gateway import CHAT, connection


def post(gateway, content):
    headers = {"authorization": f"Bearer {gateway.key}"}
    return gateway.http.post(f"{gateway.url}/v1/chat/completions", content=content, headers=headers)


def refusal(response):
    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (400, "bad_request")
    assert response.headers["x-should-retry"] == "false"
    return error["message"]


def test_a_body_that_cannot_be_routed_is_refused_with_the_reason(gateway, upstream):
    reasons = {
        b"": "it is empty",
        b'{"model": "m",': "not valid JSON",
        b"model=m": "not valid JSON",
        b'{"model": "m", "x": [%b0]}' % (b"NaN," * 100_001): "not valid JSON",
        '{"model": "m"}'.encode("utf-16"): "not valid JSON",
        b'["model"]': "not a JSON object",
        b"null": "not a JSON object",
        b"{}": "`model`",
        b'{"model": 7}': "`model`",
        b'{"model": " "}': "`model`",
        b'{"model": "\xff"}': "`model`",
        b'{"model": "m", "messages": %b%b}' % (b"[" * 200_000, b"]" * 200_000): "nested too deeply",
    }
    for body, reason in reasons.items():
        assert reason in refusal(post(gateway, body)), body[:30]
    assert upstream.requests == []


def test_a_byte_order_mark_is_left_out(gateway, upstream):
    assert post(gateway, json.dumps(CHAT).encode("utf-8-sig")).status_code == 200
    assert upstream.requests[0].body == json.dumps(CHAT).encode()


def test_a_declared_size_past_the_limit_is_refused_before_the_body_is_sent(gateway):
    head = (
        f"POST /v1/chat/completions HTTP/1.1\r\nhost: gateway\r\nconnection: close\r\n"
        f"authorization: Bearer {gateway.key}\r\ncontent-length: {MAX_REQUEST_BYTES + 1}\r\n\r\n"
    )
    with socket.create_connection(("127.0.0.1", gateway.url.rpartition(":")[2]), 30) as caller:
        caller.sendall(head.encode())
        answer = caller.makefile("rb").read()

    assert answer.startswith(b"HTTP/1.1 400")
    assert b"the limit is 32 MiB" in answer


def test_an_undeclared_size_past_the_limit_is_refused(gateway, upstream):
    assert "the limit is 32 MiB" in refusal(post(gateway, (b" " * 2**20 for _ in range(33))))
    assert upstream.requests == []


@pytest.mark.parametrize(
    ("method", "path"), [("GET", "/"), ("POST", "/v2/chat/completions"), ("PUT", "/v1/embeddings")]
)
def test_an_unknown_route_or_method(gateway, method, path):
    assert "no such route" in refusal(gateway.http.request(method, gateway.url + path))


def test_a_model_that_no_connection_lists(start, upstream):
    gateway = start(connection("main", upstream.url, 'models = ["gpt-*"]'))

    assert "model is unknown" in refusal(gateway.chat(gateway.key, model="other"))
    assert gateway.chat(gateway.key, model="gpt-9").status_code == 200


def test_our_own_crash_is_an_outage_with_one_error_line(gateway, monkeypatch):
    monkeypatch.setattr("tellwhy_services.gateway.app.parse_request", lambda *_: 1 / 0)

    response = gateway.chat(gateway.key)

    assert response.status_code == 503
    assert response.json()["error"]["code"] == "upstream_unavailable"
    assert "division" not in response.text
    record, _, (line,) = gateway.story(response)
    assert (record.reason, record.detail) == ("crash", "ZeroDivisionError: division by zero")
    assert (line.level, line.message) == ("ERROR", record.sentence)
