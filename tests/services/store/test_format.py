import sqlite3
from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from tellwhy_services.errors import SetupError, StoreUnavailable
from tellwhy_services.store import schema
from tellwhy_services.store.opening import open_sqlite


def test_the_migrations_build_exactly_the_schema(store):
    with store.read() as db:
        assert compare_metadata(MigrationContext.configure(db), schema.metadata) == []


def test_sqlite_is_in_wal_mode(tmp_path):
    with open_sqlite(tmp_path / "tellwhy.db") as store, store.read() as db:
        assert db.exec_driver_sql("PRAGMA journal_mode").scalar() == "wal"


def test_a_store_from_a_newer_release_is_refused_untouched(tmp_path):
    path = tmp_path / "tellwhy.db"
    open_sqlite(path).close()
    with closing(sqlite3.connect(path)) as db, db:
        db.execute("UPDATE alembic_version SET version_num = '9999'")
    before = path.read_bytes()

    with pytest.raises(SetupError, match="newer release"):
        open_sqlite(path)
    assert path.read_bytes() == before


def test_an_old_sqlite_is_named_with_the_version_needed(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    with pytest.raises(
        SetupError, match=r"needs SQLite 3\.35 or later, and this Python has 3\.34\.1"
    ):
        open_sqlite(tmp_path / "tellwhy.db")


def test_a_file_that_is_no_database_is_named_and_kept(tmp_path):
    path = tmp_path / "tellwhy.db"
    path.write_text("something else" * 100)

    with pytest.raises(
        StoreUnavailable, match=r"tellwhy\.db cannot be used: file is not a database"
    ):
        open_sqlite(path)
    assert path.read_text() == "something else" * 100
