"""The diagnosis of what an HTTP client or a provider's SDK raised. None of them is imported."""

import contextlib
import json
import re
from collections.abc import Sequence
from dataclasses import replace

from tellwhy._diagnosis.classify import Reading, classify
from tellwhy._diagnosis.describe import class_names, describe_failure, transport_code
from tellwhy._diagnosis.error_body import read_error_text
from tellwhy._diagnosis.headers import lower_names, upstream_request_id
from tellwhy._diagnosis.request import SentRequest
from tellwhy._diagnosis.response import MAX_ERROR_BYTES
from tellwhy._diagnosis.result import Diagnosis
from tellwhy._diagnosis.rule import Rule
from tellwhy._errors.codes import Cause, Scope
from tellwhy._errors.reasons import Reason

_CLIENTS = {"openai", "anthropic", "httpx", "httpx2"}
_NETWORK_ERRORS = {"APIConnectionError", "TransportError", "DecodingError"}
# SDKs raise these for any error, so they do not mean what the code `api_error` does.
_BASE_CLASSES = ("APIError", "APIStatusError", "AI_APICallError")
_TRANSPORT_CODE = re.compile(
    r"\b(?:ECONNREFUSED|ECONNRESET|ENOTFOUND|EAI_AGAIN|ETIMEDOUT|EPIPE|EHOSTUNREACH|ENETUNREACH)\b"
)
_NO_CONNECTION = re.compile(
    r"Connect(?:ion)?(?:Error|Exception)|Connection error|fetch failed|Cannot connect"
)
_TIMEOUT = re.compile(r"Timeout|ETIMEDOUT|timed out")


def diagnose_transport(error: BaseException, detail: str | None = None) -> Diagnosis:
    """For a call that got no whole answer."""
    code = transport_code(error)
    is_timeout = code == "ETIMEDOUT" or "APITimeoutError" in class_names(error)
    reason = Reason.TIMEOUT if is_timeout else Reason.UNREACHABLE
    detail = detail or describe_failure(error, type(error).__name__, 300)
    return Diagnosis(
        Cause.OUTAGE, reason, Scope.UNKNOWN, None, detail, "transport", transport_code=code
    )


def diagnose_text(
    message: str,
    error_type: str = "",
    status: int | None = None,
    *,
    rules: Sequence[Rule] = (),
    model: str | None = None,
) -> Diagnosis:
    """For a failed call that is known only by its exception's class and text, as on a span."""
    class_name = error_type.rpartition(".")[2]
    error = read_error_text(message, "" if class_name in _BASE_CLASSES else class_name)
    # The model's name is the caller's own word, so an error that repeats it proves nothing.
    sent = SentRequest(json.dumps({"model": model}).encode() if model else None)
    diagnosis = Reading(status, error, {}, sent).diagnose(rules)
    if diagnosis.cause is not Cause.OUTAGE:
        return diagnosis
    text = f"{error_type} {error.text}"
    code = next(iter(_TRANSPORT_CODE.findall(text)), None)
    if _TIMEOUT.search(text) and (code or not status):
        return replace(diagnosis, reason=Reason.TIMEOUT, basis=None, transport_code=code)
    if code or (_NO_CONNECTION.search(text) and not status):
        return replace(diagnosis, reason=Reason.UNREACHABLE, basis=None, transport_code=code)
    return diagnosis


def diagnose_exception(error: BaseException) -> tuple[Diagnosis, int | None, str | None] | None:
    """The diagnosis, status and request id, if one of those clients raised it for a call."""
    if _CLIENTS.isdisjoint(kind.__module__.partition(".")[0] for kind in type(error).__mro__):
        return None
    if not _NETWORK_ERRORS.isdisjoint(class_names(error)):
        return diagnose_transport(error), None, None
    response, document = getattr(error, "response", None), getattr(error, "body", None)
    if response is None and document is None:
        return None
    # An error inside a stream has the stream's status or none, and only the parsed event.
    status = getattr(response, "status_code", 200)
    headers = lower_names(getattr(response, "headers", None))
    if not (body := _content(error, "response")) or 200 <= status < 300:
        is_whole = isinstance(document, dict) and "error" in document
        body = json.dumps(document if is_whole else {"error": document}, default=str).encode()
    diagnosis = classify(status, body[:MAX_ERROR_BYTES], headers, (), _content(error, "request"))
    return diagnosis, status, upstream_request_id(headers)


def _content(error: BaseException, name: str) -> bytes | None:
    # httpx raises this for a body that was never read, and for a request that it does not have.
    with contextlib.suppress(RuntimeError, AttributeError):
        return bytes(getattr(error, name).content)
    return None
