import textwrap
import time

import click

from tellwhy import Reason
from tellwhy_services.cli import output
from tellwhy_services.cli.options import config_option, config_path, json_option
from tellwhy_services.queries import formatting, views
from tellwhy_services.queries.unrecognised import ErrorGroup, list_unrecognised
from tellwhy_services.settings import load_settings
from tellwhy_services.store import open_store
from tellwhy_services.times import parse_range

_MAX_NAMES = 5


@click.command()
@click.option("--since", metavar="WHEN", help="Such as 15m, 7d, 10:00 or 2026-03-01T09:30.")
@click.option(
    "--limit", type=click.IntRange(1, 10_000), default=20, show_default=True, help="How many kinds."
)
@json_option
@config_option
def command(since: str | None, limit: int, as_json: bool) -> None:
    """List upstream errors whose cause is a guess, each with a rule to paste.

    An error leaves the list once a rule in the config covers it.
    """
    settings = load_settings(config_path())
    with open_store(settings) as store:
        rules = settings.diagnosis.as_rules()
        errors = list_unrecognised(store, rules, since=start_of(since), limit=limit + 1)
    if as_json:
        output.print_json(views.as_json(errors[:limit]))
    elif errors:
        for error in errors[:limit]:
            print_group(error, ("Guess", error.reason))
            # Not wrapped to the terminal, so that it can be pasted.
            click.echo(f"\n{error.rule}\n")
        click.echo("Paste a rule into the config, and set its reason to one of these:")
        click.echo(textwrap.fill(", ".join(Reason), initial_indent="  ", subsequent_indent="  "))
        click.echo("Check it with `tellwhy diagnose --replay`, then reload the config.")
    else:
        click.echo("No stored error's cause is a guess.")
    if len(errors) > limit:
        click.echo(f"These are the {limit:,} commonest. Raise --limit for more.", err=True)


def start_of(since: str | None) -> float | None:
    try:
        return parse_range(since, None, time.time())[0]
    except ValueError as error:
        raise click.UsageError(str(error)) from None


def print_group(group: ErrorGroup, *more: tuple[str, object]) -> None:
    times = "once" if group.count == 1 else f"{group.count:,} times"
    output.print_fields(
        [
            ("Error", output.text(group.detail, "bold")),
            *more,
            ("Seen", f"{times}, last at {formatting.date_and_time(group.last)}"),
            ("Accounts", _some(group.accounts)),
            ("Connections", _some(group.connections)),
            ("Request", group.request_id),
        ]
    )


def _some(names: list[str]) -> str:
    rest = len(names) - _MAX_NAMES
    return ", ".join(names[:_MAX_NAMES]) + (f" and {rest:,} more" if rest > 0 else "")
