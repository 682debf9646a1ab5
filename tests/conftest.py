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
