"""The caller's side: a response, read back into a `Failure`."""

from typing import Any

from tellwhy._diagnosis.headers import Headers
from tellwhy._diagnosis.response import ResponseReader
from tellwhy._errors.codes import Cause, Code
from tellwhy._errors.failure import Failure, unfold_message
from tellwhy._errors.reasons import REASONS
from tellwhy._protocols.json_text import parse_json
from tellwhy._protocols.protocol import Document, part
from tellwhy._scrubbing import scrub

_PLAIN_TEXT_KEPT = 300
_MAX_TEXT = 16_000
_HEADLINES = {
    Cause.QUOTA: "Upstream quota exhausted",
    Cause.RATE: "Upstream rate limit",
    Cause.CREDENTIAL: "Upstream refused the key",
    Cause.REQUEST: "Upstream refused the request",
    Cause.OUTAGE: "Upstream unavailable",
}


def failure_from_response(
    status: int, body: bytes | str, headers: Headers | None = None, *, request: bytes | None = None
) -> Failure | None:
    """None for a real success. It never raises.

    An envelope of ours is carried word for word. Anything else is diagnosed, has no `code`, and
    keeps the provider's own message, scrubbed, and without what it quotes from the `request`, if
    that is given.
    """
    return failure_from_reader(ResponseReader(status, headers, request=request).read(body))


def failure_from_reader(reader: ResponseReader) -> Failure | None:
    """The same, for a response that has been read."""
    if (diagnosis := reader.failure) is None:
        return None
    retry = reader.headers.get("x-should-retry", "").lower()
    common: dict[str, Any] = {
        "retry_after": diagnosis.retry_after,
        "should_retry": {"true": True, "false": False}.get(retry),
        "status": reader.status,
    }
    header_id = _safe(reader.request_id)
    if error := _our_error(reader):
        message, action, url, request_id = (
            _safe(error.get(name)) for name in ("message", "action", "url", "request_id")
        )
        message = message and unfold_message(message, action, url, request_id)
        failure = Failure(
            error["code"], message, action, url, request_id=request_id or header_id, **common
        )
        failure.parameter = _safe(error.get("param"))
        failure.reason = REASONS.get(str(error.get("reason")))
        return failure
    said = diagnosis.detail.removeprefix(f"status {reader.status}").lstrip(":, ")
    if not reader.error.lstrip().startswith((b"{", b"[")):
        said = said[:_PLAIN_TEXT_KEPT].rstrip()
    message = f"{_HEADLINES[diagnosis.cause]} (status {reader.status}): {said}"
    failure = Failure(None, message, request_id=header_id, cause=diagnosis.cause, **common)
    failure.reason, failure.basis = diagnosis.reason, diagnosis.basis
    return failure


def _our_error(reader: ResponseReader) -> Document | None:
    """Providers use codes such as `bad_request` too, so a code alone proves nothing."""
    document = parse_json(reader.error)
    error = part(document, "error") if isinstance(document, dict) else {}
    if error.get("code") not in list(Code):
        return None
    fits_status = reader.status == Code(error["code"]).status or reader.is_stream
    return error if "action" in error or ("request_id" in error and fits_status) else None


def _safe(text: object) -> str | None:
    return scrub(text[:_MAX_TEXT]) if isinstance(text, str) and text else None
