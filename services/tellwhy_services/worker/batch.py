"""Runs a file of jobs, several at a time, and knows when going on is pointless."""

import asyncio
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import aclosing, contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO

import httpx2
from loguru import logger

from tellwhy import Failure, Kind, Reason
from tellwhy._internal import Route, one_line
from tellwhy_services.errors import TellwhyError
from tellwhy_services.worker.batch_files import Job, JobFile, Results, open_results
from tellwhy_services.worker.calls import RetriedCall, log_failure, log_problem, outlasts_retries
from tellwhy_services.worker.clients import exchange_async, open_http
from tellwhy_services.worker.ledger import Ledger
from tellwhy_services.worker.settings import WorkerSettings

_OUTAGE_JOBS = 20


@dataclass(frozen=True, slots=True)
class Counts:
    """The counts cover earlier runs too; `skipped` is how many jobs those recorded."""

    total: int
    succeeded: int
    failed: int
    unfinished: int
    skipped: int


class _Abandoned(Exception):
    """The run stopped while this job waited for its retry."""


class Run:
    """`stopped_by` is the failure for which jobs were left unsent, if any were."""

    def __init__(
        self, jobs: JobFile, results: Results, settings: WorkerSettings, *, retry_failed: bool
    ) -> None:
        self.stopped_by: Failure | None = None
        self._jobs = jobs
        self._results = results
        self._settings = settings
        self._ledger = Ledger(settings.home, log_problem)
        done = {name for name, ok in results.succeeded.items() if ok or not retry_failed}
        self._pending = {line for name, line in jobs.line_of.items() if name not in done}
        self._unserved: set[tuple[Route, str]] = set()
        self._last_recorded_line = max(set(jobs.line_of.values()) - self._pending, default=0)
        self._stop = asyncio.Event()
        self._file_error: TellwhyError | None = None
        self._throttled_until = 0.0
        self._failures_left = self._max_failures = _OUTAGE_JOBS

    def counts(self) -> Counts:
        outcomes = [self._results.succeeded.get(name) for name in self._jobs.line_of]
        return Counts(
            total=len(outcomes),
            succeeded=outcomes.count(True),
            failed=outcomes.count(False),
            unfinished=outcomes.count(None),
            skipped=len(outcomes) - len(self._pending),
        )

    async def work(
        self, http: httpx2.AsyncClient, concurrency: int, on_job_end: Callable[[], object]
    ) -> None:
        """Calls that are under way when the run stops are paid for, so they are still recorded."""
        # One blip fails every job that is under way, and must not pass for an outage.
        self._failures_left = self._max_failures = max(_OUTAGE_JOBS, 2 * concurrency)
        queue = filter(self._may_be_served, self._jobs.read(self._pending))
        async with http, asyncio.TaskGroup() as tasks:
            for _ in range(min(concurrency, len(self._pending))):
                tasks.create_task(self._take_jobs(http, queue, on_job_end))
        if self._file_error:
            raise self._file_error

    async def _take_jobs(
        self, http: httpx2.AsyncClient, queue: Iterator[Job], on_job_end: Callable[[], object]
    ) -> None:
        try:
            while await self._may_start() and (job := next(queue, None)):
                with logger.contextualize(custom_id=job.custom_id), suppress(Failure, _Abandoned):
                    await self._send(http, job)
                on_job_end()
        except TellwhyError as error:
            self._file_error = error
            self._stop.set()

    def _may_be_served(self, job: Job) -> bool:
        return (job.request.route, job.request.model) not in self._unserved

    async def _may_start(self) -> bool:
        # New jobs would use up the rate limit that a throttled one is waiting for.
        while (wait := self._throttled_until - time.monotonic()) > 0 and not self._stop.is_set():
            await self._rest(wait)
        return not self._stop.is_set()

    async def _send(self, http: httpx2.AsyncClient, job: Job) -> None:
        async def wait_for_retry(seconds: float) -> None:
            if call.last_failure and call.last_failure.kind is Kind.RATE_LIMIT:
                self._throttled_until = max(self._throttled_until, time.monotonic() + seconds)
            await self._rest(seconds)
            if self._stop.is_set():
                raise _Abandoned

        call = RetriedCall(job.request, self._settings, self._ledger, partial(self._failed, job))
        async with aclosing(exchange_async(http, call, wait_for_retry)) as answers:
            async for answer in answers:
                self._results.add_answer(job.custom_id, answer)
                self._failures_left = self._max_failures

    def _failed(self, job: Job, failure: Failure) -> None:
        if _is_a_wrong_setting(job, failure):
            # A file may mix routes and models, so only jobs with this route and model are skipped.
            if self._may_be_served(job):
                log_failure(failure)
                self._unserved.add((job.request.route, job.request.model))
                self.stopped_by = self.stopped_by or failure
        elif failure.kind is Kind.UNRECOVERABLE:
            log_failure(failure)
            self._results.add_failure(job.custom_id, failure)
        elif not self._stop.is_set():
            log_failure(failure)
            # Jobs that an earlier run left unfinished come first, and may always fail. They do not
            # count toward the limit, or every resumed run would stop on them.
            if self._jobs.line_of[job.custom_id] > self._last_recorded_line:
                self._failures_left -= 1
            if outlasts_retries(failure) or not self._failures_left:
                self.stopped_by = failure
                self._stop.set()

    async def _rest(self, seconds: float) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._stop.wait(), seconds)


