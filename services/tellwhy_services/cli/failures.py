import time
from datetime import timedelta

import click

from tellwhy import Code
from tellwhy_services.cli import output
from tellwhy_services.cli.explain import print_requests
from tellwhy_services.cli.options import Duration, config_option, config_path, json_option
from tellwhy_services.queries import views
from tellwhy_services.queries.requests import Filter, list_failures
from tellwhy_services.settings import load_settings
from tellwhy_services.store import open_store


@click.command()
@click.option(
    "--code",
    type=click.Choice([code.value for code in Code], case_sensitive=False),
    metavar="CODE",
    help=f"One of: {', '.join(Code)}.",
)
@click.option("--account", help="An account's id or name.")
@click.option("--connection", metavar="NAME", help="Only calls to this connection.")
@click.option("--model", help="Only calls to this model.")
@click.option("--since", type=Duration(), help="How far back to look, such as 15m or 7d.")
@click.option(
    "--limit", type=click.IntRange(1, 100_000), default=50, show_default=True, help="How many."
)
@json_option
@config_option
def command(since: timedelta | None, limit: int, as_json: bool, **wanted: str | None) -> None:
    """List recent failures, the latest first. Times are UTC."""
    start = None if since is None else time.time() - since.total_seconds()
    with open_store(load_settings(config_path())) as store:
        page = list_failures(store, Filter(since=start, until=None, **wanted), limit)
    if as_json:
        output.print_json(views.as_json(page.failures))
    elif page.failures:
        print_requests(page.failures)
    else:
        filtered = start is not None or any(wanted.values())
        click.echo("No failure matches." if filtered else "No request has failed.")
    if page.next:
        click.echo("There are older ones. Raise --limit to see them.", err=True)
