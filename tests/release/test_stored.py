"""What users stored with each release opens whole. `record.py` made the fixtures with it."""

import hashlib
import json
import shutil
import sqlite3
from contextlib import closing
from importlib.resources import files
from pathlib import Path

import pytest

from tests.release.scenario import (
    FOR_EVER,
    JOBS,
    OWN_KEY,
    SOURCE,
    Deployment,
    read_lines,
    write_jobs,
)
from tests.support.processes import eventually

FIXTURES = Path(__file__).parent / "fixtures"
RELEASED_MIGRATIONS = "c840acc4122328a637bcc207578bb31304673468ab888c40d5bc6724d2a045a8"
# Stored facts. Advice and summaries are worded when they are read, and may improve.
FACTS = {
    "accounts": "id name status limit_usd connection has_upstream_key created_at",
    "failures": """request_id trace_id time duration_s account_id account_name connection model
        status code cause reason sentence detail""",
    "stories": """request_id trace_id account_id connection model status code cause reason sentence
        detail own_key input_tokens output_tokens client_request_id upstream_request_id outcome""",
    "spans": "trace_id span_id parent_id name service attributes",
    "logs": "time level message attributes",
    "dark": "account_id since failures code request_id",
    "connections": """name failing_since last_error last_error_at last_error_type last_error_source
        last_status last_request_id reason backoff_level""",
    "events": "id event time account_id request_id properties",
}


def facts(kind, documents):
    picked = [{name: one[name] for name in FACTS[kind].split()} for one in documents]
    return sorted(picked, key=lambda one: json.dumps(one, sort_keys=True))


@pytest.fixture(params=["0714d3e", "234a4a4"])
def release(request):
    """The folder of what that release stored."""
    return FIXTURES / request.param


@pytest.fixture
def said(release):
    """What that release's own commands said about its store."""
    return json.loads((release / "said.json").read_text(encoding="utf-8"))


@pytest.fixture(params=["sqlite", "postgres"])
def site(request, release, cli, upstream):
    dump = (release / f"{request.param}.sql").read_text(encoding="utf-8")
    if request.param == "sqlite":
        (cli.folder / ".tellwhy").mkdir()
        with closing(sqlite3.connect(cli.folder / ".tellwhy" / "tellwhy.db")) as db:
            db.executescript(dump)
        return Deployment(cli, upstream)
    url = request.getfixturevalue("postgres_url")
    with pytest.importorskip("psycopg").connect(url) as db:
        db.execute(dump)
    return Deployment(cli, upstream, f'database_url = "{url}"')


def test_the_store_says_what_it_said_and_a_server_carries_on_from_it(site, said):
    now = {
        "accounts": site.json("accounts", "list"),
        "failures": site.json("failures", "--since", FOR_EVER),
        "dark": site.json("dark", "--for", "0"),
        "connections": site.json("connections"),
        "events": site.events(),
    }
    for kind, documents in now.items():
        assert facts(kind, documents) == facts(kind, said[kind]) != []
    for then in said["stories"].values():
        story = site.json("explain", then["request_id"])
        assert facts("stories", [story]) == facts("stories", [then])
        assert facts("spans", story["spans"]) == facts("spans", then["spans"]) != []
        assert facts("logs", story["logs"]) == facts("logs", then["logs"])
    assert [sink["backlog"] for sink in site.json("sinks")] == [0]

    keys = said["keys"]
    with site.serving():
        assert site.chat(keys["Capped Ltd"]).status_code == 200
        assert site.upstream.requests[-1].key == OWN_KEY
        refused = site.chat(keys["Unpaid"])
        assert refused.json()["error"]["code"] == "subscription_inactive"
        counted = 'tellwhy_requests_total{code="subscription_inactive"} 2.0'
        eventually(lambda: counted in site.inspector("GET", "/metrics").text)

    assert len(site.json("failures", "--since", FOR_EVER)) == len(said["failures"]) + 1
    delivered = {event["id"] for event in read_lines(site.folder / "events.jsonl")}
    assert delivered.isdisjoint(event["id"] for event in said["events"])

    def alerts(events):
        return [one["account_id"] for one in events if one["event"] == "account_dark"]

    assert alerts(site.events()) == alerts(said["events"])


def test_released_migrations_are_never_edited():
    folder = Path(str(files("tellwhy_services"))) / "store/migrations/versions"
    source = "".join(path.read_text("utf-8") for path in sorted(folder.glob("000[1-5]_*.py")))
    assert hashlib.sha256(source.encode()).hexdigest() == RELEASED_MIGRATIONS


def test_the_ledger_still_warns_and_loses_nothing(cli, release, said):
    shutil.copy(release / "health.json", cli.folder)
    env = {"TELLWHY_HOME": str(cli.folder)}
    stored = json.loads((release / "health.json").read_text(encoding="utf-8"))["keys"]

    shown = cli("health", "--json", env=env)

    assert shown.returncode == 1
    for then, now in zip(stored, json.loads(shown.stdout)["keys"], strict=True):
        assert then.items() <= now.items()
    assert said["stories"]["capped"]["request_id"] in cli("health", env=env).stdout


def test_a_run_resumes_from_the_results_file(cli, upstream, release):
    results = Path(shutil.copy(release / "results.jsonl", cli.folder))
    before = results.read_bytes()
    write_jobs(cli.folder / "jobs.jsonl", JOBS | {"new": "Hello again"})
    env = {"TELLWHY_BASE_URL": upstream.url, "TELLWHY_API_KEY": OWN_KEY}

    cli("worker", "run", "jobs.jsonl", "--out", "results.jsonl", env=env)

    assert [one.json()["messages"][0]["content"] for one in upstream.requests] == ["Hello again"]
    assert results.read_bytes().startswith(before)
    assert sorted(one["custom_id"] for one in read_lines(results)) == ["bad", "good", "new"]


def test_the_lint_baseline_still_hides_its_findings_and_no_others(cli, upstream, release):
    site = Deployment(cli, upstream)
    shutil.copy(release / "tellwhy-baseline.json", site.folder)
    for name in ("app.py", "new.py"):
        (site.folder / name).write_text(SOURCE)
    assert [Path(one["filename"]).name for one in site.json("lint", "--no-cache")] == ["new.py"]
