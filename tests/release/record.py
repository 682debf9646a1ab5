"""Makes the fixtures. It is run once for a release, with that release installed:

    python -m tests.release.record tests/release/fixtures/COMMIT

They are never made again with later code, which would prove nothing.
"""

import json
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from tellwhy.testing import Reply, ScriptedUpstream
from tests.release.scenario import FOR_EVER, SOURCE, Deployment, play
from tests.support.otlp import Trace, export_request
from tests.support.processes import Cli, eventually
from tests.support.servers import Postgres

RESPONSE = {"id": "resp_stored_by_the_release", "object": "response", "status": "completed"}


def play_the_rest(site, seen):
    """A stored response, a received failure and a dark connection."""
    output = [{"type": "message", "content": [{"type": "output_text", "text": "Hi."}]}]
    site.upstream.script(Reply.json(200, RESPONSE | {"output": output}))
    body = {"model": "small", "input": "Hi"}
    site.gateway("POST", "/v1/responses", seen["accounts add"][1]["key"], body).raise_for_status()

    trace = Trace()
    server = trace.server(502, {"tellwhy.request_id": "received-1", "user.id": "shop-customer"})
    model = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "theirs"}
    raised = (
        "openai.RateLimitError",
        "Error code: 429 - {'error': {'code': 'insufficient_quota'}}",
    )
    spans = export_request(server, trace.call(server, 429, model, raised=raised))
    site.inspector("POST", "/v1/traces", json=spans).raise_for_status()
    seen["request ids"]["received"] = "received-1"

    wanted = {("account_dark", "shop-customer"), ("connection_dark", None)}
    eventually(lambda: wanted <= {(one["event"], one["account_id"]) for one in site.events()})
    eventually(lambda: site.json("sinks")[0]["backlog"] == 0)


def record_stored(site, fixtures):
    with site.serving():
        play_the_rest(site, seen := play(site))
    said = {
        "keys": {account["name"]: account["key"] for account in seen["accounts add"]},
        "accounts": site.json("accounts", "list"),
        "failures": site.json("failures", "--since", FOR_EVER),
        "stories": {name: site.json("explain", one) for name, one in seen["request ids"].items()},
        "dark": site.json("dark", "--for", "0"),
        "connections": site.json("connections"),
        "events": site.events(),
    }
    write_json(fixtures / "said.json", said)
    with closing(sqlite3.connect(site.folder / ".tellwhy" / "tellwhy.db")) as db:
        (fixtures / "sqlite.sql").write_text("\n".join(db.iterdump()) + "\n", encoding="utf-8")
    (fixtures / "postgres.sql").write_text(postgres_dump(site), encoding="utf-8")

    (site.folder / "app.py").write_text(SOURCE)
    site.cli("lint", "--write-baseline")
    for name in ("worker/health.json", "results.jsonl", "tellwhy-baseline.json"):
        shutil.copyfile(site.folder / name, fixtures / Path(name).name)


def postgres_dump(site):
    with Postgres() as server, server.database() as name:
        site.cli.json("store", "copy", "--to-env", "URL", env={"URL": server.url(name)})
        command = [server.programs / "pg_dump", "--inserts", "--no-owner", server.url(name)]
        lines = subprocess.check_output(command, encoding="utf-8").splitlines()
    # Settings and psql's own commands differ from one version of PostgreSQL to the next.
    left_out = ("--", "\\", "SET ")
    return "".join(f"{line}\n" for line in lines if line and not line.startswith(left_out))


def write_json(path, document):
    path.write_text(json.dumps(document, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, ScriptedUpstream() as upstream:
        record_stored(Deployment(Cli(folder), upstream), Path(sys.argv[1]))
