"""A request is sent again only if the upstream never read it, on a kept-alive socket."""

import socket
import struct
import sys
import threading
import time

import pytest
import uvloop

from tellwhy.testing import Reply
from tellwhy_services.gateway import sockets
from tests.support.gateway import connection


class RawUpstream:
    """Answers one request on each socket, and then does `after_first` with the first socket."""

    def __init__(self, after_first):
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self.listener.getsockname()[1]}/v1"
        self.requests_read = 0
        self.taken_from_pool, self.closed = threading.Event(), threading.Event()
        threading.Thread(target=self._serve, args=(after_first,), daemon=True).start()

    def _serve(self, after_first):
        body = Reply.completion().body.encode()
        for then in (after_first, lambda *_: None):
            with self.listener.accept()[0] as sock:
                self.read_request(sock)
                sock.sendall(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body))
                then(self, sock)
            self.closed.set()

    def read_request(self, sock):
        while (piece := sock.recv(65536)) and not piece.endswith(b"}"):
            pass
        self.requests_read += 1


def close_as_it_is_taken(upstream, sock):
    upstream.taken_from_pool.wait(60)


def close_with_the_request_unread(upstream, sock):
    sock.recv(1, socket.MSG_PEEK)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)


def read_and_close_at_once(upstream, sock):
    upstream.read_request(sock)


def work_and_reset(upstream, sock):
    upstream.read_request(sock)
    time.sleep(0.5)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says what was acknowledged")
@pytest.mark.parametrize(
    ("behaviour", "close_lag_s", "status"),
    [
        (close_as_it_is_taken, -1, 200),
        (close_with_the_request_unread, 60, 200),
        (read_and_close_at_once, 60, 503),
        (work_and_reset, None, 503),
    ],
)
def test_the_upstream_reads_each_request_once(start, monkeypatch, behaviour, close_lag_s, status):
    upstream, follow = RawUpstream(behaviour), sockets.SocketWatch.follow

    def let_it_close_first(*values):
        upstream.taken_from_pool.set()
        upstream.closed.wait(60)
        follow(*values)

    if behaviour is close_as_it_is_taken:
        monkeypatch.setattr(sockets.SocketWatch, "follow", let_it_close_first)
    if close_lag_s:
        monkeypatch.setattr(sockets, "_CLOSE_LAG_S", close_lag_s)
    gateway = start(connection("main", upstream.url), run=uvloop.run)

    assert [gateway.chat(gateway.key).status_code for _ in range(2)] == [200, status]
    assert (upstream.requests_read, bool(gateway.troubles())) == (2, status == 503)
