import time
from typing import Any

import click

from tellwhy._internal import what_to_check
from tellwhy_services.cli import output
from tellwhy_services.cli.options import config_option, config_path, json_option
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
    with open_store(settings) as store:
        rows = read_health(store)
    troubles = {section.name: troubles_of(section.name, rows) for section in settings.connections}
    if as_json:
        output.print_json([_as_json(name, found) for name, found in troubles.items()])
    elif not troubles:
        click.echo("The config has no connections. Add a [[connections]] table.")
    else:
        for name, found in troubles.items():
            for health in found or [Health(name)]:
                print_health(health, time.time())


@command.command()
@click.argument("name")
@json_option
@config_option
def reset(name: str, as_json: bool) -> None:
    """End a connection's cooldown and forget its errors, so that it is called again."""
    settings = load_settings(config_path())
    settings.connection(name)
    with open_store(settings) as store:
        reset_health(store, name)
    if as_json:
        output.print_json(_as_json(name, []))
    else:
        output.console().print(output.text(f"{name} is reset. Gateways see it within two seconds."))


def _as_json(name: str, troubles: list[Health]) -> dict[str, Any]:
    """The latest trouble, and under `troubles` all of them: each model can have its own."""

    def one(health: Health) -> dict[str, Any]:
        advice = what_to_check(health.reason, health.transport_code)
        return health.as_json() | {"what_to_check": advice}

    return one(troubles[0] if troubles else Health(name)) | {"troubles": list(map(one, troubles))}


def print_health(health: Health, now: float) -> None:
    title = output.text(health.connection, "bold")
    if not health.last_error:
        output.console().print(title, output.text("no errors", output.GOOD))
        return
    which = f" on {health.model}" if health.model else ""
    state = f"failing{which} for {in_words(now - (health.failing_since or now))}"
    output.console().print(title, output.text(state, output.BAD))
    ago = in_words(now - (health.last_error_at or now))
    output.print_fields(
        [
            ("  Last error", health.last_error),
            ("  Cause", f"{health.last_error_type} ({health.reason}), {ago} ago"),
            ("  Cooldown", _cooldown(health, now)),
            ("  Request", health.last_request_id),
            ("  What to check", what_to_check(health.reason, health.transport_code)),
        ]
    )


def _cooldown(health: Health, now: float) -> str | None:
    if not health.cooldown_until:
        return None
    if health.cooldown_until <= now:
        return f"level {health.backoff_level}, over: the next request tries it"
    effect = "it is not called" if health.blocking else "others are preferred"
    return f"level {health.backoff_level}: {effect} for {in_words(health.cooldown_until - now)}"
