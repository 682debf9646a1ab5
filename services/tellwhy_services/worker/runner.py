"""Runs a file of jobs, several at a time, and knows when going on is pointless."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import aclosing, suppress
from dataclasses import dataclass
from functools import partial

import httpx2
from loguru import logger

from tellwhy import Failure, Kind
from tellwhy_services.errors import SetupError
from tellwhy_services.worker.calls import Call, log_failure, log_problem
from tellwhy_services.worker.exchange import exchange_async
from tellwhy_services.worker.jobs import Job, JobFile
from tellwhy_services.worker.ledger import Ledger
from tellwhy_services.worker.results import Results
from tellwhy_services.worker.retries import outlasts_retries
from tellwhy_services.worker.settings import Settings

_OUTAGE_JOBS = 20


@dataclass(frozen=True, slots=True)
class Tally:
    """The counts cover earlier runs too; `skipped` is how many jobs those recorded."""

    total: int
    succeeded: int
    failed: int
    unfinished: int
    skipped: int


class _Abandoned(Exception):
    """The run stopped while this job waited for its retry."""


class Run:
    """`stopped_by` is the failure that ended the run early, if one did."""

    def __init__(self, jobs: JobFile, results: Results, settings: Settings) -> None:
        self.stopped_by: Failure | None = None
        self._jobs = jobs
        self._results = results
        self._settings = settings
        self._ledger = Ledger(settings.home, log_problem)
        self._pending = {n for name, n in jobs.line_of.items() if name not in results.succeeded}
        self._last_recorded_line = max(set(jobs.line_of.values()) - self._pending, default=0)
        self._stop = asyncio.Event()
        self._file_error: SetupError | None = None
        self._throttled_until = 0.0
        self._patience = self._full_patience = _OUTAGE_JOBS

    def tally(self) -> Tally:
        outcomes = [self._results.succeeded.get(name) for name in self._jobs.line_of]
        return Tally(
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
        self._patience = self._full_patience = max(_OUTAGE_JOBS, 2 * concurrency)
        queue = self._jobs.read(self._pending)
        async with http, asyncio.TaskGroup() as lanes:
            for _ in range(min(concurrency, len(self._pending))):
                lanes.create_task(self._lane(http, queue, on_job_end))
        if self._file_error:
            raise self._file_error

    async def _lane(
        self, http: httpx2.AsyncClient, queue: Iterator[Job], on_job_end: Callable[[], object]
    ) -> None:
        try:
            while await self._may_start() and (job := next(queue, None)):
                with logger.contextualize(custom_id=job.custom_id), suppress(Failure, _Abandoned):
                    await self._send(http, job)
                on_job_end()
        except SetupError as error:
            self._file_error = error
            self._stop.set()

    async def _may_start(self) -> bool:
        # New jobs would use up the rate limit that a throttled one is waiting for.
        while (wait := self._throttled_until - time.monotonic()) > 0 and not self._stop.is_set():
            await self._rest(wait)
        return not self._stop.is_set()

    async def _send(self, http: httpx2.AsyncClient, job: Job) -> None:
        async def wait_for_retry(seconds: float) -> None:
            if call.setback and call.setback.kind is Kind.RATE_LIMIT:
                self._throttled_until = max(self._throttled_until, time.monotonic() + seconds)
            await self._rest(seconds)
            if self._stop.is_set():
                raise _Abandoned

        call = Call(job.request, self._settings, self._ledger, partial(self._failed, job))
        async with aclosing(exchange_async(http, call, wait_for_retry)) as answers:
            async for answer in answers:
                self._results.add_answer(job.custom_id, answer)
                self._patience = self._full_patience

    def _failed(self, job: Job, failure: Failure) -> None:
        if failure.kind is Kind.UNRECOVERABLE:
            log_failure(failure)
            self._results.add_failure(job.custom_id, failure)
        elif not self.stopped_by:
            log_failure(failure)
            # A job that an earlier run passed over may be one that always fails. Such jobs come
            # first now, and must not keep the rest from being reached.
            if self._jobs.line_of[job.custom_id] > self._last_recorded_line:
                self._patience -= 1
            if outlasts_retries(failure) or not self._patience:
                self.stopped_by = failure
                self._stop.set()

    async def _rest(self, seconds: float) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._stop.wait(), seconds)
