"""How fast spans are taken in, beside Phoenix.

Ingest is timed from the first request until the last span can be read back. Phoenix listens on
every interface, so run this in a network namespace:

  unshare -n sh -c 'ip link set lo up && python ci/benchmarks/ingest.py --phoenix PATH'
"""

import argparse
import sqlite3
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

from ingest_data import BATCH_SPANS, otlp_batches
from processes import (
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
from tellwhy_services.store.opening import SQLITE_FILE

_PHOENIX = {
    "PHOENIX_HOST": "127.0.0.1",
    "PHOENIX_TELEMETRY_ENABLED": "false",
    "PHOENIX_ALLOW_EXTERNAL_RESOURCES": "false",
}


@contextmanager
def inspector(folder: Path, program: str = TELLWHY) -> Iterator[tuple[subprocess.Popen, str]]:
    address = f"127.0.0.1:{free_port()}"
    (folder / "tellwhy.toml").write_text(f'data_dir = "."\ninspector.listen = "{address}"')
    with running([program, "serve", "--only", "inspector"], folder) as process:
        first_success(process, "GET", f"http://{address}/healthz")
        yield process, f"http://{address}"


@contextmanager
def phoenix(program: str, folder: Path) -> Iterator[tuple[subprocess.Popen, str]]:
    port = free_port()
    own = {"PHOENIX_PORT": str(port), "PHOENIX_WORKING_DIR": str(folder)}
    with running([program, "serve"], folder, **_PHOENIX, **own) as process:
        first_success(process, "GET", f"http://127.0.0.1:{port}/healthz")
        yield process, f"http://127.0.0.1:{port}"


def measure(
    name: str,
    process: subprocess.Popen,
    url: str,
    database: Path,
    batches: list[bytes],
    senders: int,
) -> None:
    def send(batch: bytes) -> None:
        headers = {"content-type": "application/x-protobuf"}
        http.post(f"{url}/v1/traces", content=batch, headers=headers).raise_for_status()

    total = len(batches) * BATCH_SPANS
    started, cpu_before = time.perf_counter(), cpu_s(process)
    with ThreadPoolExecutor(senders) as pool:
        list(pool.map(send, batches))
    with closing(sqlite3.connect(database, timeout=60)) as db:
        while db.execute("SELECT count(*) FROM spans").fetchone()[0] < total:
            time.sleep(0.1)
    rate, cpu = total / (time.perf_counter() - started), (cpu_s(process) - cpu_before) / total
    print_row(name, f"{rate:,.0f}", f"{cpu * 1e6:,.0f}", round(memory_mb(process)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--phoenix", help="the `phoenix` program of its own environment")
    parser.add_argument("--baseline", help="the `tellwhy` program of another version")
    parser.add_argument("--batches", type=int, default=200, help="how many tellwhy is sent")
    parser.add_argument("--senders", type=int, default=3, help="how many export at once")
    options = parser.parse_args()
    batches = otlp_batches(options.batches)
    print_head("", "Spans a second", "CPU µs a span", "Memory MB")
    for label, program in (("tellwhy", TELLWHY), ("Baseline", options.baseline)):
        if program:
            with tempfile.TemporaryDirectory() as name, inspector(Path(name), program) as server:
                measure(label, *server, Path(name, SQLITE_FILE), batches, options.senders)
    if options.phoenix:
        with tempfile.TemporaryDirectory() as name, phoenix(options.phoenix, Path(name)) as server:
            measure("Phoenix", *server, Path(name, "phoenix.db"), batches[:10], options.senders)


if __name__ == "__main__":
    main()
