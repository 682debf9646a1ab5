"""Install tellwhy as users do, with every dependency at its lower bound, and run it."""

import subprocess
import sys
import tempfile
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MAX_LIBRARY_PACKAGES = 30

USE_THE_LIBRARY = f"""
import asyncio, importlib.metadata, importlib.util, os
import tellwhy
from tellwhy.testing import Reply, ScriptedUpstream

packages = {{one.name for one in importlib.metadata.distributions()}} - {{"pip", "setuptools"}}
assert len(packages) <= {MAX_LIBRARY_PACKAGES}, sorted(packages)
assert not importlib.util.find_spec("tellwhy_services")
for name in tellwhy.__all__:
    getattr(tellwhy, name)

async def app(scope, receive, send):
    raise tellwhy.failure_from_response(403, "Key limit exceeded")

async def send(message):
    pass

with ScriptedUpstream() as backend:
    backend.script(Reply(200))
    os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = backend.url
    tellwhy.configure("lowest")
    scope = dict(type="http", method="GET", path="/", headers=[], query_string=b"")
    asyncio.run(tellwhy.Middleware(app)(scope, asyncio.Event().wait, send))
    assert tellwhy.flush(60)
    assert {{one.path.rpartition("/")[2] for one in backend.requests}} == {{"traces", "logs"}}
print("The library alone works, and is", len(packages), "packages.")
"""


def at_lower_bounds(folder: Path) -> list[str]:
    project = tomllib.loads((folder / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = project.get("optional-dependencies", {}).values()
    wanted = [*project["dependencies"], *(one for extra in extras for one in extra)]
    if unbounded := [one for one in wanted if ">=" not in one]:
        sys.exit(f"Give these a lower bound: {', '.join(unbounded)}")
    return [one.replace(">=", "==", 1) for one in wanted]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:

        def run(program: str, *args: str | Path) -> None:
            subprocess.run([Path(folder, "bin", program), *args], cwd=folder, check=True)

        venv.create(folder, with_pip=True)
        install = ("install", "--quiet", "--disable-pip-version-check", "--no-compile")
        run("pip", *install, ROOT / "telemetry", *at_lower_bounds(ROOT / "telemetry"))
        run("python", "-c", USE_THE_LIBRARY)
        run("pip", "uninstall", "--quiet", "--yes", "tellwhy-telemetry")
        run("pip", *install, ROOT, *at_lower_bounds(ROOT))
        run("tellwhy", "--help")
        run("tellwhy", "lint", ROOT / "telemetry")
        run("tellwhy", "demo")


if __name__ == "__main__":
    main()
