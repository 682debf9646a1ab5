"""The diagnosis of what an HTTP client or a provider's SDK raised. None of them is imported."""

import contextlib
import json
from typing import Any

from tellwhy._diagnosis.classify import classify
from tellwhy._diagnosis.response import MAX_ERROR_BYTES
from tellwhy._diagnosis.result import Diagnosis
from tellwhy._errors.codes import Cause, Scope
from tellwhy._errors.describe import class_names, describe_failure, transport_code
from tellwhy._errors.reasons import Reason

_CLIENTS = {"openai", "anthropic", "httpx", "httpx2"}
_NETWORK_ERRORS = {"APIConnectionError", "TransportError", "DecodingError"}


def diagnose_transport(error: BaseException, detail: str | None = None) -> Diagnosis:
    """For a call that got no whole answer."""
    is_timeout = transport_code(error) == "ETIMEDOUT" or "APITimeoutError" in class_names(error)
    reason = Reason.TIMEOUT if is_timeout else Reason.UNREACHABLE
    detail = detail or describe_failure(error, type(error).__name__, 300)
    return Diagnosis(Cause.OUTAGE, reason, Scope.UNKNOWN, None, detail, "transport")


def diagnose_exception(error: BaseException) -> tuple[Diagnosis, int | None, Any] | None:
    """The diagnosis, status and headers. None unless one of those clients raised it for a call."""
    if _CLIENTS.isdisjoint(kind.__module__.partition(".")[0] for kind in type(error).__mro__):
        return None
    if not _NETWORK_ERRORS.isdisjoint(class_names(error)):
        return diagnose_transport(error), None, None
    response, document = getattr(error, "response", None), getattr(error, "body", None)
    if response is None and document is None:
        return None
    # An error inside a stream has the stream's status or none, and only the parsed event.
    status, headers = getattr(response, "status_code", 200), getattr(response, "headers", None)
    if not (body := _content(error, "response")) or 200 <= status < 300:
        is_whole = isinstance(document, dict) and "error" in document
        body = json.dumps(document if is_whole else {"error": document}, default=str).encode()
    request = _content(error, "request")
    return classify(status, body[:MAX_ERROR_BYTES], headers, (), request), status, headers


def _content(error: BaseException, name: str) -> bytes | None:
    # httpx raises this for a body that was never read, and for a request that it does not have.
    with contextlib.suppress(RuntimeError, AttributeError):
        return bytes(getattr(error, name).content)
    return None
