"""A real `tellwhy serve` in a folder of its own, and ways to call it."""

import json
import os
import shutil
import signal
import subprocess
import uuid
from pathlib import Path

import httpx2
import pytest

from tellwhy_services.settings import load_settings
from tellwhy_services.store import open_store
from tellwhy_services.store.accounts import Accounts, Status
from tests.support.processes import eventually

SHARED_KEY = "fake-shared-upstream-key-0001"
SECRET = "fake-secret-that-seals-upstream-keys"
CHAT = {"model": "test-model", "messages": [{"role": "user", "content": "Say hello."}]}
PRODUCT = """
[product]
name = "Acme"
dashboard_url = "https://acme.example/dashboard"
support_url = "https://acme.example/support"
"""


def connection(name, base_url, extra=""):
    lines = f'name = "{name}"\nbase_url = "{base_url}"\napi_key_env = "UPSTREAM_KEY"\n{extra}'
    return f"[[connections]]\n{lines}\n"


def config(connections, *, top="", gateway="", inspector="", rest=""):
    """A config on free ports. Each argument is TOML for that place."""
    return (
        f"{top}\n{PRODUCT}\n"
        f'[gateway]\nlisten = "127.0.0.1:0"\n{gateway}\n'
        f'[inspector]\nlisten = "127.0.0.1:0"\n{inspector}\n'
        f"{connections}\n{rest}\n"
    )


def add_account(settings, store, name=None, status="active", **values):
    """Gives the account and its key. An upstream key needs TELLWHY_SECRET_KEY to be set."""
    if "upstream_key" in values:
        values.setdefault("connection", settings.connections[0].name)
    name = name or f"Customer {uuid.uuid4().hex[:8]}"
    return Accounts(store, settings).add(name=name, status=Status(status), **values)


class Calls:
    """Needs `url`, and an httpx2 client as `http`."""

    def chat(self, key, headers=None, **body):
        headers = {"authorization": f"Bearer {key}", **(headers or {})}
        return self.http.post(f"{self.url}/v1/chat/completions", json=CHAT | body, headers=headers)


class Served(Calls):
    """The process, from its start to its first answer. `cli` runs commands on the same store."""

    def __init__(self, cli, *args, env=None):
        self.cli = cli
        self.log_path = cli.folder / f"serve-{uuid.uuid4().hex[:8]}.log"
        self.http = httpx2.Client(trust_env=False, timeout=60)
        with self.log_path.open("w") as log:
            self.process = cli.start("serve", *args, env=env, stdout=log, stderr=log)
        names = [args[args.index("--only") + 1]] if "--only" in args else ["gateway", "inspector"]
        urls = {name: eventually(lambda name=name: self._url_of(name), 90) for name in names}
        self.url, self.inspector_url = urls.get("gateway"), urls.get("inspector")
        assert self.http.get(f"{self.url or self.inspector_url}/healthz").status_code == 200

    def _url_of(self, name):
        assert self.process.poll() is None, self.log_path.read_text()
        start = f"The {name} is at "
        found = [line["message"] for line in self.log() if line["message"].startswith(start)]
        return found and found[0].removeprefix(start).split()[0]

    def log(self, request_id=None):
        text = self.log_path.read_text(encoding="utf-8")
        lines = [json.loads(line) for line in text.split("\n")[:-1] if line.startswith("{")]
        return [line for line in lines if request_id in (None, line.get("request_id"))]

    def add_account(self, name=None, **values):
        settings = load_settings(self.cli.folder / "tellwhy.toml")
        with open_store(settings) as store:
            return add_account(settings, store, name, **values)

    def explain(self, text):
        """Waits until the request is stored."""

        def found():
            result = self.cli("explain", text, "--json")
            return result.returncode == 0 and json.loads(result.stdout)

        return eventually(found)

    def worker_env(self, key):
        return {
            "TELLWHY_BASE_URL": f"{self.url}/v1",
            "TELLWHY_API_KEY": key,
            "TELLWHY_MODEL": "test-model",
        }

    def stop(self, number=signal.SIGTERM):
        """Gives the exit code."""
        self.http.close()
        self.process.send_signal(number)
        try:
            return self.process.wait(60)
        except subprocess.TimeoutExpired:
            self.process.kill()
            raise


def keep_for_audit(name, text):
    """The gate sets this variable, and then runs `tellwhy audit` on what is there."""
    if folder := os.environ.get("TELLWHY_TEST_RECORDINGS"):
        Path(folder, f"{uuid.uuid4().hex[:8]}-{name}").write_text(text, encoding="utf-8")


def _keep_store_for_audit(cli):
    folder = os.environ.get("TELLWHY_TEST_RECORDINGS")
    if folder and (cli.folder / ".tellwhy").is_dir():
        kept = Path(folder, uuid.uuid4().hex[:8])
        shutil.copytree(cli.folder / ".tellwhy", kept / ".tellwhy")
        (kept / "tellwhy.toml").touch()


@pytest.fixture
def serve(cli, upstream, monkeypatch):
    """`serve()` starts it in front of `upstream`, as the connection "main".

    `serve(toml)` writes that config first. Later calls with none keep the config that is there.
    With `audited`, the gate audits what it recorded.
    """
    monkeypatch.setenv("TELLWHY_SECRET_KEY", SECRET)
    cli.env |= {"UPSTREAM_KEY": SHARED_KEY, "TELLWHY_SECRET_KEY": SECRET}
    started, kept = [], []

    def start(toml=None, *args, env=None, audited=False):
        path = cli.folder / "tellwhy.toml"
        if toml or not path.exists():
            path.write_text(toml or config(connection("main", upstream.url)), encoding="utf-8")
        started.append(served := Served(cli, *args, env=env))
        if audited:
            kept.append(served)
        return served

    yield start
    for served in started:
        served.stop()
    for served in kept:
        keep_for_audit("gateway.log", served.log_path.read_text(encoding="utf-8"))
    if kept:
        _keep_store_for_audit(cli)
