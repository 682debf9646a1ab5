"""The alerts that are open: announced as dark, and not yet as recovered."""

from typing import NamedTuple

from sqlalchemy import Connection, delete, select

from tellwhy_services.store.database import upsert
from tellwhy_services.store.schema import alerts
from tellwhy_services.streaks import Subject


class Alert(NamedTuple):
    """The last two are its subject's totals as they stood at `recovering_since`."""

    since: float
    fired_at: float
    recovering_since: float | None = None
    successes_before: int | None = None
    failures_before: int | None = None


def read_alerts(db: Connection) -> dict[Subject, Alert]:
    query = select(alerts.c.kind, alerts.c.subject, *alerts.c[*Alert._fields])
    return {(kind, subject): Alert(*rest) for kind, subject, *rest in db.execute(query)}


def write_alert(db: Connection, subject: Subject, alert: Alert | None) -> None:
    """None closes it."""
    key = dict(zip(("kind", "subject"), subject, strict=True))
    if alert is None:
        db.execute(delete(alerts).filter_by(**key))
    else:
        insert = upsert(db, alerts).values(**key, **alert._asdict())
        db.execute(insert.on_conflict_do_update(index_elements=list(key), set_=alert._asdict()))
