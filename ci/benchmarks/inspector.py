"""How fast the inspector answers on a large store, with 3,000 accounts and a wide incident."""

import argparse
import socket
import statistics
import tempfile
import time
import uuid
from pathlib import Path
from urllib.parse import urlencode

from sqlalchemy import func, select

from ingest_data import fill_with_a_day
from inspector_data import ACCOUNTS, INCIDENT_S, add_incident, fill_postgres
from processes import TELLWHY, cpu_s, first_success, free_port, http, print_head, print_row, running
from tellwhy_services.store import Store, schema
from tellwhy_services.store.opening import SQLITE_FILE, open_postgres, open_sqlite

_STARTED = time.time()
_CONFIG = """
{store}
inspector.listen = "{address}"
connections = [
  {{ name = "primary", base_url = "{refusing}" }}, {{ name = "backup", base_url = "{refusing}" }}
]
analytics.sinks = [{{ type = "webhook", url = "{refusing}", secret_env = "WEBHOOK_SECRET" }}]
"""


def addresses(url: str) -> dict[str, list[str]]:
    failures = http.get(f"{url}/api/failures?code=rate_limited&limit=100").json()["failures"]
    ids = [failure["request_id"] for failure in failures]

    incident = http.get(f"{url}/api/incidents").json()["incidents"][0]["id"]

    def searches(texts: list[str]) -> list[str]:
        return [f"/search?{urlencode({'q': text})}" for text in texts[:10]]

    pages = [
        "/",
        "/?since=30d",
        "/incidents",
        "/dark",
        "/failures",
        "/failures?code=cancelled",
        "/failures?account=customer+1&model=MODEL",
        "/accounts",
        f"/accounts/{ACCOUNTS[0]}",
        "/connections",
        "/events",
        "/sinks",
        "/unrecognised",
        "/metrics",
    ]
    return {
        "An incident's page": [f"/incidents/{incident}"] * 10,
        "Look-up by id": [f"/api/requests/{id_}" for id_ in ids],
        "A request's page": [f"/requests/{id_}" for id_ in ids],
        "Search by an id's beginning": searches([id_[:5] for id_ in ids]),
        "Search by an id's end": searches([id_[-12:] for id_ in ids]),
        "Search by a sentence": searches(["Hello, we get: This request failed. Why?"] * 10),
        "Search by a name": searches(["customer"] * 10),
        **{f"`{page}`": [page] * 10 for page in pages},
    }


def measure(folder: Path, store: Store, only: list[str] | None) -> None:
    address = f"127.0.0.1:{free_port()}"
    url, command = f"http://{address}", [TELLWHY, "serve", "--only", "inspector"]
    place = 'data_dir = "."' if store.path else 'database_url_env = "DATABASE_URL"'
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        refusing = f"http://127.0.0.1:{closed.getsockname()[1]}/v1"
        config = _CONFIG.format(store=place, address=address, refusing=refusing)
        (folder / "tellwhy.toml").write_text(config)
        env = {
            "WEBHOOK_SECRET": f"whsec_{uuid.uuid4().hex}",
            "DATABASE_URL": store.engine.url.render_as_string(hide_password=False),
        }
        with running(command, folder, **env) as process:
            first_success(process, "GET", f"{url}/healthz")
            expired = expired_successes(store)
            while expired_successes(store) == expired > 0:
                time.sleep(1)
            print_head("", "Median ms", "Slowest ms", "Server CPU ms")
            for name, paths in addresses(url).items():
                if only and not any(part in name for part in only):
                    continue
                http.get(url + paths[0])
                before = cpu_s(process)
                answers = [http.get(url + path).raise_for_status() for path in paths]
                cpu = (cpu_s(process) - before) / len(paths)
                times = [answer.elapsed.total_seconds() for answer in answers]
                cells = statistics.median(times), max(times), cpu
                print_row(name, *(f"{seconds * 1000:.1f}" for seconds in cells))
            if expired:
                left = expired_successes(store)
                print(f"\nRetention removed {expired - left:,} records meanwhile; {left:,} wait.")


def expired_successes(store: Store) -> int:
    expired = schema.requests.c.time < _STARTED - 7 * 86_400
    with store.read(patient=True) as db:
        return db.scalar(select(func.count()).where(expired, schema.requests.c.code.is_(None)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--postgres", metavar="URL", help="a database to fill, in place of SQLite")
    parser.add_argument("--requests", type=int, help="[default: 500,000; on PostgreSQL 10,000,000]")
    parser.add_argument("--folder", type=Path, help="keep SQLite's store here, for the next run")
    parser.add_argument("--only", action="append", help="time only rows whose names contain this")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = given.folder or Path(temporary)
        with (
            open_postgres(given.postgres)
            if given.postgres
            else open_sqlite(folder / SQLITE_FILE) as store
        ):
            with store.read() as db:
                has_requests, has_incident = (
                    db.execute(select(table).limit(1)).first()
                    for table in (schema.requests, schema.incidents)
                )
            if not has_requests and given.postgres:
                fill_postgres(store, given.requests or 10_000_000, time.time() - INCIDENT_S)
            elif not has_requests:
                fill_with_a_day(store, 2 * (given.requests or 500_000))
            if not has_incident:
                add_incident(store)
            measure(folder, store, given.only)


if __name__ == "__main__":
    main()
