"""The fast path inside aiohttp, and the plain path for a release on which it does not work."""

import asyncio

import aiohttp
import pytest
import uvloop

from tellwhy.testing import Reply
from tellwhy_services.internals import aiohttp_client
from tests.support.processes import eventually


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_the_installed_release_passes_the_check(run):
    assert run(aiohttp_client.self_check()) is None


@pytest.mark.parametrize("is_changed", [False, True])
def test_a_paced_stream_arrives_whole_on_either_path(start, upstream, monkeypatch, is_changed):
    if is_changed:
        # As if a release counted the bytes that it has parsed in another way.
        counter = property(lambda _: 0, lambda *_: None)
        monkeypatch.setattr(aiohttp.StreamReader, "total_bytes", counter)
        monkeypatch.setattr(aiohttp.StreamReader, "end_http_chunk_receiving", lambda _: None)
    gateway = start()
    events = Reply.streamed_completion("word " * 30).body
    # One event is split over two chunks, and two share one.
    pieces = [*events[:9], events[9][:20], events[9][20:], events[10] + events[11], *events[12:]]
    upstream.script(Reply.stream(*(one for piece in pieces for one in (piece, 0.005))))
    parsed = []
    feed = aiohttp.StreamReader.feed_data
    gateway.http.get(f"{gateway.url}/healthz")
    monkeypatch.setattr(
        aiohttp.StreamReader, "feed_data", lambda *args: parsed.append(args[1]) or feed(*args)
    )

    assert gateway.chat(gateway.key, stream=True).text == "".join(events)
    assert (b"".join(parsed).decode() == "".join(events)) is is_changed

    # The socket is used again, and an error behind spliced events is still seen.
    error = f"data: {Reply.overloaded().body}\n\n"
    upstream.script(Reply.stream(*(one for piece in events[:5] for one in (piece, 0.005)), error))
    assert "upstream_unavailable" in gateway.chat(gateway.key, stream=True).text
    if is_changed:
        eventually(lambda: any("take more CPU" in row.message for row in gateway.rows("logs")))
