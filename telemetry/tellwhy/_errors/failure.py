"""A classified failure, its sentence and its envelope."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from tellwhy._errors.catalogue import DEFAULT_CATALOGUE, Catalogue, Wording
from tellwhy._errors.codes import Cause, Code, Kind, Verdict
from tellwhy._errors.context import request_id as current_request_id
from tellwhy._errors.context import work_context
from tellwhy._errors.reasons import REASONS, AnyReason

_DEFAULT_WAIT_S = 60


def render_sentence(
    message: str | None, action: str | None, url: str | None, request_id: str | None
) -> str:
    """`{message} — {action} {url} (req {request_id})`, missing parts left out."""
    parts = (message, action and f"— {action}", url, request_id and f"(req {request_id})")
    return " ".join(filter(None, parts))


def unfold_message(
    message: str, action: str | None, url: str | None, request_id: str | None
) -> str:
    """The bare message of an envelope that may hold the whole sentence in its place."""
    tail = render_sentence(None, action, url, request_id)
    return message.removesuffix(f" {tail}") if tail else message


def wait_in_words(hint: float | None) -> str:
    seconds = Failure.wait_seconds(hint)
    return "1 second" if seconds == 1 else f"{seconds} seconds"


class Failure(Exception):
    """A failed request. `str()` gives the sentence.

    Raise it under `Middleware` to answer with its envelope. Without a `message`, the words come
    from the request's catalogue. `detail` and `cause` are for the operator: they reach the log and
    the span, never the response. `code` is None only for a provider's own error, read by
    `failure_from_response`; such a failure has a `cause`.
    """

    # The stock openai SDK gives up, without a retry, when it is told to wait any longer.
    MAX_WAIT_S: ClassVar[int] = 120

    # Known where the failure comes from a diagnosis or from the catalogue.
    verdict: Verdict | None = None
    reason: AnyReason | None = None
    basis: str | None = None
    parameter: str | None = None
    details: Mapping[str, object] | None = None

    def __init__(
        self,
        code: Code | str | None,
        message: str | None = None,
        action: str | None = None,
        url: str | None = None,
        *,
        request_id: str | None = None,
        retry_after: float | None = None,
        should_retry: bool | None = None,
        cause: Cause | str | None = None,
        detail: str | None = None,
        status: int | None = None,
    ) -> None:
        self.code = None if code is None else _known_code(code)
        self.cause = None if cause is None else Cause(cause)
        self.kind: Kind = (self.code or self.cause or Cause.OUTAGE).kind
        if message is None:
            words = word(self.code or Code.UPSTREAM_UNAVAILABLE, {}, retry_after)
            message, action, url = words.message, action or words.action, url or words.url
        super().__init__(self.code, message)
        self.message = message
        self.action = action
        self.url = url
        self.request_id = request_id or current_request_id()
        self.retry_after = retry_after
        self.should_retry = self.kind.retryable if should_retry is None else should_retry
        self.detail = detail
        self.status = status or (self.code.status if self.code else None)

    @classmethod
    def from_catalogue(
        cls,
        entry: str,
        facts: Mapping[str, object] | None = None,
        *,
        retry_after: float | None = None,
        should_retry: bool | None = None,
        cause: Cause | str | None = None,
        detail: str | None = None,
    ) -> Self:
        """The failure for one entry of the request's catalogue, such as `allowance_trial`."""
        words = word(entry, facts or {}, retry_after)
        failure = cls(
            words.code,
            words.message,
            words.action,
            words.url,
            retry_after=retry_after,
            should_retry=should_retry,
            cause=cause,
            detail=detail,
        )
        failure.reason, failure.parameter = REASONS.get(entry), words.parameter
        return failure

    @classmethod
    def wait_seconds(cls, retry_after: float | None) -> int:
        """The `Retry-After` header of a failure with this `retry_after`."""
        if retry_after is None or math.isnan(retry_after):
            return _DEFAULT_WAIT_S
        return math.ceil(min(max(retry_after, 1), cls.MAX_WAIT_S))

    @property
    def sentence(self) -> str:
        return render_sentence(self.message, self.action, self.url, self.request_id)

    def envelope(self, *, fold_message: bool = False) -> dict[str, Any]:
        """The response body. Folding puts the whole sentence into `message`."""
        error = {
            "code": self.code,
            "message": self.sentence if fold_message else self.message,
            "action": self.action,
            "url": self.url,
            "request_id": self.request_id,
        }
        if not self.url:
            del error["url"]
        # The reasons for these two codes would reveal the operator's keys, bills and providers.
        if self.reason and self.code not in (None, Code.RATE_LIMITED, Code.UPSTREAM_UNAVAILABLE):
            error["reason"] = self.reason.value
        return {"error": error}

    def __str__(self) -> str:
        return self.sentence


def _known_code(code: str) -> Code:
    try:
        return Code(code)
    except ValueError:
        raise ValueError(f"{code!r} is not a code. Use one of: {', '.join(Code)}.") from None


def word(
    entry: str,
    facts: Mapping[str, object],
    retry_after: float | None,
    catalogue: Catalogue | None = None,
) -> Wording:
    work = work_context.get()
    catalogue = catalogue or (work.catalogue if work else DEFAULT_CATALOGUE)
    return catalogue.word(entry, {"wait": wait_in_words(retry_after), **facts})
