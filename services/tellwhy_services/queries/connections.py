"""Each configured connection: its state by the one rule, and what its circuit breaker holds."""

import time

from tellwhy._internal import GatewayReason, summarise
from tellwhy_services.queries import advice
from tellwhy_services.queries.dark import SubjectStreak, connection_streaks
from tellwhy_services.queries.views import Connection, ConnectionState, Moment, Trouble
from tellwhy_services.settings import Settings
from tellwhy_services.store import Store
from tellwhy_services.store.health import Health, read_health, troubles_of
from tellwhy_services.streaks import Streak, StreakFailure


def list_connections(
    settings: Settings, store: Store, now: float | None = None
) -> list[Connection]:
    now = time.time() if now is None else now
    rows = read_health(store)
    with store.read() as db:
        standings = connection_streaks(db, settings)
    listed = []
    for one in settings.connections:
        standing, troubles = standings.get(one.name), troubles_of(one.name, rows)
        state = _state(standing, troubles, now, settings.alerts.dark_after.total_seconds())
        streak = standing.streak if standing else Streak()
        shown = Connection(
            name=one.name,
            models=list(one.models),
            state=state,
            last_success_at=Moment.of(streak.last_success_at),
            troubles=[_trouble(settings, health) for health in troubles],
        )
        if state in ("untried", "failing", "not_answering", "dark"):
            _add_failures(settings, shown, streak, troubles)
        listed.append(shown)
    return listed


def _state(
    standing: SubjectStreak | None, troubles: list[Health], now: float, dark_after_s: float
) -> ConnectionState:
    streak = standing.streak if standing else Streak()
    only_hangs = streak.worst is not None and streak.worst.reason == GatewayReason.NOT_ANSWERING
    if streak.is_dark(now, dark_after_s):
        return "dark"
    if streak.counts:
        return "not_answering" if only_hangs else "failing"
    whole = [health for health in troubles if not health.model]
    if whole or (streak.worst and not only_hangs and not streak.worst.one_model):
        cooling = any((health.cooldown_until or 0) > now for health in whole)
        return "failing" if cooling else "untried"
    if streak.last_success_at:
        return "ok"
    return "no_success" if standing or troubles else "never_called"


def _add_failures(
    settings: Settings, shown: Connection, streak: Streak, troubles: list[Health]
) -> None:
    worst = streak.worst
    if worst is None:
        # The breaker writes apart from the records, and may be a moment ahead of them.
        health = next(health for health in troubles if not health.model)
        at = health.last_error_at or health.updated_at
        worst = StreakFailure(
            at,
            cause=health.last_error_type,
            reason=health.reason,
            transport_code=health.transport_code,
            request_id=health.last_request_id,
        )
    # The record of a try that was passed over does not say how the network failed.
    alike = (health.transport_code for health in troubles if health.reason == worst.reason)
    transport_code = worst.transport_code or next(alike, None)
    shown.since = Moment(streak.since or worst.at)
    shown.failures = streak.failures or 1
    shown.last_failure_at = Moment((streak.latest or worst).at)
    shown.reason = worst.reason
    shown.summary = summarise(worst.reason, worst.cause, transport_code)
    shown.what_to_check = advice.for_connection(settings, shown.name, worst.reason, transport_code)
    shown.request_id = worst.request_id


def _trouble(settings: Settings, health: Health) -> Trouble:
    return Trouble(
        model=health.model or None,
        summary=summarise(health.reason, health.last_error_type, health.transport_code),
        what_to_check=advice.for_connection(
            settings, health.connection, health.reason, health.transport_code
        ),
        failing_since=Moment.of(health.failing_since),
        last_error=health.last_error,
        last_error_at=Moment.of(health.last_error_at),
        last_error_type=health.last_error_type,
        last_error_source=health.last_error_source,
        last_status=health.last_status,
        last_request_id=health.last_request_id,
        backoff_level=health.backoff_level,
        cooldown_until=Moment.of(health.cooldown_until),
    )
