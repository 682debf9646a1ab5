"""Patches httpx and httpx2, once the app has imported them.

Model calls are watched at the client, which sees every transport and the decoded body. Other
requests get a plain span at the network transport, which sees each redirect by itself.
"""

import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from fnmatch import fnmatchcase
from functools import cache, wraps
from typing import Any, Self

from opentelemetry import context, propagate, trace
from opentelemetry.trace import SpanKind, StatusCode
from wrapt import register_post_import_hook

from tellwhy import _attributes as attributes
from tellwhy._diagnosis.describe import describe_failure
from tellwhy._errors.context import request_id
from tellwhy._runtime.state import RUNTIME, report_drop
from tellwhy._work.calls import UUID, ModelCall, http_attributes, port_of
from tellwhy._work.endpoints import model_endpoint
from tellwhy._work.taps import watch_body

# Each client's module, and the class in OpenTelemetry's instrumentation for it.
_CLIENTS = {"httpx": "HTTPXClientInstrumentor", "httpx2": "HTTPX2ClientInstrumentor"}
_HEADER = "x-request-id"
_HOST = re.compile(r"(?:https?://)?([\w.*:\[\]-]+)/?")
_IN_MODEL_CALL = context.create_key("tellwhy.model_call")
_tracer = trace.get_tracer("tellwhy")


def install() -> None:
    _watch_imports()
    _wrap_clients()


@cache
def _watch_imports() -> None:
    for name in _CLIENTS:
        register_post_import_hook(_wrap_clients, name)


def _wrap_clients(_imported: object = None) -> None:
    for name in _CLIENTS:
        module: Any = sys.modules.get(name)
        if RUNTIME.configuration and hasattr(module, "HTTPTransport"):
            RUNTIME.patch(module.Client, "send", _watching)
            RUNTIME.patch(module.AsyncClient, "send", _watching_async)
            RUNTIME.patch(module.HTTPTransport, "handle_request", _tracing)
            RUNTIME.patch(module.AsyncHTTPTransport, "handle_async_request", _tracing_async)


def _watching(send: Any) -> object:
    @wraps(send)
    def watched_send(self: object, request: Any, **options: Any) -> Any:
        if not (call := _begin_call(self, request)):
            return send.__get__(self)(request, **options)
        with _Sending(call, self, request, is_async=False) as sending:
            response = send.__get__(self)(request, **options)
        sending.returned(response)
        return response

    return watched_send


def _watching_async(send: Any) -> object:
    @wraps(send)
    async def watched_send(self: object, request: Any, **options: Any) -> Any:
        if not (call := _begin_call(self, request)):
            return await send.__get__(self)(request, **options)
        with _Sending(call, self, request, is_async=True) as sending:
            response = await send.__get__(self)(request, **options)
        sending.returned(response)
        return response

    return watched_send


def _begin_call(client: object, request: Any) -> ModelCall | None:
    if not RUNTIME.configuration or RUNTIME.thread.exporting or context.get_value(_IN_MODEL_CALL):
        return None
    try:
        endpoint = model_endpoint(request)
        # Starlette's test client calls the app itself.
        if endpoint and type(client).__name__ != "TestClient":
            return ModelCall(endpoint, request, is_traced=not _is_suppressed())
    except Exception as error:
        report_drop("spans", "invalid", error)
    return None


class _Sending:
    """A model call while it is inside the client's `send`."""

    def __init__(self, call: ModelCall, client: Any, request: Any, *, is_async: bool) -> None:
        self._call, self._client, self._request, self._is_async = call, client, request, is_async
        self._watched: object = None

    def __enter__(self) -> Self:
        inside, span = context.set_value(_IN_MODEL_CALL, self), self._call.span
        if span.get_span_context().is_valid:
            inside = trace.set_span_in_context(span, inside)
            propagate.inject(self._request.headers, inside)
        self._token = context.attach(inside)
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if error is not None:
            self._call.end(error)
        context.detach(self._token)

    def arrived(self, request: Any, response: Any) -> None:
        """If a response hook raises, as `raise_for_status` does, `send` drops the error's body."""
        is_first_error = response.status_code >= 400 and self._watched is None
        if is_first_error and request is self._request and self._client.event_hooks["response"]:
            self._watched = response
            watch_body(self._call, response, is_async=self._is_async, request=request)

    def returned(self, response: Any) -> None:
        call: ModelCall | None = self._call
        if response is self._watched:
            return
        if self._watched is not None:
            # An auth flow or a retrying transport has made another attempt.
            self._call.end()
            call = _begin_call(self._client, self._request)
        if call:
            watch_body(call, response, is_async=self._is_async)


