"""Brings a store to this release's format. A revision is a number, and `versions/` holds them."""

import time
from pathlib import Path

from loguru import logger
from sqlalchemy import Connection, exc, inspect, text

from tellwhy_services.errors import SetupError, StoreUnavailable
from tellwhy_services.store.database import Store

_FOLDER = Path(__file__).parent
REVISIONS = sorted(path.name[:4] for path in (_FOLDER / "versions").glob("[0-9]*.py"))

VERSION_TABLE = "alembic_version"
_POSTGRES_LOCK = int.from_bytes(b"tellwhy")
# While ALTER TABLE waits for a lock, every running replica queues behind it.
_LOCK_TIMEOUT = text("SET LOCAL lock_timeout = '500ms'")
_LOCK_NOT_AVAILABLE, _DEADLOCK = "55P03", "40P01"
_MAX_LOCK_TRIES = 400


class _TableBusy(Exception):
    pass


def bring_up_to_date(store: Store) -> None:
    """Processes that start together migrate once. A newer store is refused untouched."""
    with store.read() as connection:
        revision = _known_revision(connection, store)
        if store.path:
            _use_write_ahead_log(connection, store.path)
    tries = 0
    while revision != REVISIONS[-1]:
        try:
            revision = _migrate(store)
        except _TableBusy:
            if (tries := tries + 1) == _MAX_LOCK_TRIES:
                raise StoreUnavailable(
                    f"The store at {store.place} cannot be migrated, because another session "
                    "keeps a table locked. Look for a long transaction in pg_stat_activity."
                ) from None
            if tries == 5:
                logger.warning("The store's migration waits for a table that is in use.")
            time.sleep(1)


def _migrate(store: Store) -> str:
    """Returns the new revision. Where older replicas may be running, it takes only one step."""
    # Alembic is slow to import, and most starts do not need it.
    from alembic import command, config

    with store.write(patient=True) as connection:
        if not store.path:
            connection.execute(text("SELECT pg_advisory_xact_lock(:id)"), {"id": _POSTGRES_LOCK})
            connection.execute(_LOCK_TIMEOUT)
        revision, target = _known_revision(connection, store), REVISIONS[-1]
        if revision and revision != target and not store.path:
            target = REVISIONS[REVISIONS.index(revision) + 1]
        options = config.Config(attributes={"connection": connection})
        options.set_main_option("script_location", str(_FOLDER).replace("%", "%%"))
        try:
            command.upgrade(options, target)
        except exc.OperationalError as error:
            if getattr(error.orig, "sqlstate", None) in (_LOCK_NOT_AVAILABLE, _DEADLOCK):
                raise _TableBusy from error
            raise
    return target


def _known_revision(connection: Connection, store: Store) -> str | None:
    if not inspect(connection).has_table(VERSION_TABLE):
        return None
    revision: str | None = connection.scalar(text(f"SELECT version_num FROM {VERSION_TABLE}"))
    if revision is not None and revision not in REVISIONS:
        raise SetupError(
            f"The store at {store.place} was written by a newer release of tellwhy (format "
            f"{revision}; this one reads up to {REVISIONS[-1]}). It was left as it is. "
            "Upgrade tellwhy."
        )
    return revision


def _use_write_ahead_log(connection: Connection, path: Path) -> None:
    if connection.exec_driver_sql("PRAGMA journal_mode").scalar() == "wal":
        return
    from filelock import FileLock

    # SQLite does not wait for its own lock here.
    with FileLock(f"{path}.lock"):
        # This lets retention give space back. It can be chosen only while the file is empty.
        connection.exec_driver_sql("PRAGMA auto_vacuum = INCREMENTAL")
        connection.exec_driver_sql("PRAGMA journal_mode = WAL")
