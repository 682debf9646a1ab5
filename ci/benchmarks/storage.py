"""What a request takes in the store, and what a week at 1,000 requests a second leaves in it."""

import argparse
import os
import random
import sqlite3
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import psutil
from sqlalchemy import func, select

from processes import (
    TELLWHY,
    first_success,
    free_port,
    http,
    print_head,
    print_row,
    running,
)
from tellwhy._internal import Call, Evidence, RequestRecord, judge
from tellwhy.testing import Reply, ScriptedUpstream
from tellwhy_services.alerts import watch
from tellwhy_services.settings import Settings
from tellwhy_services.settings.inspector import RetentionSection
from tellwhy_services.store import schema
from tellwhy_services.store.opening import SQLITE_FILE, open_postgres, open_sqlite
from tellwhy_services.store.recorder import INTERVAL_S, Recorder
from tellwhy_services.store.retention import Sweeper, read_pressure
from tellwhy_services.store.rows import OwnSpan
from tellwhy_services.store.usage import bytes_on_disk

_CONFIG = """
data_dir = "."
gateway = {{ listen = "{address}", rate_limit = "99999/second" }}
connections = [{{ name = "primary", base_url = "{upstream}" }}]
"""
_CHAT = {"model": "gpt-4o-mini", "messages": [{"role": "user", "content": "Hello. " * 140}]}
_WEEK_MINUTES = 7 * 24 * 60
_RATE, _ACCOUNTS, _MODELS = 1000, 3000, 20


def completion(_: object) -> Reply:
    """With ids as long as OpenAI's, which are a fifth of what is stored."""
    choice = {"index": 0, "message": {"content": "Hi."}, "finish_reason": "stop"}
    usage = {"prompt_tokens": random.randrange(4000), "completion_tokens": random.randrange(900)}
    body = {"id": f"chatcmpl-{uuid.uuid4().hex[:29]}", "model": "gpt-4o-mini-2024-07-18"}
    headers = {"x-request-id": f"req_{uuid.uuid4().hex}"}
    return Reply.json(200, body | {"choices": [choice], "usage": usage}, headers)


def bytes_per_request(step: object, count: int, **env: str) -> float:
    """Through a real gateway on SQLite. The pages of an empty store are left out."""
    with tempfile.TemporaryDirectory() as name, ScriptedUpstream() as upstream:
        folder, address = Path(name), f"127.0.0.1:{free_port()}"
        (folder / "tellwhy.toml").write_text(_CONFIG.format(address=address, upstream=upstream.url))
        with running([TELLWHY, "accounts", "add", "Ann", "--json"], folder, **env) as adding:
            adding.wait()
        key = (folder / "tellwhy.log").read_text().partition('"key": "')[2].partition('"')[0]
        empty = _used_bytes(folder)
        upstream.script(step)
        url, headers = f"http://{address}", {"authorization": f"Bearer {key}"}

        def call(_: int) -> None:
            http.post(f"{url}/v1/chat/completions", json=_CHAT, headers=headers)

        with running([TELLWHY, "serve", "--only", "gateway"], folder, **env) as gateway:
            first_success(gateway, "GET", f"{url}/healthz")
            with ThreadPoolExecutor(8) as pool:
                list(pool.map(call, range(count)))
        return (_used_bytes(folder) - empty) / count


def _used_bytes(folder: Path) -> int:
    with closing(sqlite3.connect(folder / SQLITE_FILE)) as db:
        pages, free, size = (
            db.execute(f"PRAGMA {name}").fetchone()[0]
            for name in ("page_count", "freelist_count", "page_size")
        )
    return (pages - free) * size


def a_second(
    chance: random.Random, at: float, failing: float, incident: float = 0
) -> Iterator[tuple[RequestRecord, list[OwnSpan]]]:
    verdict = judge(Evidence("service", reason="overloaded"))
    for _ in range(_RATE):
        id_, account = str(uuid.uuid4()), f"acct_{chance.randrange(_ACCOUNTS):016x}"
        trace, server, client = (chance.getrandbits(bits) for bits in (128, 64, 64))
        shared = {"connection": "primary", "model": f"model-{chance.randrange(_MODELS)}"}
        shared |= {"operation": "chat", "stream": True, "input_tokens": chance.randrange(4000)}
        call = {"first_output_s": chance.lognormvariate(-0.5, 0.4)}
        outcome, attributes = {}, {"tellwhy.request_id": id_, "tellwhy.account_id": account}
        if chance.random() < failing + incident * (shared["model"] == "model-0"):
            shared["detail"] = "status 529: The provider is overloaded at the moment. Try again."
            sentence = f"The model is unavailable right now. — Try again in a minute. (req {id_})"
            outcome = RequestRecord.verdict_fields(verdict) | {"sentence": sentence}
            call = {"outcome": "failed", "verdict": verdict}
            attributes |= {"tellwhy.error.kind": "transient", "tellwhy.error.sentence": sentence}
        record = RequestRecord(
            id_,
            at,
            0.9,
            f"{trace:032x}",
            f"{server:016x}",
            route="/v1/chat/completions",
            account_id=account,
            key_id=f"kid_{account[-12:]}",
            upstream_request_id=f"req_{uuid.uuid4().hex}",
            calls=(Call(at, 0.8, **shared, **call),),
            **shared,
            **outcome,
        )
        start, end = int(at * 1e9), int((at + 0.9) * 1e9)
        answer = attributes | {"gen_ai.response.id": f"chatcmpl-{uuid.uuid4().hex[:29]}"}
        yield (
            record,
            [
                OwnSpan(trace, client, server, "chat", "client", start, end, answer),
                OwnSpan(trace, server, None, "POST", "server", start, end, attributes),
            ],
        )


