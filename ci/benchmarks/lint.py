"""CPU, time and memory of `tellwhy lint` on a large codebase, beside ruff.

usage: python ci/benchmarks/lint.py FOLDER
"""

import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from processes import TELLWHY, memory_mb, print_head, print_row

RUNS = 3


def measure(command: list[str], folder: str) -> tuple[float, float, float]:
    """CPU seconds and peak megabytes of the whole process tree, and seconds on the clock."""
    before, started, peak = _children_cpu_s(), time.perf_counter(), 0.0
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, cwd=folder, **quiet) as process:
        while process.poll() is None:
            try:
                peak = max(peak, memory_mb(process))
            except psutil.NoSuchProcess:
                continue
            time.sleep(0.02)
    if process.returncode > 1:
        raise SystemExit(f"{command} failed.")
    return _children_cpu_s() - before, time.perf_counter() - started, peak


def _children_cpu_s() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def main(folder: str) -> None:
    lines = sum(path.read_bytes().count(b"\n") for path in Path(folder).rglob("*.py"))
    print(f"{lines:,} lines of Python. Medians of {RUNS} runs; ruff has its default rules.\n")
    ruff = [str(Path(TELLWHY).with_name("ruff")), "check", "--isolated", "--no-cache", "-s", "."]
    runs: dict[str, list] = {"ruff": [], "tellwhy, cold": [], "tellwhy, cached": []}
    for _ in range(RUNS):
        with tempfile.TemporaryDirectory() as cache:
            ours = [TELLWHY, "lint", "--json", "--cache-dir", cache]
            for results, command in zip(runs.values(), (ruff, ours, ours), strict=True):
                results.append(measure(command, folder))
    medians = {
        name: list(map(statistics.median, zip(*all_, strict=True))) for name, all_ in runs.items()
    }
    print_head("", "CPU s", "Times ruff", "Clock s", "Peak MB")
    for name, (cpu, clock, peak) in medians.items():
        print_row(
            name, f"{cpu:.2f}", f"{cpu / medians['ruff'][0]:.1f}", f"{clock:.2f}", round(peak)
        )


if __name__ == "__main__":
    main(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__)
