"""The current request, carried into threads and into calls through httpx and httpx2."""

import os
import queue
import re
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import Context, copy_context
from fnmatch import fnmatchcase
from functools import cache, partial, wraps
from importlib import import_module
from typing import Any

from opentelemetry import context, trace
from wrapt import ObjectProxy, register_post_import_hook

from tellwhy._attributes import REQUEST_ID
from tellwhy._context import TelemetryContext, telemetry_context
from tellwhy._errors.context import request_id
from tellwhy._runtime.state import RUNTIME

# A thread that is older than this, and whose request has ended, is taken for a long-lived one.
MAX_SHORT_THREAD_S = 3.0

_HEADER = "x-request-id"
_SEMCONV = "OTEL_SEMCONV_STABILITY_OPT_IN"
_INSTRUMENTATION = "opentelemetry.instrumentation.httpx"
_INSTRUMENTORS = {"httpx": "HTTPXClientInstrumentor", "httpx2": "HTTPX2ClientInstrumentor"}
_DEFAULT_PORTS = {"http": 80, "https": 443}
_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_HOST = re.compile(r"(?:https?://)?([\w.*:\[\]-]+)/?")


def install() -> None:
    RUNTIME.patch(threading.Thread, "start", _starting_in_request)
    RUNTIME.patch(ThreadPoolExecutor, "submit", _submitting_in_request)
    RUNTIME.patch(queue.Queue, "get", _noticing_consumers)
    if _SEMCONV not in os.environ:
        os.environ[_SEMCONV] = "http"
        RUNTIME.undo.callback(os.environ.pop, _SEMCONV, None)
    _watch_imports()
    _instrument_clients()


class _LentRequest(ObjectProxy):  # type: ignore[type-arg]
    """A request as a thread that it started sees it: false once the thread has outlived it.

    Nothing can change a thread's context from outside, so the value itself expires. Its keys stay
    within the scrubber's reach, because the thread may still hold them.
    """

    def __init__(self, request: TelemetryContext) -> None:
        super().__init__(request)
        self._self_short_until = time.monotonic() + MAX_SHORT_THREAD_S

    def __bool__(self) -> bool:
        request = self.__wrapped__
        return bool(request) and (not request.finished or time.monotonic() < self._self_short_until)

    def mark_long_lived(self) -> None:
        self._self_short_until = 0


class _LentSpan(ObjectProxy):  # type: ignore[type-arg]
    """The span that started a thread. It is a parent for as long as the request is lent."""

    def __init__(self, span: trace.Span, request: _LentRequest) -> None:
        super().__init__(span)
        self._self_request = request

    def get_span_context(self) -> trace.SpanContext:
        span: trace.Span = self.__wrapped__ if self._self_request else trace.INVALID_SPAN
        return span.get_span_context()


def _starting_in_request(start: Callable[[threading.Thread], None]) -> object:
    @wraps(start)
    def start_in_request(self: threading.Thread) -> None:
        if RUNTIME.configuration and (request := telemetry_context.get()):
            lent = _LentRequest(request)
            span = _LentSpan(trace.get_current_span(), lent)
            self.run = partial(_run_in_request, self, self.run, lent, span)  # type: ignore[method-assign]
        start(self)

    return start_in_request


def _run_in_request(
    thread: threading.Thread, run: Callable[[], None], request: Any, span: Any
) -> None:
    # The thread would otherwise refer to itself, and hold its arguments until a collection.
    vars(thread).pop("run", None)
    telemetry_context.set(request)
    context.attach(trace.set_span_in_context(span))
    run()


def _noticing_consumers(get: Callable[..., Any]) -> object:
    @wraps(get)
    def get_as_consumer(self: queue.Queue[Any], *args: Any, **kwargs: Any) -> Any:
        request: Any = telemetry_context.get()
        # A thread that takes from a queue works for whoever fills it. A stack is a pool of sockets.
        if type(request) is _LentRequest and not isinstance(self, queue.LifoQueue):
            request.mark_long_lived()
        return get(self, *args, **kwargs)

    return get_as_consumer


def _submitting_in_request(submit: Callable[..., Any]) -> object:
    @wraps(submit)
    def submit_in_request(self: ThreadPoolExecutor, job: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not RUNTIME.configuration or telemetry_context.get() is None:
            return submit(self, job, *args, **kwargs)
        # The job belongs to the request. A worker thread that this call starts does not.
        return Context().run(submit, self, partial(copy_context().run, job), *args, **kwargs)

    return submit_in_request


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


@cache
def _watch_imports() -> None:
    """A process that never imports a client does not pay for its instrumentation."""
    for module in (*_INSTRUMENTORS, _INSTRUMENTATION):
        register_post_import_hook(_instrument_clients, module)


def _instrument_clients(_imported: object = None) -> None:
    for name, instrumentor_name in _INSTRUMENTORS.items():
        client: Any = sys.modules.get(name)
        if not (RUNTIME.configuration and hasattr(client, "HTTPTransport")):
            continue
        RUNTIME.patch(client.HTTPTransport, "handle_request", _sending_id)
        RUNTIME.patch(client.AsyncHTTPTransport, "handle_async_request", _sending_id_async)
        # The instrumentation imports both clients, so it may be half loaded. Its own hook follows.
        instrumentor_class = getattr(import_module(_INSTRUMENTATION), instrumentor_name, None)
        instrumentor = instrumentor_class() if instrumentor_class else None
        if instrumentor and not instrumentor.is_instrumented_by_opentelemetry:
            instrumentor.instrument(
                response_hook=_adopt_id, async_response_hook=_adopt_id_async, skip_dep_check=True
            )
            RUNTIME.undo.callback(instrumentor.uninstrument)


def _adopt_id(span: trace.Span, _request: object, response: Any) -> None:
    """Outside any request, as in a worker, the call belongs to the request that it caused."""
    answered = response.headers.get(_HEADER, "")
    if request_id() is None and _UUID.fullmatch(answered):
        span.set_attribute(REQUEST_ID, answered)


async def _adopt_id_async(span: trace.Span, request: object, response: Any) -> None:
    _adopt_id(span, request, response)


def _sending_id(send: Any) -> object:
    @wraps(send)
    def handle_request(self: object, request: Any) -> Any:
        with _forwarding(request):
            return send.__get__(self)(request)

    return handle_request


def _sending_id_async(send: Any) -> object:
    @wraps(send)
    async def handle_async_request(self: object, request: Any) -> Any:
        with _forwarding(request):
            return await send.__get__(self)(request)

    return handle_async_request


@contextmanager
def _forwarding(request: Any) -> Iterator[None]:
    current = request_id()
    if current is None or _HEADER in request.headers or not _is_listed(request.url):
        yield
        return
    request.headers[_HEADER] = current
    try:
        yield
    finally:
        # A redirect copies the headers, and may lead to a host that is not listed.
        del request.headers[_HEADER]


def _is_listed(url: Any) -> bool:
    hosts = RUNTIME.configuration.forward_request_id_to if RUNTIME.configuration else ()
    names = (url.host, f"{url.host}:{url.port or _DEFAULT_PORTS.get(url.scheme)}")
    return any(fnmatchcase(name, listed) for listed in hosts for name in names)
