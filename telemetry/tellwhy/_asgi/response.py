"""The one way in which an error leaves a service."""

import copy
import json
import uuid

from starlette.responses import Response

from tellwhy._context import current_request, request_id
from tellwhy._errors.codes import Cause, Code
from tellwhy._errors.failure import Failure, wait_seconds
from tellwhy._scrubbing import scrub

_ENTRY_OF_CAUSE = {
    Cause.QUOTA: "upstream_refused",
    Cause.CREDENTIAL: "upstream_refused",
    Cause.RATE: "rate_limited",
    Cause.REQUEST: "bad_request",
    Cause.OUTAGE: "upstream_unavailable",
}


def error_response(
    failure: Failure | Code | str,
    message: str | None = None,
    action: str | None = None,
    url: str | None = None,
) -> Response:
    """The envelope for a failure, or for a code and its words, with its status and headers.

    Returning it under `Middleware` does the same as raising the failure.
    """
    if not isinstance(failure, Failure):
        failure = Failure(failure, message, action, url)
    failure = answerable(failure)
    code = failure.code or Code.UPSTREAM_UNAVAILABLE
    headers = {
        "cache-control": "private, no-store",
        "x-should-retry": "true" if failure.should_retry else "false",
    }
    if code is Code.RATE_LIMITED:
        headers["retry-after"] = str(wait_seconds(failure.retry_after))
    if request := current_request.get():
        request.failure = failure
    else:
        headers["x-request-id"] = headers["request-id"] = str(failure.request_id)
    return Response(envelope_bytes(failure), code.status, headers, "application/json")


def answerable(failure: Failure) -> Failure:
    """The failure as a caller may see it: with a code, a request id and no provider's words."""
    if failure.code is None:
        failure = Failure.from_catalogue(
            _ENTRY_OF_CAUSE[failure.cause or Cause.OUTAGE],
            retry_after=failure.retry_after,
            should_retry=failure.should_retry,
            cause=failure.cause,
            detail=failure.detail or failure.message,
        )
    if failure.request_id is None:
        # A copy, because a failure made at import time is raised by many requests.
        failure = copy.copy(failure)
        failure.request_id = request_id() or str(uuid.uuid4())
    return failure


def envelope_bytes(failure: Failure) -> bytes:
    request = current_request.get()
    envelope = failure.envelope(fold_message=bool(request and request.fold_message))
    for words in ("message", "action", "url"):
        if text := envelope["error"].get(words):
            envelope["error"][words] = scrub(text)
    return json.dumps(envelope, separators=(",", ":")).encode()
