"""What a service that calls a provider needs in order to answer as our gateway does."""

import math
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator
from typing import overload

from tellwhy._asgi.record import UpstreamCall
from tellwhy._asgi.response import answerable, error_event
from tellwhy._context import RequestContext, current_request
from tellwhy._diagnosis.describe import transport_code
from tellwhy._diagnosis.exceptions import diagnose_exception, diagnose_transport
from tellwhy._diagnosis.headers import Headers, upstream_request_id
from tellwhy._diagnosis.response import ResponseReader
from tellwhy._diagnosis.result import Diagnosis
from tellwhy._errors.failure import Failure
from tellwhy._errors.reasons import GatewayReason
from tellwhy._errors.verdict import Key, Plan, failure_for, lacks_route
from tellwhy._scrubbing import scrub

KEEP_ALIVE_S = 15.0


def set_account(
    id: str, *, own_key: bool = False, trialing: bool = False, limit_usd: float | None = None
) -> None:
    """Say whose request is being served. Outside `Middleware` it does nothing.

    `own_key` says that the upstream key is this account's alone, so that a spent quota is its
    allowance and not your bill. `trialing` and `limit_usd` word that sentence and its event.
    """
    if limit_usd is not None and not 0 <= (limit_usd := float(limit_usd)) < math.inf:
        raise ValueError("limit_usd is an amount of dollars, zero or more.")
    if request := current_request.get():
        request.account_id, request.own_key = str(id), bool(own_key)
        request.plan = Plan(bool(trialing), limit_usd)


def failure_from_upstream(
    status: int, body: bytes | str, headers: Headers | None = None, *, request: bytes | None = None
) -> Failure | None:
    """What to tell your customer of a provider's response, or None if it is a success.

    With the `request` that you sent, what the provider repeats of it is not believed or recorded.
    """
    reader = ResponseReader(status, headers, request=request).read(body)
    if reader.failure:
        return _told(reader.failure, "response", status, headers)
    return None


def failure_from_exception(error: BaseException) -> Failure | None:
    """The same for what httpx or a provider's SDK raised. None for any other exception."""
    if not (found := diagnose_exception(error)):
        return None
    diagnosis, status, headers = found
    return _told(diagnosis, "response" if status else "transport", status, headers)


@overload
def guard_stream(
    chunks: AsyncIterable[bytes] | AsyncIterable[str], *, request: bytes | None = None
) -> AsyncIterator[bytes]: ...
@overload
def guard_stream(
    chunks: Iterable[bytes] | Iterable[str], *, request: bytes | None = None
) -> Iterator[bytes]: ...
def guard_stream(
    chunks: AsyncIterable[bytes | str] | Iterable[bytes | str], *, request: bytes | None = None
) -> AsyncIterator[bytes] | Iterator[bytes]:
    """Relay the body of a provider's event stream, whole event by whole event.

    An error, a cut or an early end becomes a last event that holds the envelope. Under
    `Middleware`, an error before the first event gets its real status, and a silent stream is
    kept alive.
    """
    guard = _StreamGuard(request)
    return guard.relay(chunks) if isinstance(chunks, Iterable) else guard.relay_async(chunks)


class _StreamGuard:
    def __init__(self, sent: bytes | None) -> None:
        self._reader = ResponseReader(200, {"content-type": "text/event-stream"}, request=sent)
        self._request = current_request.get() or RequestContext("")
        self._request.stream, self._request.keep_alive_s = self._reader, KEEP_ALIVE_S

    def relay(self, chunks: Iterable[bytes | str]) -> Iterator[bytes]:
        try:
            for chunk in chunks:
                if good := self._feed(chunk):
                    yield good
                if self._reader.done:
                    break
        except Exception as error:
            yield self._after_cut(error)
        else:
            yield self._after_end()
        finally:
            getattr(chunks, "close", lambda: None)()

    async def relay_async(self, chunks: AsyncIterable[bytes | str]) -> AsyncIterator[bytes]:
        try:
            async for chunk in chunks:
                if good := self._feed(chunk):
                    yield good
                if self._reader.done:
                    break
        except Exception as error:
            yield self._after_cut(error)
        else:
            yield self._after_end()
        finally:
            if close := getattr(chunks, "aclose", None):
                await close()

    def _feed(self, chunk: bytes | str) -> bytes:
        return self._reader.feed(
            chunk.encode(errors="replace") if isinstance(chunk, str) else chunk
        )

    def _after_end(self) -> bytes:
        rest = self._reader.close()
        return self._last_event(self._reader.failure) if self._reader.failure else rest

    def _after_cut(self, error: Exception) -> bytes:
        if self._reader.completion.ended:
            return b""
        if found := diagnose_exception(error):
            return self._last_event(found[0])
        if transport_code(error):
            return self._last_event(diagnose_transport(error))
        raise error

    def _last_event(self, diagnosis: Diagnosis) -> bytes:
        failure = self._request.failure = answerable(_told(diagnosis, "stream", 200, None))
        return error_event(failure, self._request)


def _told(
    diagnosis: Diagnosis, source: str, status: int | None, headers: Headers | None
) -> Failure:
    request = current_request.get() or RequestContext("")
    theirs = upstream_request_id(headers)
    request.calls[:] = [UpstreamCall(None, source, status, theirs and scrub(theirs))]
    reason = GatewayReason.WRONG_PATH if lacks_route(diagnosis, status) else None
    key: Key = "own" if request.own_key else "shared"
    return failure_for(diagnosis, key, request.plan or Plan(), reason=reason)
