import gzip
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import IO

import click
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn

from tellwhy_services.cli import output
from tellwhy_services.cli.options import config_option, config_path, json_option
from tellwhy_services.inspector.otlp.importing import Imported, import_stream
from tellwhy_services.settings import load_settings
from tellwhy_services.store import open_store


@click.command()
@click.argument(
    "files",
    metavar="FILE...",
    nargs=-1,
    required=True,
    type=click.Path(exists=True, dir_okay=False, allow_dash=True, path_type=Path),
)
@json_option
@config_option
def command(files: tuple[Path, ...], as_json: bool) -> None:
    """Load spans and logs from OTLP/JSON files into the store.

    A file holds one request, or one a line as a Collector writes them. A name that ends in .gz is
    unpacked, and - is standard input. Loading a file twice stores nothing twice.
    """
    results = [Imported(str(path)) for path in files]
    settings = load_settings(config_path(), required=False)
    with open_store(settings) as store, _progress() as progress:
        for path, result in zip(files, results, strict=True):
            try:
                with _opened(path, progress) as stream:
                    import_stream(store, stream, result)
            except (OSError, EOFError, zlib.error) as error:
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


def _progress() -> Progress:
    console = output.console(stderr=True)
    name = TextColumn("{task.description}", markup=False)
    columns = name, BarColumn(), DownloadColumn(), TimeRemainingColumn()
    return Progress(*columns, console=console, transient=True, disable=not console.is_terminal)


@contextmanager
def _opened(path: Path, progress: Progress) -> Iterator[IO[bytes]]:
    with click.open_file(path, "rb") as file:
        stream: IO[bytes] = file
        # A pipe has no size to measure progress by.
        if str(path) != "-" and path.is_file():
            name = output.text(path.name).plain
            stream = progress.wrap_file(file, path.stat().st_size, description=name)  # type: ignore[arg-type]
        yield gzip.GzipFile(fileobj=stream) if path.suffix.lower() == ".gz" else stream  # type: ignore[misc]


def _summary(result: Imported) -> str:
    loaded = f"{result.file}: {_count(result.spans, 'span')}, {_count(result.logs, 'log record')}"
    if points := result.skipped_metric_points:
        return f"{loaded}. Skipped {_count(points, 'metric point')}: tellwhy stores no metrics."
    return f"{loaded}."


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _print_problems(result: Imported) -> None:
    more = [f"{result.unlisted_problems:,} more problems."] if result.unlisted_problems else []
    for problem in result.problems + more:
        output.console(stderr=True).print(output.text(f"{result.file}: {problem}", output.BAD))
