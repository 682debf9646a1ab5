"""Events that a sink has refused. Each is a copy, so that retention cannot take it away."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from sqlalchemy import delete, func, select

from tellwhy_services.store.database import Store, is_among
from tellwhy_services.store.events import WireEvent
from tellwhy_services.store.schema import set_aside
from tellwhy_services.store.writes import replace_rows


class Refused(NamedTuple):
    """A `final` one is no longer offered again, and waits for an operator's replay."""

    seq: int
    event: WireEvent
    error: str
    refused_at: float
    final: bool = False


_ENTRIES = select(*set_aside.c[*Refused._fields])


def put(store: Store, lane: str, entries: Sequence[Refused]) -> None:
    if entries:
        rows = [{"lane": lane, "id": entry.event["id"], **entry._asdict()} for entry in entries]
        with store.write() as db:
            replace_rows(db, set_aside, rows)


def next_to_offer(store: Store, lane: str) -> Refused | None:
    """The oldest that is not final."""
    waiting = _ENTRIES.where(set_aside.c.lane == lane, set_aside.c.final.is_(False))
    with store.read() as db:
        row = db.execute(waiting.order_by(set_aside.c.seq).limit(1)).first()
    return Refused(*row) if row else None


def read(store: Store, lanes: Collection[str], limit: int, after: int = 0) -> list[Refused]:
    """In the order of the stream."""
    query = _ENTRIES.where(set_aside.c.lane.in_(lanes), set_aside.c.seq > after)
    with store.read() as db:
        return [Refused(*row) for row in db.execute(query.order_by(set_aside.c.seq).limit(limit))]


def count(store: Store, lanes: Collection[str]) -> int:
    with store.read() as db:
        return db.scalar(select(func.count()).where(set_aside.c.lane.in_(lanes))) or 0


def remove(store: Store, lanes: Collection[str], ids: Collection[str]) -> None:
    with store.write() as db:
        among = is_among(db, set_aside.c.id, ids)
        db.execute(delete(set_aside).where(set_aside.c.lane.in_(lanes), among))


def forget_final(store: Store, before: float) -> None:
    with store.write() as db:
        db.execute(delete(set_aside).where(set_aside.c.final, set_aside.c.refused_at < before))
