"""Announces once that an account or a connection has gone dark, and once that it has recovered.

An alert's row and its event are written in one transaction, so neither a restart nor a second
replica can repeat one or lose one.
"""

import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime

from sqlalchemy import delete, select, update

from tellwhy import Cause, Code, Event, Kind
from tellwhy._internal import (
    AccountDark,
    AccountRecovered,
    ConnectionDark,
    ConnectionRecovered,
    to_wire,
)
from tellwhy_services.background import repeat
from tellwhy_services.settings import Settings
from tellwhy_services.store import Store
from tellwhy_services.store.database import upsert
from tellwhy_services.store.health import WHOLE_CONNECTION, read_health
from tellwhy_services.store.schema import account_activity, accounts, alerts
from tellwhy_services.store.writes import append_events

_INTERVAL_S = 2
# As in the worker's warning: one failure that cannot pass by itself, or three of any kind.
_LASTING_CODES = {code for code in Code if code.kind in (Kind.QUOTA_EXHAUSTED, Kind.AUTH_INVALID)}
_LASTING_CAUSES = (Cause.QUOTA, Cause.CREDENTIAL)
_ENOUGH_FAILURES = 3

_Key = tuple[str, str]


@dataclass(frozen=True, slots=True)
class _Streak:
    """Failures with no success since. One that is not `serious` may be a stray request."""

    since: float
    serious: bool
    event: Event
    request_id: str | None


def job(settings: Settings, store: Store) -> Callable[[threading.Event], None]:
    def step() -> None:
        check(settings, store, time.time())

    return lambda stop: repeat("Watching for dark accounts", step, _INTERVAL_S, stop)


def check(settings: Settings, store: Store, now: float) -> None:
    # Read before the streaks: an alert that another replica opens meanwhile is not seen as over.
    with store.read() as db:
        announced = {(row.kind, row.subject): row for row in db.execute(select(alerts))}
    streaks = dict(_account_streaks(store)) | dict(_connection_streaks(settings, store))
    dark = {
        key: streak
        for key, streak in streaks.items()
        if streak.serious and now - streak.since >= settings.alerts.dark_after.total_seconds()
    }
    for key in dark.keys() - announced.keys():
        _announce_dark(store, key, dark[key], now)
    configured = {connection.name for connection in settings.connections}
    for key, alert in announced.items():
        if alert.kind == "connection" and alert.subject not in configured:
            continue
        if key in dark:
            if alert.recovering_since is not None:
                _mark_recovering(store, key, None)
        elif key in streaks:
            continue
        elif alert.recovering_since is None:
            _mark_recovering(store, key, now)
        elif now - alert.recovering_since >= settings.alerts.recovered_after.total_seconds():
            _announce_recovery(store, key, alert.recovering_since)


def _account_streaks(store: Store) -> Iterator[tuple[_Key, _Streak]]:
    query = (
        select(account_activity)
        .join(accounts, accounts.c.id == account_activity.c.account_id)
        .where(account_activity.c.failing_since.is_not(None), accounts.c.name.is_not(None))
    )
    with store.read() as db:
        rows = db.execute(query).all()
    for row in rows:
        serious = row.last_code in _LASTING_CODES or row.failures >= _ENOUGH_FAILURES
        since = datetime.fromtimestamp(row.failing_since, UTC)
        event = AccountDark(code=row.last_code, failures=row.failures, since=since)
        streak = _Streak(row.failing_since, serious, event, row.last_request_id)
        yield ("account", row.account_id), streak


def _connection_streaks(settings: Settings, store: Store) -> Iterator[tuple[_Key, _Streak]]:
    configured = {connection.name for connection in settings.connections}
    for health in read_health(store):
        name, began = health.connection, health.failing_since
        if name in configured and health.model == WHOLE_CONNECTION and began:
            cause = health.last_error_type or Cause.OUTAGE
            serious = cause in _LASTING_CAUSES or (health.last_error_at or 0) > began
            since = datetime.fromtimestamp(began, UTC)
            event = ConnectionDark(connection=name, cause=cause, since=since)
            yield ("connection", name), _Streak(began, serious, event, health.last_request_id)


def _announce_dark(store: Store, key: _Key, streak: _Streak, now: float) -> None:
    kind, subject = key
    wire = to_wire(streak.event, account_id=_account_of(key), request_id=streak.request_id)
    with store.write() as db:
        opening = upsert(db, alerts).values(
            kind=kind, subject=subject, since=streak.since, fired_at=now
        )
        if db.execute(opening.on_conflict_do_nothing().returning(alerts.c.since)).first():
            append_events(db, [wire])


def _mark_recovering(store: Store, key: _Key, since: float | None) -> None:
    kind, subject = key
    with store.write() as db:
        db.execute(
            update(alerts).filter_by(kind=kind, subject=subject).values(recovering_since=since)
        )


def _announce_recovery(store: Store, key: _Key, recovered_at: float) -> None:
    kind, subject = key
    closing = delete(alerts).filter_by(kind=kind, subject=subject, recovering_since=recovered_at)
    with store.write() as db:
        if closed := db.execute(closing.returning(alerts.c.since)).first():
            dark_for_s = round(recovered_at - closed.since, 3)
            event = (
                AccountRecovered(dark_for_s=dark_for_s)
                if kind == "account"
                else ConnectionRecovered(connection=subject, dark_for_s=dark_for_s)
            )
            append_events(db, [to_wire(event, account_id=_account_of(key))])


def _account_of(key: _Key) -> str | None:
    kind, subject = key
    return subject if kind == "account" else None
