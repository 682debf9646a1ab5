"""Reading a model call's body as the app reads it. The app gets the same bytes and errors."""

import contextlib
import sys
import time
from collections.abc import AsyncIterator, Iterator
from functools import cache
from typing import Any

from tellwhy._runtime.state import report_drop
from tellwhy._work.calls import ModelCall

# An error's body follows its headers at once, or is not worth waiting for.
_UNREAD_ERROR_WAIT_S = 0.25
_MAX_COMPRESSED_BYTES = 16 << 20


def watch_body(call: ModelCall, response: Any, *, is_async: bool, request: Any = None) -> None:
    """`request` is for a response that comes straight from a transport, and so has none yet."""
    try:
        call.responded(response.status_code, response.headers)
        if response.is_closed:
            call.read(response.content)
            call.end(is_whole=True)
            return
        call.feed(b"")
        kind: type = type(response)
        response.stream = _tap_class(kind, is_async)(call, request or response.request, response)
    except Exception as error:
        report_drop("spans", "invalid", error)
        call.end()


@cache
def _tap_class(response_class: type, is_async: bool) -> Any:
    """httpx and httpx2 each check a stream against base classes of their own."""
    module = sys.modules[response_class.__mro__[-2].__module__.partition(".")[0]]
    bases = (_AsyncTap, module.AsyncByteStream) if is_async else (_Tap, module.SyncByteStream)
    return type("TappedStream", bases, {})


class _Watcher:
    def __init__(self, call: ModelCall, request: Any, response: Any) -> None:
        self._call = call
        self._stream = response.stream
        self._is_begun = False
        self._extensions = request.extensions
        self._response_class = type(response)
        self._encoding = response.headers.get("content-encoding", "identity")
        # httpx decodes above the stream, so a compressed body is read once it has ended.
        self._compressed = bytearray()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _keep_compressed(self, chunk: bytes) -> None:
        if len(self._compressed) < _MAX_COMPRESSED_BYTES:
            self._compressed += chunk
        self._call.saw_output()

    def _end(self, error: BaseException | None = None, *, is_whole: bool = False) -> None:
        if (body := self._compressed) and not self._call.has_ended:
            self._compressed = bytearray()
            is_whole &= len(body) < _MAX_COMPRESSED_BYTES
            try:
                headers = {"content-encoding": self._encoding}
                decoded = self._response_class(200, headers=headers, content=bytes(body)).content
                self._call.read(decoded)
            except Exception as undecodable:
                error = error or (undecodable if is_whole else None)
        self._call.end(error, is_whole=is_whole)

    @contextlib.contextmanager
    def _reading_unread_error(self) -> Iterator[float]:
        """The app has closed an error without reading it, and the cause is in its body."""
        timeouts = self._extensions.get("timeout", {})
        self._extensions["timeout"] = {**timeouts, "read": _UNREAD_ERROR_WAIT_S}
        try:
            # The status alone is diagnosed if the body cannot be read.
            with contextlib.suppress(Exception):
                yield time.monotonic() + _UNREAD_ERROR_WAIT_S
        finally:
            self._extensions["timeout"] = timeouts

    @property
    def _has_unread_error(self) -> bool:
        return self._call.has_error_status and not self._is_begun


class _Tap(_Watcher):
    def __iter__(self) -> Iterator[bytes]:
        self._is_begun, call = True, self._call
        take = call.feed if self._encoding == "identity" else self._keep_compressed
        try:
            call.waiting_since = time.monotonic()
            for chunk in self._stream:
                take(chunk)
                yield chunk
                call.waiting_since = time.monotonic()
        except BaseException as error:
            self._end(error)
            raise
        self._end(is_whole=True)

    def close(self) -> None:
        try:
            if self._has_unread_error:
                with self._reading_unread_error() as deadline:
                    for _ in self:
                        if self._call.has_ended or time.monotonic() > deadline:
                            break
        finally:
            self._end()
            self._stream.close()


class _AsyncTap(_Watcher):
    async def __aiter__(self) -> AsyncIterator[bytes]:
        self._is_begun, call = True, self._call
        take = call.feed if self._encoding == "identity" else self._keep_compressed
        try:
            call.waiting_since = time.monotonic()
            async for chunk in self._stream:
                take(chunk)
                yield chunk
                call.waiting_since = time.monotonic()
        except BaseException as error:
            self._end(error)
            raise
        self._end(is_whole=True)

    async def aclose(self) -> None:
        try:
            if self._has_unread_error:
                with self._reading_unread_error() as deadline:
                    async with contextlib.aclosing(aiter(self)) as chunks:  # type: ignore[type-var]
                        async for _ in chunks:
                            if self._call.has_ended or time.monotonic() > deadline:
                                break
        finally:
            self._end()
            await self._stream.aclose()
