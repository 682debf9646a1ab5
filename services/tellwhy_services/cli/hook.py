"""`tellwhy hook`."""

import json
import time
from pathlib import Path

import click

from tellwhy._internal import one_line
from tellwhy_services.cli.health import report_problem
from tellwhy_services.cli.options import json_option
from tellwhy_services.worker import hook
from tellwhy_services.worker.warning import current_warnings, open_ledger

_OUTCOMES = {
    "added": "Added the hook to",
    "updated": "Updated the hook in",
    "unchanged": "The hook is already in",
}


@click.group("hook")
def command() -> None:
    """Show the warning about recent failures when Claude Code starts.

    \b
    Example:
      tellwhy hook install
    """


@command.command("session-start")
@click.option("--home", metavar="FOLDER", help="The ledger's folder.  [default: TELLWHY_HOME]")
def session_start(home: str | None) -> None:
    """Print the warning as a SessionStart hook's JSON. It always exits 0."""
    now = time.time()
    warnings = current_warnings(open_ledger(home, report_problem).read()["keys"], now)
    click.echo(json.dumps(hook.session_start_output(warnings, now)))


@command.command()
@click.option(
    "--settings",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Claude Code's settings file.  [default: ~/.claude/settings.json]",
)
@json_option
def install(settings: Path | None, as_json: bool) -> None:
    """Add the hook to Claude Code's settings, and keep all else there.

    Run it again after you move tellwhy or change TELLWHY_HOME.

    \b
    Example, for one project only:
      tellwhy hook install --settings .claude/settings.local.json
    """
    path = settings or hook.user_settings_path()
    outcome = hook.install(path, hook.hook_command())
    if as_json:
        click.echo(json.dumps({"settings": str(path), "outcome": outcome}, indent=2))
    else:
        click.echo(one_line(f"{_OUTCOMES[outcome]} {path}."))
