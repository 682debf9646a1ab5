"""Stores for tests. One that takes `store` runs twice: on SQLite and on PostgreSQL."""

import json

import pytest

from tellwhy_services.store.opening import open_postgres, open_sqlite
from tests.support.servers import Postgres, Redis


@pytest.fixture(params=["sqlite", "postgres"])
def store(request):
    """Empty and migrated."""
    return request.getfixturevalue(f"{request.param}_store")


@pytest.fixture
def store_toml(store):
    """The line at the top of a config that makes a command use `store`."""
    if store.path:
        return f"data_dir = {json.dumps(str(store.path.parent))}\n"
    return f'database_url = "{store.place}"\n'


@pytest.fixture
def sqlite_store(tmp_path):
    with open_sqlite(tmp_path / "store" / "tellwhy.db") as opened:
        yield opened


@pytest.fixture
def postgres_store(postgres, migrated_template):
    with postgres.database(migrated_template) as name, open_postgres(postgres.url(name)) as opened:
        yield opened


@pytest.fixture
def postgres_url(postgres):
    """A new database with no tables."""
    with postgres.database() as name:
        yield postgres.url(name)


@pytest.fixture(scope="session")
def postgres():
    """A test may stop it. It is started again when that test's database is dropped."""
    with Postgres() as server:
        yield server


@pytest.fixture(scope="session")
def migrated_template(postgres):
    with postgres.database() as name:
        open_postgres(postgres.url(name)).close()
        yield name


@pytest.fixture
def redis():
    with Redis() as server:
        yield server
