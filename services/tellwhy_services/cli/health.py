"""`tellwhy health`."""

import json
import time

import click

from tellwhy._internal import one_line
from tellwhy_services.cli.options import json_option
from tellwhy_services.worker.warning import current_warnings, open_ledger, render


def report_problem(text: str) -> None:
    click.echo(one_line(text), err=True)


@click.command("health")
@click.option("--clear", is_flag=True, help="Dismiss the warning until calls fail again.")
@json_option
def command(clear: bool, as_json: bool) -> None:
    """Show the warning about recent failures, if there is one.

    It exits 1 if there is. --json prints the whole health ledger, which is kept in TELLWHY_HOME.

    \b
    Example:
      tellwhy health --json
    """
    ledger = open_ledger(None, report_problem)
    if clear:
        ledger.end_streaks()
    document, now = ledger.read(), time.time()
    warnings = current_warnings(document["keys"], now)
    if as_json:
        click.echo(json.dumps(document, indent=2))
    elif warnings:
        click.secho(render(warnings, now), fg="yellow")
    else:
        click.echo("No warning.")
    raise SystemExit(1 if warnings else 0)
