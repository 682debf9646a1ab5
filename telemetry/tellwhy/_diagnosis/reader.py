"""The caller's side: a response, read back into a `Failure`."""

from typing import Any

import msgspec

from tellwhy._diagnosis import Diagnosis, diagnose
from tellwhy._diagnosis.answers import UNDECODABLE
from tellwhy._diagnosis.headers import Headers, lower_names, upstream_request_id
from tellwhy._diagnosis.streams import StreamReader
from tellwhy._errors.codes import Cause, Code
from tellwhy._errors.failure import Failure, unfold_message

_PLAIN_TEXT_KEPT = 300
_HEADLINES = {
    Cause.QUOTA: "Upstream quota exhausted",
    Cause.RATE: "Upstream rate limit",
    Cause.CREDENTIAL: "Upstream refused the key",
    Cause.REQUEST: "Upstream refused the request",
    Cause.OUTAGE: "Upstream unavailable",
}


class _Error(msgspec.Struct):
    code: Code
    message: Any = None
    action: Any = None
    url: Any = None
    request_id: Any = None


class _Envelope(msgspec.Struct):
    error: _Error


def failure_from_response(
    status: int, body: bytes | str, headers: Headers | None = None, *, request: bytes | None = None
) -> Failure | None:
    """None for a real success. It never raises.

    An envelope with one of the six codes is carried word for word. Anything else is diagnosed,
    has no `code`, and keeps the provider's own message, scrubbed, and without what it quotes from
    the `request`, if that is given.
    """
    body = body.encode(errors="replace") if isinstance(body, str) else bytes(body)
    if (diagnosis := diagnose(status, body, headers, request=request)) is None:
        return None
    retry = lower_names(headers).get("x-should-retry", "").lower()
    common: dict[str, Any] = {
        "retry_after": diagnosis.retry_after,
        "should_retry": {"true": True, "false": False}.get(retry),
        "status": status,
    }
    header_id = upstream_request_id(headers)
    if error := _envelope_in(body) or _envelope_in(_failed_event(body)):
        message, action, url, request_id = (
            part if isinstance(part, str) and part else None
            for part in (error.message, error.action, error.url, error.request_id)
        )
        message = message and unfold_message(message, action, url, request_id)
        return Failure(
            error.code, message, action, url, request_id=request_id or header_id, **common
        )
    message = _providers_message(diagnosis, status, body)
    return Failure(None, message, request_id=header_id, cause=diagnosis.cause, **common)


def _envelope_in(body: bytes) -> _Error | None:
    try:
        return msgspec.json.decode(body, type=_Envelope).error
    except UNDECODABLE:
        return None


def _failed_event(body: bytes) -> bytes:
    reader = StreamReader()
    reader.feed(body)
    reader.close()
    return reader.failed_data or b""


def _providers_message(diagnosis: Diagnosis, status: int, body: bytes) -> str:
    said = diagnosis.detail.partition(": ")[2]
    if not body.lstrip().startswith((b"{", b"[")):
        said = said[:_PLAIN_TEXT_KEPT].rstrip()
    return f"{_HEADLINES[diagnosis.cause]} (status {status}): {said}"
