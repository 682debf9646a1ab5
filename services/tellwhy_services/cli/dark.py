import time
from datetime import timedelta

import click

from tellwhy_services.cli import output
from tellwhy_services.cli.options import Duration, config_option, config_path, json_option
from tellwhy_services.queries import formatting, views
from tellwhy_services.queries.dark import acknowledge_account, dark_accounts
from tellwhy_services.settings import load_settings
from tellwhy_services.store import open_store
from tellwhy_services.times import in_words


@click.group(invoke_without_command=True)
@click.option(
    "--for",
    "at_least",
    type=Duration(),
    help="How long the failures must have lasted. 0 lists all.  [default: alerts.dark_after, 15m]",
)
@json_option
@config_option
@click.pass_context
def command(context: click.Context, at_least: timedelta | None, as_json: bool) -> None:
    """List the accounts that cannot get what they keep asking for, the worst first.

    One failure that cannot pass by itself is enough, such as a spent allowance. Of any other
    kind it takes three that go on for that long.
    """
    if context.invoked_subcommand:
        return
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
    if dark.total_ended:
        ended = formatting.counted(dark.total_ended, "account")
        click.echo(f"The cause is over for {ended} with no call since.")


@command.command()
@click.argument("account")
@click.option("--note", default="", help="What others should know, such as who is on it.")
@json_option
@config_option
def ack(account: str, note: str, as_json: bool) -> None:
    """Acknowledge a dark account, by its id or name. It stays listed, with the note."""
    settings, now = load_settings(config_path()), time.time()
    with open_store(settings) as store:
        acknowledged = acknowledge_account(settings, store, account, note, now)
    if as_json:
        output.print_json(views.as_json(acknowledged))
    else:
        _print_account(acknowledged, now)


def _print_account(account: views.DarkAccount, now: float) -> None:
    served_at, note = account.last_success_at, account.acknowledged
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
            ("  Incident", account.incident_id),
            ("  Request", account.request_id),
            ("  Last failure", formatting.ago(account.last_failure_at, now)),
            ("  Last success", formatting.ago(served_at, now) if served_at else "never"),
            ("  Acknowledged", note and f"{formatting.ago(note.time, now)}. {note.note}".strip()),
        ]
    )
    click.echo()
