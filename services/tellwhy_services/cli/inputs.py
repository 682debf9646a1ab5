"""Large input files: standard input, gzip and a progress bar."""

import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn

from tellwhy_services.cli import output

FILE = click.Path(exists=True, dir_okay=False, allow_dash=True, path_type=Path)
READ_ERRORS = (OSError, EOFError, zlib.error)
_GZIP = b"\x1f\x8b"


def progress_bars() -> Progress:
    console = output.console(stderr=True)
    name = TextColumn("{task.description}", markup=False)
    columns = name, BarColumn(), DownloadColumn(), TimeRemainingColumn()
    return Progress(*columns, console=console, transient=True, disable=not console.is_terminal)


@contextmanager
def opened(path: Path, progress: Progress) -> Iterator[io.BufferedReader]:
    with click.open_file(path, "rb") as file:
        source: Any = file
        # A pipe has no size to measure progress by.
        if str(path) != "-" and path.is_file():
            name = output.text(path.name).plain
            source = progress.wrap_file(source, path.stat().st_size, description=name)
        stream = io.BufferedReader(source, 1 << 16)
        yield (
            io.BufferedReader(gzip.GzipFile(fileobj=stream))
            if stream.peek(2)[:2] == _GZIP
            else stream
        )
