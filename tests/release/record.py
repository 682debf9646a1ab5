"""Makes the fixtures. It is run once for a release, with that release installed:

    python -m tests.release.record FOLDER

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

from tellwhy.testing import ScriptedUpstream
from tests.release.scenario import FOR_EVER, SOURCE, Deployment, fields, play, report
from tests.support.processes import Cli
from tests.support.servers import Postgres


def record_fields(site, fixtures):
    with site.serving():
        seen = report(site, play(site))
    del seen["request ids"]
    listed = {}
    for surface, document in seen.items():
        found = fields(document)
        # A field's type, or a field inside it, already says that it is there.
        listed[surface] = sorted(
            field
            for field in found
            if not any(other.startswith((f"{field}:", f"{field}.", f"{field}[")) for other in found)
        )
    write_json(fixtures / "fields.json", listed)


def record_stored(site, fixtures):
    with site.serving():
        seen = play(site)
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
    for record in (record_fields, record_stored):
        with tempfile.TemporaryDirectory() as folder, ScriptedUpstream() as upstream:
            record(Deployment(Cli(folder), upstream), Path(sys.argv[1]))