def _is_a_wrong_setting(job: Job, failure: Failure) -> bool:
    """Whether a refusal is about the base URL or the default model, and not about the job."""
    if failure.kind is not Kind.UNRECOVERABLE:
        return False
    if failure.reason is Reason.UNKNOWN_MODEL or failure.parameter == "model":
        return not job.names_its_model
    return failure.reason is Reason.UNKNOWN_ROUTE


@dataclass(frozen=True, slots=True)
class RunResult:
    counts: Counts
    stopped_by: Failure | None

    def as_json(self) -> dict[str, object]:
        error = self.stopped_by and self.stopped_by.envelope()["error"]
        return asdict(self.counts) | {"stopped_by": error}

    def in_words(self, out: Path) -> str:
        counts = self.counts
        summary = f"{counts.succeeded} of {counts.total} jobs succeeded"
        if counts.failed:
            summary += f", {counts.failed} failed"
        if counts.skipped:
            summary += f" ({counts.skipped} recorded by earlier runs)"
        lines = [one_line(f"{summary}. Results: {out}")]
        if counts.failed:
            lines.append("To send the failed jobs again, add --retry-failed.")
        if counts.unfinished:
            kept = f"{counts.unfinished} unfinished: the same command sends them."
            lines.append(f"The failure above stopped the run. {kept}" if self.stopped_by else kept)
        return "\n".join(lines)


def run_file(
    source: BinaryIO,
    out: Path,
    settings: WorkerSettings,
    concurrency: int,
    timeout: float,
    *,
    retry_failed: bool,
) -> RunResult:
    """Raises `TellwhyError` for a file that cannot be used. Ctrl-C ends the run with a report."""
    with _seekable(source) as file:
        jobs = JobFile(file, getattr(source, "name", "-"), settings.model)
        with open_results(out) as results:
            run = Run(jobs, results, settings, retry_failed=retry_failed)
            http = open_http(httpx2.AsyncClient, settings, timeout)
            with _progress_bar(run.counts()) as advance, suppress(KeyboardInterrupt):
                asyncio.run(run.work(http, concurrency, advance))
    return RunResult(run.counts(), run.stopped_by)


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
def _progress_bar(counts: Counts) -> Iterator[Callable[[], object]]:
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
        task = bar.add_task("", total=counts.total, completed=counts.skipped)
        yield lambda: bar.advance(task)
