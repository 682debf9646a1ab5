"""One attempt at a provider, from its request to the end of its body. There is no I/O here."""

import re
import time
from typing import Any

from msgspec.structs import replace
from opentelemetry import trace
from opentelemetry.trace import SpanKind, StatusCode

from tellwhy import _attributes as attributes
from tellwhy._diagnosis.exceptions import diagnose_exception
from tellwhy._diagnosis.response import ResponseReader
from tellwhy._diagnosis.result import Diagnosis
from tellwhy._record import Call
from tellwhy._runtime.export import flush_early
from tellwhy._runtime.state import report_drop
from tellwhy._scrubbing import scrub, scrubbed_excerpt
from tellwhy._work.endpoints import Endpoint
from tellwhy._work.http import keys_in
from tellwhy._work.lifecycle import account_attributes
from tellwhy._work.upstream import provider_failure
from tellwhy._work.work import Work, current_work

UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_BATCH_S = 0.5
_MAX_BATCH_BYTES = 64 << 10
_tracer = trace.get_tracer("tellwhy")


class ModelCall:
    """Tell it what happens, and `end` it. No fault in it reaches the app."""

    def __init__(self, endpoint: Endpoint, request: Any, *, is_traced: bool) -> None:
        self.has_ended = False
        self.span: trace.Span = trace.INVALID_SPAN
        # Since when the app has been waiting for output. None while it is not reading.
        self.waiting_since: float | None = time.monotonic()
        self._endpoint = endpoint
        self._request = request
        self._work = current_work.get()
        self._time, self._started_at = time.time(), time.monotonic()
        self._model = endpoint.model and scrubbed_excerpt(endpoint.model)
        self._reader: ResponseReader | None = None
        self._is_opaque = False
        self._first_output_s: float | None = None
        self._silent_s = self._batch_until = 0.0
        self._batch = bytearray()
        if is_traced:
            self._start_span()

    @property
    def has_error_status(self) -> bool:
        return bool(self._reader and not 200 <= self._reader.status < 300)

    def responded(self, status: int, headers: Any) -> None:
        route, body = self._endpoint.route, self._endpoint.body
        self._reader = ResponseReader(status, headers, route=route, request=body)
        self._is_opaque = self._reader.is_opaque

    def feed(self, chunk: bytes) -> None:
        """Once a stream flows, its tokens are read in batches, which takes half the CPU.

        A chunk that may be an error is read at once, because an SDK raises before it closes.
        """
        now, waiting_since, self.waiting_since = time.monotonic(), self.waiting_since, None
        if now < self._batch_until and len(self._batch) < _MAX_BATCH_BYTES:
            # `in` would first try the bytes as an integer, which costs more than the search.
            if chunk.find(b"error") < 0:
                self._batch += chunk
                return
        self._read_batch()
        if not self.read(chunk) and waiting_since is not None:
            self._silent_s += now - waiting_since
        if self._reader and self._reader.completion.is_answer:
            self._first_output_s = self._first_output_s or now - self._started_at
            self._batch_until = now + _BATCH_S
        if self._reader and self._reader.done:
            self.end(is_whole=True)

    def read(self, chunk: bytes) -> bool:
        """Read bytes whose time is not known. True if they held output, and not just a ping."""
        if not (reader := self._reader):
            return False
        events = reader.events
        try:
            if not self._is_opaque:
                reader.feed(chunk)
        except Exception as error:
            report_drop("spans", "invalid", error)
            self._is_opaque = True
        # JSON lines, as Ollama streams them, are no events. Blank lines are only padding.
        has_no_events = self._is_opaque or reader.is_stream is False
        if has_output := reader.events != events or (has_no_events and bool(chunk.strip())):
            self._silent_s = 0
        return has_output

    def _read_batch(self) -> None:
        if batch := bytes(self._batch):
            self._batch.clear()
            self.read(batch)

    def saw_output(self) -> None:
        """Bytes came that cannot be read yet."""
        self._silent_s, self.waiting_since = 0, None

    def end(self, error: BaseException | None = None, *, is_whole: bool = False) -> None:
        """With neither argument, the app has closed the response before its end."""
        if self.has_ended:
            return
        self.has_ended, self._batch_until = True, 0
        work = self._work or Work(self._id_of_answer())
        # A stream may end in another task or thread than the one that began it.
        token = current_work.set(work)
        try:
            self._read_batch()
            self._record(work, error, is_whole=is_whole)
        except Exception as fault:
            report_drop("spans", "invalid", fault)
        finally:
            self.span.end()
            current_work.reset(token)
            self._reader = self._request = None
        if not self._work:
            flush_early()

    def _record(self, work: Work, error: BaseException | None, *, is_whole: bool) -> None:
        reader, endpoint, now = self._reader, self._endpoint, time.monotonic()
        diagnosis, status, theirs = self._diagnose(error, is_whole=is_whole)
        completion = reader.completion if reader else None
        call = Call(
            self._time,
            now - self._started_at,
            model=self._model,
            operation=endpoint.route.operation,
            own_key=work.own_key,
            stream=endpoint.stream,
            first_output_s=self._first_output_s,
            status=status,
            request_id=theirs and scrub(theirs),
            input_tokens=completion.input_tokens if completion else None,
            output_tokens=completion.output_tokens if completion else None,
        )
        failure = None
        if diagnosis:
            # A provider may quote the key that it refuses, and the app may log that.
            sent = {name.lower(): value for name, value in self._request.headers.raw}
            work.secrets = tuple({*work.secrets, *keys_in(sent)})
            failure = provider_failure(diagnosis, status, theirs)
            is_stream = reader and reader.is_stream and not self.has_error_status
            call = replace(
                call,
                outcome="failed",
                verdict=failure.verdict,
                source="stream" if is_stream else "response" if status else "transport",
                transport_code=diagnosis.transport_code,
                detail=scrub(diagnosis.detail),
            )
            self.span.set_status(StatusCode.ERROR, failure.reason and failure.reason.value)
        elif not (is_whole or (completion and (completion.finished or completion.ended))):
            waited_s = 0 if self.waiting_since is None else now - self.waiting_since
            call = replace(call, outcome="abandoned", silent_s=self._silent_s + waited_s)
        if failure or call.makes_up_for(work.failed_operation):
            work.call_failure, work.failed_operation = failure, call.operation
        work.upstream_request_id = call.request_id
        known = attributes.call_attributes(call, failure) | account_attributes(work)
        if work.id:
            known[attributes.REQUEST_ID] = work.id
        if completion and completion.model:
            known["gen_ai.response.model"] = completion.model
        self.span.set_attributes(known)

    def _diagnose(
        self, error: BaseException | None, *, is_whole: bool
    ) -> tuple[Diagnosis | None, int | None, str | None]:
        reader, found = self._reader, error and diagnose_exception(error)
        if not reader:
            return found or (None, None, None)
        # An error whose body is cut keeps its status, and a stream that has ended is whole.
        if (is_whole or self.has_error_status) and not self._is_opaque:
            reader.close()
        is_cut = found and not (reader.completion.ended or reader.failure)
        return found[0] if found and is_cut else reader.failure, reader.status, reader.request_id

    def _id_of_answer(self) -> str:
        """Outside any work, a call belongs to the request that it caused, as at our gateway."""
        theirs = self._reader and self._reader.request_id
        return theirs if theirs and UUID.fullmatch(theirs) else ""

    def _start_span(self) -> None:
        operation = self._endpoint.route.operation
        known = http_attributes(self._request)
        known["gen_ai.operation.name"] = operation
        known["gen_ai.provider.name"] = known["server.address"]
        known["gen_ai.request.stream"] = self._endpoint.stream
        if self._model:
            known["gen_ai.request.model"] = self._model
        repeats = self._request.headers.get("x-stainless-retry-count", "0")
        if repeats != "0" and len(repeats) < 4 and repeats.isdecimal():
            known["http.request.resend_count"] = int(repeats)
        name = f"{operation} {self._model or ''}".rstrip()
        self.span = _tracer.start_span(name, kind=SpanKind.CLIENT, attributes=known)


def http_attributes(request: Any) -> dict[str, Any]:
    """The URL has no user, query or fragment, because those often hold keys."""
    url = request.url
    return {
        "http.request.method": request.method,
        "url.full": scrub(f"{url.scheme}://{url.netloc.decode()}{url.path}"),
        "server.address": url.host,
        "server.port": port_of(url),
    }


def port_of(url: Any) -> int:
    port: int = url.port or (443 if url.scheme == "https" else 80)
    return port
