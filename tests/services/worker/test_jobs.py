import json

import pytest

from tellwhy.testing import Reply
from tests.support.gateway import config, connection
from tests.support.processes import eventually

RUN = ("worker", "run", "jobs.jsonl", "--out", "results.jsonl", "--concurrency", 2)


def job(name, model="m", **fields):
    body = {"model": model, "messages": [], "user": name}
    return json.dumps({"custom_id": name, "body": body, **fields})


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


def test_retry_failed_sends_only_the_failures_and_leaves_one_line_for_each_job(cli, upstream, jobs):
    jobs(*map(job, "abc"))
    upstream.script(lambda one: Reply.completion() if one.json()["user"] == "b" else Reply(400))
    assert "--retry-failed" in cli(*RUN).stdout
    upstream.script(lambda one: Reply.completion() if one.json()["user"] == "a" else Reply(400))
    assert cli(*RUN, "--retry-failed").returncode == 1
    assert sorted(one.json()["user"] for one in upstream.requests[3:]) == ["a", "c"]
    assert results(cli) == [("a", True), ("b", True), ("c", False)]


def test_a_wrong_setting_or_an_outage_gives_no_job_up(cli, serve, upstream, jobs):
    gateway = serve(
        config(
            connection("main", upstream.url, 'models = ["test-*"]'),
            gateway="quote_request_errors = true",
            rest='[catalogue.unknown_route]\nmessage = "Lost?"\naction = "Ask us."',
        ),
        "--only",
        "gateway",
    )
    jobs(*(job(f"job-{number}", None) for number in range(30)))
    right = gateway.worker_env(gateway.add_account()[1])
    direct = {"TELLWHY_BASE_URL": upstream.url}
    unknown = Reply.error(404, "The model `test-typo` does not exist")
    for wrong, reply in [
        ({"TELLWHY_MODEL": "typo"}, unknown),
        ({"TELLWHY_MODEL": "test-typo"}, unknown),
        ({"TELLWHY_MODEL": "test-typo"} | direct, unknown),
        ({"TELLWHY_BASE_URL": f"{gateway.url}/v2"}, unknown),
        (direct, Reply(404)),
        ({}, Reply(404)),
    ]:
        upstream.script(reply)
        upstream.requests.clear()
        stopped = cli(*RUN, "--json", env=right | wrong)
        assert (stopped.returncode, json.loads(stopped.stdout)["unfinished"]) == (1, 30), wrong
        assert (stopped.stderr.count('"ERROR"'), len(upstream.requests) <= 2) == (1, True), wrong
    upstream.script()
    assert cli(*RUN, env=right).returncode == 0
    assert [succeeded for _, succeeded in results(cli)] == [True] * 30


def test_a_model_or_route_that_some_jobs_lack_holds_up_no_other(cli, upstream, jobs):
    embeddings = [job(name, None, url="/v1/embeddings") for name in "cdef"]
    jobs(job("a", "own-typo"), *embeddings, job("b"))
    unknown = Reply.error(404, "The model does not exist")
    upstream.script(lambda one: Reply.completion() if one.json()["model"] == "m" else unknown)
    assert cli(*RUN, "--model", "typo").returncode == 1
    assert results(cli) == [("a", False), ("b", True)]


def test_jobs_take_every_route_that_names_a_model(cli, upstream, jobs):
    paths = ["chat/completions", "completions", "embeddings", "responses", "responses/compact"]
    paths += ["responses/input_tokens", "messages", "messages/count_tokens"]
    jobs(*(job(path, url=f"/v1/{path}") for path in paths))
    upstream.script(lambda one: Reply.completion(route=one.path))
    assert cli(*RUN).returncode == 0
    assert results(cli) == [(path, True) for path in sorted(paths)]
    sent = {one.path: "anthropic-version" in one.headers for one in upstream.requests}
    assert sent == {f"/v1/{path}": path.startswith("messages") for path in paths}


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