def _tracing(handle: Any) -> object:
    @wraps(handle)
    def handle_request(self: object, request: Any) -> Any:
        with _forwarding_id(request), _plain_span(request) as span:
            return _noted(span, request, handle.__get__(self)(request))

    return handle_request


def _tracing_async(handle: Any) -> object:
    @wraps(handle)
    async def handle_async_request(self: object, request: Any) -> Any:
        with _forwarding_id(request), _plain_span(request) as span:
            return _noted(span, request, await handle.__get__(self)(request))

    return handle_async_request


def _plain_span(request: Any) -> AbstractContextManager[trace.Span]:
    is_ours = RUNTIME.configuration and not RUNTIME.thread.exporting
    if not is_ours or context.get_value(_IN_MODEL_CALL) or _is_traced_elsewhere(request):
        return nullcontext(trace.INVALID_SPAN)
    return _client_span(request)


@contextmanager
def _client_span(request: Any) -> Iterator[trace.Span]:
    # An exception's own text can quote a header, and with it a key.
    with _tracer.start_as_current_span(
        request.method,
        kind=SpanKind.CLIENT,
        attributes=http_attributes(request),
        record_exception=False,
        set_status_on_exception=False,
    ) as span:
        propagate.inject(request.headers)
        try:
            yield span
        except Exception as error:
            span.set_attribute(attributes.ERROR_TYPE, type(error).__name__)
            span.set_status(StatusCode.ERROR, describe_failure(error))
            raise


def _noted(span: trace.Span, request: Any, response: Any) -> Any:
    if isinstance(sending := context.get_value(_IN_MODEL_CALL), _Sending):
        sending.arrived(request, response)
    if span.is_recording():
        span.set_attribute("http.response.status_code", response.status_code)
        if response.status_code >= 400:
            span.set_attribute(attributes.ERROR_TYPE, str(response.status_code))
            span.set_status(StatusCode.ERROR)
        # Outside any work, the call belongs to the request that it caused.
        if request_id() is None and UUID.fullmatch(answered := response.headers.get(_HEADER, "")):
            span.set_attribute(attributes.REQUEST_ID, answered)
    return response


def _is_suppressed() -> bool:
    """Whether the caller has asked OpenTelemetry's instrumentations for no HTTP span."""
    utils = sys.modules.get("opentelemetry.instrumentation.utils")
    return not getattr(utils, "is_http_instrumentation_enabled", lambda: True)()


def _is_traced_elsewhere(request: object) -> bool:
    name = _CLIENTS.get(type(request).__module__.partition(".")[0], "")
    stock = getattr(sys.modules.get("opentelemetry.instrumentation.httpx"), name, None)
    return _is_suppressed() or bool(stock and stock().is_instrumented_by_opentelemetry)


def parse_hosts(hosts: Iterable[str]) -> tuple[str, ...]:
    if isinstance(hosts, str):
        raise TypeError(f"forward_request_id_to takes a list of hosts: [{hosts!r}].")
    return tuple(map(_parse_host, hosts))


def _parse_host(host: str) -> str:
    if not (match := _HOST.fullmatch(host.strip().lower())):
        raise ValueError(
            "forward_request_id_to takes hosts with no path or password, such as "
            "'billing.internal', 'localhost:8001' or '*.svc.cluster.local'."
        )
    return match[1].replace("[", "").replace("]", "")


def _forwarding_id(request: Any) -> AbstractContextManager[None]:
    current = request_id()
    if current is None or not _is_listed(request.url) or _HEADER in request.headers:
        return nullcontext()
    return _with_id_header(request, current)


@contextmanager
def _with_id_header(request: Any, current: str) -> Iterator[None]:
    request.headers[_HEADER] = current
    try:
        yield
    finally:
        # A redirect copies the headers, and may lead to a host that is not listed.
        del request.headers[_HEADER]


def _is_listed(url: Any) -> bool:
    hosts = RUNTIME.configuration.forward_request_id_to if RUNTIME.configuration else ()
    if not hosts:
        return False
    names = (url.host, f"{url.host}:{port_of(url)}")
    return any(fnmatchcase(name, listed) for listed in hosts for name in names)
