"""The `store` fixture: an empty, migrated store."""

import pytest

from tellwhy_services.store.opening import open_sqlite


@pytest.fixture
def store(tmp_path):
    with open_sqlite(tmp_path / "store" / "tellwhy.db") as opened:
        yield opened
