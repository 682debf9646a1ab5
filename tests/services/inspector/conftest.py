import pytest
from starlette.testclient import TestClient

from tellwhy_services.inspector.app import create_app
from tellwhy_services.settings import Settings
from tests.support.gateway import SECRET


@pytest.fixture
def settings(monkeypatch):
    monkeypatch.setenv("TELLWHY_SECRET_KEY", SECRET)
    for right in ("READ", "INGEST", "ADMIN"):
        monkeypatch.delenv(f"TELLWHY_{right}_TOKEN", raising=False)
    closed = "http://127.0.0.1:1/v1"
    return Settings(connections=[{"name": one, "base_url": closed} for one in ("provider", "main")])


@pytest.fixture
def client(settings, store):
    return TestClient(create_app(settings, store), base_url="http://localhost")
