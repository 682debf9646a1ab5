import time
from datetime import timedelta

import click

from tellwhy_services.cli import output
from tellwhy_services.cli.options import Duration, config_option, config_path, json_option
from tellwhy_services.queries import formatting, views
from tellwhy_services.queries.dark import failing_accounts
from tellwhy_services.settings import load_settings
from tellwhy_services.store import open_store
from tellwhy_services.times import in_words


@click.command()
@click.option(
    "--for",
    "at_least",
    type=Duration(),
    help="How long ago the first failure must be. 0 lists all.  [default: alerts.dark_after, 15m]",
)
@json_option
@config_option
def command(at_least: timedelta | None, as_json: bool) -> None:
    """List accounts that fail with no success since, the longest dark first."""
    settings = load_settings(config_path())
    seconds = (settings.alerts.dark_after if at_least is None else at_least).total_seconds()
    now = time.time()
    with open_store(settings) as store:
        failing = failing_accounts(store, now)
    dark = [account for account in failing if account.since <= now - seconds]
    if as_json:
        output.print_json(views.as_json(dark))
        return
    for account in dark:
        _print_account(account, now)
    if not dark:
        click.echo("No account is dark.")
    if recent := len(failing) - len(dark):
        click.echo(
            f"{formatting.counted(recent, 'account')} began to fail in the last {in_words(seconds)}. "
            "`tellwhy dark --for 0` lists all."
        )


def _print_account(account: views.DarkAccount, now: float) -> None:
    failures = formatting.counted(account.failures, "failure")
    output.console().print(
        output.text(account.account_name, "bold"),
        output.text(f"({account.account_id})", output.QUIET),
        output.text(f"dark for {in_words(now - account.since)}, {failures}", output.BAD),
    )
    output.print_fields(
        [
            ("  Code", account.code),
            ("  Cause", account.summary),
            ("  Latest", f"{account.request_id}, {formatting.ago(account.last_failure_at, now)}"),
        ]
    )
    click.echo()
