"""One call over all its attempts: its request, its answer, when to retry, and who hears of it.

Sending and waiting are in `clients`, so both clients share everything that is decided here.
"""

import math
import random
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import TracebackType
from typing import Any, Self

import httpx2
from loguru import logger

from tellwhy import Cause, Failure, Kind, describe_failure, scrub
from tellwhy._internal import (
    PROTOCOLS,
    ResponseReader,
    Route,
    failure_from_reader,
)
from tellwhy_services.errors import SetupError
from tellwhy_services.worker.files import json_bytes
from tellwhy_services.worker.ledger import Ledger
from tellwhy_services.worker.settings import MODEL, WorkerSettings
from tellwhy_services.worker.spans import CallSpans

# Every route that takes a model, by what it adds to a base URL.
ROUTES = {
    route.path.removeprefix("/v1"): route
    for protocol in PROTOCOLS.values()
    for route in protocol.routes
    if route.names_model
}
CHAT, EMBEDDINGS = ROUTES["/chat/completions"], ROUTES["/embeddings"]

MAX_ATTEMPTS = 3
_FIRST_BACKOFF_S = 0.5
# A protocol's `client_header`, with the value that every server of it accepts.
_CLIENT_HEADERS: dict[bytes | None, dict[str, str]] = {
    b"anthropic-version": {"anthropic-version": "2023-06-01"}
}


@dataclass(frozen=True, slots=True)
class EncodedRequest:
    """It is encoded once for all its attempts."""

    route: Route
    model: str
    stream: bool
    content: bytes = field(repr=False)

    @classmethod
    def build(
        cls,
        route: Route,
        body: Mapping[str, Any],
        default_model: str | None,
        *,
        stream: bool = False,
    ) -> Self:
        """`stream` overrules the body, because it decides how the answer is read."""
        if not (model := body.get("model") or default_model):
            raise SetupError(f"No model is named. Set {MODEL}, or name one for this request.")
        document = {**body, "model": model, "stream": True}
        if not stream:
            del document["stream"]
            document.pop("stream_options", None)
        try:
            return cls(route, str(model), stream, json_bytes(document))
        except (ValueError, RecursionError) as error:
            raise SetupError(f"The request cannot be sent as JSON: {error}.") from None


@dataclass(frozen=True, slots=True)
class Answer:
    """A successful response, or one chunk of a stream. `body` is its JSON."""

    body: dict[str, Any]
    request_id: str | None

    @property
    def text(self) -> str:
        """The text that the model wrote; empty if there is none, as in a tool call."""
        return next(filter(None, (one.text(self.body) for one in PROTOCOLS.values())), "")


def wait_before_retry(failure: Failure, attempts: int) -> float | None:
    """Seconds to wait after this many attempts, or None to give up."""
    if attempts >= MAX_ATTEMPTS or outlasts_retries(failure):
        return None
    if failure.kind is Kind.RATE_LIMIT:
        return Failure.wait_seconds(None) if failure.retry_after is None else failure.retry_after
    backoff = _FIRST_BACKOFF_S * 2.0 ** (attempts - 1) * random.uniform(0.75, 1.25)
    return max(backoff, failure.retry_after or 0)


def outlasts_retries(failure: Failure) -> bool:
    """Whether the failure will still be there after any wait that a caller can sit through."""
    may_pass = failure.kind.retryable and failure.should_retry
    return not may_pass or (failure.retry_after or 0) > Failure.MAX_WAIT_S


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


