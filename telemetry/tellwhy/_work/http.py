"""What the ASGI, WSGI and Django doors share: their options, and reading a request's head."""

import contextlib
import re
import sys
import uuid
from collections.abc import Collection, Mapping
from typing import Any, Literal

from opentelemetry import propagate, trace
from opentelemetry.trace import Span, SpanKind

from tellwhy import _attributes as attributes
from tellwhy._errors.catalogue import DEFAULT_CATALOGUE, Catalogue
from tellwhy._protocols import PROTOCOLS
from tellwhy._scrubbing import scrubbed_excerpt
from tellwhy._work.lifecycle import Lifecycle
from tellwhy._work.work import Work, current_work

# Set in a scope, where it holds the work, or in an environ. A second door then steps aside.
WORK_KEY = "tellwhy.request"
USABLE_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.:-]{0,127}")
_KEY_HEADERS = (b"authorization", b"x-api-key", b"api-key", b"x-litellm-api-key", b"x-goog-api-key")
# Anything shorter could be an ordinary word.
_MIN_SECRET_LENGTH = 12
_MAX_HEADER_BYTES = 8192
_SDK_AGENT = re.compile(rb"ai-sdk/|^(?:Async)?(?:Azure)?(?:OpenAI|Anthropic)/")
_METHODS = {"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "CONNECT", "TRACE"}


class HttpDoor:
    tracer = trace.get_tracer("tellwhy")

    def __init__(
        self,
        app: Any,
        *,
        trust_request_id: bool = False,
        catalogue: Catalogue = DEFAULT_CATALOGUE,
        fold_message: Literal["sdk", "always", "never"] = "sdk",
        untraced: Collection[str] = (),
    ) -> None:
        self.app = app
        self._trust_request_id = trust_request_id
        self._catalogue = catalogue
        self._fold_message = fold_message
        self._untraced = frozenset(untraced)
        # These two answer an exception with a 500 of their own, and tell only their signal.
        for module in ("flask", "django.core.signals"):
            if signal := getattr(sys.modules.get(module), "got_request_exception", None):
                # Before 2.3, Flask has signals only if blinker is installed.
                with contextlib.suppress(RuntimeError):
                    signal.connect(_note_unhandled)

    def _begin(
        self, method: str, path: str, scheme: str, headers: Mapping[bytes, bytes]
    ) -> Lifecycle:
        callers_id = headers.get(b"x-request-id", b"").decode("latin-1")
        is_adopted = self._trust_request_id and USABLE_ID.fullmatch(callers_id)
        request_id = callers_id if is_adopted else str(uuid.uuid4())
        work = Work(request_id, self._catalogue, keys_in(headers))
        # A service may serve a protocol below a prefix of its own.
        work.route, _ = PROTOCOLS.find_route(method, path[max(path.find("/v1/"), 0) :])
        protocol = work.protocol = PROTOCOLS.of_caller(work.route, headers)
        work.fold_message = self._fold_message == "always" or (
            self._fold_message == "sdk"
            and (bool(protocol and protocol.always_folds) or _is_stock_sdk(headers))
        )
        attempt = headers.get(b"x-stainless-retry-count", b"")
        work.attempt = int(attempt) if len(attempt) < 4 and attempt.isdigit() else None
        lifecycle = Lifecycle(work)
        lifecycle.method = method if method in _METHODS else "_OTHER"
        # The scrubber finds the caller's keys through the current work.
        token = current_work.set(work)
        try:
            if callers_id and not is_adopted:
                work.client_request_id = scrubbed_excerpt(callers_id)
            if path not in self._untraced:
                self._open_span(lifecycle, path, scheme, headers)
        finally:
            current_work.reset(token)
        return lifecycle

    def _open_span(
        self, lifecycle: Lifecycle, path: str, scheme: str, headers: Mapping[bytes, bytes]
    ) -> None:
        work = lifecycle.work
        known = {attributes.REQUEST_ID: work.id, attributes.WORK: "request"}
        if work.client_request_id:
            known[attributes.CLIENT_REQUEST_ID] = work.client_request_id
        if _opened_by_other_instrumentation(outer := trace.get_current_span()):
            lifecycle.adopt_span(outer, known)
            return
        parent = None
        if b"traceparent" in headers or b"baggage" in headers:
            carrier = {
                name.decode("latin-1"): text.decode("latin-1")
                for name, text in headers.items()
                if len(text) <= _MAX_HEADER_BYTES
            }
            parent = propagate.extract(carrier)
        known["http.request.method"] = lifecycle.method
        known["url.scheme"] = scheme
        is_known_path = work.route and path == work.route.path
        known["url.path"] = path if is_known_path else scrubbed_excerpt(path)
        name = lifecycle.method.replace("_OTHER", "HTTP")
        lifecycle.open_span(self.tracer, name, SpanKind.SERVER, known, parent)


def keys_in(headers: Mapping[bytes, bytes]) -> tuple[str, ...]:
    """The API keys among headers whose names are in lower case."""
    return tuple(
        word.decode("latin-1")
        for name in _KEY_HEADERS
        if name in headers
        for word in headers[name][:_MAX_HEADER_BYTES].split(maxsplit=4)[:4]
        if len(word) >= _MIN_SECRET_LENGTH
    )


def _note_unhandled(*_: object, **__: object) -> None:
    error = sys.exception()
    if (work := current_work.get()) and isinstance(error, Exception):
        work.unhandled = error


def _is_stock_sdk(headers: Mapping[bytes, bytes]) -> bool:
    agent = headers.get(b"user-agent", b"")[:300]
    return b"x-stainless-lang" in headers or _SDK_AGENT.search(agent) is not None


def _opened_by_other_instrumentation(span: Span) -> bool:
    return (
        span.is_recording()
        and getattr(span, "kind", None) is SpanKind.SERVER
        and attributes.REQUEST_ID not in getattr(span, "attributes", ())
    )
