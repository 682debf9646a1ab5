"""Announces once that an account or a connection has gone dark, and once that it has recovered.

An alert and its event are written in one transaction, by one process at a time, so neither a
restart nor a second replica can repeat one or lose one.
"""

import threading
import time
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from sqlalchemy import Connection

from tellwhy._internal import to_wire
from tellwhy_services.alerts.transitions import advance
from tellwhy_services.background import repeat
from tellwhy_services.queries.dark import SubjectStreak, read_streaks
from tellwhy_services.settings import Settings
from tellwhy_services.store import Store
from tellwhy_services.store.activity import read_activities
from tellwhy_services.store.alerts import Alert, read_alerts, write_alerts
from tellwhy_services.store.database import take_turn
from tellwhy_services.store.writes import append_events
from tellwhy_services.streaks import Subject

_INTERVAL_S = 2
# With thousands dark, checks come less often, so that they leave the core to the requests.
_REST_PER_CPU_S = 20
_MAX_REST_S = 8
# Other writers wait for each transaction.
_MAX_CHANGES_AT_ONCE = 200

_Change = tuple[Subject, Alert | None, dict[str, Any] | None]


def job(settings: Settings, store: Store) -> Callable[[threading.Event], None]:
    def step(stop: threading.Event) -> None:
        started = time.thread_time()
        check(settings, store, time.time())
        stop.wait(min((time.thread_time() - started) * _REST_PER_CPU_S, _MAX_REST_S))

    return lambda stop: repeat("Watching for dark accounts", lambda: step(stop), _INTERVAL_S, stop)


def check(settings: Settings, store: Store, now: float) -> None:
    with store.read() as db:
        due = iter([subject for subject, *_ in _changes(db, settings, now)])
    while some := list(islice(due, _MAX_CHANGES_AT_ONCE)):
        with store.write() as db:
            # Decided again, because another replica may have been first.
            take_turn(db)
            changes = list(_changes(db, settings, now, some))
            write_alerts(db, {subject: alert for subject, alert, _ in changes})
            append_events(db, [event for *_, event in changes if event])


def _changes(
    db: Connection, settings: Settings, now: float, only: list[Subject] | None = None
) -> Iterator[_Change]:
    alerts = read_alerts(db, only)
    streaks = read_streaks(db, settings, alerts, only)
    streaks |= _of_merged_accounts(db, settings, alerts, alerts.keys() - streaks.keys())
    for subject, (activity, streak) in streaks.items():
        alert, event = advance(alerts.get(subject), activity, streak, settings.alerts, now)
        if alert != alerts.get(subject):
            kind, name = subject
            account_id = name if kind == "account" else None
            request_id = streak.worst.request_id if alert and streak.worst else None
            wire = to_wire(event, account_id=account_id, request_id=request_id) if event else None
            yield subject, alert, wire
    for subject in alerts.keys() - streaks.keys():
        # A removed account has not recovered. A connection may be in another replica's config.
        if subject[0] == "account":
            yield subject, None, None


def _of_merged_accounts(
    db: Connection, settings: Settings, alerts: dict[Subject, Alert], gone: set[Subject]
) -> dict[Subject, SubjectStreak]:
    """An alert that named a merged account's old id ends when the customer is served again."""
    new_of: dict[Subject, Subject] = {
        old: ("account", one.merged_into)
        for old, one in read_activities(db, gone).items()
        if one.merged_into
    }
    if not new_of:
        return {}
    announced = {new: alerts[old] for old, new in new_of.items()}
    streaks = read_streaks(db, settings, announced, announced)
    return {old: streaks[new] for old, new in new_of.items() if new in streaks}
