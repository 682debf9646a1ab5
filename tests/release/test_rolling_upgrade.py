"""Two replicas of release 234a4a4 on PostgreSQL are replaced one by one, under load."""

import collections
import io
import os
import subprocess
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2
import pytest
from sqlalchemy import func, select

from tellwhy.testing import Reply
from tellwhy_services.store import schema, tally
from tellwhy_services.store.events import read_pages
from tellwhy_services.store.opening import open_postgres
from tellwhy_services.store.requests import read_requests
from tests.release.scenario import read_lines
from tests.support.gateway import CHAT, config, connection
from tests.support.otlp import Trace, export_request
from tests.support.processes import eventually

RELEASE = "234a4a4"
OWN_KEY = "fake-own-upstream-key-0002"
SINK = '[[analytics.sinks]]\nname = "file"\ntype = "jsonl"\npath = "events.jsonl"'


@pytest.fixture
def release_env(tmp_path):
    """Makes the `tellwhy` command run that release's code, from this clone's history."""
    command = ["git", "archive", RELEASE, "telemetry", "services"]
    archive = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True)
    if archive.returncode:
        pytest.skip(f"this copy of the source has no commit {RELEASE}")
    folder = tmp_path / "release"
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(folder, filter="data")
    paths = os.pathsep.join(str(folder / name) for name in ("telemetry", "services"))
    return {"PYTHONPATH": paths, "PYTHONDONTWRITEBYTECODE": "", "OWN_KEY": OWN_KEY}


class Balancer:
    """Sends each key's requests to the replicas in turn, and never retries."""

    def __init__(self, replicas):
        self.replicas, self.answers = list(replicas), []
        self.stop = threading.Event()
        self._sending_to = {}

    def call(self, key):
        headers = {"authorization": f"Bearer {key}"}
        with httpx2.Client(trust_env=False, timeout=60, headers=headers) as http:
            while not self.stop.wait(0.05):
                for replica in self._round(key):
                    response = http.post(f"{replica.url}/v1/chat/completions", json=CHAT)
                    self.answers.append((key, replica, response))

    def _round(self, key):
        self._sending_to[key] = replicas = self.replicas
        return replicas

    def serve_from(self, *replicas):
        """Returns once all of them have had some load, and no other has a request under way."""
        self.replicas, before = list(replicas), len(self.answers)

        def have_had_load():
            served = collections.Counter(replica for _, replica, _ in self.answers[before:])
            has_moved = all(one is self.replicas for one in self._sending_to.values())
            return has_moved and min(served[replica] for replica in replicas) >= 20

        eventually(have_had_load, 60)


# It starts four servers, which on a loaded machine takes most of the usual limit.
@pytest.mark.timeout(400)
def test_no_request_fails_and_no_record_or_event_is_lost(
    serve, cli, upstream, postgres_url, redis, release_env
):
    top = f'database_url = "{postgres_url}"\nredis_url = "{redis.url}"'
    limits = 'rate_limit = "9999/second"\ndrain_s = 0'
    toml = config(connection("main", upstream.url), top=top, gateway=limits, rest=SINK)
    (cli.folder / "tellwhy.toml").write_text(toml)
    own = ("--connection", "main", "--upstream-key-env", "OWN_KEY", "--limit-usd", 30)
    capped = cli.json("accounts", "add", "Capped", *own, env=release_env)
    upstream.script(Reply.capped_key(), key=OWN_KEY)

    def delivered(name):
        return [one for one in read_lines(cli.folder / "events.jsonl") if one["event"] == name]

    with ThreadPoolExecutor(4) as pool:
        starting = [pool.submit(serve, env=release_env) for _ in range(2)]
        well = cli.json("accounts", "add", "Well", env=release_env)
        old = [one.result() for one in starting]
        # With a failure of half an hour ago, the account is dark before the upgrade begins.
        failed = {"tellwhy.account_id": capped["id"], "tellwhy.error.code": "subscription_inactive"}
        spans = export_request(Trace(ago=1800).server(402, failed))
        old[0].http.post(f"{old[0].inspector_url}/v1/traces", json=spans).raise_for_status()
        balancer = Balancer(old)
        callers = [pool.submit(balancer.call, one["key"]) for one in (well, capped)]
        try:
            eventually(lambda: delivered("account_dark"), 60)
            # Started together to save time, so they also race to migrate the store.
            for leaving, new in zip(old, [pool.submit(serve) for _ in old], strict=True):
                balancer.serve_from(*balancer.replicas, new.result())
                balancer.serve_from(*(one for one in balancer.replicas if one is not leaving))
                assert leaving.stop() == 0
        finally:
            balancer.stop.set()
        for caller in callers:
            caller.result()

    statuses = {(key, response.status_code) for key, _, response in balancer.answers}
    assert statuses == {(well["key"], 200), (capped["key"], 402)}
    answered = {one.headers["x-request-id"]: one.status_code for *_, one in balancer.answers}
    refused = {request_id for request_id, status in answered.items() if status == 402}
    cap = "pro_inference_cap_exhausted"
    eventually(lambda: {one["request_id"] for one in delivered(cap)} == refused, 90)
    assert [replica.stop() for replica in balancer.replicas] == [0, 0]
    with open_postgres(postgres_url) as store:
        tally.count_backlog(store)
        events = [event["event"] for page in read_pages(store) for event in page.events]
        with store.read() as db:
            records = read_requests(db, answered)
            counted = db.scalar(select(func.sum(schema.request_counts.c["count"])))
            by_release = select(schema.requests.c.packed_calls.is_(None)).distinct()
            assert set(db.scalars(by_release)) == {True, False}
    assert counted == len(answered) + 1
    assert {one.id: one.status for one in records.values()} == answered
    assert {(one.status, one.fault, len(one.calls)) for one in records.values()} == {
        (200, None, 1),
        (402, "customer", 1),
    }
    assert collections.Counter(events) == {cap: len(refused), "account_dark": 1}
    assert [line for one in old for line in one.log() if line["level"] == "ERROR"] == []