def a_week_to_scale(minutes: int, failing: float) -> None:
    """Those minutes at the full rate, in the same part of the default `retention.max_size`."""
    limit = RetentionSection().max_size * minutes // _WEEK_MINUTES
    limits, chance, failures = RetentionSection(max_size=f"{limit}B"), random.Random(1), 0
    start, largest, began = time.time() // 60 * 60 - minutes * 60, 0, time.process_time()
    with tempfile.TemporaryDirectory() as name, open_sqlite(Path(name, SQLITE_FILE)) as store:
        recorder, sweeper = Recorder(store), Sweeper(store, limits, [], threading.Event())
        for second in range(minutes * 60):
            # Half of the failures are one model's, in an incident that lasts a fifth of the time.
            is_bad = second // (minutes * 12) == 3
            incident = failing / 2 * 5 * _MODELS if is_bad else 0
            for record, spans in a_second(chance, start + second, failing / 2, incident):
                failures += bool(record.code)
                _queue(recorder, record, spans)
            recorder.write_waiting()
            if second % 60 == 59:
                watch.check(Settings(), store, start + second + 30)
                sweeper.remove_excess(start + second)
                largest = max(largest, _used_bytes(Path(name)))
        with store.read() as db:
            kept, kept_failures = db.execute(
                select(func.count(), func.count(schema.requests.c.code))
            ).one()
            counted = db.scalar(select(func.sum(schema.request_counts.c["count"])))
            incidents = db.scalar(select(func.count()).select_from(schema.incidents))
            since = read_pressure(db).successes_since or start
    sent = minutes * 60 * _RATE
    print_head(f"{minutes} minutes in {limit / 1e6:.1f} MB, {failing:.1%} failing", "")
    print_row("Largest size after a sweep, MB", f"{largest / 1e6:.1f}")
    print_row("Failures kept", f"{kept_failures:,} of {failures:,}")
    print_row("Requests counted", f"{counted:,} of {sent:,}")
    print_row("Incidents", incidents)
    print_row("Successes kept", f"{kept - kept_failures:,}")
    hours = (start + minutes * 60 - since) / 3600 * _WEEK_MINUTES / minutes
    print_row("That is, in a week, those of the last", f"{hours:.1f} hours")
    print_row("CPU for each request, µs", f"{(time.process_time() - began) / sent * 1e6:.0f}")


def on_postgres(url: str, seconds: int = 40) -> None:
    """Successes at the full rate, in the recorder's batches. The server must be on this machine."""
    chance, start = random.Random(1), time.time() - seconds
    with open_postgres(url) as store:
        recorder = Recorder(store)
        with store.read() as db:
            empty = bytes_on_disk(db, ["requests"])
            backend = psutil.Process(db.scalar(select(func.pg_backend_pid())))
        before = sum(backend.cpu_times()[:2])
        for second in range(seconds):
            for number, (record, spans) in enumerate(a_second(chance, start + second, 0), 1):
                _queue(recorder, record, spans)
                if number % (_RATE * INTERVAL_S) == 0:
                    recorder.write_waiting()
        cpu_s, count = sum(backend.cpu_times()[:2]) - before, seconds * _RATE
        with store.read() as db:
            size = bytes_on_disk(db, ["requests"]) - empty
    print(f"On PostgreSQL a success takes {size / count:.0f} bytes", end=" ")
    print(f"and {cpu_s / count * 1e6:.0f} µs of the server's CPU.\n")


def _queue(recorder: Recorder, record: RequestRecord, spans: list[OwnSpan]) -> None:
    recorder.add_request(record)
    for span in spans:
        recorder.add_span(span)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=Path, help="a checkout of another release, to compare")
    parser.add_argument("--postgres", metavar="URL", help="an empty database, to measure too")
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--minutes", type=int, default=10)
    parser.add_argument("--failing", type=float, default=0.005)
    given = parser.parse_args()
    envs = {"tellwhy": {}}
    if given.peer:
        paths = (str(given.peer / name) for name in ("telemetry", "services"))
        envs["Peer"] = {"PYTHONPATH": os.pathsep.join(paths)}
    if given.requests:
        print_head("Bytes", *envs)
        for what, step in (("A success", completion), ("A failure", Reply.context_too_long())):
            sizes = (bytes_per_request(step, given.requests, **env) for env in envs.values())
            print_row(what, *(f"{size:,.0f}" for size in sizes))
        print()
    if given.postgres:
        on_postgres(given.postgres)
    if given.minutes:
        a_week_to_scale(given.minutes, given.failing)


if __name__ == "__main__":
    main()
