"""Brings a store to this release's format. A revision is a number, and `versions/` holds them."""

from pathlib import Path

from sqlalchemy import Connection, inspect, text

from tellwhy_services.errors import SetupError
from tellwhy_services.store.database import Store

_FOLDER = Path(__file__).parent
REVISIONS = sorted(path.name[:4] for path in (_FOLDER / "versions").glob("[0-9]*.py"))

VERSION_TABLE = "alembic_version"
_POSTGRES_LOCK = int.from_bytes(b"tellwhy")


def bring_up_to_date(store: Store) -> None:
    """Processes that start together migrate once. A newer store is refused untouched."""
    with store.read() as connection:
        revision = _known_revision(connection, store)
        if store.path:
            _use_write_ahead_log(connection, store.path)
    if revision == REVISIONS[-1]:
        return
    # Alembic is slow to import, and most starts do not need it.
    from alembic import command, config

    with store.write(patient=True) as connection:
        if not store.path:
            connection.execute(text("SELECT pg_advisory_xact_lock(:id)"), {"id": _POSTGRES_LOCK})
        _known_revision(connection, store)
        options = config.Config(attributes={"connection": connection})
        options.set_main_option("script_location", str(_FOLDER).replace("%", "%%"))
        command.upgrade(options, "head")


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
