"""Writers that freeze, servers that hang, commits whose answer is lost, and poolers."""

import contextlib
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from sqlalchemy import make_url, select, text

from tellwhy._internal import CapExhausted, RequestRecord, Work
from tellwhy._work.work import current_work
from tellwhy_services.errors import StoreUnavailable
from tellwhy_services.store import database, schema, tally
from tellwhy_services.store.activity import read_activities
from tellwhy_services.store.opening import open_postgres
from tellwhy_services.store.recorder import Recorder
from tests.support.gateway import config, connection
from tests.support.processes import eventually
from tests.support.records import record_request
from tests.support.servers import PgBouncer

END_FROZEN_HOLDER = database._END_FROZEN_HOLDER
OK_TOTAL = "SELECT value FROM totals WHERE metric = 'requests' AND label = 'ok'"


class Network:
    """Relays to a database, and can cut a connection at its commit or stall it in a statement."""

    def __init__(self, url):
        self.cuts_at_commit = self.stalls_at = None
        self.stalled = threading.Event()
        self._target = make_url(url)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = [self._listener]
        self.url = f"{self._target.set(port=self._listener.getsockname()[1])}?sslmode=disable"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while client := self._listener.accept()[0]:
                server = socket.create_connection(("127.0.0.1", self._target.port))
                self._sockets += [client, server]
                for ends in ((client, server), (server, client)):
                    threading.Thread(target=self._relay, args=ends, daemon=True).start()

    def _relay(self, source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 20):
                # This is how the server says that it has committed.
                if self.cuts_at_commit and b"C\0\0\0\x0bCOMMIT" in data:
                    self.cuts_at_commit = False
                    break
                if self.stalls_at and self.stalls_at in data:
                    target.sendall(data[:-20])
                    self.stalled.set()
                    return
                target.sendall(data)
            target.shutdown(socket.SHUT_RDWR)

    def close(self):
        for one in self._sockets:
            with contextlib.suppress(OSError), one:
                one.shutdown(socket.SHUT_RDWR)


def column(store, query):
    with store.read() as db:
        return db.scalars(text(query)).all()


def test_a_batch_that_is_written_again_after_a_lost_commit_counts_once(postgres_store):
    with (
        contextlib.closing(Network(postgres_store.place)) as network,
        open_postgres(network.url) as store,
    ):
        recorder = Recorder(store)
        capped = {"code": "allowance_exhausted", "account_id": "a"}
        recorder.add_request(RequestRecord("stored", time.time(), **capped))
        recorder.add_log({"time": "2030-01-01T00:00:00Z", "level": "WARNING", "message": "Once."})
        flood = Work("only-counted")
        flood.stored = False
        token = current_work.set(flood)
        recorder.add_request(RequestRecord(flood.id, time.time(), **capped))
        network.cuts_at_commit = True
        assert not recorder.write_waiting()
        assert column(store, "SELECT id FROM requests") == ["stored"]

        recorder.add_request(RequestRecord("counted-meanwhile", time.time(), **capped))
        current_work.reset(token)
        assert recorder.write_waiting()

    with postgres_store.read() as db:
        assert tally.read_totals(db)[tally.REQUESTS] == {"allowance_exhausted": 3}
        assert sum(db.scalars(select(schema.request_counts.c["count"]))) == 3
        (failing,) = read_activities(db, [("account", "a")])["account", "a"].failing.values()
        assert failing.count == 3
    assert column(postgres_store, "SELECT message FROM logs") == ["Once."]


