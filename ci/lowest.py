"""Run the library's tests beside its real neighbours, on the lowest and the newest versions.

The lowest run also checks that the library works alone, and that the whole product starts.
"""

import os
import subprocess
import sys
import tempfile
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from uv import find_uv_bin

ROOT = Path(__file__).resolve().parents[1]
# Before any thread starts: the first use of `sysconfig` is not thread-safe.
UV = find_uv_bin()
MAX_LIBRARY_PACKAGES = 25

# Each is installed at the newest version that goes with ours.
NEIGHBOURS = """
anthropic celery django fastapi flask>=3 gunicorn httpx logfire openai sentry-sdk structlog
opentelemetry-instrumentation-celery opentelemetry-instrumentation-django
opentelemetry-instrumentation-fastapi opentelemetry-instrumentation-flask
opentelemetry-instrumentation-httpx
hypothesis psutil pytest pytest-timeout
"""
# The library's other tests are of code that uses no dependency but msgspec.
TESTS = "beside_* calls doors exporting guest jobs middleware threads upstreams"

USE_THE_LIBRARY_ALONE = f"""
import importlib.metadata, importlib.util, os
from loguru import logger
import tellwhy
from tellwhy.testing import Reply, ScriptedUpstream

packages = [one.name for one in importlib.metadata.distributions()]
assert len(packages) <= {MAX_LIBRARY_PACKAGES}, sorted(packages)
assert not any(map(importlib.util.find_spec, ("tellwhy_services", "starlette", "grpc")))
for name in tellwhy.__all__:
    getattr(tellwhy, name)

with ScriptedUpstream() as backend:
    backend.script(Reply(200))
    os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = backend.url
    for protocol, expected in (("grpc", set()), ("http/protobuf", {{"traces", "logs"}})):
        os.environ["OTEL_EXPORTER_OTLP_PROTOCOL"] = protocol
        tellwhy.configure("alone")
        with tellwhy.job("digest"):
            logger.info("Digested.")
        assert tellwhy.flush(60)
        assert {{one.path.rpartition("/")[2] for one in backend.requests}} == expected
print("The library alone works, and is", len(packages), "packages.")
"""


class Environment:
    """A new virtual environment. What its commands print is kept in `log`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.log = ""
        self._run(UV, "venv", "--quiet", "--python", sys.executable, folder)

    def install(self, *requirements: str | Path) -> None:
        options = ("--quiet", "--compile-bytecode", "--python", self.folder)
        self._run(UV, "pip", "install", *options, *requirements)

    def uninstall(self, name: str) -> None:
        self._run(UV, "pip", "uninstall", "--quiet", "--python", self.folder, name)

    def run(self, program: str, *args: str | Path, cwd: Path | None = None) -> None:
        self._run(self.folder / "bin" / program, *args, cwd=cwd or self.folder)

    def run_tests(self) -> None:
        folder = ROOT / "tests/tellwhy"
        files = [file for name in TESTS.split() for file in folder.glob(f"test_{name}.py")]
        self.run("pytest", "-q", "-p", "no:cacheprovider", *files, cwd=ROOT)

    def _run(self, *command: str | Path, cwd: Path | None = None) -> None:
        # With this, uv trusts the certificates that the system does.
        env = {"UV_NATIVE_TLS": "1", **os.environ}
        ran = subprocess.run(
            command, cwd=cwd, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        self.log += ran.stdout
        if ran.returncode:
            sys.exit(f"{self.log}\nThis failed with the {self.folder.name} versions.")


def at_lower_bounds(folder: Path, *, extras: bool = True) -> list[str]:
    project = tomllib.loads((folder / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    wanted = list(project["dependencies"])
    if extras:
        wanted += [one for extra in project["optional-dependencies"].values() for one in extra]
    if unbounded := [one for one in wanted if ">=" not in one]:
        sys.exit(f"Give these a lower bound: {', '.join(unbounded)}")
    return [one.replace(">=", "==", 1) for one in wanted]


def lowest(folder: Path) -> str:
    environment = Environment(folder / "lowest")
    environment.install(ROOT / "telemetry", *at_lower_bounds(ROOT / "telemetry", extras=False))
    environment.run("python", "-c", USE_THE_LIBRARY_ALONE)
    environment.uninstall("tellwhy-telemetry")
    environment.install(ROOT, *at_lower_bounds(ROOT))
    environment.run("tellwhy", "lint", ROOT / "telemetry")
    environment.run("tellwhy", "demo")
    # Apart, so that no floor of the services holds a neighbour back.
    environment.install(*at_lower_bounds(ROOT / "telemetry"), *NEIGHBOURS.split())
    environment.run_tests()
    return environment.log


def newest(folder: Path) -> str:
    environment = Environment(folder / "newest")
    environment.install(f"{ROOT}[grpc]", *NEIGHBOURS.split())
    environment.run_tests()
    return environment.log


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        for log in pool.map(lambda check: check(Path(folder)), (lowest, newest)):
            print(log)


if __name__ == "__main__":
    main()
