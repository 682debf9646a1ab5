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
from contextlib import closing, contextmanager
from pathlib import Path

from ingest_data import BATCH_SPANS, otlp_batches
from processes import (
    TELLWHY,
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
def inspector(folder: Path) -> Iterator[tuple[subprocess.Popen, str]]:
    address = f"127.0.0.1:{free_port()}"
    (folder / "tellwhy.toml").write_text(f'data_dir = "."\ninspector.listen = "{address}"')
    with running([TELLWHY, "serve", "--only", "inspector"], folder) as process:
        first_success(process, "GET", f"http://{address}/healthz")
        yield process, f"http://{address}"


@contextmanager
def phoenix(program: str, folder: Path) -> Iterator[tuple[subprocess.Popen, str]]:
    port = free_port()
    own = {"PHOENIX_PORT": str(port), "PHOENIX_WORKING_DIR": str(folder)}
    with running([program, "serve"], folder, **_PHOENIX, **own) as process:
        first_success(process, "GET", f"http://127.0.0.1:{port}/healthz")
        yield process, f"http://127.0.0.1:{port}"


def spans_a_second(url: str, database: Path, batch_count: int) -> float:
    batches, total = otlp_batches(batch_count), batch_count * BATCH_SPANS
    started = time.perf_counter()
    for batch in batches:
        headers = {"content-type": "application/x-protobuf"}
        http.post(f"{url}/v1/traces", content=batch, headers=headers).raise_for_status()
    with closing(sqlite3.connect(database, timeout=60)) as db:
        while db.execute("SELECT count(*) FROM spans").fetchone()[0] < total:
            time.sleep(0.1)
    return total / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--phoenix", help="the `phoenix` program of its own environment")
    program = parser.parse_args().phoenix
    print_head("", "Spans a second", "Memory MB")
    with tempfile.TemporaryDirectory() as name, inspector(Path(name)) as (process, url):
        rate = spans_a_second(url, Path(name, SQLITE_FILE), 200)
        print_row("tellwhy", f"{rate:,.0f}", round(memory_mb(process)))
    if program:
        with tempfile.TemporaryDirectory() as name, phoenix(program, Path(name)) as (process, url):
            rate = spans_a_second(url, Path(name, "phoenix.db"), 10)
            print_row("Phoenix", f"{rate:,.0f}", round(memory_mb(process)))


if __name__ == "__main__":
    main()
