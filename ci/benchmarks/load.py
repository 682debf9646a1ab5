"""The upstreams and the load of the gateway benchmark."""

import asyncio
import itertools
import json
import re
import statistics
import subprocess
import time
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import aiohttp
import uvloop
from aiohttp import web

from tellwhy.testing import Reply

_NGINX = """
daemon off; pid nginx.pid; error_log error.log; events {{ worker_connections 8192; }}
http {{
  access_log off; default_type application/json; keepalive_requests 10000000;
  client_body_buffer_size 1m; client_body_temp_path body; proxy_temp_path proxy;
  fastcgi_temp_path fastcgi; uwsgi_temp_path uwsgi; scgi_temp_path scgi;
  server {{ listen 127.0.0.1:{good}; return 200 '{completion}'; }}
  server {{ listen 127.0.0.1:{capped}; return 403 '{cap}'; }}
}}
"""
_SCRIPT = """
wrk.method = "POST"
wrk.body = [==[{body}]==]
wrk.headers["Content-Type"] = "application/json"
wrk.headers["Authorization"] = "Bearer {key}"
function done(s, latency)
  io.write(string.format("RESULT %d %d %d %d", s.requests, s.errors.status,
    latency:percentile(50), latency:percentile(99)))
end
"""
SENT_AT = re.compile(rb"at ([\d.]+) ")
_STORED_ID = re.compile(rb'("resp_|"msg_)[0-9a-f]{8}')


class Load(NamedTuple):
    requests: int
    refused: int
    median_ms: float
    p99_ms: float


def chat(size: int = 1000, **more: object) -> dict:
    content = ("The quick brown fox jumps over the lazy dog. " * size)[:size]
    return {"model": "bench", "messages": [{"role": "user", "content": content}], **more}


def nginx_command(folder: Path, good: int, capped: int) -> list[str]:
    completion = Reply.completion("word " * 160).body
    config = _NGINX.format(
        good=good, capped=capped, completion=completion, cap=Reply.capped_key().body
    )
    (folder / "nginx.conf").write_text(config)
    return ["nginx", "-p", str(folder), "-c", "nginx.conf", "-e", "error.log"]


def wrk(folder: Path, url: str, key: str, connections: int, seconds: int, size: int = 1000) -> Load:
    script = folder / "load.lua"
    script.write_text(_SCRIPT.format(body=json.dumps(chat(size)), key=key))
    command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}", "--timeout=30", "-s", script, url]
    said = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    requests, refused, median_us, p99_us = map(int, re.findall(r"\d+", said.partition("RESULT")[2]))
    return Load(requests, refused, median_us / 1000, p99_us / 1000)


def serve_paced(port: int) -> None:
    """An upstream for every protocol. It sends 200 events, each in a write of its own.

    The request's limit on tokens, less 16, is the pause between them in milliseconds. A request
    from the user `timed` gets 30 events a second apart, and each says when it was sent.
    """

    @cache
    def samples(path: str) -> tuple[bytes, list[bytes]]:
        events = Reply.streamed_completion("word " * 199 + "word", route=path).body
        return Reply.completion("word " * 160, route=path).body.encode(), [*map(str.encode, events)]

    numbers = itertools.count()

    async def answer(request: web.Request) -> web.StreamResponse:
        asked = await request.read()
        whole, events = samples(request.path)
        if "responses" in request.path:
            # Each has ids of its own, so that the gateway must store their owner.
            own = partial(_STORED_ID.sub, rb"\g<1>%08x" % next(numbers))
            whole, events = own(whole), map(own, events)
        if not re.search(rb'"stream": ?true', asked):
            return web.Response(body=whole, content_type="application/json")
        limit = re.search(rb'"max_\w*tokens": ?(\d+)', asked)
        pause_s = (int(limit[1]) - 16) / 1000 if limit else 0
        if b'"timed"' in asked:
            stamped = (Reply.chunk(f"at {time.time()} ").encode() for _ in range(30))
            events, pause_s = itertools.chain(stamped, events[-2:]), 1
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        for event in events:
            await response.write(event)
            if pause_s:
                await asyncio.sleep(pause_s)
        return response

    app = web.Application(client_max_size=1 << 24)
    app.router.add_post("/v1/{route:.*}", answer)
    web.run_app(
        app,
        host="127.0.0.1",
        port=port,
        backlog=8192,
        print=None,
        handler_cancellation=True,
        loop=uvloop.new_event_loop(),
    )


async def first_token_ms(url: str, key: str) -> float:
    waits = []
    async with _session(key) as session:
        for _ in range(30):
            started = time.perf_counter()
            async with session.post(url, json=chat(stream=True, max_tokens=516)) as response:
                await response.content.readuntil(b"word")
                waits.append(time.perf_counter() - started)
            await asyncio.sleep(0.05)
    return statistics.median(waits) * 1000


def _session(key: str) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        headers={"authorization": f"Bearer {key}"},
    )
