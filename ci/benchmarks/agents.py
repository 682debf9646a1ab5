"""CPU for each request under agents' traffic: large prompts, and 200 events at a model's pace.

Ours authenticates, rate-limits, traces, scrubs and stores every request. The servers take turns,
so that a drift in the machine's speed falls on all of them. A figure is the median of the rounds.
"""

import argparse
import asyncio
import contextlib
import json
import multiprocessing
import resource
import statistics
import tempfile
import time
from pathlib import Path

import aiohttp

import gateway
import load
from processes import cpu_s, first_success, free_port, print_head, print_row, running, tree

# The prompt's size, and the pause between events in milliseconds. None is a plain answer.
LOADS = {
    "1 KB, plain": (1000, None),
    "130 KB, 200 events at once": (130_000, 0),
    "130 KB, 200 events 10 ms apart": (130_000, 10),
}
# LiteLLM's Rust gateway hands every other protocol to its Python proxy.
_MESSAGES = "/v1/messages"
ROUTES = {"Messages": _MESSAGES, "chat": "/v1/chat/completions", "Responses": "/v1/responses"}
_CONNECTIONS = 32
_RELAY = """
daemon off; pid nginx.pid; error_log error.log; events {{}}
http {{
  access_log off; client_body_buffer_size 1m; client_body_temp_path body; proxy_temp_path proxy;
  fastcgi_temp_path fastcgi; uwsgi_temp_path uwsgi; scgi_temp_path scgi;
  upstream model {{ server 127.0.0.1:{upstream}; keepalive 64; }}
  server {{ listen 127.0.0.1:{port}; location / {{
    proxy_pass http://model; proxy_http_version 1.1; proxy_set_header Connection "";
    proxy_buffering off;
  }} }}
}}
"""


def body_for(route: str, size: int, pause_ms: int | None) -> dict:
    """The upstream reads the pause from the limit on tokens, which every proxy passes on."""
    turn = "The quick brown fox jumps over the lazy dog.\n" * 22
    turns = [
        {"role": ("user", "assistant")[number % 2], "content": turn}
        for number in range(size // 1000 | 1)
    ]
    prompt, limit = (
        ("input", "max_output_tokens") if "responses" in route else ("messages", "max_tokens")
    )
    body = {"model": "claude", prompt: turns, limit: (pause_ms or 0) + 16}
    return body | ({} if pause_ms is None else {"stream": True})


def cpu_ms(server: gateway.Server, route: str, body: dict, seconds: float) -> float:
    url = server.url.removesuffix("/v1/chat/completions") + route
    before = cpu_s(server.process)
    count = asyncio.run(_requests(url, server.key, json.dumps(body).encode(), seconds))
    # Until the last records are written.
    time.sleep(0.6)
    return (cpu_s(server.process) - before) / count * 1000


async def _requests(url: str, key: str, body: bytes, seconds: float) -> int:
    """Every request runs to its end, so that none is paid for and not counted."""
    headers = {"authorization": f"Bearer {key}", "content-type": "application/json"}
    until = time.monotonic() + seconds

    async def caller(number: int) -> int:
        count = 0
        await asyncio.sleep(number / 100)
        while time.monotonic() < until:
            async with session.post(url, data=body) as response:
                answer = await response.read()
            if response.status != 200 or b"word" not in answer or b"request_id" in answer:
                raise SystemExit(f"{url} answered {response.status}: {answer[-300:]!r}")
            if response.headers.get("x-litellm-gateway", "rust") != "rust":
                raise SystemExit(f"{url} was answered by the peer's Python proxy.")
            count += 1
        return count

    async with aiohttp.ClientSession(headers=headers) as session:
        return sum(await asyncio.gather(*map(caller, range(_CONNECTIONS))))


def compare(
    others: dict[str, gateway.Server], ours: gateway.Server, given: argparse.Namespace
) -> None:
    turns = {who: (server, _MESSAGES) for who, server in others.items()}
    turns |= {f"tellwhy, {name}": (ours, ROUTES[name]) for name in given.protocols}
    print_head("CPU ms for each request", *turns)
    for name, shape in LOADS.items():
        found = {who: [] for who in turns}
        for seconds in (1, *[given.seconds] * given.rounds):
            for who, (server, route) in turns.items():
                found[who].append(cpu_ms(server, route, body_for(route, *shape), seconds))
        medians = {who: statistics.median(costs[1:]) for who, costs in found.items()}
        peer = medians.get("peer")
        cells = (
            f"{ms:.2f}" + (f" ({ms / peer:.2f})" if peer and who not in others else "")
            for who, ms in medians.items()
        )
        print_row(name, *cells)


async def _hold(url: str, key: str, count: int) -> tuple[int, list[float]]:
    """The streams that ended well, and how late each event of every fiftieth stream was."""
    delays: list[float] = []

    async def stream(number: int) -> bool:
        await asyncio.sleep(number / count * 15)
        async with session.post(url, json=load.chat(stream=True, user="timed")) as response:
            last = b""
            async for last in response.content.iter_any():
                if number % 50 == 0:
                    delays.extend(time.time() - float(at) for at in load.SENT_AT.findall(last))
        return last.endswith(b"[DONE]\n\n")

    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0), headers={"authorization": f"Bearer {key}"}
    ) as session:
        ends = await asyncio.gather(*map(stream, range(count)), return_exceptions=True)
    return ends.count(True), sorted(delays)


def hold(root: Path, upstream: int, count: int) -> None:
    print_head(
        f"{count:,} streams, an event a second each",
        "Ended well",
        "Delay ms, median",
        "99th percentile",
        "Largest process MB",
    )
    direct = f"http://127.0.0.1:{upstream}/v1/chat/completions"
    with gateway.ours(root, upstream, workers=2) as server:
        for name, url in (("Direct", direct), ("Through two workers", server.url)):
            ended, delays = asyncio.run(_hold(url, server.key, count))
            peak = max(_peak_mb(one.pid) for one in tree(server.process))
            late = (f"{delays[int(len(delays) * share)] * 1000:.1f}" for share in (0.5, 0.99))
            print_row(name, ended, *late, f"{peak:.0f}" if url == server.url else "")


def _peak_mb(pid: int) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", help="starts the peer when given PORT and UPSTREAM_BASE_URL")
    parser.add_argument("--peer-key", default="", help="the key that the peer takes")
    parser.add_argument("--protocols", nargs="*", default=list(ROUTES), choices=ROUTES)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=4)
    parser.add_argument("--streams", type=int, default=0, help="also hold this many at once")
    given = parser.parse_args()
    print(__doc__)
    max_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(max_files, 1 << 16), max_files))
    upstream, port = free_port(), free_port()
    multiprocessing.Process(target=load.serve_paced, args=(upstream,), daemon=True).start()
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        root, url = Path(name), f"http://127.0.0.1:{port}/v1/chat/completions"
        (root / "nginx.conf").write_text(_RELAY.format(upstream=upstream, port=port))
        command = ["nginx", "-p", name, "-c", "nginx.conf", "-e", "error.log"]
        nginx = stack.enter_context(running(command, root))
        first_success(nginx, "POST", url, json=load.chat())
        servers = {"nginx": gateway.Server(nginx, url, "any", 0)}
        if given.peer:
            servers["peer"] = stack.enter_context(
                gateway.peer(given.peer, given.peer_key, root, upstream)
            )
        compare(servers, stack.enter_context(gateway.ours(root, upstream)), given)
        stack.close()
        if given.streams:
            print()
            hold(root, upstream, given.streams)


if __name__ == "__main__":
    main()
