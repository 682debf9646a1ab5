import asyncio
import socket

import httpx
import httpx2
import pytest

from tellwhy import describe_failure
from tellwhy.testing import Reply
from tests.support.processes import free_port

KEY = "sk-" + "a1B2c3D4" * 6


@pytest.mark.parametrize(
    ("value", "line"),
    [
        (
            {"message": "fetch failed", "code": "EIO", "cause": {"code": "ENOTFOUND"}},
            "fetch failed (ENOTFOUND)",
        ),
        ({"message": "connect ETIMEDOUT db:443", "code": "ETIMEDOUT"}, "connect ETIMEDOUT db:443"),
        ({"error": {"message": "M"}, "name": "N"}, "M"),
        ({"error": "M"}, "M"),
        ({"detail": "M"}, "M"),
        ({"name": "M"}, "M"),
        ({"errors": [{"message": "a"}, {"headers": KEY}, "b"]}, "a, b"),
        ({"code": "EPIPE", "request": {"headers": {"x": "private"}}}, "Provider error (EPIPE)"),
        (ValueError({"headers": {"x": "private"}}), "ValueError"),
        ("one\ntwo", "one two"),
        ({}, "Provider error"),
        (None, "Provider error"),
        (42, "Provider error"),
    ],
)
def test_only_message_shaped_fields_are_read(value, line):
    assert describe_failure(value) == line


def test_it_scrubs_before_it_cuts_and_keeps_the_code():
    line = describe_failure({"message": f"{'a ' * 35}{KEY} {'b' * 99} EPIPE", "code": "EPIPE"})
    assert (len(line), "sk-" in line, line[-9:]) == (100, False, "… (EPIPE)")


@pytest.mark.parametrize("library", [httpx, httpx2])
@pytest.mark.parametrize("asynchronous", [False, True])
def test_real_transport_failures_are_named(library, asynchronous, upstream, monkeypatch):
    def resolve(host, *args, real=socket.getaddrinfo, **kwargs):
        if host in ("typo.invalid", b"typo.invalid"):
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return real(host, *args, **kwargs)

    def described(url):
        options = {"timeout": 1, "trust_env": False}
        with pytest.raises(library.TransportError) as raised:
            if asynchronous:
                asyncio.run(library.AsyncClient(**options).post(url, json={}))
            else:
                library.post(url, json={}, **options)
        return describe_failure(raised.value)

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    upstream.script(Reply.silent(), Reply(None, ending="cut"))
    urls = [upstream.url, upstream.url, f"http://127.0.0.1:{free_port()}", "http://typo.invalid"]
    codes = ["ETIMEDOUT", "ECONNRESET", "ECONNREFUSED", "ENOTFOUND"]
    for url, code in zip(urls, codes, strict=True):
        words, _, tail = described(url).rpartition(" (")
        assert (tail, words in ("", "Provider error")) == (f"{code})", False)
