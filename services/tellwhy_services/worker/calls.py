"""One call over all its attempts: what a failure means, and who hears of it.

Sending and waiting are in `exchange`, so both clients share everything that is decided here.
"""

import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from types import TracebackType
from typing import Self

import httpx2
from loguru import logger

from tellwhy import Cause, Failure, describe_failure, scrub
from tellwhy_services.worker.answers import Answer, Reader
from tellwhy_services.worker.ledger import Ledger
from tellwhy_services.worker.requests import Request
from tellwhy_services.worker.retries import MAX_ATTEMPTS, wait_before_retry
from tellwhy_services.worker.settings import Settings
from tellwhy_services.worker.spans import CallSpans


class _Unclassified(Failure):
    """An exception that is neither an error response nor a transport failure."""


def log_failure(failure: Failure) -> None:
    """The one ERROR line of a failed call."""
    fields = _log_fields(failure)
    if isinstance(failure, _Unclassified):
        # As text, because loguru's default sink would print the values of a traceback's variables.
        fields["exception"] = scrub("".join(traceback.format_exception(failure.__cause__)))
    logger.bind(**fields).error("{}", failure.sentence)


def log_problem(text: str) -> None:
    logger.warning("{}", text)


class Call:
    """Make the attempts inside a `with` block. `on_failure` runs once, if the call is given up.

    `setback` is the failure of the attempt that is being waited out.
    """

    def __init__(
        self,
        request: Request,
        settings: Settings,
        ledger: Ledger,
        on_failure: Callable[[Failure], None] = log_failure,
    ) -> None:
        self.url = httpx2.URL(settings.base_url + request.route)
        self.request = request
        self.setback: Failure | None = None
        self._settings = settings
        self._ledger = ledger
        self._on_failure = on_failure
        self._attempts = 0
        self._sent_at = 0.0
        self._reader: Reader | None = None
        self._has_answered = False
        self._failure: Failure | None = None

    def __enter__(self) -> Self:
        self._spans = CallSpans(self.request, self.url)
        return self

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        self._spans.end(cancelled=error is not None and self._failure is None)

    def attempt(self) -> AbstractContextManager[dict[str, str]]:
        """Send the request inside this, with the headers that it gives."""
        self._attempts += 1
        self._sent_at = self._ledger.clock()
        self._reader = None
        return self._spans.sending(repeats=self._attempts - 1)

    def reader_for(self, response: httpx2.Response) -> Reader:
        self._reader = Reader(self.request, response.status_code, response.headers)
        self._spans.responded(response.status_code, self._reader.request_id)
        return self._reader

    def deliver(self, answers: Iterable[Answer]) -> Iterator[Answer]:
        for answer in answers:
            self._has_answered = True
            self._spans.answered(answer)
            yield answer

    def failed(self, error: Exception) -> float | None:
        """Seconds to wait before the next attempt, or None when there is to be none."""
        failure = self._classify(error)
        # A second answer would not continue the part that the caller already has.
        wait = None if self._has_answered else wait_before_retry(failure, self._attempts)
        self._spans.attempt_failed(failure, is_final=wait is None)
        with self._spans.current():
            if wait is None:
                self._failure = failure
                self._on_failure(failure)
            else:
                self.setback = failure
                logger.bind(**_log_fields(failure), attempt=self._attempts).warning(
                    "Attempt {} of {} failed, retrying in {:.1f} s: {}",
                    *(self._attempts, MAX_ATTEMPTS, wait, failure.sentence),
                )
        return wait

    def finish(self) -> None:
        """Enter the outcome in the ledger, and raise it if it is a failure."""
        url, key, failure = self._settings.base_url, self._settings.api_key, self._failure
        if failure is None:
            self._ledger.record_success(url, key, self._sent_at)
            return
        entry = failure.message if isinstance(failure, _Unclassified) else failure
        self._ledger.record_failure(url, key, entry)
        raise failure

    def _classify(self, error: Exception) -> Failure:
        reader = self._reader
        if isinstance(error, Failure):
            return error
        # An error's status holds even when its body is cut short.
        if reader and reader.is_refusal and (refusal := reader.failure_so_far()):
            return refusal
        what = describe_failure(error, type(error).__name__, max_length=200)
        kind: type[Failure]
        if not isinstance(error, httpx2.RequestError):
            kind, message = _Unclassified, f"The call to {self._settings.base_url} failed: {what}"
        elif reader:
            kind, message = Failure, f"The answer from {self._settings.base_url} broke off: {what}"
        else:
            kind, message = Failure, f"No answer from {self._settings.base_url}: {what}"
        request_id = reader.request_id if reader else None
        failure = kind(None, scrub(message), request_id=request_id, cause=Cause.OUTAGE)
        failure.__cause__ = error
        return failure


def _log_fields(failure: Failure) -> dict[str, str]:
    fields = {
        "code": failure.code,
        "kind": failure.kind,
        "detail": failure.detail,
        "request_id": failure.request_id,
    }
    return {name: str(value) for name, value in fields.items() if value}
