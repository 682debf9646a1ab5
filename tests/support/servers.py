"""Real PostgreSQL and Redis servers on loopback, which a test can stop, start and freeze."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import uuid
from pathlib import Path

import psutil
import pytest

from tests.support.processes import eventually, free_port


class Server:
    """Keeps its port and its data from a `stop` to the next `start`."""

    user = None
    stop_signal = signal.SIGTERM

    def __init__(self):
        # Not under pytest's folder, which only its owner may enter.
        self.folder = Path(tempfile.mkdtemp(prefix="tellwhy-tests-"))
        if self.user:
            shutil.chown(self.folder, self.user)
        self.port = free_port()
        self.process = None

    def start(self):
        if self.process:
            return
        log_path = self.folder / "log"
        with log_path.open("a") as log:
            self.process = subprocess.Popen(
                self.command(), cwd=self.folder, user=self.user, stdout=log, stderr=log
            )
        eventually(lambda: self.process.poll() is not None or self.answers(), 60)
        assert self.process.poll() is None, log_path.read_text()

    def stop(self):
        if process := self.process:
            self.process = None
            process.send_signal(self.stop_signal)
            process.wait(60)

    @contextlib.contextmanager
    def frozen(self):
        """Connections stay open and new ones are accepted, but nothing is answered."""
        main = psutil.Process(self.process.pid)
        main.suspend()
        children = main.children()
        _signal_all(children, signal.SIGSTOP)
        try:
            yield
        finally:
            _signal_all([*children, main], signal.SIGCONT)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)


def _signal_all(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


class Postgres(Server):
    # PostgreSQL refuses to run as root.
    user = "postgres" if os.geteuid() == 0 else None
    # Its "fast" shutdown, which does not wait for clients.
    stop_signal = signal.SIGINT

    def __init__(self):
        self.psycopg = pytest.importorskip("psycopg", reason="the postgres extra is not installed")
        self.programs = _postgres_programs()
        super().__init__()
        options = ["--auth=trust", "--username=tellwhy", "--encoding=UTF8", "--no-locale"]
        made = subprocess.run(
            [self.programs / "initdb", *options, "--no-sync", "data"],
            cwd=self.folder,
            user=self.user,
            capture_output=True,
            text=True,
        )
        assert made.returncode == 0, made.stderr

    def command(self):
        return [
            self.programs / "postgres",
            *("-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", ""),
            *("--fsync=off", "--full_page_writes=off", "--shared_buffers=32MB"),
        ]

    def url(self, database):
        return f"postgresql://tellwhy@127.0.0.1:{self.port}/{database}"

    def answers(self):
        with contextlib.suppress(self.psycopg.OperationalError):
            self._run("SELECT 1")
            return True

    @contextlib.contextmanager
    def database(self, template="template1"):
        """Gives the name of a new database, and drops it afterwards."""
        name = f"test_{uuid.uuid4().hex}"
        self._run(f"CREATE DATABASE {name} TEMPLATE {template}")
        try:
            yield name
        finally:
            self.start()
            self._run(f"DROP DATABASE {name} WITH (FORCE)")

    def _run(self, statement):
        with self.psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(statement)


def _postgres_programs():
    debian = Path("/usr/lib/postgresql").glob("*/bin/initdb")
    newest = max(debian, key=lambda path: float(path.parts[-3]), default=None)
    if not (initdb := newest or shutil.which("initdb")):
        pytest.skip("PostgreSQL is not installed: no initdb in /usr/lib/postgresql or on PATH")
    if Postgres.user:
        import pwd

        if Postgres.user not in {entry.pw_name for entry in pwd.getpwall()}:
            pytest.skip("PostgreSQL does not run as root, and there is no postgres user")
    return Path(initdb).resolve().parent


class PgBouncer(Server):
    """In transaction mode, with so few sessions that its clients must share them."""

    user = Postgres.user
    stop_signal = signal.SIGKILL

    def __init__(self, postgres):
        self.program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
        if not self.program:
            pytest.skip("PgBouncer is not installed")
        super().__init__()
        (self.folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={postgres.port} user=tellwhy\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = any\npool_mode = transaction\ndefault_pool_size = 3\n"
            "server_round_robin = 1\n"
        )

    def command(self):
        return [self.program, "pgbouncer.ini"]

    def answers(self):
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return True


class Redis(Server):
    def __init__(self):
        pytest.importorskip("redis", reason="the redis extra is not installed")
        if not shutil.which("redis-server"):
            pytest.skip("Redis is not installed: no redis-server on PATH")
        super().__init__()
        self.url = f"redis://127.0.0.1:{self.port}"

    def command(self):
        return ["redis-server", "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]

    def answers(self):
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.port)) as s:
            s.sendall(b"PING\r\n")
            return s.recv(16).startswith(b"+PONG")
