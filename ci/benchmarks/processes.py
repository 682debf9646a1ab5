"""Starting servers on loopback, and measuring a whole process tree."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import httpx2
import psutil

TELLWHY = str(Path(sys.executable).with_name("tellwhy"))
ENVIRONMENT = {
    name: value
    for name, value in os.environ.items()
    if not name.startswith(("TELLWHY_", "OTEL_")) and not name.lower().endswith("_proxy")
}
http = httpx2.Client(trust_env=False, timeout=600)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def tree(process: subprocess.Popen) -> list[psutil.Process]:
    root = psutil.Process(process.pid)
    return [root, *root.children(recursive=True)]


def cpu_s(process: subprocess.Popen) -> float:
    return sum(sum(member.cpu_times()[:4]) for member in tree(process))


def memory_mb(process: subprocess.Popen) -> float:
    return sum(member.memory_info().rss for member in tree(process)) / 1e6


@contextlib.contextmanager
def running(command: list[str], folder: Path, **env: str) -> Iterator[subprocess.Popen]:
    """Its output goes to a file, as it would in production."""
    with (
        (folder / f"{Path(command[0]).name}.log").open("a") as log,
        subprocess.Popen(command, cwd=folder, env=ENVIRONMENT | env, stdout=log, stderr=log) as one,
    ):
        try:
            yield one
        finally:
            one.terminate()
            try:
                one.wait(40)
            except subprocess.TimeoutExpired:
                one.kill()


def first_success(process: subprocess.Popen, method: str, url: str, **options: object) -> None:
    while process.poll() is None:
        with contextlib.suppress(httpx2.TransportError):
            if http.request(method, url, **options).is_success:
                return
        time.sleep(0.02)
    raise SystemExit(f"{process.args} ended before it answered.")


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_head(*cells: str) -> None:
    print_row(*cells)
    print("|" + "---|" * len(cells))
