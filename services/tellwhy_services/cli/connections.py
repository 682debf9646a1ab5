import time
from typing import Any

import click

from tellwhy_services.alerts.watch import reset_connection
from tellwhy_services.cli import output
from tellwhy_services.cli.options import config_option, config_path, json_option
from tellwhy_services.queries import formatting, views
from tellwhy_services.queries.connections import list_connections
from tellwhy_services.settings import load_settings
from tellwhy_services.store import open_store
from tellwhy_services.store.health import Health, read_health, reset_health, troubles_of
from tellwhy_services.times import in_words


@click.group(invoke_without_command=True)
@json_option
@config_option
@click.pass_context
def command(context: click.Context, as_json: bool) -> None:
    """Show each upstream's health, its last error and what to check."""
    if context.invoked_subcommand:
        return
    settings = load_settings(config_path())
    now = time.time()
    with open_store(settings) as store:
        connections = list_connections(settings, store, now)
        rows = read_health(store)
    if as_json:
        output.print_json([_as_json(one, troubles_of(one.name, rows)) for one in connections])
    elif not connections:
        click.echo("The config has no connections. Add a [[connections]] table.")
    else:
        for connection in connections:
            _print_connection(connection, rows, now)


@command.command()
@click.argument("name")
@json_option
@config_option
def reset(name: str, as_json: bool) -> None:
    """End a connection's cooldown and resolve its incidents, so that it is called again."""
    settings = load_settings(config_path())
    with open_store(settings) as store:
        if all(one.name != name for one in list_connections(settings, store)):
            settings.connection(name)
        reset_health(store, name)
        reset_connection(settings, store, name, time.time())
        connection = next(one for one in list_connections(settings, store) if one.name == name)
    if as_json:
        output.print_json(_as_json(connection, []))
    else:
        output.console().print(output.text(f"{name} is reset. Gateways see it within two seconds."))


def _as_json(connection: views.Connection, troubles: list[Health]) -> dict[str, Any]:
    """Its state and its latest trouble. `troubles` has all, as each model can have its own."""

    def one(health: Health) -> dict[str, Any]:
        return health.as_json() | {"what_to_check": _advice(connection, health)}

    shown = views.as_json(connection)
    latest = one(troubles[0] if troubles else Health(connection.name))
    unknown = {name: shown[name] for name in latest if latest[name] is None and name in shown}
    return {**shown, **latest, **unknown, "troubles": list(map(one, troubles))}


def _advice(connection: views.Connection, health: Health) -> str | None:
    same = (one for one in connection.troubles if one.model == (health.model or None))
    return next((one.what_to_check for one in same), None)


def _print_connection(connection: views.Connection, rows: list[Health], now: float) -> None:
    troubles = troubles_of(connection.name, rows)
    whole = next((health for health in troubles if not health.model), Health(connection.name))
    served_at = connection.last_success_at
    failed_at = connection.last_failure_at or whole.last_error_at
    title = output.text(connection.name, "bold")
    output.console().print(title, output.text(*_state_in_words(connection, now)))
    if connection.since or whole.last_error:
        output.print_fields(
            [
                ("  Cause", _cause(connection)),
                ("  Incident", connection.incident_id),
                ("  Last error", whole.last_error),
                ("  Last failure", formatting.ago(failed_at or now, now)),
                ("  Last success", formatting.ago(served_at, now) if served_at else "never"),
                ("  Cooldown", _cooldown(whole, now)),
                ("  Request", connection.request_id or whole.last_request_id),
                ("  What to check", connection.what_to_check or _advice(connection, whole)),
            ]
        )
    for health in troubles:
        if health.model:
            _print_model(health, _advice(connection, health), now)


def _cause(connection: views.Connection) -> str | None:
    return (
        f"{connection.summary} ({connection.reason})" if connection.reason else connection.summary
    )


def _state_in_words(connection: views.Connection, now: float) -> tuple[str, str]:
    match connection.state:
        case "never_called":
            return "never called", output.QUIET
        case "no_success":
            return "called, with no success yet", output.QUIET
        case "ok":
            served = formatting.ago(connection.last_success_at or now, now)
            return f"ok, last success {served}", output.GOOD
        case "untried":
            failed = formatting.ago(connection.last_failure_at or now, now)
            failures = formatting.counted(connection.failures, "failure")
            return f"untried since it failed {failed}: {failures}, and no incident", output.WARN
    lasted = in_words(now - (connection.since or now))
    failures = formatting.counted(connection.failures, "failure")
    return f"{connection.state.replace('_', ' ')} for {lasted}, {failures}", output.BAD


def _print_model(health: Health, advice: str | None, now: float) -> None:
    lasted = in_words(now - (health.failing_since or now))
    title = output.text(health.connection, "bold")
    output.console().print(
        title, output.text(f"failing on {health.model} for {lasted}", output.BAD)
    )
    failed = formatting.ago(health.last_error_at or now, now)
    output.print_fields(
        [
            ("  Last error", health.last_error),
            ("  Cause", f"{health.last_error_type} ({health.reason}), {failed}"),
            ("  Cooldown", _cooldown(health, now)),
            ("  Request", health.last_request_id),
            ("  What to check", advice),
        ]
    )


def _cooldown(health: Health, now: float) -> str | None:
    if not health.cooldown_until:
        return None
    if health.cooldown_until <= now:
        return f"level {health.backoff_level}, over: the next request tries it"
    effect = "it is not called" if health.blocking else "others are preferred"
    return f"level {health.backoff_level}: {effect} for {in_words(health.cooldown_until - now)}"
