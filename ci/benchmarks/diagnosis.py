"""Scores `tellwhy.diagnose` on files of labelled provider errors, and measures its CPU time.

    python ci/benchmarks/diagnosis.py errors.jsonl [--misses] [--peer OTHER_PYTHON]

Each line has `status`, `body` and `cause`, and may have `id`, `headers`, `reason`,
`retry_after_s` and `ambiguous`. The peer is a Python with another version of tellwhy installed.
"""

import argparse
import json
import math
import subprocess
import sys
import time
from pathlib import Path

from tellwhy import diagnose

REQUIRED = {"status": (int, "a whole number"), "body": (str, "text"), "cause": (str, "text")}
RETRIED = ("rate", "outage")
PROSE = 'Read the file, then run the tests.\n    if value is None: return "nothing" \u2192 done\n'
REQUESTS = {
    "no request": lambda: None,
    "1 KB request": lambda: request("Tell me about the weather. " * 36),
    "130 KB request": lambda: request(PROSE * 1500),
}
HUGE_PROMPTS = {"30 MB of newlines": "\n", "30 MB of prose": PROSE, "30 MB of base64": "iVBO+w0K"}


def request(prompt):
    message = {"role": "user", "content": prompt}
    return json.dumps({"messages": [message], "model": "some-model"}, ensure_ascii=False).encode()


def read_cases(path):
    cases = []
    for number, line in enumerate(path.read_text("utf-8-sig").split("\n"), 1):
        if not line.strip():
            continue
        try:
            case = {"id": f"line {number}", "headers": {}} | json.loads(line)
        except (ValueError, TypeError) as error:
            sys.exit(f"{path}, line {number}: not a JSON object ({error})")
        for name, (kind, wanted) in REQUIRED.items():
            if not isinstance(case.get(name), kind):
                sys.exit(f"{path}, line {number}: {name} must be {wanted}.")
        cases.append(case)
    return cases


def checks(case, found):
    """Whether each part is right. A part that the case does not label is left out."""
    cause = found and found.cause
    right = {
        "cause": cause == case["cause"],
        "retry": (cause in RETRIED) == (case["cause"] in RETRIED),
    }
    if "reason" in case:
        right["reason"] = bool(found) and found.reason == case["reason"]
    if "retry_after_s" in case:
        wait, wanted = found and found.retry_after, case["retry_after_s"]
        right["wait"] = wait == wanted or (
            None not in (wait, wanted) and math.isclose(wait, wanted, abs_tol=0.5)
        )
    alone = diagnose(case["status"], b"")
    right["cause, by the status alone"] = bool(alone) and alone.cause == case["cause"]
    return right


def score(cases, show_misses):
    totals, blamed = {}, []
    for case in cases:
        found = diagnose(case["status"], case["body"], case["headers"])
        right = checks(case, found)
        for part, is_right in right.items():
            totals.setdefault(part, []).append(is_right)
        if found and found.cause == "request" != case["cause"]:
            blamed.append(case)
        if show_misses and not all(right.get(part, True) for part in ("cause", "reason", "wait")):
            got = (
                f"{found.reason} by {found.rule}, wait {found.retry_after}" if found else "success"
            )
            print(f"  {case['id']}: {case.get('reason', case['cause'])} was read as {got}")
    for part, results in totals.items():
        print(f"{part:28}{sum(results):4} of {len(results)}  {sum(results) / len(results):4.0%}")
    clear = sum(not case.get("ambiguous") for case in blamed)
    print(f"{'customer wrongly blamed':28}{len(blamed):4}, of which {clear} are not ambiguous")


def measure(cases):
    for name, make in REQUESTS.items():
        sent = make()
        best = min(cpu_seconds(cases, sent) for _ in range(5))
        print(f"{'CPU, ' + name:28}{best / len(cases) * 1e6:8.0f} microseconds an error")
    for name, unit in HUGE_PROMPTS.items():
        sent = request(unit * (30_000_000 // len(json.dumps(unit)[1:-1])))
        best = min(cpu_seconds(cases[:20], sent) for _ in range(3))
        print(f"{'CPU, ' + name:28}{best / len(cases[:20]) * 1e6:8.0f} microseconds an error")


def cpu_seconds(cases, sent):
    started = time.process_time()
    for case in cases:
        diagnose(case["status"], case["body"], case["headers"], request=sent)
    return time.process_time() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--misses", action="store_true", help="list the cases that are misread")
    parser.add_argument("--peer", help="a Python with another version of tellwhy, to compare")
    arguments = parser.parse_args()
    try:
        cases = [case for path in arguments.files for case in read_cases(path)]
    except (OSError, UnicodeError) as error:
        sys.exit(f"Cannot read the cases as UTF-8 text: {error}")
    if not cases:
        sys.exit("There are no cases to score.")
    score(cases, arguments.misses)
    measure(cases)
    if arguments.peer:
        print(f"\nWith {arguments.peer}:", flush=True)
        subprocess.run([arguments.peer, __file__, *arguments.files], check=True)


if __name__ == "__main__":
    main()
