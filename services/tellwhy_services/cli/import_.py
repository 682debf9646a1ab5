import sys
from dataclasses import asdict
from pathlib import Path

import click

from tellwhy_services.cli import inputs, output
from tellwhy_services.cli.options import config_option, config_path, json_option
from tellwhy_services.ingest.files import ImportResult, import_stream
from tellwhy_services.ingest.loading import Loader
from tellwhy_services.queries.formatting import counted
from tellwhy_services.settings import load_settings
from tellwhy_services.store import open_store


@click.command()
@click.argument(
    "files",
    metavar="FILE...",
    nargs=-1,
    required=True,
    type=inputs.FILE,
)
@json_option
@config_option
def command(files: tuple[Path, ...], as_json: bool) -> None:
    """Load spans and logs from files into the store.

    A file holds OTLP/JSON, as a Collector writes it, or traces downloaded from Grafana, Tempo or
    Jaeger. It may be gzipped, and - is standard input. Loading a file twice stores nothing twice.
    What is imported is history: it is listed and explained, but raises no alert.
    """
    results = [ImportResult(str(path)) for path in files]
    settings = load_settings(config_path(), required=False)
    with open_store(settings) as store, inputs.progress_bars() as progress:
        loader = Loader(settings, store, imported=True)
        for path, result in zip(files, results, strict=True):
            try:
                with inputs.opened(path, progress) as stream:
                    import_stream(loader, stream, result)
            except inputs.READ_ERRORS as error:
                result.note(f"It cannot be read to its end: {error}.")
    for result in results:
        _print_problems(result)
    if as_json:
        output.print_json(list(map(asdict, results)))
    else:
        for result in results:
            output.console().print(output.text(_summary(result)))
    if any(result.problems for result in results):
        sys.exit(2)


def _summary(result: ImportResult) -> str:
    loaded = f"{result.file}: {counted(result.spans, 'span')}, {counted(result.logs, 'log record')}"
    if points := result.skipped_metric_points:
        return f"{loaded}. Skipped {counted(points, 'metric point')}: tellwhy stores no metrics."
    return f"{loaded}."


def _print_problems(result: ImportResult) -> None:
    more = [f"{result.unlisted_problems:,} more problems."] if result.unlisted_problems else []
    for problem in result.problems + more:
        output.console(stderr=True).print(output.text(f"{result.file}: {problem}", output.BAD))
