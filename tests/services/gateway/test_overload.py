"""More than the gateway should take."""

import contextlib
import gc
import gzip
import json
import select
import socket
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Event, get_ident

import httpx2
import pytest

from tellwhy._internal import ResponseReader
from tellwhy.testing import Reply
from tellwhy_services.gateway import app, capacity
from tellwhy_services.gateway import body as bodies
from tellwhy_services.gateway.body import MAX_REQUEST_BYTES
from tellwhy_services.gateway.request import ClientRequest
from tellwhy_services.settings.gateway import Rate
from tests.support.gateway import CHAT, connection
from tests.support.processes import eventually


def test_one_account_cannot_fill_the_gateway(start, upstream):
    gateway, may_answer = start(gateway="max_requests = 4"), Event()
    upstream.script(
        lambda one: (one.json()["user"] == "other" or may_answer.wait(60)) and Reply.completion()
    )
    with ThreadPoolExecutor() as pool:
        held = [pool.submit(gateway.chat, gateway.key, user="greedy") for _ in range(2)]
        eventually(lambda: len(upstream.requests) == 2)
        excess = gateway.chat(gateway.key, user="other")
        other = gateway.chat(gateway.add_account()[1], user="other")
        may_answer.set()
    assert (excess.json()["error"]["code"], other.status_code) == ("rate_limited", 200)
    assert [call.result().status_code for call in held] == [200, 200]


def test_a_flood_of_bad_keys_is_counted_but_not_stored(start, monkeypatch):
    monkeypatch.setattr(app, "_STORED_REFUSALS", Rate(3, 3600))
    gateway = start()
    assert {gateway.chat(f"tw_guess_number_{n}").status_code for n in range(20)} == {401}
    assert gateway.story(gateway.chat(gateway.key))[0].code is None
    assert len(gateway.rows("requests", code="key_invalid")) == 3
    assert [row.value for row in gateway.rows("totals", label="key_invalid")] == [20]


