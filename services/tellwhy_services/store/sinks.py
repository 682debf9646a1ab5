"""Each lane's cursor in the stream, and the lease that lets one process at a time move it."""

import time
import uuid
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Double, cast, func, literal, or_, select, update

from tellwhy_services.settings.analytics import Lane, SinkSection
from tellwhy_services.store.database import Store
from tellwhy_services.store.schema import sinks
from tellwhy_services.store.writes import insert_new

# Short, because a killed process's successor has to wait this long.
LEASE_S = 8.0
MAX_WAIT_S = 3600


class SinkCursor(NamedTuple):
    """A row of `sinks`. With failed `attempts` and no `next_attempt_at`, the sink is stopped."""

    name: str
    cursor: int = 0
    lease_owner: str | None = None
    lease_until: float | None = None
    attempts: int = 0
    next_attempt_at: float | None = None
    last_delivered_at: float | None = None
    last_error: str | None = None
    last_error_at: float | None = None

    @property
    def stopped(self) -> bool:
        return self.attempts > 0 and self.next_attempt_at is None

    def is_due(self, now: float) -> bool:
        # A wait that is longer than any we set was set while the clock was ahead.
        return not self.stopped and not 0 < (self.next_attempt_at or 0) - now <= MAX_WAIT_S + 1


def read_cursor(store: Store, lane: Lane) -> SinkCursor:
    with store.read() as db:
        return _read_cursor(db, lane)


def make_due(store: Store, section: SinkSection) -> None:
    """End a backoff or a stop, in every lane."""
    with store.write() as db:
        insert_new(db, sinks, [_read_cursor(db, lane)._asdict() for lane in section.lanes])
        lanes = update(sinks).where(sinks.c.name.in_(section.lane_names))
        db.execute(lanes.values(attempts=0, next_attempt_at=None))


def _read_cursor(db: Connection, lane: Lane) -> SinkCursor:
    """A lane with no row starts where its sink stands, and a new sink before the oldest event."""
    query = select(sinks).where(sinks.c.name.in_([lane.name, lane.section.id]))
    rows = {row["name"]: SinkCursor(**row) for row in db.execute(query).mappings()}
    start = rows.get(lane.section.id, SinkCursor(lane.name))
    return rows.get(lane.name) or start._replace(name=lane.name, lease_owner=None, lease_until=None)


class Lease:
    """Held only while there is something to send, so that an idle sink costs no writes."""

    def __init__(self, store: Store, name: str, duration_s: float = LEASE_S) -> None:
        self.duration_s = duration_s
        self._store = store
        self._name = name
        self._owner = uuid.uuid4().hex
        self._safe_until = 0.0

    @property
    def held(self) -> bool:
        return time.monotonic() < self._safe_until

    def take(self) -> SinkCursor | None:
        """The sink's cursor, or None if another process is serving it."""
        asked_at = time.monotonic()
        with self._store.write() as db:
            now = _database_time(db)
            free = or_(
                sinks.c.lease_owner.is_(None),
                sinks.c.lease_owner == self._owner,
                # One that reaches too far was taken before the clock was set back.
                ~sinks.c.lease_until.between(now, now + 2 * self.duration_s),
            )
            insert_new(db, sinks, [SinkCursor(self._name)._asdict()])
            taking = update(sinks).where(sinks.c.name == self._name, free).returning(sinks)
            values = {"lease_owner": self._owner, "lease_until": now + self.duration_s}
            row = db.execute(taking.values(values)).mappings().first()
        self._safe_until = asked_at + self.duration_s if row else 0
        return SinkCursor(**row) if row else None

    def renew(self, **progress: object) -> None:
        """Does nothing once another process has taken over."""
        asked_at = time.monotonic()
        with self._store.write() as db:
            kept = self._change(db, lease_until=_database_time(db) + self.duration_s, **progress)
        self._safe_until = asked_at + self.duration_s if kept else 0

    def release(self, **progress: object) -> None:
        self._safe_until = 0
        with self._store.write() as db:
            self._change(db, lease_owner=None, lease_until=None, **progress)

    def _change(self, db: Connection, **values: object) -> bool:
        ours = (sinks.c.name == self._name, sinks.c.lease_owner == self._owner)
        return bool(db.execute(update(sinks).where(*ours).values(values)).rowcount)


def _database_time(db: Connection) -> ColumnElement[Any]:
    """One clock for all replicas, whose own may differ."""
    if db.dialect.name == "sqlite":
        return literal(time.time())
    return cast(func.extract("epoch", func.clock_timestamp()), Double)
