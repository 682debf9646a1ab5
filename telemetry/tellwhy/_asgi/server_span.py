"""The span of one incoming request."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from opentelemetry import context, propagate, trace
from opentelemetry.trace import INVALID_SPAN, Span, SpanKind
from starlette.types import Scope

from tellwhy import _attributes as attributes
from tellwhy._scrubbing import scrub, scrub_emails
from tellwhy._text import one_line

_METHODS = {"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "CONNECT", "TRACE"}
_tracer = trace.get_tracer("tellwhy")


def callers_text(text: str, max_length: int = 200) -> str:
    """Something that a caller chose, made fit for telemetry."""
    return one_line(scrub_emails(scrub(text)), max_length)


@contextmanager
def server_span(
    scope: Scope, headers: Mapping[bytes, bytes], request_id: str, *, traced: bool
) -> Iterator[Span]:
    if not traced:
        yield INVALID_SPAN
        return
    ids = {attributes.REQUEST_ID: request_id}
    callers_id = headers.get(b"x-request-id", b"").decode("latin-1")
    if callers_id and callers_id != request_id:
        ids[attributes.CLIENT_REQUEST_ID] = callers_text(callers_id)
    if _opened_by_other_instrumentation(outer := trace.get_current_span()):
        outer.set_attributes(ids)
        yield outer
        return
    # Without this, a FastAPI app inside us starts a second server span in a trace of its own.
    scope.setdefault("fastapi.telemetry", None)
    parent = None
    if b"traceparent" in headers or b"baggage" in headers:
        carrier = {name.decode("latin-1"): text.decode("latin-1") for name, text in headers.items()}
        parent = propagate.extract(carrier)
    method = scope["method"] if scope["method"] in _METHODS else "_OTHER"
    http = {
        "http.request.method": method,
        "url.scheme": scope.get("scheme", "http"),
        "url.path": callers_text(scope["path"]),
    }
    span = _tracer.start_span(method.replace("_OTHER", "HTTP"), parent, SpanKind.SERVER, ids | http)
    token = context.attach(trace.set_span_in_context(span, parent))
    try:
        yield span
    finally:
        context.detach(token)
        span.end()


def name_after_route(span: Span, scope: Scope) -> None:
    """The route is known only once the app has chosen it."""
    if route := getattr(scope.get("route"), "path", None):
        span.update_name(f"{scope['method']} {route}")
        span.set_attribute("http.route", route)


def _opened_by_other_instrumentation(span: Span) -> bool:
    return (
        span.is_recording()
        and getattr(span, "kind", None) is SpanKind.SERVER
        and attributes.REQUEST_ID not in getattr(span, "attributes", ())
    )
