import subprocess
import sys
from importlib.util import find_spec

import pytest

# These need an older OpenTelemetry than the one that is pinned, so ci/lowest.py runs them.
collect_ignore = [] if find_spec("logfire") else ["test_beside_logfire_and_instrumentations.py"]


@pytest.fixture
def host(cli):
    """Run a program in a process of its own, and give all that it printed."""

    def run(source, *args, **env):
        (cli.folder / "host.py").write_text(source)
        ran = subprocess.run(
            [sys.executable, "host.py", *args],
            cwd=cli.folder,
            env=cli.env | env,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert ran.returncode == 0, ran.stderr
        return ran.stdout + ran.stderr

    return run
