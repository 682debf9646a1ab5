"""The library leaves its host as it found it."""

import subprocess
import sys

import pytest

KEY = "correct-horse-battery-staple"


@pytest.fixture
def host(cli):
    """Run a program in a process of its own, and give all that it printed."""

    def run(source, **env):
        (cli.folder / "host.py").write_text(source)
        ran = subprocess.run(
            [sys.executable, "host.py"],
            cwd=cli.folder,
            env=cli.env | env,
            capture_output=True,
            text=True,
        )
        assert ran.returncode == 0, ran.stderr
        return ran.stdout + ran.stderr

    return run


UNCONFIGURED = """
import os
from starlette.testclient import TestClient
import tellwhy

async def app(scope, receive, send):
    key = dict(scope["headers"])[b"x-api-key"].decode()
    raise LookupError(key)

TestClient(tellwhy.Middleware(app)).get("/", headers={"x-api-key": os.environ["KEY"]})
"""


def test_a_crash_without_configure_shows_its_traceback_and_not_the_callers_key(host):
    said = host(UNCONFIGURED, KEY=KEY)
    assert "raise LookupError(key)" in said
    assert KEY[:12] not in said
