"""A scripted upstream and a real `tellwhy serve`, on free ports and in a temporary folder."""

import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from tellwhy.testing import ScriptedUpstream
from tellwhy_services.errors import SetupError
from tellwhy_services.settings import Settings, load_settings
from tellwhy_services.store import Store, open_store

T = TypeVar("T")

CONNECTION = "main"
MODEL, MISROUTED_MODEL = "acme-chat", "acme-local"
_COMMAND = (sys.executable, "-m", "tellwhy_services")
_TIMEOUT_S = 60
_PAGE_TOKENS = ("TELLWHY_READ_TOKEN", "TELLWHY_ADMIN_TOKEN")
_CONFIG = """
[product]
name = "Acme"
dashboard_url = "https://acme.example/dashboard"
support_url = "https://acme.example/support"

[gateway]
listen = "127.0.0.1:0"

[inspector]
listen = "127.0.0.1:0"

[[connections]]
name = "main"
base_url = "{upstream}"
models = ["acme-chat*", "acme-embed"]

[[connections]]
name = "local"
base_url = "http://127.0.0.1:{closed_port}/v1"
models = ["acme-local"]

[[analytics.sinks]]
type = "jsonl"
name = "archive"
path = "events.jsonl"
"""


@dataclass
class Stage:
    folder: Path
    upstream: ScriptedUpstream
    settings: Settings
    store: Store
    env: dict[str, str]
    urls: dict[str, str] = field(default_factory=dict)

    def run(self, *arguments: str, **env: str) -> subprocess.CompletedProcess[str]:
        """One `tellwhy` command, in a process of its own."""
        return subprocess.run(
            [*_COMMAND, *arguments],
            cwd=self.folder,
            env=self.env | env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            timeout=_TIMEOUT_S,
        )

    def gateway_log(self) -> list[dict[str, Any]]:
        return log_lines((self.folder / "serve.log").read_text(encoding="utf-8"))


def log_lines(text: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in text.split("\n")[:-1] if line.startswith("{")]


def wait_for(what: str, look: Callable[[], T | None]) -> T:
    deadline = time.monotonic() + _TIMEOUT_S
    while not (found := look()):
        if time.monotonic() > deadline:
            raise SetupError(f"The demo waited {_TIMEOUT_S} s for {what}, and gave up.")
        time.sleep(0.05)
    return found


@contextmanager
def set_stage() -> Iterator[Stage]:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tellwhy-demo-")))
        upstream = stack.enter_context(ScriptedUpstream())
        # Bound and not listening, so it refuses connections and nothing else can take the port.
        closed = stack.enter_context(socket.socket())
        closed.bind(("127.0.0.1", 0))
        config = _CONFIG.format(upstream=upstream.url, closed_port=closed.getsockname()[1])
        (folder / "tellwhy.toml").write_text(config, encoding="utf-8")
        settings = load_settings(folder / "tellwhy.toml")
        store = stack.enter_context(open_store(settings))
        yield Stage(folder, upstream, settings, store, _own_environment(folder))


def _own_environment(folder: Path) -> dict[str, str]:
    """None of the user's keys, exporters or proxies, but the tokens that open its pages."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("TELLWHY_", "OTEL_")) and not name.lower().endswith("_proxy")
    }
    own = {"TELLWHY_HOME": str(folder), "TELLWHY_SECRET_KEY": secrets.token_hex(24)}
    own |= {name: os.environ[name] for name in _PAGE_TOKENS if name in os.environ}
    return inherited | own | {"PYTHONUTF8": "1", "NO_PROXY": "*"}


@contextmanager
def serving(stage: Stage) -> Iterator[None]:
    def addresses() -> dict[str, str] | None:
        if server.poll() is not None:
            raise SetupError(f"The demo's server stopped: {log_path.read_text(encoding='utf-8')}")
        said = (line["message"].partition(" is at ") for line in stage.gateway_log())
        urls = {name.removeprefix("The "): url for name, _, url in said if url}
        return urls if len(urls) == 2 else None

    log_path = stage.folder / "serve.log"
    with (
        log_path.open("w") as log,
        subprocess.Popen(
            [*_COMMAND, "serve"], cwd=stage.folder, env=stage.env, stderr=log
        ) as server,
    ):
        try:
            stage.urls = wait_for("the server", addresses)
            yield
        finally:
            server.terminate()
