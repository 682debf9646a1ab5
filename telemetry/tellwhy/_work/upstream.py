"""What a service that calls a provider needs in order to answer as our gateway does."""

from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator
from typing import overload

from tellwhy._diagnosis.describe import transport_code
from tellwhy._diagnosis.exceptions import diagnose_exception, diagnose_transport
from tellwhy._diagnosis.headers import Headers
from tellwhy._diagnosis.response import ResponseReader
from tellwhy._diagnosis.result import Diagnosis
from tellwhy._errors.failure import Failure
from tellwhy._scrubbing import scrub
from tellwhy._verdict.judge import Evidence
from tellwhy._verdict.wording import failure_from_evidence
from tellwhy._work.endpoints import is_of_other_service
from tellwhy._work.envelope import answerable, error_event
from tellwhy._work.work import Work, current_work


def failure_from_upstream(
    status: int, body: bytes | str, headers: Headers | None = None, *, request: bytes | None = None
) -> Failure | None:
    """What to tell your customer of a provider's response, or None if it is a success.

    With the `request` that you sent, what the provider repeats of it is not believed or recorded.
    """
    reader = ResponseReader(status, headers, request=request).read(body)
    if reader.failure:
        return provider_failure(reader.failure, status, reader.request_id)
    return None


def failure_from_exception(error: BaseException) -> Failure | None:
    """The same for what a provider's SDK raised, or httpx for a model call. Otherwise None."""
    found = diagnose_exception(error)
    return provider_failure(*found) if found and not is_of_other_service(error) else None


def provider_failure(diagnosis: Diagnosis, status: int | None, request_id: str | None) -> Failure:
    work = current_work.get() or Work("")
    work.upstream_request_id = request_id and scrub(request_id)
    evidence = Evidence("provider", diagnosis, status, "own" if work.own_key else "shared")
    return failure_from_evidence(evidence, work.plan)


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

    An error, a cut or an early end becomes a last event that holds the envelope. An error before
    the first event gets its real status, and behind `Middleware` a silent stream is kept alive.
    """
    guard = _StreamGuard(request)
    return guard.relay(chunks) if isinstance(chunks, Iterable) else guard.relay_async(chunks)


class _StreamGuard:
    def __init__(self, sent: bytes | None) -> None:
        self._reader = ResponseReader(200, {"content-type": "text/event-stream"}, request=sent)
        self._work = current_work.get() or Work("")
        self._work.stream, self._work.keep_alive_s = self._reader, Work.DEFAULT_KEEP_ALIVE_S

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
        failure = self._work.failure = answerable(provider_failure(diagnosis, 200, None))
        return error_event(failure, self._work)
