"""The door for Django's `MIDDLEWARE` list. Django is imported only once it makes the middleware."""

import asyncio
from collections.abc import AsyncIterator
from importlib import import_module
from itertools import chain, islice
from typing import Any

from tellwhy._errors.failure import Failure
from tellwhy._work.envelope import ID_HEADERS, error_response
from tellwhy._work.http import WORK_KEY, HttpDoor
from tellwhy._work.lifecycle import Lifecycle
from tellwhy._work.upstream import failure_from_exception
from tellwhy._work.work import current_work
from tellwhy._work.wsgi import (
    Body,
    headers_in,
    is_plain_event_stream,
    last_event,
    survives_envelope,
)


class DjangoMiddleware(HttpDoor):
    """Put `"tellwhy.DjangoMiddleware"` first in `MIDDLEWARE`. It works under WSGI and ASGI.

    It does what `Middleware` does, and takes the same options from the setting `TELLWHY`, a dict.
    """

    sync_capable = async_capable = True

    def __init__(self, get_response: Any) -> None:
        settings, asgiref = import_module("django.conf").settings, import_module("asgiref.sync")
        super().__init__(get_response, **getattr(settings, "TELLWHY", {}))
        self._is_async = asgiref.iscoroutinefunction(get_response)
        if self._is_async:
            asgiref.markcoroutinefunction(self)

    def __call__(self, request: Any) -> Any:
        if WORK_KEY in getattr(request, "scope", request.META):
            return self.app(request)
        headers = headers_in(request.META)
        lifecycle = self._begin(request.method, request.path, request.scheme, headers)
        request.META[WORK_KEY], lifecycle.work.make_response = True, _as_django_response
        if self._is_async:
            return self._call_async(lifecycle, request)
        with lifecycle:
            try:
                response = self.app(request)
                if _is_guarded(lifecycle, response):
                    _read_first_chunk(lifecycle, request, response)
            except BaseException:
                lifecycle.is_cancelled = True
                lifecycle.end()
                raise
            return _answer(lifecycle, request, response)

    def process_exception(self, _request: Any, error: Exception) -> Any:
        """Answer a failure before Django reports it as a crash. The rest stay Django's."""
        work = current_work.get()
        if not work or work.make_response is not _as_django_response:
            return None
        if isinstance(error, Failure):
            return error_response(error)
        failure = failure_from_exception(error)
        return failure and error_response(work.call_failure or failure)

    async def _call_async(self, lifecycle: Lifecycle, request: Any) -> Any:
        with lifecycle:
            try:
                response = await self.app(request)
                if _is_guarded(lifecycle, response) and response.is_async:
                    await _read_first_chunk_async(lifecycle, response)
            except BaseException:
                lifecycle.is_cancelled = True
                lifecycle.end()
                raise
            return _answer(lifecycle, request, response)


def _is_guarded(lifecycle: Lifecycle, response: Any) -> bool:
    return bool(lifecycle.work.stream and response.streaming)


def _read_first_chunk(lifecycle: Lifecycle, request: Any, response: Any) -> None:
    """Before the headers leave, so that an early error gets its real status."""
    if not response.is_async:
        chunks = iter(response.streaming_content)
        try:
            response.streaming_content = chain(list(islice(chunks, 1)), chunks)
        except Exception as error:
            lifecycle.caught(error)
    elif hasattr(request, "scope"):
        # Under ASGI, Django runs us in a thread if a middleware after us is not asynchronous.
        import_module("asgiref.sync").async_to_sync(_read_first_chunk_async)(lifecycle, response)


async def _read_first_chunk_async(lifecycle: Lifecycle, response: Any) -> None:
    chunks = aiter(response.streaming_content)
    try:
        response.streaming_content = _chained(await anext(chunks, b""), chunks)
    except Exception as error:
        lifecycle.caught(error)


def _answer(lifecycle: Lifecycle, request: Any, response: Any) -> Any:
    work = lifecycle.work
    if request.resolver_match:
        lifecycle.http_route = "/" + request.resolver_match.route.removeprefix("^")
    if work.unhandled and response.status_code == 500:
        response = _replaced(response, lifecycle.caught(work.unhandled))
    elif _is_guarded(lifecycle, response) and work.failure:
        response = _replaced(response, work.failure)
    elif response.status_code < 400:
        # The view made an error response, and then found a way to succeed.
        work.failure = None
    work.status = response.status_code
    for name in ID_HEADERS:
        response[name] = work.id
    # A file stays unwrapped, so that the server can use `sendfile`.
    if not response.streaming or getattr(response, "file_to_stream", None):
        lifecycle.end()
    elif response.is_async:
        is_event_stream = is_plain_event_stream(response.items())
        response.streaming_content = _async_body(
            lifecycle, response.streaming_content, is_event_stream=is_event_stream
        )
    else:
        headers = list(response.items())
        response.streaming_content = Body(lifecycle, response.streaming_content, headers)
    return response


def _replaced(response: Any, failure: Failure) -> Any:
    envelope = error_response(failure)
    for name, value in response.items():
        if survives_envelope(name):
            envelope.setdefault(name, value)
    envelope.cookies = response.cookies
    return envelope


async def _chained(first: bytes, rest: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    yield first
    async for chunk in rest:
        yield chunk


async def _async_body(
    lifecycle: Lifecycle, chunks: AsyncIterator[bytes], *, is_event_stream: bool
) -> AsyncIterator[bytes]:
    try:
        while not lifecycle.work.finished:
            with lifecycle:
                try:
                    chunk = await anext(chunks)
                except StopAsyncIteration:
                    return
                except Exception as error:
                    if not (event := last_event(lifecycle, error, is_event_stream=is_event_stream)):
                        raise
                    chunk = event
            yield chunk
    except (asyncio.CancelledError, GeneratorExit):
        lifecycle.is_cancelled = True
        raise
    finally:
        with lifecycle:
            lifecycle.end()


def _as_django_response(body: bytes, status: int, headers: dict[str, str]) -> object:
    return import_module("django.http").HttpResponse(body, status=status, headers=headers)
