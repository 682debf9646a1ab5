from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import BinaryIO, cast

import click

from tellwhy_services.cli import output
from tellwhy_services.cli.options import config_option, config_path, json_option
from tellwhy_services.errors import InputError
from tellwhy_services.keys import key_from_env
from tellwhy_services.queries.formatting import dollars
from tellwhy_services.settings import load_settings
from tellwhy_services.store import open_store
from tellwhy_services.store.accounts import (
    SERVED,
    Account,
    Accounts,
    Changes,
    Outcome,
    RowErrors,
    Status,
    read_rate_limit,
)
from tellwhy_services.store.accounts.files import read_accounts

_MAX_LISTED = 20
# Laying a table out takes about a millisecond a row, so longer lists are tab-separated.
_MAX_TABLE_ROWS = 1000
_LABELS = ("Id", "Name", "Status", "Rate limit", "Keys", "Own key for", "Limit")


def _plan_options(function: Callable[..., None]) -> Callable[..., None]:
    options = (
        click.option(
            "--status",
            type=click.Choice([status.value for status in Status], case_sensitive=False),
            help="Only active and trialing accounts are served. A new one is active.",
        ),
        click.option(
            "--rate-limit",
            metavar="RATE",
            help="Its own limit, like 60/minute, in place of gateway.rate_limit.",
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
        click.option(
            "--allow-shared-keys/--no-allow-shared-keys",
            default=None,
            help="Serve the models that its own key's connection lacks on your keys, with no cap.",
        ),
    )
    for option in reversed(options):
        function = option(function)
    return function


@click.group()
@config_option
def command() -> None:
    """Add, import, change and list customers' accounts.

    ACCOUNT is an id or a name. A running gateway sees a change within two seconds.
    """


@command.command()
@click.argument("name")
@click.option("--id", metavar="ID", help="Your own id for this customer, which events then carry.")
@click.option("--key-name", metavar="NAME", help="A name for its first key.")
@_plan_options
@json_option
@config_option
def add(name: str, as_json: bool, **plan: object) -> None:
    """Add an account, and show its key once."""
    with _accounts() as accounts:
        _show(*accounts.add(**_changes(name=name, **plan)), as_json=as_json)


@command.command("import")
@click.argument("file", type=click.File("rb"))
@click.option("--dry-run", is_flag=True, help="Show what would change, and change nothing.")
@json_option
@config_option
def import_(file: BinaryIO, dry_run: bool, as_json: bool) -> None:
    """Add or update accounts with the keys that they already have.

    FILE is CSV with a header, or JSON lines; - is standard input. Each row has a name, and may
    have id, key or key_sha256, key_name, status, rate_limit, limit_usd, connection, upstream_key
    and allow_shared_keys. A customer with several keys has a row for each, with the same id. An
    empty cell changes nothing. If any row is bad, none is imported.

    \b
    Example:
      id,name,key,rate_limit
      cus_1042,Ann Ltd,sk-her-present-key-0123456789,60/minute
    """
    source = getattr(file, "name", "The input")
    try:
        found = read_accounts(file)
    except InputError as error:
        raise InputError(f"{source}: {error} Nothing was imported.") from None
    with _accounts() as accounts:
        try:
            # Unreadable rows stop the import, but the rest are still checked, to list every fault.
            outcomes = accounts.import_rows(found.rows, dry_run=dry_run or bool(found.problems))
        except RowErrors as error:
            found.problems |= error.problems
    if found.problems:
        raise InputError(_bad_rows(source, found.problems))
    if found.ignored:
        _note(f"These columns were not imported: {', '.join(found.ignored[:_MAX_LISTED])}.")
    if keyless := [line for line, one in outcomes.items() if not (one.before or one.after.keys)]:
        _note(
            f"New accounts with no key: {len(keyless):,}, the first on line {keyless[0]}. "
            "`tellwhy accounts rotate` gives such an account a key."
        )
    _show_import(outcomes, dry_run, as_json)


@command.command("set")
@click.argument("account")
@click.option("--name", help="A new name.")
@_plan_options
@click.option("--no-rate-limit", is_flag=True, help="Go back to gateway.rate_limit.")
@click.option("--no-limit", is_flag=True, help="Leave the amount out of the message.")
@click.option("--no-upstream-key", is_flag=True, help="Go back to the connection's shared key.")
@json_option
@config_option
def set_(account: str, as_json: bool, **plan: object) -> None:
    """Change an account. What is not given stays as it is."""
    cleared = {
        "rate_limit": plan.pop("no_rate_limit"),
        "limit_usd": plan.pop("no_limit"),
        "upstream_key": plan.pop("no_upstream_key"),
    }
    changes = _changes(**plan)
    for name in filter(cleared.get, cleared):
        if name in changes:
            raise InputError("A value and its --no- flag were both given. Keep one.")
        changes |= cast(Changes, {name: None})
    if not changes:
        raise InputError("Nothing to change. Give a flag such as --status; --help lists them.")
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
    elif len(found) > _MAX_TABLE_ROWS:
        rows = ([output.text(cell).plain for cell in _row(account)] for account in found)
        click.echo("\n".join(map("\t".join, (_LABELS, *rows))))
    elif found:
        output.print_table(_LABELS, map(_row, found))
    else:
        click.echo("There are no accounts yet. Add one with: tellwhy accounts add NAME")


@command.command()
@click.argument("account")
@click.argument("key", required=False)
@json_option
@config_option
def rotate(account: str, key: str | None, as_json: bool) -> None:
    """Give an account a new key. The old one stops working.

    If the account has several keys, KEY is the id or name of the one to replace.
    """
    with _accounts() as accounts:
        _show(*accounts.rotate(account, key), as_json=as_json)


@command.group()
@config_option
def keys() -> None:
    """Add, list and revoke an account's keys."""


@keys.command("add")
@click.argument("account")
@click.option("--name", help="What the key is for, such as the customer's app.")
@click.option(
    "--key-env", metavar="VAR", help="The variable that holds a key which already exists."
)
@json_option
@config_option
def add_key(account: str, name: str | None, key_env: str | None, as_json: bool) -> None:
    """Give an account one more key, and show it once. Its other keys go on working."""
    given = key_from_env(key_env) if key_env else None
    with _accounts() as accounts:
        changed, key, secret = accounts.add_key(account, name, given)
    if as_json:
        output.print_json(changed.as_json() | {"key_id": key.id, "key": secret})
    else:
        _show_keys(changed, as_json=False)
        _show_secret(secret)


@keys.command("list")
@click.argument("account")
@json_option
@config_option
def list_keys(account: str, as_json: bool) -> None:
    """List an account's keys by their ids and names."""
    with _accounts() as accounts:
        _show_keys(accounts.find(account), as_json=as_json)


@keys.command()
@click.argument("account")
@click.argument("key")
@json_option
@config_option
def revoke(account: str, key: str, as_json: bool) -> None:
    """End one key for good. KEY is its id or its name."""
    with _accounts() as accounts:
        _show_keys(accounts.revoke_key(account, key), as_json=as_json)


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
    if "rate_limit" in values:
        values["rate_limit"] = read_rate_limit(str(values["rate_limit"]))
    if "upstream_key_env" in values:
        values["upstream_key"] = key_from_env(str(values.pop("upstream_key_env")))
    return cast(Changes, values)


def _row(account: Account) -> tuple[object, ...]:
    status = output.text(account.status, output.GOOD if account.status in SERVED else output.WARN)
    own = account.connection
    if own and account.allow_shared_keys:
        own += ", and shared keys"
    count, limit = str(len(account.active_keys)), dollars(account.limit_usd)
    return account.id, account.name, status, account.rate_limit, count, own, limit


def _show(account: Account, key: str | None = None, *, as_json: bool) -> None:
    if as_json:
        output.print_json(account.as_json() | ({"key": key} if key else {}))
        return
    output.print_fields(zip(_LABELS, _row(account), strict=True))
    _show_secret(key)


def _show_keys(account: Account, *, as_json: bool) -> None:
    if as_json:
        output.print_json([key.as_json() for key in account.keys])
    elif account.keys:
        rows = ((key.id, key.name, key.state) for key in account.keys)
        output.print_table(("Id", "Name", "State"), rows)
    else:
        click.echo("The account has no key. Add one with: tellwhy accounts keys add ACCOUNT")


def _show_secret(key: str | None) -> None:
    if key:
        click.echo(f"\nIts key, which is not stored and cannot be shown again:\n\n  {key}\n")


def _show_import(outcomes: Mapping[int, Outcome], dry_run: bool, as_json: bool) -> None:
    counts = Counter(outcome.result for outcome in outcomes.values())
    totals = {result: counts[result] for result in ("added", "updated", "unchanged")}
    changes = [
        {"line": line, "name": one.after.name, "result": one.result, "fields": one.changed_fields()}
        for line, one in (outcomes.items() if dry_run else ())
        if one.result != "unchanged"
    ]
    if as_json:
        output.print_json(totals | ({"dry_run": True, "changes": changes} if dry_run else {}))
        return
    summary = ", ".join(f"{count:,} {result}" for result, count in totals.items())
    if changes:
        # An update can lock a customer out, so those come first.
        changes.sort(key=lambda change: change["result"] == "added")
        rows = [
            (one["line"], one["name"], one["result"], ", ".join(cast(list[str], one["fields"])))
            for one in changes[:_MAX_LISTED]
        ]
        output.print_table(("Line", "Name", "Would be", "Changes"), rows)
        if len(changes) > _MAX_LISTED:
            click.echo(f"And {len(changes) - _MAX_LISTED:,} more, which --json lists.")
    click.echo(
        f"A real run would give: {summary}. Nothing was changed." if dry_run else f"{summary}."
    )


def _bad_rows(source: str, problems: Mapping[int, str]) -> str:
    for line in sorted(problems)[:_MAX_LISTED]:
        _note(f"{source}, line {line}: {problems[line]}")
    count = "1 row is bad" if len(problems) == 1 else f"{len(problems):,} rows are bad"
    shown = f"; the first {_MAX_LISTED} are listed" if len(problems) > _MAX_LISTED else ""
    return f"{count}{shown}. Nothing was imported."


def _note(words: str) -> None:
    output.console(stderr=True).print(output.text(words))
