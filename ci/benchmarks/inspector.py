"""How fast the inspector answers on a large store, with 3,000 accounts and a wide incident."""

import argparse
import socket
import statistics
import tempfile
import time
import uuid
from pathlib import Path
from urllib.parse import urlencode

from ingest_data import fill_with_a_day
from processes import TELLWHY, cpu_s, first_success, free_port, http, print_head, print_row, running
from tellwhy._internal import CapExhausted, RequestRecord, to_wire
from tellwhy_services.store import Store, schema
from tellwhy_services.store.opening import SQLITE_FILE, open_sqlite
from tellwhy_services.store.requests import add_requests
from tellwhy_services.store.writes import append_events, insert_new

_ACCOUNTS = [f"acct_{number:016x}" for number in range(3000)]
_CONFIG = """
data_dir = "."
inspector.listen = "{address}"
connections = [
  {{ name = "primary", base_url = "{refusing}" }}, {{ name = "backup", base_url = "{refusing}" }}
]
analytics.sinks = [{{ type = "webhook", url = "{refusing}", secret_env = "WEBHOOK_SECRET" }}]
"""


def fill(store: Store, spans: int) -> None:
    fill_with_a_day(store, spans)
    now = time.time()
    accounts = [
        {"id": id_, "name": f"Customer {n}", "status": "active", "created_at": now, "revision": n}
        for n, id_ in enumerate(_ACCOUNTS)
    ]
    outage = {"code": "upstream_unavailable", "cause": "outage", "reason": "overloaded"}
    records = [
        RequestRecord(str(uuid.uuid4()), now - age, 9, account_id=id_, connection="primary", **how)
        for id_ in _ACCOUNTS[1000:]
        for age, how in ((1800, outage), (1200, outage), (600, outage), (60, {"cancelled": True}))
    ]
    cap = CapExhausted(limit_usd=30, trialing=False)
    with store.write() as db:
        insert_new(db, schema.accounts, accounts)
        add_requests(db, records)
        append_events(db, [to_wire(cap, account_id=id_, request_id=None) for id_ in _ACCOUNTS * 5])


def addresses(url: str) -> dict[str, list[str]]:
    failures = http.get(f"{url}/api/failures?code=rate_limited&limit=100").json()["failures"]
    ids = [failure["request_id"] for failure in failures]

    def searches(texts: list[str]) -> list[str]:
        return [f"/search?{urlencode({'q': text})}" for text in texts[:10]]

    pages = [
        "/",
        "/?since=30d",
        "/dark",
        "/failures",
        "/failures?code=cancelled",
        "/failures?account=customer+1&model=MODEL",
        "/accounts",
        f"/accounts/{_ACCOUNTS[0]}",
        "/connections",
        "/events",
        "/sinks",
        "/unrecognised",
        "/metrics",
    ]
    return {
        "Look-up by id": [f"/api/requests/{id_}" for id_ in ids],
        "A request's page": [f"/requests/{id_}" for id_ in ids],
        "Search by an id's beginning": searches([id_[:5] for id_ in ids]),
        "Search by an id's end": searches([id_[-12:] for id_ in ids]),
        "Search by a sentence": searches(["Hello, we get: This request failed. Why?"] * 10),
        "Search by a name": searches(["customer"] * 10),
        **{f"`{page}`": [page] * 10 for page in pages},
    }


def measure(folder: Path) -> None:
    address = f"127.0.0.1:{free_port()}"
    url, command = f"http://{address}", [TELLWHY, "serve", "--only", "inspector"]
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        refusing = f"http://127.0.0.1:{closed.getsockname()[1]}/v1"
        (folder / "tellwhy.toml").write_text(_CONFIG.format(address=address, refusing=refusing))
        with running(command, folder, WEBHOOK_SECRET=f"whsec_{uuid.uuid4().hex}") as process:
            first_success(process, "GET", f"{url}/healthz")
            print_head("", "Median ms", "Slowest ms", "Server CPU ms")
            for name, paths in addresses(url).items():
                http.get(url + paths[0])
                before = cpu_s(process)
                answers = [http.get(url + path).raise_for_status() for path in paths]
                cpu = (cpu_s(process) - before) / len(paths)
                times = [answer.elapsed.total_seconds() for answer in answers]
                cells = statistics.median(times), max(times), cpu
                print_row(name, *(f"{seconds * 1000:.1f}" for seconds in cells))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--spans", type=int, default=1_000_000)
    parser.add_argument("--folder", type=Path, help="keep the store here, for the next run")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.folder or Path(temporary)
        if not (folder / SQLITE_FILE).exists():
            with open_sqlite(folder / SQLITE_FILE) as store:
                fill(store, options.spans)
        measure(folder)


if __name__ == "__main__":
    main()
