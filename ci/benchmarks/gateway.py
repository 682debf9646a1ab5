"""The cost of `tellwhy serve` beside a peer, with nginx as the upstream and wrk as the load.

Ours authenticates, rate-limits, traces, scrubs and stores every request. CPU is that of the whole
process tree, up to two seconds after the last answer, so it includes the last writes.
"""

import argparse
import asyncio
import json
import multiprocessing
import resource
import shlex
import sqlite3
import subprocess
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import load
from processes import (
    ENVIRONMENT,
    TELLWHY,
    cpu_s,
    first_success,
    free_port,
    http,
    memory_mb,
    print_head,
    print_row,
    running,
)

_CONFIG = """
gateway = {{ listen = "127.0.0.1:{port}", rate_limit = "10000000/minute", max_requests = 12000 }}
inspector.listen = "127.0.0.1:0"
connections = [{{ name = "main", base_url = "http://127.0.0.1:{upstream}/v1" }}]
"""
_SECRETS = {"TELLWHY_SECRET_KEY": "benchmark-secret-0001", "OWN_KEY": "benchmark-own-key-0002"}
_ROUTE = "/v1/chat/completions"


class Server(NamedTuple):
    process: subprocess.Popen
    url: str
    key: str
    started_s: float
    database: Path | None = None


Start = Callable[..., AbstractContextManager[Server]]


@contextmanager
def ours(root: Path, upstream: int, more_accounts: int = 0, workers: int = 1) -> Iterator[Server]:
    folder, port = Path(tempfile.mkdtemp(dir=root)), free_port()
    (folder / "tellwhy.toml").write_text(_CONFIG.format(port=port, upstream=upstream))
    add = "accounts add Bench --connection main --upstream-key-env OWN_KEY --limit-usd 30 --json"
    added = subprocess.check_output([TELLWHY, *add.split()], cwd=folder, env=ENVIRONMENT | _SECRETS)
    database = folder / ".tellwhy" / "tellwhy.db"
    with closing(sqlite3.connect(database)) as db, db:
        columns = "id, name, key_hash, status, created_at, revision"
        rows = ((uuid.uuid4().hex,) for _ in range(more_accounts))
        db.executemany(
            f"INSERT INTO accounts ({columns}) VALUES (?1, ?1, ?1, 'active', 0, 1)", rows
        )
    serve = [TELLWHY, "serve", f"--workers={workers}"]
    with _started(serve, folder, port, json.loads(added)["key"], "/healthz") as server:
        yield server._replace(database=database)


def peer(command: str, key: str, root: Path, upstream: int) -> AbstractContextManager[Server]:
    words = [*shlex.split(command), str(port := free_port()), f"http://127.0.0.1:{upstream}/v1"]
    return _started(words, root, port, key, "/health/liveliness")


@contextmanager
def _started(command: list[str], folder: Path, port: int, key: str, probe: str) -> Iterator[Server]:
    began, base = time.perf_counter(), f"http://127.0.0.1:{port}"
    with running(command, folder, **_SECRETS) as process:
        first_success(process, "GET", base + probe)
        http.post(base + _ROUTE, json=load.chat(), headers={"authorization": f"Bearer {key}"})
        yield Server(process, base + _ROUTE, key, time.perf_counter() - began)


def cost(
    root: Path, server: Server, capped: bool, connections: int, seconds: int, size: int = 1000
) -> tuple[float, load.Load]:
    """Microseconds of CPU for each request."""
    load.wrk(root, server.url, server.key, connections, 2, size)
    time.sleep(2)
    before, stored_before = cpu_s(server.process), _stored(server)
    result = load.wrk(root, server.url, server.key, connections, seconds, size)
    time.sleep(2)
    if result.refused != capped * result.requests:
        raise SystemExit(f"{result.refused} of {result.requests} answers were errors.")
    stored = [now - then for now, then in zip(_stored(server), stored_before, strict=True)]
    wanted = [result.requests * each for each in (1, 2, capped, capped)]
    if server.database and any(map(int.__lt__, stored, wanted)):
        raise SystemExit(f"Requests, spans, lines and events: {stored} stored, of {wanted}.")
    return (cpu_s(server.process) - before) / result.requests * 1e6, result


