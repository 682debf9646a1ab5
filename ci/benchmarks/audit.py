"""Speed and memory of `tellwhy audit` on large logs, beside Python's `json` merely parsing them.

usage: python ci/benchmarks/audit.py [MEGABYTES]
"""

import json
import random
import sys
import tempfile
import uuid
from collections.abc import Callable
from pathlib import Path

from lint import measure
from processes import TELLWHY, print_head, print_row

PARSE = "import json, sys\nfor line in open(sys.argv[1], 'rb'): json.loads(line)"


def our_failure(chance: random.Random) -> str:
    request_id = str(uuid.UUID(int=chance.getrandbits(128)))
    line = {
        "time": f"2026-01-01T00:00:{chance.random() * 60:06.3f}Z",
        "level": "WARNING",
        "message": "You have used your $30 allowance. — It resets next billing cycle. "
        f"https://acme.example/dashboard (req {request_id})",
        "request_id": request_id,
        "code": "allowance_exhausted",
        "detail": "Key limit exceeded (monthly limit). Manage it in the provider's settings.",
        "account_id": f"acct_{chance.getrandbits(64):016x}",
        "trace_id": f"{chance.getrandbits(128):032x}",
    }
    return json.dumps(line, ensure_ascii=False) + "\n"


def one_line(chance: random.Random) -> str:
    return our_failure(chance).strip()


def write(file: Path, megabytes: int, make: Callable[[random.Random], str]) -> None:
    chance = random.Random(1)
    with file.open("wb") as out:
        while out.tell() < megabytes * 1_000_000:
            out.write(make(chance).encode())


def main(megabytes: int) -> None:
    print_head("", "CPU s", "MB a CPU second", "Peak MB")
    with tempfile.TemporaryDirectory() as folder:
        audit = [TELLWHY, "audit", "app.log"]
        for name, size, make, command in (
            (
                "json.loads, failure lines",
                megabytes,
                our_failure,
                [sys.executable, "-c", PARSE, "app.log"],
            ),
            ("audit, failure lines", megabytes, our_failure, audit),
            ("audit, twice as many", 2 * megabytes, our_failure, audit),
            ("audit, one line", megabytes, one_line, audit),
        ):
            write(Path(folder, "app.log"), size, make)
            cpu, _, peak = measure(command, folder)
            print_row(f"{name}, {size} MB", f"{cpu:.1f}", f"{size / cpu:.0f}", round(peak))


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 100)
