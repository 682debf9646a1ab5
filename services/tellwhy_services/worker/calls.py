"""One call over all its attempts: its request, its answer, when to retry, and who hears of it.

Sending and waiting are in `clients`, so both clients share everything that is decided here.
"""

import json
import random
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from types import TracebackType
from typing import Any, Self

import httpx2
from loguru import logger

from tellwhy import Cause, Failure, Kind, describe_failure, failure_from_response, scrub
from tellwhy._internal import (
    DEFAULT_WAIT_S,
    LONGEST_WAIT_S,
    StreamEvent,
    StreamReader,
    upstream_request_id,
)
from tellwhy_services.errors import SetupError
from tellwhy_services.worker.files import json_bytes
from tellwhy_services.worker.ledger import Ledger
from tellwhy_services.worker.settings import MODEL, Settings
from tellwhy_services.worker.spans import CallSpans

CHAT, EMBEDDINGS = "/chat/completions", "/embeddings"

_MAX_ERROR_BYTES = 1024 * 1024
# The largest batch of embeddings that OpenAI allows is about half of this.
_MAX_ANSWER_BYTES = 256 * 1024 * 1024

MAX_ATTEMPTS = 3
_FIRST_BACKOFF_S = 0.5


@dataclass(frozen=True, slots=True)
class Request:
    route: str
    model: str
    stream: bool
    content: bytes = field(repr=False)

    @classmethod
    def build(
        cls, route: str, body: Mapping[str, Any], default_model: str | None, *, stream: bool = False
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
        """The first choice's text; empty if it has none, as in a tool call."""
        match self.body.get("choices"):
            case [{"delta": {"content": str(text)}} | {"message": {"content": str(text)}}, *_]:
                return text
        return ""


class Reader:
    """Feed it one response's body until `is_done`, then close it. It raises `Failure`."""

    def __init__(self, request: Request, status: int, headers: Mapping[str, str]) -> None:
        self.request_id = upstream_request_id(headers)
        self.is_refusal = not 200 <= status < 300
        self._request = request
        self._status = status
        self._headers = headers
        self._body = bytearray()
        self._limit = _MAX_ERROR_BYTES if self.is_refusal else _MAX_ANSWER_BYTES
        # An error, or the whole answer of a server that cannot stream, comes as plain JSON.
        is_plain = self.is_refusal or "json" in headers.get("content-type", "")
        self._stream = StreamReader(headers) if request.stream and not is_plain else None

    @property
    def is_done(self) -> bool:
        if self._stream:
            return self._stream.done or self._stream.failure is not None
        return len(self._body) > self._limit

    def feed(self, chunk: bytes) -> Iterator[Answer]:
        if self._stream:
            yield from self._chunks(self._stream.feed(chunk))
        else:
            self._body += chunk

    def close(self) -> Iterator[Answer]:
        if not self._stream:
            yield self._whole_answer()
            return
        yield from self._chunks(self._stream.close())
        if broken := self._stream.failure:
            error = self._stream.failed_data
            raise (error and self._failure_in(error)) or self._unusable(broken.detail)

    def failure_so_far(self) -> Failure | None:
        return self._failure_in(bytes(self._body))

    def _failure_in(self, body: bytes) -> Failure | None:
        return failure_from_response(
            self._status, body, self._headers, request=self._request.content
        )

    def _chunks(self, events: Iterable[StreamEvent]) -> Iterator[Answer]:
        for event in events:
            if event.data is not None and event.data.strip() != b"[DONE]":
                yield self._answer(event.data)

    def _whole_answer(self) -> Answer:
        if self.is_done and not self.is_refusal:
            raise self._unusable(f"it is over {self._limit >> 20} MiB")
        if failure := self.failure_so_far():
            raise failure
        answer = self._answer(self._body)
        if not _holds_result(answer.body, self._request.route):
            raise self._unusable("it holds no result")
        return answer

    def _answer(self, data: bytes | bytearray) -> Answer:
        try:
            body = json.loads(data)
        except (ValueError, RecursionError):
            raise self._unusable("it is not JSON") from None
        if not isinstance(body, dict):
            raise self._unusable("it is not a JSON object")
        return Answer(body, self.request_id)

    def _unusable(self, why: str) -> Failure:
        return Failure(
            None,
            f"The answer cannot be used: {why}",
            request_id=self.request_id,
            cause=Cause.OUTAGE,
            status=self._status,
        )


def _holds_result(body: dict[str, Any], route: str) -> bool:
    match body:
        case {"choices": [_, *_] as choices} if route == CHAT:
            return any(_is_reply(choice, body.get("usage")) for choice in choices)
        case {"data": [_, *_] as items} if route != CHAT:
            return all(isinstance(item, dict) and item.get("embedding") for item in items)
    return False


def _is_reply(choice: object, usage: object) -> bool:
    match choice:
        case {"message": dict(message)} if any(v for k, v in message.items() if k != "role"):
            return True
        case {"message": {"content": ""}, "finish_reason": "stop"}:
            # A model may choose to say nothing, but that choice costs a token.
            return isinstance(usage, dict) and bool(usage.get("completion_tokens"))
        case {"message": dict(), "finish_reason": str(reason)}:
            # A filter or the token limit explains the silence, and a retry would only repeat it.
            return reason not in ("stop", "")
    return False


def wait_before_retry(failure: Failure, attempts: int) -> float | None:
    """Seconds to wait after this many attempts, or None to give up."""
    if attempts >= MAX_ATTEMPTS or outlasts_retries(failure):
        return None
    if failure.kind is Kind.RATE_LIMIT:
        return DEFAULT_WAIT_S if failure.retry_after is None else failure.retry_after
    backoff = _FIRST_BACKOFF_S * 2.0 ** (attempts - 1) * random.uniform(0.75, 1.25)
    return max(backoff, failure.retry_after or 0)


def outlasts_retries(failure: Failure) -> bool:
    """Whether the failure will still be there after any wait that a caller can sit through."""
    may_pass = failure.kind.retryable and failure.should_retry
    return not may_pass or (failure.retry_after or 0) > LONGEST_WAIT_S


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

    `last_failure` is the failure of the attempt that is being waited out.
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
        self.last_failure: Failure | None = None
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
