"""Running the real `tellwhy` command, cut off from the developer's own settings."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

COMMAND = str(Path(sys.executable).with_name("tellwhy"))
_INHERITED = ("TELLWHY_", "OTEL_", "OPENAI_", "ANTHROPIC_", "XDG_", "CLAUDE_", "FORCE_COLOR")


def isolated_env(home, **extra):
    env = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(_INHERITED) and not name.lower().endswith("_proxy")
    }
    return env | {"HOME": str(home)} | {name: str(value) for name, value in extra.items()}


class Cli:
    """`cli("accounts", "list")` runs the command in `folder`, with a home folder of its own."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.home = self.folder / "home"
        self.home.mkdir(parents=True, exist_ok=True)
        self.env = isolated_env(self.home)

    def __call__(self, *args, env=None, input=None):
        return subprocess.run(
            [COMMAND, *map(str, args)],
            cwd=self.folder,
            env=self.env | (env or {}),
            input=input or "",
            capture_output=True,
            encoding="utf-8",
            timeout=120,
        )

    def json(self, *args, env=None):
        result = self(*args, "--json", env=env)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    def start(self, *args, env=None, **popen_options):
        return subprocess.Popen(
            [COMMAND, *map(str, args)], cwd=self.folder, env=self.env | (env or {}), **popen_options
        )


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def eventually(check, timeout=30):
    """Poll until `check()` gives something true, and return it."""
    deadline = time.monotonic() + timeout
    while not (result := check()):
        assert time.monotonic() < deadline, f"still {result!r} after {timeout} s"
        time.sleep(0.05)
    return result
