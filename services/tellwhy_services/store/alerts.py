"""The alerts that are open: announced as dark, and not yet as recovered."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from sqlalchemy import Connection, delete, select, tuple_

from tellwhy_services.store.schema import alerts
from tellwhy_services.store.writes import replace_rows
from tellwhy_services.streaks import Subject


class Alert(NamedTuple):
    """The last two are its subject's totals as they stood at `recovering_since`."""

    since: float
    fired_at: float
    recovering_since: float | None = None
    successes_before: int | None = None
    failures_before: int | None = None


def read_alerts(db: Connection, only: Collection[Subject] | None = None) -> dict[Subject, Alert]:
    query = select(alerts.c.kind, alerts.c.subject, *alerts.c[*Alert._fields])
    if only is not None:
        query = query.where(tuple_(alerts.c.kind, alerts.c.subject).in_(only))
    return {(kind, subject): Alert(*rest) for kind, subject, *rest in db.execute(query)}


def write_alerts(db: Connection, changes: Mapping[Subject, Alert | None]) -> None:
    """None closes one."""
    if closed := [subject for subject, alert in changes.items() if alert is None]:
        db.execute(delete(alerts).where(tuple_(alerts.c.kind, alerts.c.subject).in_(closed)))
    rows = [
        {"kind": kind, "subject": name, **alert._asdict()}
        for (kind, name), alert in changes.items()
        if alert is not None
    ]
    replace_rows(db, alerts, rows)
