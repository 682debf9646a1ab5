"""Consistent copies of a SQLite store, taken while it is in use."""

import sqlite3
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from sqlalchemy import Connection, Table, func, insert, select

from tellwhy_services.errors import Conflict, InputError
from tellwhy_services.store import schema
from tellwhy_services.store.database import Store

_BATCH_ROWS = 2000
# A row in one of these means that the target is in use. The other tables are replaced.
_USERS_DATA = (schema.accounts, schema.requests, schema.spans, schema.logs, schema.events)


def back_up(source: Path, target: Path) -> None:
    """Written to a temporary file, which is renamed once it is complete."""
    if target.exists():
        raise Conflict(f"{target} exists. Name a new file.")
    draft = target.with_name(f"{target.name}.part")
    try:
        draft.unlink(missing_ok=True)
        draft.touch(0o600)
        with closing(sqlite3.connect(source)) as live, closing(sqlite3.connect(draft)) as copy:
            live.backup(copy)
        draft.rename(target)
    except (OSError, sqlite3.Error) as error:
        why = error.strerror if isinstance(error, OSError) else error
        raise InputError(f"{target} cannot be written: {why}.") from None


def copy_store(source: Store, target: Store, on_rows: Callable[[int], object]) -> dict[str, int]:
    """All or nothing, into an empty PostgreSQL store. Returns each table's count of rows."""
    with source.read() as old, target.write(patient=True) as new:
        old.exec_driver_sql("BEGIN")
        for table in _USERS_DATA:
            if new.execute(select(table).limit(1)).first():
                raise Conflict(f"{target.place} already has {table.name}. Use a new database.")
        tables = schema.metadata.sorted_tables
        return {table.name: _copy_table(table, old, new, on_rows) for table in tables}


def _copy_table(
    table: Table, old: Connection, new: Connection, on_rows: Callable[[int], object]
) -> int:
    count = 0
    new.execute(table.delete())
    for batch in old.execute(select(table)).mappings().partitions(_BATCH_ROWS):
        new.execute(insert(table), list(map(dict, batch)))
        count += len(batch)
        on_rows(len(batch))
    if count and (column := table.autoincrement_column) is not None:
        counter = func.pg_get_serial_sequence(table.name, column.name)
        new.execute(select(func.setval(counter, func.max(column))))
    return count