def _stored(server: Server) -> list[int]:
    if not server.database:
        return [0] * 4
    with closing(sqlite3.connect(server.database)) as db:
        tables = ("requests", "spans", "logs", "events")
        counts = [db.execute(f"SELECT count(*) FROM {table}").fetchone()[0] for table in tables]
        # A success's two spans are packed into its own row.
        counts[1] += 2 * db.execute("SELECT count(packed_spans) FROM requests").fetchone()[0]
        return counts


def measure(start: Start, root: Path, ports: dict[str, int], seconds: int) -> dict[str, float]:
    found: dict[str, float] = {}
    for kind in ("successful", "capped"):
        with start(root, ports[kind]) as server:
            for connections in (1, 32):
                cpu_us, result = cost(root, server, kind == "capped", connections, seconds)
                found[f"CPU µs, {kind} request, {connections} at once"] = cpu_us
                if (kind, connections) == ("successful", 1):
                    direct = load.wrk(root, f"http://127.0.0.1:{ports[kind]}{_ROUTE}", "", 1, 2)
                    found["Added latency ms, median"] = result.median_ms - direct.median_ms
                    found["Added latency ms, 99th percentile"] = result.p99_ms - direct.p99_ms
            found[f"Memory MB after {kind} load"] = memory_mb(server.process)
    with start(root, ports["slow"]) as server:
        found["Start to the first answer, s"] = server.started_s
        direct_ms = asyncio.run(
            load.first_token_ms(f"http://127.0.0.1:{ports['slow']}{_ROUTE}", "")
        )
        through_ms = asyncio.run(load.first_token_ms(server.url, server.key))
        found["Added delay to the first token, ms"] = through_ms - direct_ms
    return dict(sorted(found.items()))


def growth(root: Path, upstream: int, seconds: int, soak_minutes: int) -> None:
    print_head("tellwhy, 32 at once", "CPU µs", "Requests a second", "Memory MB")
    cases = {"1 KB body": (0, 1000), "10 KB body": (0, 10_000), "100,000 accounts": (100_000, 1000)}
    for name, (accounts, size) in cases.items():
        with ours(root, upstream, accounts) as server:
            cpu_us, result = cost(root, server, False, 32, seconds, size)
            print_row(
                name, round(cpu_us), result.requests // seconds, round(memory_mb(server.process))
            )
    with ours(root, upstream) as server:
        for minute in range(1, soak_minutes + 1):
            cpu_us, result = cost(root, server, False, 32, 60)
            print_row(
                f"minute {minute}",
                round(cpu_us),
                result.requests // 60,
                round(memory_mb(server.process)),
            )
        if soak_minutes:
            size = server.database.stat().st_size / _stored(server)[0]
            print(f"\nA stored request, with its two spans, takes {size:,.0f} bytes.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", help="starts LiteLLM when given PORT and UPSTREAM_BASE_URL")
    parser.add_argument("--peer-key", default="", help="the key that the peer takes")
    parser.add_argument("--seconds", type=int, default=10)
    parser.add_argument("--soak-minutes", type=int, default=0)
    given = parser.parse_args()
    print(__doc__)
    max_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(max_files, 1 << 16), max_files))
    ports = {kind: free_port() for kind in ("successful", "capped", "slow")}
    multiprocessing.Process(target=load.serve_paced, args=(ports["slow"],), daemon=True).start()
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        with running(load.nginx_command(root, ports["successful"], ports["capped"]), root) as nginx:
            first_success(nginx, "GET", f"http://127.0.0.1:{ports['successful']}")
            found = measure(ours, root, ports, given.seconds)
            starter = partial(peer, given.peer, given.peer_key)
            theirs = measure(starter, root, ports, given.seconds) if given.peer else {}
            print_head("", "tellwhy", "Peer", "Peer / tellwhy")
            for what, value in found.items():
                other = (
                    (f"{theirs[what]:,.1f}", f"{theirs[what] / value:.1f}") if theirs else ("", "")
                )
                print_row(what, f"{value:,.1f}", *other)
            print()
            growth(root, ports["successful"], given.seconds, given.soak_minutes)


if __name__ == "__main__":
    main()
