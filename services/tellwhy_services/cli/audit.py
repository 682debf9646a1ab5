import os
import time
from datetime import timedelta
from pathlib import Path

import click
from rich.progress import Progress

from tellwhy import register_secret, scrub
from tellwhy._internal import one_line
from tellwhy_lint.formats import FORMATS, render
from tellwhy_services.audit.checks import CHECKS, MAX_FINDINGS_A_CHECK, Auditor
from tellwhy_services.audit.reading import of_row, read_file
from tellwhy_services.cli import inputs
from tellwhy_services.cli.options import Duration, config_option, config_path, json_option
from tellwhy_services.errors import InputError, TellwhyError
from tellwhy_services.queries.formatting import counted
from tellwhy_services.settings import Settings, load_settings

_MAX_WARNINGS = 20


@click.command()
@click.argument("files", metavar="[FILE]...", nargs=-1, type=inputs.FILE)
@click.option("--output-format", type=click.Choice(FORMATS), default="text", show_default=True)
@click.option("--since", type=Duration(), help="Of the store, only the last 15m, 2h, 7d...")
@json_option
@config_option
def command(
    files: tuple[Path, ...], output_format: str, since: timedelta | None, as_json: bool
) -> None:
    """Check recorded logs, traces and events against the linter's promises.

    With no FILE it reads the store, and with - standard input. A file holds JSON, plain text
    or OTLP/JSON, gzipped or not. A secret is reported by its kind and place, and never shown.
    """
    if files and since:
        raise InputError("--since is for the store. Files are read whole.")
    settings, auditor = load_settings(config_path(), required=not files), Auditor()
    _register_configured_keys(settings)
    with inputs.progress_bars() as progress:
        unread = [problem for path in files if (problem := _audit_file(auditor, path, progress))]
        if not files:
            progress.add_task("The store", total=None)
            _audit_store(auditor, settings, time.time() - since.total_seconds() if since else 0)
    if auditor.entries:
        form = "json" if as_json else output_format
        if report := render(auditor.findings, form, rules=CHECKS, tool="tellwhy audit"):
            click.echo(report)
        _sum_up(auditor)
    if unread or not auditor.entries:
        raise InputError(" ".join(unread) or "There are no records, so nothing was checked.")
    raise SystemExit(1 if auditor.findings else 0)


def _register_configured_keys(settings: Settings) -> None:
    """So that a key with no known shape is found too."""
    variables = [one.api_key_env for one in settings.connections]
    variables += [one.secret_env for one in settings.analytics.sinks]
    for variable in filter(None, [*variables, "TELLWHY_API_KEY", "TELLWHY_SECRET_KEY"]):
        register_secret(os.environ.get(variable, "").strip())


def _audit_store(auditor: Auditor, settings: Settings, since: float) -> None:
    # Loading SQLAlchemy takes as long as auditing ten megabytes of a file.
    from tellwhy_services.queries.recorded import recorded_since
    from tellwhy_services.store import open_store

    with open_store(settings) as store:
        for table, number, row in recorded_since(store, since):
            auditor.take(table, number, of_row(table, row))


def _audit_file(auditor: Auditor, path: Path, progress: Progress) -> str | None:
    """Gives the reason if it cannot be read to its end."""
    warnings = iter(range(_MAX_WARNINGS))

    def warn(row: int, problem: str) -> None:
        if next(warnings, None) is not None:
            _note(f"warning: {path}:{row}: {problem}.")

    try:
        with inputs.opened(path, progress) as stream:
            name = str(path)
            for row, entry in read_file(stream, stream.peek(4096), warn):
                auditor.take(name, row, entry)
    except (*inputs.READ_ERRORS, TellwhyError, ValueError) as error:
        return f"{path} cannot be read to its end: {str(error).rstrip('.')}."
    return None


def _sum_up(auditor: Auditor) -> None:
    for code, count in auditor.found.items():
        if count > MAX_FINDINGS_A_CHECK:
            _note(f"Of {count:,} findings of {code}, the first {MAX_FINDINGS_A_CHECK:,} are shown.")
    if auditor.memory.forgot:
        _note("The input is large: records of one request that lie far apart were not compared.")
    for check in auditor.unsupported():
        _note(f"Not checked: {check.code} {check.name}, as there are no {check.needs}.")
    found = counted(auditor.found.total(), "finding") if auditor.found else "No findings"
    _note(f"{found} in {counted(auditor.entries, 'record')}.")


def _note(text: str) -> None:
    click.echo(one_line(scrub(text)), err=True)
