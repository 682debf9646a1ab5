import json

import pytest

from tellwhy.testing import Reply
from tests.support.processes import eventually

RUN = ("worker", "run", "jobs.jsonl", "--out", "results.jsonl", "--concurrency", 2)


def job(name):
    return json.dumps({"custom_id": name, "body": {"model": "m", "messages": [], "user": name}})


@pytest.fixture
def jobs(cli, upstream):
    cli.env |= {"TELLWHY_BASE_URL": upstream.url, "TELLWHY_API_KEY": "fake-worker-key-0001"}
    return lambda *lines: (cli.folder / "jobs.jsonl").write_text("\r\n".join(lines), "utf-8-sig")


def results(cli):
    lines = (cli.folder / "results.jsonl").read_text().splitlines()
    return sorted((one["custom_id"], one["error"] is None) for one in map(json.loads, lines))


def test_a_bad_job_is_recorded_and_the_rest_go_on(cli, upstream, jobs):
    jobs(job("a"), "", job("bad"), job("c"))
    upstream.script(lambda one: Reply(400) if one.json()["user"] == "bad" else Reply.completion())
    assert [cli(*RUN).returncode for _ in range(2)] == [1, 1]
    assert (results(cli), len(upstream.requests)) == ([("a", True), ("bad", False), ("c", True)], 3)


def test_a_spent_allowance_stops_the_run_and_keeps_every_job(cli, upstream, jobs):
    jobs(*map(job, "abcdefgh"))
    upstream.script(Reply.completion(), Reply.capped_key())
    stopped = cli(*RUN)
    assert [json.loads(line)["level"] for line in stopped.stderr.splitlines()] == ["ERROR"]
    assert (stopped.returncode, len(results(cli)), len(upstream.requests) <= 3) == (1, 1, True)
    upstream.script()
    assert cli(*RUN).returncode == 0
    assert results(cli) == [(name, True) for name in "abcdefgh"]


def test_it_resumes_after_kill_9_and_half_a_line(cli, upstream, jobs):
    jobs(*map(job, "abcdef"))
    upstream.script(Reply.completion(), Reply.completion(), Reply.silent())
    with cli.start(*RUN) as running:
        eventually(lambda: len(upstream.requests) == 4)
        running.kill()
    recorded = {name for name, _ in results(cli)}
    with (cli.folder / "results.jsonl").open("a") as file:
        file.write('{"id": "batch_req_1", "custom_id": "f", "resp')
    upstream.script()
    upstream.requests.clear()
    assert cli(*RUN).returncode == 0
    assert {request.json()["user"] for request in upstream.requests} == set("abcdef") - recorded
    assert results(cli) == [(name, True) for name in "abcdef"]


def test_a_mistake_is_told_by_its_line_before_any_call(cli, upstream, jobs):
    jobs(job("a"), "", "{oops", job("a"))
    refused = cli(*RUN)
    assert (refused.returncode, upstream.requests) == (2, [])
    assert "line 3:" in refused.stderr
    assert 'line 4: its custom_id "a" repeats line 1' in refused.stderr