class RetriedCall:
    """Make the attempts inside a `with` block. `on_failure` runs once, if the call is given up.

    `last_failure` is the failure of the attempt that is being waited out.
    """

    def __init__(
        self,
        request: EncodedRequest,
        settings: WorkerSettings,
        ledger: Ledger,
        on_failure: Callable[[Failure], None] = log_failure,
    ) -> None:
        self.url = httpx2.URL(settings.base_url + request.route.path.removeprefix("/v1"))
        self.request = request
        self.last_failure: Failure | None = None
        self._settings = settings
        self._ledger = ledger
        self._on_failure = on_failure
        self._attempts = 0
        self._sent_at = self._heard_at = 0.0
        self._timeout_s = math.inf
        self._reader: ResponseReader | None = None
        self._request_id: str | None = None
        self._has_answered = False
        self._failure: Failure | None = None

    def __enter__(self) -> Self:
        self._spans = CallSpans(
            self.request.route, self.request.model, self.request.stream, self.url
        )
        return self

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        self._spans.end(cancelled=error is not None and self._failure is None)

    @contextmanager
    def attempt(self) -> Iterator[dict[str, str]]:
        """Send the request inside this, with the headers that it gives."""
        self._attempts += 1
        self._sent_at = self._ledger.clock()
        self._reader = self._request_id = None
        with self._spans.sending(repeats=self._attempts - 1) as headers:
            # As the stock SDKs do, so that the inspector shows the attempts as one call.
            headers["x-stainless-retry-count"] = str(self._attempts - 1)
            yield headers | _CLIENT_HEADERS.get(self.request.route.protocol.client_header, {})

    def start_reading(self, response: httpx2.Response) -> None:
        """Then `feed` it the body until that ends or it `has_read_enough`, and `close` it."""
        status, headers, request = response.status_code, response.headers, self.request
        self._reader = ResponseReader(status, headers, route=request.route, request=request.content)
        self._heard_at = time.monotonic()
        self._timeout_s = response.request.extensions["timeout"]["read"] or math.inf
        # A server may send back as the id whatever it was sent, the key included.
        found = self._reader.request_id
        self._request_id = found if found and scrub(found) == found else None
        self._spans.responded(status, self._request_id, self._reader.completion)

    @property
    def has_read_enough(self) -> bool:
        reader = self._reader
        return not reader or reader.done or (reader.completion.ended and reader.status < 300)

    def feed(self, chunk: bytes) -> Iterator[Answer]:
        """Comments, pings and blank lines keep a socket busy, but do not put off the timeout."""
        assert self._reader
        reader, events = self._reader, self._reader.events
        good = reader.feed(chunk)
        if reader.events > events or (not reader.is_stream and chunk.strip()):
            # Timed from when the caller has taken the answers, as it may be slow to.
            yield from self._answers(reader, good)
            self._heard_at = time.monotonic()
        elif time.monotonic() - self._heard_at > self._timeout_s and not self.has_read_enough:
            raise httpx2.ReadTimeout(f"Only keep-alives came for {self._timeout_s:g} s")

    def close(self) -> Iterator[Answer]:
        """Raises `Failure` unless the response was a success."""
        assert self._reader
        reader = self._reader
        good = reader.close()
        self._spans.responded(reader.status, self._request_id, reader.completion)
        yield from self._answers(reader, good)
        if failure := failure_from_reader(reader):
            raise failure
        if not self._has_answered:
            message = f"The answer from {self._settings.base_url} is not one JSON object."
            raise Failure(
                None, message, request_id=self._request_id, cause=Cause.OUTAGE, status=reader.status
            )

    def _answers(self, reader: ResponseReader, good: bytes) -> Iterator[Answer]:
        # A server that cannot stream may answer in one piece, but pieces cannot stand for a whole.
        if good and (self.request.stream or not reader.is_stream):
            for document in reader.documents(good):
                self._has_answered = True
                yield Answer(document, self._request_id)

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
                self.last_failure = failure
                logger.bind(**_log_fields(failure), attempt=self._attempts).warning(
                    "Attempt {} of {} failed, retrying in {:.1f} s: {}",
                    *(self._attempts, MAX_ATTEMPTS, wait, failure.sentence),
                )
        return wait

    def finish(self) -> None:
        """Enter the outcome in the ledger, and raise it if it is a failure."""
        url, key, failure = self._settings.base_url, self._settings.api_key, self._failure
        if failure is None:
            # Counting tokens works even on a spent key.
            if self.request.route.operation:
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
        if reader and reader.status >= 300:
            reader.close()
            if refusal := failure_from_reader(reader):
                return refusal
        what = describe_failure(error, type(error).__name__, max_length=200)
        kind: type[Failure]
        if not isinstance(error, httpx2.RequestError):
            kind, message = _Unclassified, f"The call to {self._settings.base_url} failed: {what}"
        elif reader:
            kind, message = Failure, f"The answer from {self._settings.base_url} broke off: {what}"
        else:
            kind, message = Failure, f"No answer from {self._settings.base_url}: {what}"
        failure = kind(None, scrub(message), request_id=self._request_id, cause=Cause.OUTAGE)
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
