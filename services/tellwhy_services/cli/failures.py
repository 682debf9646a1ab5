import time
from dataclasses import replace

import click

from tellwhy import Code
from tellwhy_services.cli import output
from tellwhy_services.cli.explain import print_requests
from tellwhy_services.cli.options import config_option, config_path, json_option
from tellwhy_services.queries import views
from tellwhy_services.queries.formatting import counted
from tellwhy_services.queries.requests import Filter, list_failures
from tellwhy_services.settings import load_settings
from tellwhy_services.store import open_store
from tellwhy_services.times import parse_range


@click.command()
@click.option(
    "--code",
    type=click.Choice([*(code.value for code in Code), "cancelled"], case_sensitive=False),
    metavar="CODE",
    help=f"One of: {', '.join(Code)}. Or cancelled, for requests whose callers hung up.",
)
@click.option("--account", help="An account's id or name, or a part of one.")
@click.option("--connection", metavar="NAME", help="Only calls to this connection.")
@click.option("--model", help="Only calls to this model.")
@click.option("--service", metavar="NAME", help="Only requests from this service's spans.")
@click.option("--since", metavar="WHEN", help="Such as 15m, 7d, 10:00 or 2026-03-01T09:30.")
@click.option("--until", metavar="WHEN", help="Only what began before this.")
@click.option(
    "--limit", type=click.IntRange(1, 100_000), default=50, show_default=True, help="How many."
)
@json_option
@config_option
def command(
    since: str | None, until: str | None, limit: int, as_json: bool, **wanted: str | None
) -> None:
    """List recent failures, the latest first. Times are UTC."""
    try:
        start, end = parse_range(since, until, time.time())
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    with open_store(load_settings(config_path())) as store:
        asked = Filter(since=start, until=end, **wanted)
        page = list_failures(store, asked, limit)
        # With an upstream that hangs, requests are cancelled, so an empty list would mislead.
        is_silent = not (page.total or asked.code)
        cancelled = is_silent and list_failures(store, replace(asked, code="cancelled"), 1).total
    if as_json:
        output.print_json(views.as_json(page.failures))
    elif page.failures:
        print_requests(page.failures)
    else:
        filtered = since or until or any(wanted.values())
        click.echo("No failure matches." if filtered else "No request has failed.")
    if cancelled:
        hint = f"Callers hung up on {counted(cancelled, 'request')}. Add --code cancelled to see."
        click.echo(hint, err=True)
    if page.next:
        click.echo(f"These are {limit:,} of {page.total:,}. Raise --limit for more.", err=True)
