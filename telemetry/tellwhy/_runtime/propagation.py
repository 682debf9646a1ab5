"""The current request, carried into threads and into calls through httpx and httpx2."""

import os
import re
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import Context, copy_context
from fnmatch import fnmatchcase
from functools import cache, partial, wraps
from importlib import import_module
from types import ModuleType
from typing import Any

from opentelemetry.trace import Span
from wrapt import register_post_import_hook, wrap_function_wrapper

from tellwhy._attributes import REQUEST_ID
from tellwhy._context import current_request, request_id


@cache
def follow_threads() -> None:
    start = threading.Thread.start
    submit: Callable[..., Any] = ThreadPoolExecutor.submit

    @wraps(start)
    def start_in_request(self: threading.Thread) -> None:
        if current_request.get() is not None:
            self.run = partial(copy_context().run, self.run)  # type: ignore[method-assign]
        start(self)

    @wraps(submit)
    def submit_in_request(self: ThreadPoolExecutor, job: Any, /, *args: Any, **kwargs: Any) -> Any:
        if current_request.get() is None:
            return submit(self, job, *args, **kwargs)
        # The job belongs to the request. A worker thread that this call starts does not.
        return Context().run(submit, self, partial(copy_context().run, job), *args, **kwargs)

    threading.Thread.start = start_in_request  # type: ignore[method-assign]
    ThreadPoolExecutor.submit = submit_in_request  # type: ignore[assignment, method-assign]


_HEADER = "x-request-id"
_INSTRUMENTATION = "opentelemetry.instrumentation.httpx"
_INSTRUMENTORS = {"httpx": "HTTPXClientInstrumentor", "httpx2": "HTTPX2ClientInstrumentor"}
_DEFAULT_PORTS = {"http": 80, "https": 443}
_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_HOST = re.compile(r"(?:https?://)?([\w.*:\[\]-]+)/?")

_forward_to: tuple[str, ...] = ()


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


def trace_outgoing_calls(forward_to: tuple[str, ...]) -> None:
    global _forward_to
    _forward_to = forward_to
    _watch_imports()


@cache
def _watch_imports() -> None:
    """A process that never imports a client does not pay for its instrumentation."""
    os.environ.setdefault("OTEL_SEMCONV_STABILITY_OPT_IN", "http")
    for client in _INSTRUMENTORS:
        register_post_import_hook(_wrap_transports, client)
    for module in (*_INSTRUMENTORS, _INSTRUMENTATION):
        register_post_import_hook(_instrument, module)


def _instrument(_imported: ModuleType) -> None:
    # The instrumentation imports both clients, so it may be half loaded here. Its own hook follows.
    instrumentation = import_module(_INSTRUMENTATION)
    for client, name in _INSTRUMENTORS.items():
        if hasattr(sys.modules.get(client), "HTTPTransport") and hasattr(instrumentation, name):
            instrumentor = getattr(instrumentation, name)()
            if not instrumentor.is_instrumented_by_opentelemetry:
                instrumentor.instrument(
                    response_hook=_adopt_id,
                    async_response_hook=_adopt_id_async,
                    skip_dep_check=True,
                )


def _adopt_id(span: Span, _request: object, response: Any) -> None:
    """Outside any request, as in a worker, the call belongs to the request that it caused."""
    answered = response.headers.get(_HEADER, "")
    if request_id() is None and _UUID.fullmatch(answered):
        span.set_attribute(REQUEST_ID, answered)


async def _adopt_id_async(span: Span, request: object, response: Any) -> None:
    _adopt_id(span, request, response)


def _wrap_transports(client: ModuleType) -> None:
    wrap_function_wrapper(client, "HTTPTransport.handle_request", _send)
    wrap_function_wrapper(client, "AsyncHTTPTransport.handle_async_request", _send_async)


def _send(send: Callable[..., Any], _transport: object, args: Any, kwargs: Any) -> Any:
    with _forwarding(*args, **kwargs):
        return send(*args, **kwargs)


async def _send_async(send: Callable[..., Any], _transport: object, args: Any, kwargs: Any) -> Any:
    with _forwarding(*args, **kwargs):
        return await send(*args, **kwargs)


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
    names = (url.host, f"{url.host}:{url.port or _DEFAULT_PORTS.get(url.scheme)}")
    return any(fnmatchcase(name, listed) for listed in _forward_to for name in names)
