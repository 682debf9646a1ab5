from pathlib import Path

import click
from rich.progress import Progress

from tellwhy_services.cli import output
from tellwhy_services.cli.options import config_option, config_path, json_option
from tellwhy_services.errors import SetupError
from tellwhy_services.keys import value_from_env
from tellwhy_services.settings import Settings, load_settings
from tellwhy_services.store import encryption, open_store
from tellwhy_services.store.accounts import Accounts
from tellwhy_services.store.copying import back_up, copy_store
from tellwhy_services.store.opening import SQLITE_FILE, open_postgres, open_sqlite


@click.group()
@config_option
def command() -> None:
    """Back up the store, move it to PostgreSQL, or renew the secret that encrypts upstream keys."""


@command.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@json_option
@config_option
def backup(file: Path, as_json: bool) -> None:
    """Write a consistent copy of the SQLite store to FILE, even while it is served.

    To restore it, stop the server and make it the only file in data_dir, as tellwhy.db. The secret
    that encrypts upstream keys is not in it.
    """
    settings = load_settings(config_path())
    if settings.database_url or settings.database_url_env:
        raise SetupError("The store is in PostgreSQL. Back it up with pg_dump.")
    back_up(_sqlite_file(settings), file)
    _report({"file": str(file), "bytes": file.stat().st_size}, f"Wrote {file}.", as_json)


@command.command()
@click.option(
    "--to-env", metavar="VAR", help="Holds the URL.  [default: the config's database_url]"
)
@json_option
@config_option
def copy(to_env: str | None, as_json: bool) -> None:
    """Copy the SQLite store in data_dir into an empty PostgreSQL database.

    Stop the server first: what it writes later is not copied. The SQLite store stays as it is.
    """
    settings = load_settings(config_path())
    if not (to_env or settings.database_url or settings.database_url_env):
        raise SetupError("There is nowhere to copy to. Set database_url, or give --to-env.")
    errors = output.console(stderr=True)
    with (
        open_sqlite(_sqlite_file(settings)) as source,
        open_postgres(value_from_env(to_env)) if to_env else open_store(settings) as target,
        Progress(console=errors, transient=True, disable=not errors.is_terminal) as progress,
    ):
        task = progress.add_task("Copying", total=None)
        counts = copy_store(source, target, lambda rows: progress.advance(task, rows))
    _report(counts, f"Copied {sum(counts.values()):,} rows to {target.place}.", as_json)


@command.command("rotate-secret")
@json_option
@config_option
def rotate_secret(as_json: bool) -> None:
    """Encrypt every account's upstream key again, with a new secret.

    With a key file, it makes the new secret itself. With the environment, first give every server
    and this command the new TELLWHY_SECRET_KEY, and the old one as TELLWHY_OLD_SECRET_KEY.
    """
    settings = load_settings(config_path())
    with open_store(settings) as store:
        count = Accounts(store, settings).rotate_secret()
    words = (
        f"Upstream keys encrypted again: {count}. The new secret is in "
        f"{encryption.secret_source()}. Only backups still need older secrets."
    )
    _report({"resealed": count}, words, as_json)


def _sqlite_file(settings: Settings) -> Path:
    if not (path := settings.resolve(settings.data_dir) / SQLITE_FILE).exists():
        raise SetupError(f"There is no store at {path}. Check data_dir.")
    return path


def _report(result: object, words: str, as_json: bool) -> None:
    if as_json:
        output.print_json(result)
    else:
        output.console().print(output.text(words))
