"""Stored incidents, and the notes with which people acknowledge them and dark accounts."""

from collections.abc import Collection, Iterable
from typing import Any, Literal

import msgspec
from msgspec.structs import replace
from sqlalchemy import Connection, Row, Select, func, select

from tellwhy_services.alerts.incident import Incident
from tellwhy_services.store.database import is_among
from tellwhy_services.store.schema import acknowledgements, incidents
from tellwhy_services.store.writes import replace_rows

NoteKind = Literal["incident", "account"]

_IS_OPEN = incidents.c.resolved_at.is_(None)
_IN_ORDER = select(incidents.c.state).order_by(
    _IS_OPEN.desc(), incidents.c.opened_at.desc(), incidents.c.id
)
_OPEN_IN_ORDER = _IN_ORDER.where(_IS_OPEN)
_decode = msgspec.json.Decoder(Incident).decode
_decode_harmed = msgspec.json.Decoder(dict[str, tuple[int, float]]).decode


def read_incidents(
    db: Connection,
    *,
    only_open: bool = False,
    since: float = 0,
    offset: int = 0,
    limit: int | None = None,
) -> list[Incident]:
    """The open ones first, and then the latest. They come without their harmed accounts."""
    query = _OPEN_IN_ORDER if only_open else _among(_IN_ORDER, only_open, since)
    if offset or limit is not None:
        query = query.offset(offset).limit(limit)
    return list(map(_decode, db.scalars(query)))


def count_incidents(db: Connection, *, only_open: bool = False, since: float = 0) -> int:
    return db.scalar(_among(select(func.count()).select_from(incidents), only_open, since)) or 0


def _among(query: Select[Any], only_open: bool, since: float) -> Select[Any]:
    return query.where(_IS_OPEN if only_open else _IS_OPEN | (incidents.c.resolved_at >= since))


def read_incident(db: Connection, incident_id: str) -> Incident | None:
    row = db.execute(select(incidents).filter_by(id=incident_id)).first()
    return _whole(row) if row else None


def read_open_for_update(db: Connection) -> list[Incident]:
    return list(map(_whole, db.execute(select(incidents).where(_IS_OPEN))))


def _whole(row: Row[Any]) -> Incident:
    incident = _decode(row.state)
    incident.harm.accounts = _decode_harmed(row.harmed)
    return incident


def write_incidents(db: Connection, changed: Iterable[Incident]) -> None:
    rows = [
        {
            "id": one.id,
            "opened_at": one.opened_at,
            "resolved_at": one.resolved_at,
            "state": msgspec.json.encode(
                replace(one, harm=replace(one.harm, accounts={}))
            ).decode(),
            "harmed": msgspec.json.encode(one.harm.accounts).decode(),
        }
        for one in changed
    ]
    replace_rows(db, incidents, rows)


def read_notes(
    db: Connection, kind: NoteKind, subjects: Collection[str]
) -> dict[str, tuple[float, str]]:
    """Each with its time."""
    query = select(*acknowledgements.c["subject", "time", "note"]).filter_by(kind=kind)
    rows = db.execute(query.where(is_among(db, acknowledgements.c.subject, subjects)))
    return {subject: (at, note) for subject, at, note in rows}


def write_note(db: Connection, kind: NoteKind, subject: str, at: float, note: str) -> None:
    replace_rows(
        db, acknowledgements, [{"kind": kind, "subject": subject, "time": at, "note": note}]
    )
