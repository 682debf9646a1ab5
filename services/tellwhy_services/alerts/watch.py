"""The one job that applies the rules for incidents and dark accounts, and raises their events.

Each step is one transaction under the aggregates lock, which takes its input and writes its state
and its events together. So neither a restart nor a second replica can repeat one or lose one.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

import msgspec
from sqlalchemy import Connection

from tellwhy import Event
from tellwhy_services.alerts.activity import MAX_CLOCK_LEAD_S
from tellwhy_services.alerts.announcing import (
    announce_account,
    announce_connection,
    suspect_connections,
)
from tellwhy_services.alerts.counts import Counts, by_connection
from tellwhy_services.alerts.dark import end_spells, spells
from tellwhy_services.alerts.detector import GRACE_S, HOLD_PER_WAIT, Changes
from tellwhy_services.alerts.events import (
    AccountDark,
    IncidentOpened,
    IncidentResolved,
    IncidentUpdated,
)
from tellwhy_services.alerts.incident import Change, Incident, Milestone
from tellwhy_services.background import repeat
from tellwhy_services.queries.incidents import sample_request_id, summary_of
from tellwhy_services.queries.story import advice_for_request
from tellwhy_services.settings import Settings
from tellwhy_services.store import Store, activity, call_counts
from tellwhy_services.store.database import lock_aggregates, try_lock_aggregates
from tellwhy_services.store.incidents import (
    read_incident,
    read_incidents,
    read_open_for_update,
    write_incidents,
)
from tellwhy_services.store.writes import append_events
from tellwhy_services.times import iso

_INTERVAL_S = 2
# With thousands dark, checks come less often, so that they take about 1% of a core.
_REST_PER_CPU_S = 100
_MAX_REST_S = 30
# After the wall clock jumps, checks pause this long, in case it jumps back.
_CLOCK_SETTLES_S = 30
# Bounds the work on imported batches, so that a large import delays no alert.
_IMPORT_STEPS_PER_CHECK = 5
_EVENT_OF: dict[Change, type[Event]] = {"opened": IncidentOpened, "resolved": IncidentResolved}


def job(settings: Settings, store: Store) -> Callable[[threading.Event], None]:
    def run(stop: threading.Event) -> None:
        offset = time.time() - time.monotonic()

        def step() -> None:
            nonlocal offset
            if abs(time.time() - time.monotonic() - offset) > MAX_CLOCK_LEAD_S:
                # The wall clock has jumped. Acting on that could resolve every incident.
                if stop.wait(_CLOCK_SETTLES_S):
                    return
            offset, started = time.time() - time.monotonic(), time.thread_time()
            check(settings, store, time.time())
            stop.wait(wait_s(time.thread_time() - started, time.time()) - _INTERVAL_S)

        repeat("Watching for incidents and dark accounts", step, _INTERVAL_S, stop)

    return run


def wait_s(cpu_s: float, now: float) -> float:
    """Until the next check, after one that took `cpu_s`. A minute is judged once it is due."""
    rest_s = min(cpu_s * _REST_PER_CPU_S, _MAX_REST_S, 60 - (now - GRACE_S) % 60)
    return max(rest_s, _INTERVAL_S)


def check(settings: Settings, store: Store, now: float) -> None:
    """Does nothing while another process holds the lock: the next check makes up for it."""
    current = int((now - GRACE_S) // 60 * 60)
    more = True
    while more:
        with store.write() as db:
            if not try_lock_aggregates(db):
                return
            activity.adopt_old_activities(db)
            changes, more = _judge_calls(db, settings, current, now)
            resolved = [incident for change, incident in changes if change == "resolved"]
            if resolved or not more:
                _announce_dark(db, settings, resolved, now)
    for _ in range(_IMPORT_STEPS_PER_CHECK):
        with store.write() as db:
            if not (try_lock_aggregates(db) and _keep_imported(db, current)):
                return


def reset_connection(settings: Settings, store: Store, name: str, now: float) -> None:
    """The operator says that it is mended, or retired. Its incidents are resolved."""
    with store.write() as db:
        lock_aggregates(db)
        activity.mark_mended(db, ("connection", name))
        detector = call_counts.read_detectors(db, [name])[name]
        detector.reset()
        changes = detector.expire(
            [i for i in read_open_for_update(db) if i.connection == name], now
        )
        resolved = [incident for _, incident in changes]
        call_counts.write_detectors(db, [detector])
        write_incidents(db, resolved)
        _emit(db, [_incident_event(db, settings, *change) for change in changes], now)
        _announce_dark(db, settings, resolved, now)


def _judge_calls(
    db: Connection, settings: Settings, current: int, now: float
) -> tuple[Changes, bool]:
    """Judges some of the minutes before `current`, and says whether more may be waiting."""
    if call_counts.read_judged_minute(db) == current:
        return [], False
    minutes = call_counts.take_batches(db, current, imported=False)
    unjudged: defaultdict[str, dict[int, dict[str, Counts]]] = defaultdict(dict)
    for minute, counts in minutes.items():
        for name, models in by_connection(counts).items():
            unjudged[name][minute] = models
    incidents = read_open_for_update(db)
    detectors = call_counts.read_detectors(db, {*unjudged, *(one.connection for one in incidents)})
    changes: Changes = []
    hold_s = HOLD_PER_WAIT * settings.alerts.recovered_after.total_seconds()
    for name, detector in sorted(detectors.items()):
        ongoing = [one for one in incidents if one.connection == name]
        detector.clamp_future_times(now)
        for models in unjudged[name].values():
            for model, one in models.items():
                detector.pool_healthy_accounts(model, one)
        for minute, models in detector.merge_late_minutes(unjudged[name]).items():
            changes += detector.observe(minute, models, ongoing, now, hold_s)
        changes += detector.expire(ongoing, now)
    for counts in minutes.values():
        for (name, model), one in list(counts.items()):
            # Callers can mistype any number of names.
            if one.is_unknown_model() and model not in detectors[name].models:
                del counts[name, model]
    call_counts.add_counts(db, minutes)
    call_counts.write_detectors(db, detectors.values())
    write_incidents(db, incidents + [one for change, one in changes if change == "opened"])
    _emit(db, [_incident_event(db, settings, *change) for change in changes], now)
    if not (more := call_counts.has_live_batches(db, current)):
        call_counts.write_judged_minute(db, current)
    return changes, more


def _keep_imported(db: Connection, current: int) -> bool:
    """History is counted, and only a replay judges it."""
    minutes = call_counts.take_batches(db, current, imported=True)
    if minutes:
        call_counts.add_counts(db, minutes)
    return bool(minutes)


def _incident_event(
    db: Connection, settings: Settings, change: Change, incident: Incident
) -> dict[str, Any]:
    shown = msgspec.structs.asdict(summary_of(settings, incident))
    shown |= {"incident_id": incident.id, "since": datetime.fromtimestamp(incident.started_at, UTC)}
    shown |= {"change": change, "duration_s": max(incident.last_harm_at - incident.started_at, 0)}
    shown["faults"] = incident.faults
    kind = _EVENT_OF.get(change, IncidentUpdated)
    event = kind(**{name: shown[name] for name in kind.__dataclass_fields__ if name in shown})
    return event.to_wire(request_id=sample_request_id(db, incident))


def _announce_dark(
    db: Connection, settings: Settings, resolved: list[Incident], now: float
) -> None:
    incidents, connections = read_incidents(db, only_open=True), activity.read_connections(db)
    accounts, limits = activity.read_watched_accounts(db), settings.alerts
    successors = activity.read_for_update(
        db, {("account", one.merged_into) for one in accounts.values() if one.merged_into}
    )
    everyone = [*connections.values(), *accounts.values()]
    stored = [msgspec.json.encode(one) for one in everyone]
    events = []
    for (_, name), one in connections.items():
        one.clamp_future_times(now)
        of_errors = (i for i in incidents if i.connection == name and i.kind == "errors")
        incident = next(of_errors, None)
        if announced := announce_connection(one, incident, limits, now):
            events.append(announced[0].to_wire(request_id=announced[1]))
            if incident:
                incident.timeline.append(Milestone(now, "dark" if one.alert else "serving"))
                _store_milestone(db, incident.id, incident.timeline[-1])
    dark_after_s, judged = limits.dark_after.total_seconds(), []
    for one in accounts.values():
        one.clamp_future_times(now)
        calls = successors["account", one.merged_into] if one.merged_into else one
        found = spells(calls, connections, dark_after_s)
        if end_spells(calls, found, resolved, now, dark_after_s):
            found = spells(calls, connections, dark_after_s)
        judged.append((one, calls, found))
    suspects = suspect_connections((found for *_, found in judged), now)
    for one, calls, found in judged:
        if announced := announce_account(one, calls, found, incidents, suspects, limits, now):
            event, request_id = announced
            if isinstance(event, AccountDark):
                event = replace(event, what_to_check=advice_for_request(db, request_id, settings))
            events.append(event.to_wire(account_id=one.subject[1], request_id=request_id))
    pairs = zip(everyone, stored, strict=True)
    activity.write_activities(db, [one for one, old in pairs if msgspec.json.encode(one) != old])
    _emit(db, events, now)


def _emit(db: Connection, events: list[dict[str, Any]], now: float) -> None:
    append_events(db, [event | {"time": iso(now)} for event in events])


def _store_milestone(db: Connection, incident_id: str, milestone: Milestone) -> None:
    """Reads the incident whole, because a listed one lacks its harmed accounts."""
    if incident := read_incident(db, incident_id):
        incident.timeline.append(milestone)
        write_incidents(db, [incident])
