import time
from datetime import timedelta

import click

from tellwhy_services.cli import output
from tellwhy_services.cli.options import Duration, config_option, config_path, json_option
from tellwhy_services.queries import formatting, views
from tellwhy_services.queries.dark import dark_accounts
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
    """List the accounts that keep failing with no success since, the worst first.

    One failure that cannot pass by itself is enough, such as a spent allowance. Of any other
    kind it takes three.
    """
    settings = load_settings(config_path())
    seconds = (settings.alerts.dark_after if at_least is None else at_least).total_seconds()
    now = time.time()
    with open_store(settings) as store:
        dark = dark_accounts(settings, store, now, for_s=seconds)
    if as_json:
        output.print_json(views.as_json(dark.accounts))
        return
    for account in dark.accounts:
        _print_account(account, now)
    if not dark.total:
        click.echo("No account is dark.")
    if dark.total_not_yet:
        recent = formatting.counted(dark.total_not_yet, "account")
        click.echo(
            f"{recent} began to fail in the last {in_words(seconds)}. "
            "`tellwhy dark --for 0` lists all."
        )


def _print_account(account: views.DarkAccount, now: float) -> None:
    served_at = account.last_success_at
    failures = formatting.counted(account.failures, "failure")
    known_as = account.account_id if account.registered else "known from received spans"
    aside = [] if known_as == account.account_name else [output.text(f"({known_as})", output.QUIET)]
    output.console().print(
        output.text(account.account_name, "bold"),
        *aside,
        output.text(f"dark for {in_words(now - account.since)}, {failures}", output.BAD),
    )
    output.print_fields(
        [
            ("  Code", account.code),
            ("  Cause", account.summary),
            ("  Request", account.request_id),
            ("  Last failure", formatting.ago(account.last_failure_at, now)),
            ("  Last success", formatting.ago(served_at, now) if served_at else "never"),
        ]
    )
    click.echo()
