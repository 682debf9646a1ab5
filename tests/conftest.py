import os

import pytest
from hypothesis import HealthCheck, settings

from tellwhy.testing import ScriptedUpstream
from tests.support.processes import Cli

pytest_plugins = ["tests.support.gateway", "tests.support.stores"]

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture
def cli(tmp_path):
    return Cli(tmp_path)


@pytest.fixture
def upstream():
    with ScriptedUpstream() as server:
        yield server


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """The gate installs every server and the browser, so there a skip hides a fault.

    Only git history, which a shallow clone lacks, is beyond what it can install.
    """
    report = yield
    lacks_history = "has no commit" in str(report.longrepr)
    if report.skipped and os.environ.get("TELLWHY_TEST_NO_SKIPS") and not lacks_history:
        report.outcome, report.longrepr = "failed", f"This test may not skip: {report.longrepr}"
    return report
