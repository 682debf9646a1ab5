"""A run as its user sees it: the files, the progress bar and the closing report."""

import asyncio
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import BinaryIO

import httpx2

from tellwhy import Failure
from tellwhy._internal import one_line
from tellwhy_services.worker.exchange import open_http
from tellwhy_services.worker.jobs import JobFile
from tellwhy_services.worker.results import open_results
from tellwhy_services.worker.runner import Run, Tally
from tellwhy_services.worker.settings import Settings


@dataclass(frozen=True, slots=True)
class Report:
    tally: Tally
    stopped_by: Failure | None

    def as_json(self) -> dict[str, object]:
        error = self.stopped_by and self.stopped_by.envelope()["error"]
        return asdict(self.tally) | {"stopped_by": error}

    def in_words(self, out: Path) -> str:
        tally = self.tally
        counts = f"{tally.succeeded} of {tally.total} jobs succeeded"
        if tally.failed:
            counts += f", {tally.failed} failed"
        if tally.skipped:
            counts += f" ({tally.skipped} recorded by earlier runs)"
        lines = [one_line(f"{counts}. Results: {out}")]
        if tally.unfinished:
            kept = f"{tally.unfinished} unfinished: the same command sends them."
            lines.append(f"The failure above stopped the run. {kept}" if self.stopped_by else kept)
        return "\n".join(lines)


def run_file(
    source: BinaryIO, out: Path, settings: Settings, concurrency: int, timeout: float
) -> Report:
    """Raises `SetupError` for a file that cannot be used. Ctrl-C ends the run with a report."""
    with _seekable(source) as file:
        jobs = JobFile(file, getattr(source, "name", "-"), settings.model)
        with open_results(out) as results:
            run = Run(jobs, results, settings)
            http = open_http(httpx2.AsyncClient, settings, timeout)
            with _progress_bar(run.tally()) as advance, suppress(KeyboardInterrupt):
                asyncio.run(run.work(http, concurrency, advance))
    return Report(run.tally(), run.stopped_by)


@contextmanager
def _seekable(source: BinaryIO) -> Iterator[BinaryIO]:
    """Jobs are read twice, to check and to send, and a pipe gives them only once."""
    if source.seekable():
        yield source
        return
    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(source, copy)
        yield copy


@contextmanager
def _progress_bar(tally: Tally) -> Iterator[Callable[[], object]]:
    if not sys.stderr.isatty():
        yield lambda: None
        return
    from rich import progress
    from rich.console import Console

    with progress.Progress(
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        "jobs,",
        progress.TimeRemainingColumn(),
        "left",
        # Log lines print above the bar, and a sentence must stay one line to be copied.
        console=Console(stderr=True, soft_wrap=True),
        transient=True,
    ) as bar:
        task = bar.add_task("", total=tally.total, completed=tally.skipped)
        yield lambda: bar.advance(task)
