"""Each configured connection with its troubles."""

from tellwhy._internal import summarise, what_to_check
from tellwhy_services.queries.views import Connection, Moment, Trouble
from tellwhy_services.settings import Settings
from tellwhy_services.store import Store
from tellwhy_services.store.health import Health, read_health, troubles_of


def list_connections(settings: Settings, store: Store) -> list[Connection]:
    rows = read_health(store)
    return [
        Connection(one.name, list(one.models), list(map(_trouble, troubles_of(one.name, rows))))
        for one in settings.connections
    ]


def _trouble(health: Health) -> Trouble:
    return Trouble(
        model=health.model or None,
        summary=summarise(health.reason, health.last_error_type, health.transport_code),
        what_to_check=what_to_check(health.reason, health.transport_code),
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
