"""From the config to an open store of the current format."""

import sqlite3
from pathlib import Path
from types import NoneType

from sqlalchemy import URL, create_engine, event, exc, make_url

from tellwhy import register_secret
from tellwhy_services.errors import SetupError, missing_extra
from tellwhy_services.keys import value_from_env
from tellwhy_services.settings import Settings
from tellwhy_services.store import content_removal
from tellwhy_services.store.database import MAX_WAIT_S, Store
from tellwhy_services.store.migrations import bring_up_to_date

SQLITE_FILE = "tellwhy.db"
# For RETURNING.
_MIN_SQLITE = (3, 35)

# Most of a record is None or False, and the driver's failed adapter lookup for them is slow.
# An empty dict's `get` returns None without the cost of a Python call.
sqlite3.register_adapter(bool, int)
sqlite3.register_adapter(NoneType, dict[None, None]().get)


def open_store(settings: Settings) -> Store:
    """Open the store, creating or migrating it. Raises `SetupError` or `StoreUnavailable`."""
    variable = settings.database_url_env
    url = value_from_env(variable) if variable else settings.database_url
    path = settings.resolve(settings.data_dir) / SQLITE_FILE
    store = open_postgres(url) if url else open_sqlite(path)
    content_removal.begin_after_upgrade(settings, store)
    return store


def open_sqlite(path: Path) -> Store:
    if sqlite3.sqlite_version_info < _MIN_SQLITE:
        raise SetupError(
            f"tellwhy needs SQLite {'.'.join(map(str, _MIN_SQLITE))} or later, and this Python has "
            f"{'.'.join(map(str, sqlite3.sqlite_version_info))}. Use a Python with a newer SQLite, "
            "or set database_url to use PostgreSQL."
        )
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise SetupError(
            f"data_dir: {path.parent} cannot be made: {error.strerror}. Choose another folder."
        ) from None
    engine = create_engine(
        URL.create("sqlite", database=str(path)),
        connect_args={"isolation_level": None, "timeout": MAX_WAIT_S},
        # Reusing one connection keeps its page cache, which a write by another would invalidate.
        pool_use_lifo=True,
        hide_parameters=True,
    )
    event.listen(engine, "connect", _tune_sqlite)
    return _current(Store(engine, str(path), path))


def open_postgres(text: str) -> Store:
    try:
        url = make_url(text)
    except (exc.ArgumentError, ValueError):
        url = None
    if url is None or url.get_backend_name() not in ("postgres", "postgresql"):
        raise SetupError(
            "database_url: write it like postgresql://user:password@host/database. "
            "For SQLite, leave it out and set data_dir."
        )
    if url.password:
        register_secret(url.password)
    try:
        from tellwhy_services.store.postgres import create_postgres_engine

        engine = create_postgres_engine(url)
    except ImportError:
        raise missing_extra("database_url", "postgres") from None
    return _current(Store(engine, url.set(query={}).render_as_string(), None))


def _current(store: Store) -> Store:
    try:
        bring_up_to_date(store)
    except BaseException:
        store.close()
        raise
    return store


def _tune_sqlite(connection: sqlite3.Connection, _: object) -> None:
    # In WAL mode this survives a killed process. A power cut can cost the last commits.
    connection.execute("PRAGMA synchronous = NORMAL")
    # One batch of spans changes as many pages as the default of 1,000, and each was copied twice.
    connection.execute("PRAGMA wal_autocheckpoint = 8000")
    connection.execute("PRAGMA cache_size = -16000")
    # Otherwise a statement of many rows keeps its undo journal in a file.
    connection.execute("PRAGMA temp_store = MEMORY")
    connection.execute(f"PRAGMA journal_size_limit = {64 << 20}")
