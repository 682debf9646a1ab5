"""Imports many accounts under a running gateway, while one customer keeps calling it."""

import argparse
import resource
import secrets
import subprocess
import tempfile
import time
from pathlib import Path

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
from tellwhy.testing import ScriptedUpstream

CHAT = {"model": "small", "messages": [{"role": "user", "content": "Hello"}]}
CONFIG = """
{store}
gateway = {{ listen = "127.0.0.1:{port}", rate_limit = "1000000/second", drain_s = 0 }}
connections = [{{ name = "main", base_url = "{upstream}" }}]
"""


def children_cpu_s() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--database-url", help="an empty PostgreSQL database, in place of SQLite")
    given = parser.parse_args()
    keys = [f"sk-{secrets.token_urlsafe(24)}" for _ in range(given.rows)]
    rows = [f"cus_{n:07},Customer {n},{key},600/minute\n" for n, key in enumerate(keys)]
    store = f'database_url = "{given.database_url}"' if given.database_url else ""

    with tempfile.TemporaryDirectory() as name, ScriptedUpstream() as upstream:
        folder, port = Path(name), free_port()
        env = {"TELLWHY_SECRET_KEY": secrets.token_urlsafe()}
        config = CONFIG.format(store=store, port=port, upstream=upstream.url)
        (folder / "tellwhy.toml").write_text(config)
        (folder / "all.csv").write_text("id,name,key,rate_limit\n" + "".join(rows))
        caller = f"sk-{secrets.token_urlsafe(24)}"
        (folder / "one.csv").write_text(f"name,key\nCaller,{caller}\n")

        def start_import(file: str) -> subprocess.Popen:
            command = [TELLWHY, "accounts", "import", file]
            return subprocess.Popen(
                command, cwd=folder, env=ENVIRONMENT | env, stdout=subprocess.PIPE, text=True
            )

        def call(key: str) -> tuple[int, float]:
            began, headers = time.perf_counter(), {"authorization": f"Bearer {key}"}
            url = f"http://127.0.0.1:{port}/v1/chat/completions"
            status = http.post(url, json=CHAT, headers=headers).status_code
            time.sleep(0.02)
            return status, time.perf_counter() - began - 0.02

        start_import("one.csv").communicate()
        with running([TELLWHY, "serve", "--only", "gateway"], folder, **env) as gateway:
            first_success(gateway, "GET", f"http://127.0.0.1:{port}/readyz")
            print_head(
                *("Import", "Its CPU s", "Its wall s", "Last key works after s"),
                *("Calls", "Failed", "Slowest ms", "Gateway CPU s", "Gateway MB"),
            )
            for _ in range(2):
                cpu, gateway_cpu, began = children_cpu_s(), cpu_s(gateway), time.perf_counter()
                importing, calls, works_at = start_import("all.csv"), [], None
                while importing.poll() is None:
                    calls.append(call(caller))
                ended = time.perf_counter()
                assert importing.returncode == 0
                # The gateway looks for changes twice a second, so it may not yet have begun.
                while not works_at or time.perf_counter() < works_at + 1:
                    calls.append(call(caller))
                    if not works_at and time.perf_counter() > ended + 1:
                        works_at = call(keys[-1])[0] == 200 and time.perf_counter()
                print_row(
                    importing.communicate()[0].strip(),
                    f"{children_cpu_s() - cpu:.1f}",
                    f"{ended - began:.1f}",
                    f"{works_at - ended:.1f}",
                    len(calls),
                    sum(status != 200 for status, _ in calls),
                    f"{max(seconds for _, seconds in calls) * 1000:.0f}",
                    f"{cpu_s(gateway) - gateway_cpu:.1f}",
                    f"{memory_mb(gateway):.0f}",
                )


if __name__ == "__main__":
    main()