def ask_and_do_not_read(gateway, body):
    caller = socket.socket()
    caller.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    caller.connect(("127.0.0.1", httpx2.URL(gateway.url).port))
    head = f"POST /v1/chat/completions HTTP/1.1\r\nhost: a\r\nauthorization: Bearer {gateway.key}"
    caller.sendall(f"{head}\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode())
    assert caller.recv(12) == b"HTTP/1.1 200"
    return caller


@pytest.mark.parametrize("make", [Reply.completion, Reply.streamed_completion])
def test_an_answer_that_is_not_read_keeps_its_room_and_is_no_success(start, upstream, make):
    gateway = start(gateway="max_requests = 4")
    upstream.script(make("x" * 12_000_000), make("x" * 12_000_000), Reply.completion())

    body = json.dumps({"model": "m", "stream": make is not Reply.completion})
    with ask_and_do_not_read(gateway, body), ask_and_do_not_read(gateway, body):
        assert gateway.chat(gateway.key).status_code == 429

    assert eventually(lambda: len(gateway.rows("requests", cancelled=True)) == 2)
    assert gateway.chat(gateway.key).status_code == 200


def test_unsent_bytes_count_against_the_account(start, upstream, monkeypatch):
    monkeypatch.setattr(capacity, "MAX_BYTES_HELD", 40_000_000)
    gateway = start()
    upstream.script(Reply.completion("x" * 12_000_000))

    with ask_and_do_not_read(gateway, '{"model": "m"}'):
        assert gateway.chat(gateway.key).status_code == 429
        assert gateway.chat(gateway.add_account()[1]).status_code == 200


def begin_upload(gateway, key, body, size=None, extra=""):
    caller = socket.create_connection(("127.0.0.1", httpx2.URL(gateway.url).port), timeout=60)
    head = f"POST /v1/chat/completions HTTP/1.1\r\nhost: a\r\nauthorization: Bearer {key}\r\n"
    caller.sendall(f"{head}{extra}content-length: {size or len(body)}\r\n\r\n".encode() + body)
    return caller


def test_one_accounts_compressed_bodies_take_turns_and_others_go_ahead(gateway, monkeypatch):
    pool, least_free = gateway.gateway._capacity.bytes, []
    take = pool.take
    monkeypatch.setattr(pool, "take", lambda *args: least_free.append(pool._free) or take(*args))
    bomb, extra = gzip.compress(b" " * (MAX_REQUEST_BYTES + 1)), "content-encoding: gzip\r\n"
    other, body = gateway.add_account()[1], gzip.compress(json.dumps(CHAT).encode())
    assert gateway.chat(other).status_code == 200

    with contextlib.ExitStack() as stack:
        flood = [begin_upload(gateway, gateway.key, bomb, extra=extra) for _ in range(16)]
        with begin_upload(gateway, other, body, extra=extra) as caller:
            assert caller.recv(12) == b"HTTP/1.1 200"
        # Some of the flood is still waiting.
        assert len(select.select(flood, [], [], 0)[0]) < len(flood)
        assert {stack.enter_context(caller).recv(12) for caller in flood} == {b"HTTP/1.1 400"}

    assert capacity.MAX_BYTES_HELD - min(least_free) < 2 * MAX_REQUEST_BYTES


@pytest.mark.parametrize(("max_requests", "size"), [(8, 1), (4096, 100_000)])
def test_unfinished_uploads_of_made_up_keys_give_way_to_a_first_time_customer(
    start, upstream, monkeypatch, max_requests, size
):
    monkeypatch.setattr(capacity, "MAX_BYTES_HELD", 805_000)
    theirs = connection("main", upstream.url, "forward_keys = true")
    gateway = start(theirs, gateway=f"max_requests = {max_requests}")
    uploads = gateway.gateway._capacity.unverified_uploads

    with contextlib.ExitStack() as stack:
        stalled = []
        for number in range(4):
            upload = begin_upload(gateway, f"made-up-{number}", b" " * size, 2 * size)
            stalled.append(stack.enter_context(upload))
            eventually(lambda: sum(one.held > size for one in list(uploads)) == len(stalled))

        assert gateway.chat("sk-of-a-first-time-customer").status_code == 200
        assert stalled[0].recv(12) == b"HTTP/1.1 503"
        assert len(uploads) == 3


def test_a_slow_caller_gets_every_event_once_and_in_order(gateway, upstream):
    events = [Reply.chunk(f"{number} " * 6000) for number in range(300)]
    events += [Reply.chunk("", "stop"), "data: [DONE]\n\n"]
    # Small events go from socket to socket, until the caller falls behind.
    events[1:1] = [Reply.chunk(str(number)) for number in range(50)]
    upstream.script(Reply.stream(*(one for event in events for one in (event, 0.001))))

    headers = {"authorization": f"Bearer {gateway.key}"}
    url, asked = f"{gateway.url}/v1/chat/completions", {"model": "m", "stream": True}
    with gateway.http.stream("POST", url, json=asked, headers=headers) as response:
        time.sleep(0.7)
        assert response.read().decode().split("\n\n")[:-1] == [one.strip() for one in events]


def test_routine_events_do_not_wake_the_request(gateway, upstream, monkeypatch):
    fed, feed = [], ResponseReader.feed
    monkeypatch.setattr(
        ResponseReader, "feed", lambda *args: fed.append(get_ident()) or feed(*args)
    )
    seen = Event()

    def events():
        for number in range(20):
            yield Reply.chunk(str(number))
            assert seen.wait(30)
            seen.clear()
            yield 0.002
        yield "data: [DONE]\n\n"

    upstream.script(Reply(200, events(), {"content-type": "text/event-stream"}))
    for _ in gateway.sdk().chat.completions.create(model="m", messages=[], stream=True):
        seen.set()

    assert 0 < fed.count(gateway.thread.ident) < 5


def test_an_upstream_that_reads_late_does_not_get_an_abandoned_request(start):
    with socket.create_server(("127.0.0.1", 0)) as frozen:
        url = f"http://127.0.0.1:{frozen.getsockname()[1]}/v1"
        gateway = start(connection("main", url), gateway="timeout_s = 1")

        assert gateway.chat(gateway.key, user="x" * 24_000_000).status_code == 503

        received = 0
        with frozen.accept()[0] as thawed, contextlib.suppress(ConnectionResetError):
            while piece := thawed.recv(1 << 20):
                received += len(piece)
    assert 0 < received < 24_000_000


@pytest.mark.parametrize(
    "reply",
    [
        Reply.completion(),
        Reply.streamed_completion(),
        Reply.capped_key(),
        Reply(None, ending="cut"),
        Reply(200, ['{"half'], ending="cut"),
        Reply(500, ['{"half'], ending="cut"),
        Reply.stream(Reply.chunk("Hi"), ending="cut"),
        Reply.silent(),
        "refused",
    ],
)
def test_a_request_is_freed_without_the_garbage_collector(start, upstream, reply, request):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/v1"
        gateway = start(reply == "refused" and connection("main", url), gateway="timeout_s = 1")
        upstream.script(reply)
        gc.collect()
        gc.disable()
        request.addfinalizer(gc.enable)

        gateway.story(gateway.chat(gateway.key))

    eventually(lambda: not any(type(one) is ClientRequest for one in gc.get_objects()))


def test_a_compressed_body_keeps_no_decoder_while_it_waits_for_its_turn(gateway, monkeypatch):
    alive, alive_at_each_step = set(), []

    def counted(body):
        alive.add(decoder := object())
        try:
            for piece in unzstd(body):
                alive_at_each_step.append(len(alive))
                yield piece
        finally:
            alive.remove(decoder)

    unzstd = bodies._unzstd
    monkeypatch.setattr(bodies, "_unzstd", counted)
    bomb, extra = bodies.zstd.compress(b" " * (MAX_REQUEST_BYTES + 1)), "content-encoding: zstd\r\n"

    with contextlib.ExitStack() as stack:
        flood = [begin_upload(gateway, gateway.key, bomb, extra=extra) for _ in range(8)]
        assert {stack.enter_context(caller).recv(12) for caller in flood} == {b"HTTP/1.1 400"}

    assert statistics.median(alive_at_each_step) == 1
