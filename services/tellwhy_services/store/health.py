"""Connections' stored health: it outlives a restart, and it is how replicas share cooldowns."""

import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from sqlalchemy import ColumnElement, and_, delete, func, select, update

from tellwhy_services.store.database import Store, upsert
from tellwhy_services.store.schema import connection_health
from tellwhy_services.times import iso

WHOLE_CONNECTION = ""
# A row dated later than this was written while a clock was wrong, and counts for nothing.
MAX_CLOCK_SKEW_S = 60
_CLEARED_STAYS_S = 10
_TROUBLES = select(connection_health).where(connection_health.c.last_error.is_not(None))


@dataclass(frozen=True, slots=True)
class Health:
    """The trouble of a connection, or of a part of it. With no `last_error` there is none.

    `model` names that part: a model, or a route such as `POST /v1/messages`.

    During a cooldown, other connections are preferred. If it is `blocking` and there is no other,
    callers get the original cause without a call. `raised_at` is when `backoff_level` last rose.
    `config_digest` tells which URL and key failed, so that a corrected one is tried at once.
    """

    connection: str
    model: str = WHOLE_CONNECTION
    updated_at: float = 0.0
    config_digest: str | None = None
    failing_since: float | None = None
    last_error: str | None = None
    last_error_at: float | None = None
    last_error_type: str | None = None
    last_error_source: str | None = None
    last_status: int | None = None
    last_request_id: str | None = None
    reason: str | None = None
    transport_code: str | None = None
    backoff_level: int = 0
    raised_at: float | None = None
    cooldown_until: float | None = None
    blocking: bool = False

    @property
    def cools_until(self) -> float:
        return self.cooldown_until or 0

    def is_after(self, now: float) -> bool:
        return self.updated_at > now + MAX_CLOCK_SKEW_S

    def as_json(self) -> dict[str, Any]:
        route = self.model if " /v1/" in self.model else None
        part = {"model": None if route else self.model or None, "route": route}
        shown: dict[str, Any] = asdict(self) | part
        for inner in ("connection", "updated_at", "config_digest", "raised_at"):
            del shown[inner]
        for moment in ("failing_since", "last_error_at", "cooldown_until"):
            shown[moment] = shown[moment] and iso(shown[moment])
        return {"name": self.connection, **shown}


def read_health(store: Store, now: float | None = None) -> list[Health]:
    with store.read() as db:
        rows = [Health(**row) for row in db.execute(_TROUBLES).mappings()]
    return [row for row in rows if not row.is_after(now or time.time())]


def troubles_of(connection: str, rows: Sequence[Health]) -> list[Health]:
    """The latest first."""
    found = [row for row in rows if row.connection == connection and row.last_error]
    return sorted(found, key=lambda row: row.last_error_at or 0, reverse=True)


def write_health(
    store: Store, rows: Sequence[Health], now: float, *, forget_models_before: float = 0
) -> None:
    """Last write wins, by `updated_at`. Callers choose model names, so old rows of models go."""
    table = connection_health
    with store.write() as db:
        insert = upsert(db, table)
        new, old = insert.excluded, table.c
        is_later = (new.updated_at >= old.updated_at) & ~_outranks(old, new, now)
        statement = insert.on_conflict_do_update(
            index_elements=["connection", "model"],
            set_=dict(new),
            where=is_later | _outranks(new, old, now) | (old.updated_at > now + MAX_CLOCK_SKEW_S),
        )
        for row in sorted(rows, key=lambda row: (row.connection, row.model)):
            db.execute(statement, asdict(row))
        # A cleared row is kept as a tombstone, against a slower replica's older write.
        cleared = table.c.last_error.is_(None) & (table.c.updated_at < now - _CLEARED_STAYS_S)
        stale = (table.c.updated_at < forget_models_before) | cleared
        db.execute(delete(table).where(table.c.model != WHOLE_CONNECTION, stale))


def reset_health(store: Store, connection: str) -> None:
    """Clears every row of the connection, whatever its date."""
    cleared = asdict(Health(connection, updated_at=time.time()))
    del cleared["model"]
    with store.write() as db:
        db.execute(update(connection_health).filter_by(connection=connection).values(cleared))


def _outranks(one: Any, other: Any, now: float) -> ColumnElement[bool]:
    """A running cooldown is not replaced by an error that another process has only noted."""
    is_noted = other.last_error.is_not(None) & other.cooldown_until.is_(None)
    return and_(func.coalesce(one.cooldown_until, 0) > now, is_noted)
