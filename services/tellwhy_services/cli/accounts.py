from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import cast

import click

from tellwhy._internal import dollars
from tellwhy_services.cli import output
from tellwhy_services.cli.options import config_option, config_path, json_option
from tellwhy_services.errors import SetupError
from tellwhy_services.keys import key_from_env
from tellwhy_services.settings import load_settings
from tellwhy_services.store import open_store
from tellwhy_services.store.accounts import SERVED, Account, Accounts, Changes, Status


def _plan_options(function: Callable[..., None]) -> Callable[..., None]:
    options = (
        click.option(
            "--status",
            type=click.Choice([status.value for status in Status], case_sensitive=False),
            help="Only active and trialing accounts are served. A new one is active.",
        ),
        click.option(
            "--limit-usd",
            type=float,
            metavar="N",
            help="The cap of its upstream key, to word the message. The upstream enforces it.",
        ),
        click.option("--connection", metavar="NAME", help="The one connection that gets its key."),
        click.option(
            "--upstream-key-env",
            metavar="VAR",
            help="The variable that holds its own upstream key, which is stored encrypted.",
        ),
    )
    for option in reversed(options):
        function = option(function)
    return function


@click.group()
@config_option
def command() -> None:
    """Add, change and list customers' accounts.

    ACCOUNT is an id or a name. A running gateway sees a change within two seconds.
    """


@command.command()
@click.argument("name")
@_plan_options
@json_option
@config_option
def add(name: str, as_json: bool, **plan: object) -> None:
    """Add an account, and show its key once."""
    with _accounts() as accounts:
        _show(*accounts.add(**_changes(name=name, **plan)), as_json=as_json)


@command.command("set")
@click.argument("account")
@click.option("--name", help="A new name.")
@_plan_options
@click.option("--no-limit", is_flag=True, help="Leave the amount out of the message.")
@click.option("--no-upstream-key", is_flag=True, help="Go back to the connection's shared key.")
@json_option
@config_option
def set_(
    account: str, as_json: bool, no_limit: bool, no_upstream_key: bool, **plan: object
) -> None:
    """Change an account. What is not given stays as it is."""
    changes = _changes(**plan)
    if (no_limit and "limit_usd" in changes) or (no_upstream_key and "upstream_key" in changes):
        raise SetupError("A value and its --no- flag were both given. Keep one.")
    if no_limit:
        changes["limit_usd"] = None
    if no_upstream_key:
        changes["upstream_key"] = None
    if not changes:
        raise SetupError("Nothing to change. Give a flag such as --status; --help lists them.")
    with _accounts() as accounts:
        _show(accounts.change(account, **changes), as_json=as_json)


@command.command("list")
@json_option
@config_option
def list_(as_json: bool) -> None:
    """List the accounts. Keys cannot be shown again."""
    with _accounts() as accounts:
        found = accounts.all()
    if as_json:
        output.print_json([account.as_json() for account in found])
    elif found:
        output.print_table(("Id", "Name", "Status", "Own key for", "Limit"), map(_row, found))
    else:
        click.echo("There are no accounts yet. Add one with: tellwhy accounts add NAME")


@command.command()
@click.argument("account")
@json_option
@config_option
def rotate(account: str, as_json: bool) -> None:
    """Give an account a new key. The old one stops working."""
    with _accounts() as accounts:
        _show(*accounts.rotate(account), as_json=as_json)


@command.command()
@click.argument("account")
@json_option
@config_option
def remove(account: str, as_json: bool) -> None:
    """Erase an account's name and keys. Its past requests stay, under its id."""
    with _accounts() as accounts:
        removed = accounts.remove(account)
    if as_json:
        output.print_json({"id": removed.id, "removed": True})
    else:
        output.console().print(output.text(f"Removed {removed.name} ({removed.id})."))


@contextmanager
def _accounts() -> Iterator[Accounts]:
    settings = load_settings(config_path())
    with open_store(settings) as store:
        yield Accounts(store, settings)


def _changes(**given: object) -> Changes:
    values = {name: value for name, value in given.items() if value is not None}
    if "status" in values:
        values["status"] = Status(str(values["status"]))
    if "upstream_key_env" in values:
        values["upstream_key"] = key_from_env(str(values.pop("upstream_key_env")))
    return cast(Changes, values)


def _row(account: Account) -> tuple[object, ...]:
    status = output.text(account.status, output.GOOD if account.status in SERVED else output.WARN)
    return account.id, account.name, status, account.connection, dollars(account.limit_usd)


def _show(account: Account, key: str | None = None, *, as_json: bool) -> None:
    if as_json:
        output.print_json(account.as_json() | ({"key": key} if key else {}))
        return
    labels = ("Id", "Name", "Status", "Own key for", "Limit")
    output.print_fields(zip(labels, _row(account), strict=True))
    if key:
        click.echo(f"\nIts key, which is not stored and cannot be shown again:\n\n  {key}\n")
