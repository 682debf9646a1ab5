"""The caller's side: a response, read back into a `Failure`."""

import json

from tellwhy._codes import Cause, Code
from tellwhy._diagnosis import diagnose
from tellwhy._diagnosis.headers import Headers, lower_names
from tellwhy._failure import Failure, unfold_message

_HEADLINES = {
    Cause.QUOTA: "Upstream quota exhausted",
    Cause.RATE: "Upstream rate limit",
    Cause.CREDENTIAL: "Upstream refused the key",
    Cause.REQUEST: "Upstream refused the request",
    Cause.OUTAGE: "Upstream unavailable",
}


def failure_from_response(
    status: int, body: bytes | str, headers: Headers | None = None
) -> Failure | None:
    """None for a real success."""
    diagnosis = diagnose(status, body, headers)
    if diagnosis is None:
        return None
    found = lower_names(headers)
    retry = {"true": True, "false": False}.get(found.get("x-should-retry", ""))
    wait = diagnosis.retry_after
    try:
        error = json.loads(body)["error"]
        code = Code(error["code"])
        action, url, request_id = error.get("action"), error.get("url"), error.get("request_id")
        message = unfold_message(error["message"], action, url, request_id)
    except (ValueError, KeyError, TypeError):
        said = diagnosis.detail.partition(": ")[2]
        message = f"{_HEADLINES[diagnosis.cause]} (status {status}): {said}"
        return Failure(
            None,
            message,
            retry_after=wait,
            should_retry=retry,
            cause=diagnosis.cause,
            status=status,
        )
    return Failure(
        code,
        message,
        action,
        url,
        request_id=request_id or found.get("x-request-id"),
        retry_after=wait,
        should_retry=retry,
        status=status,
    )