def test_a_replica_that_freezes_with_the_aggregates_lock_stalls_no_record_or_event(
    postgres_store, monkeypatch
):
    def write(store, request_id):
        recorder = Recorder(store)
        recorder.add_request(RequestRecord(request_id, time.time(), account_id="a"))
        recorder.add_event(CapExhausted(1, False).to_wire(request_id=request_id))
        return recorder.write_waiting()

    with (
        ThreadPoolExecutor() as pool,
        contextlib.closing(Network(postgres_store.place)) as network,
        open_postgres(network.url) as store,
    ):
        # Halfway through the last message of its transaction, which no timeout of the server ends.
        network.stalls_at = b"INSERT INTO events"
        end_after(monkeypatch, 600)
        frozen = pool.submit(write, store, "frozen")
        assert network.stalled.wait(30)

        assert [write(postgres_store, f"other-{n}") for n in range(20)] == [True] * 20
        assert postgres_store.can_be_written()
        for query in ("SELECT id FROM requests", "SELECT request_id FROM events"):
            assert len(column(postgres_store, query)) == 20
        assert column(postgres_store, OK_TOTAL) == []

        end_after(monkeypatch, 0)
        eventually(lambda: tally.count_backlog(postgres_store) or column(postgres_store, OK_TOTAL))
        assert frozen.result() is False
    assert column(postgres_store, OK_TOTAL) == [20]
    assert column(postgres_store, "SELECT seq FROM events ORDER BY 1") == list(range(1, 21))


def end_after(monkeypatch, seconds):
    statement = END_FROZEN_HOLDER.text.replace("'5 seconds'", f"'{seconds} seconds'")
    monkeypatch.setattr(database, "_END_FROZEN_HOLDER", text(statement))


def test_a_server_that_hangs_is_given_up_on_and_used_again(postgres, postgres_store, monkeypatch):
    monkeypatch.setattr(database, "MAX_STATEMENT_S", 0.5)
    with (
        pytest.raises(StoreUnavailable, match="did not answer within"),
        postgres_store.read() as db,
        postgres.frozen(),
    ):
        db.execute(text("SELECT 1"))
    monkeypatch.undo()
    assert postgres_store.can_be_written()


def test_sigterm_while_the_server_hangs_ends_soon_and_tells_of_the_loss(
    serve, upstream, postgres, postgres_store
):
    top = f'database_url = "{postgres_store.place}"'
    gateway = serve(config(connection("main", upstream.url), top=top, gateway="grace_s = 2"))
    key = gateway.add_account()[1]
    assert gateway.chat(key).status_code == 200
    with postgres.frozen():
        assert gateway.chat(key).status_code == 200
        gateway.process.terminate()
        assert gateway.process.wait(25) == 1
    assert any("records were not stored" in line["message"] for line in gateway.log())


def test_a_migration_that_waits_for_a_long_read_holds_up_no_running_replica(postgres_url):
    psycopg = pytest.importorskip("psycopg")
    dump = Path(__file__).parents[2] / "release/fixtures/234a4a4/postgres.sql"
    with psycopg.connect(postgres_url) as db:
        db.execute(dump.read_text(encoding="utf-8"))
    waiting = "SELECT 1 FROM pg_locks WHERE NOT granted AND relation = 'requests'::regclass"
    with (
        ThreadPoolExecutor() as pool,
        psycopg.connect(postgres_url) as reader,
        psycopg.connect(postgres_url, autocommit=True) as replica,
    ):
        reader.execute("SELECT count(*) FROM requests")
        opening = pool.submit(open_postgres, postgres_url)
        eventually(lambda: replica.execute(waiting).fetchone(), 90)
        replica.execute("SET lock_timeout = '30s'")
        for table in ("requests", "accounts"):
            assert replica.execute(f"UPDATE {table} SET id = id").rowcount
        assert not opening.done()
        reader.commit()
        opening.result().close()


def test_pgbouncer_in_transaction_mode(postgres, postgres_url):
    with (
        PgBouncer(postgres) as pooler,
        open_postgres(str(make_url(postgres_url).set(port=pooler.port))) as store,
        ThreadPoolExecutor(4) as pool,
    ):
        # The driver would prepare a statement on its sixth use.
        written = set(pool.map(lambda n: record_request(store, n, account_id="a"), range(80)))
        assert set(column(store, "SELECT id FROM requests")) == written
        tally.count_backlog(store)
        assert column(store, OK_TOTAL) == [80]
        assert column(store, "SHOW lock_timeout") == ["0"]
