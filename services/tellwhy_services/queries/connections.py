"""Each connection's state, which its incidents decide, and what its circuit breaker holds."""

import time

from tellwhy._internal import GatewayReason
from tellwhy_services.advice import summarise
from tellwhy_services.alerts.activity import Activity
from tellwhy_services.alerts.dark import connection_spell
from tellwhy_services.alerts.incident import Incident
from tellwhy_services.queries import advice
from tellwhy_services.queries.incidents import summary_of
from tellwhy_services.queries.views import Connection, Moment, Trouble
from tellwhy_services.settings import Settings
from tellwhy_services.store import Store
from tellwhy_services.store.activity import read_connections
from tellwhy_services.store.health import Health, read_health, troubles_of
from tellwhy_services.store.incidents import read_incidents

# Received spans can name any number of hosts.
_MAX_NOT_CONFIGURED = 50


def list_connections(
    settings: Settings, store: Store, now: float | None = None
) -> list[Connection]:
    """Those in the config, and then those that received spans have named most lately."""
    now = time.time() if now is None else now
    rows, models = read_health(store), {one.name: one.models for one in settings.connections}
    with store.read() as db:
        activities, incidents = read_connections(db), read_incidents(db, only_open=True)
    with_incident = {one.connection for one in incidents}
    others = sorted(
        (one for one in activities.values() if one.subject[1] not in models),
        key=lambda one: (one.subject[1] in with_incident, one.last_success_at or 0),
        reverse=True,
    )
    listed = []
    for name in [*models, *sorted(one.subject[1] for one in others[:_MAX_NOT_CONFIGURED])]:
        was_called, activity = ("connection", name) in activities, activities["connection", name]
        activity.clamp_future_times(now)
        served_at = activity.last_success_at
        shown = Connection(
            name=name,
            models=list(models.get(name, ())),
            state="ok" if served_at else "no_success" if was_called else "never_called",
            last_success_at=Moment.of(served_at),
            configured=name in models,
            troubles=[_trouble(settings, health) for health in troubles_of(name, rows)],
        )
        own = [one for one in incidents if one.connection == name]
        incident = min(own, key=lambda one: one.kind == "model_gone", default=None)
        _add_failures(settings, shown, activity, incident)
        listed.append(shown)
    return listed


def _add_failures(
    settings: Settings, shown: Connection, activity: Activity, incident: Incident | None
) -> None:
    spell = connection_spell(activity, incident)
    streak, worst = spell.streak, spell.streak.worst
    if streak:
        shown.state = "untried"
        shown.since, shown.failures = Moment(streak.since), streak.failures
        shown.last_failure_at, shown.request_id = Moment(streak.until), worst.request_id
        shown.reason = worst.reason
        shown.summary = summarise(worst.reason, worst.cause, worst.transport_code)
        shown.what_to_check = advice.for_connection(
            settings, shown.name, worst.reason, worst.transport_code
        )
    if incident:
        summary = summary_of(settings, incident)
        hangs = summary.reason == GatewayReason.NOT_ANSWERING
        shown.state, shown.incident_id = "not_answering" if hangs else "failing", incident.id
        shown.since, shown.failures = summary.started_at, max(incident.harm.hit, streak.failures)
        shown.last_failure_at = shown.last_failure_at or summary.last_harm_at
        shown.reason, shown.summary = summary.reason, summary.summary
        shown.what_to_check = summary.what_to_check
    if streak and activity.alert and streak.since <= activity.alert.since:
        shown.state = "dark"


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
