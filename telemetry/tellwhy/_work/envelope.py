"""The one way in which an error leaves a service: as a response, or as a stream's last event."""

import copy
import json
import uuid
from typing import Any

from tellwhy._errors.codes import Cause, Code
from tellwhy._errors.context import request_id
from tellwhy._errors.failure import Failure
from tellwhy._protocols import PROTOCOLS
from tellwhy._protocols.protocol import Document, Protocol
from tellwhy._scrubbing import scrub
from tellwhy._verdict.judge import Evidence
from tellwhy._verdict.wording import failure_from_evidence
from tellwhy._work.work import Work, current_work

ID_HEADERS = ("x-request-id", "request-id")


def error_response(
    failure: Failure | Code | str,
    message: str | None = None,
    action: str | None = None,
    url: str | None = None,
) -> Any:
    """The envelope for a failure, or for a code and its words, with its status and headers.

    Returning it from a view does the same as raising the failure. It is a Django response behind
    `DjangoMiddleware`, a WSGI app behind `WSGIMiddleware`, and otherwise Starlette's `Response`.
    """
    if not isinstance(failure, Failure):
        failure = Failure(failure, message, action, url)
    failure, work = answerable(failure), current_work.get()
    if work:
        work.failure = failure
    parts = envelope_parts(failure, work)
    if work and work.make_response:
        return work.make_response(*parts)
    from starlette.responses import Response

    return Response(*parts)


def envelope_parts(failure: Failure, work: Work | None) -> tuple[bytes, int, dict[str, str]]:
    """The body, the status and the headers for an `answerable` failure."""
    code = failure.code or Code.UPSTREAM_UNAVAILABLE
    body = json.dumps(_error_body(failure, work), separators=(",", ":")).encode()
    headers = {
        "cache-control": "private, no-store",
        "x-should-retry": "true" if failure.should_retry else "false",
        "content-length": str(len(body)),
        "content-type": "application/json",
    }
    if code is Code.RATE_LIMITED:
        headers["retry-after"] = str(Failure.wait_seconds(failure.retry_after))
    if not work:
        headers |= dict.fromkeys(ID_HEADERS, str(failure.request_id))
    return body, code.status, headers


def answerable(failure: Failure) -> Failure:
    """The failure as a caller may see it: with a code, a request id and no provider's words."""
    if failure.code is None:
        # It was read by `failure_from_response`, so the key counts as the operator's.
        said = failure
        failure = failure_from_evidence(
            Evidence("provider", cause=said.cause or Cause.OUTAGE),
            retry_after=said.retry_after,
            detail=said.detail or said.message,
        )
        failure.should_retry &= said.should_retry
    if failure.request_id is None:
        # A copy, because a failure made at import time is raised by many requests.
        failure = copy.copy(failure)
        failure.request_id = request_id() or str(uuid.uuid4())
    return failure


def error_event(failure: Failure, work: Work) -> bytes:
    """The last event of a stream that has failed."""
    body, last_event = _error_body(failure, work), work.stream and work.stream.last_event()
    protocol = protocol_of(work) or PROTOCOLS["other"]
    return protocol.error_event(body, failure, last_event or {})


def _error_body(failure: Failure, work: Work | None) -> Document:
    envelope = failure.envelope(fold_message=bool(work and work.fold_message))
    for words in ("message", "action", "url"):
        if text := envelope["error"].get(words):
            envelope["error"][words] = scrub(text)
    protocol = work and protocol_of(work)
    return protocol.error_body(envelope, failure) if protocol else envelope


def protocol_of(work: Work) -> Protocol | None:
    """On a route of the service's own, a relayed stream still shows what its client speaks."""
    return work.protocol or (work.stream.protocol if work.stream else None)
