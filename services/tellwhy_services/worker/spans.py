"""A call's spans: one around it all, and one for each HTTP attempt.

The httpx instrumentation's span ends when the headers arrive, before an error's body or a broken
stream can be known. So the attempt's span is opened here, and lasts until the body is read.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import httpx2
from opentelemetry import propagate, trace
from opentelemetry.instrumentation.utils import suppress_http_instrumentation

from tellwhy import Failure
from tellwhy._internal import Completion, Route
from tellwhy._internal import attributes as names

_tracer = trace.get_tracer("tellwhy.worker")


class CallSpans:
    """Neither span stays current, because a stream yields to the caller's code inside them."""

    def __init__(self, route: Route, model: str, stream: bool, url: httpx2.URL) -> None:
        operation = route.operation or route.path.rpartition("/")[2]
        self._url = str(url)
        self._server: dict[str, str | int] = {
            "server.address": url.host,
            "server.port": url.port or (443 if url.scheme == "https" else 80),
        }
        self._attempt: trace.Span = trace.INVALID_SPAN
        self._call = _tracer.start_span(
            f"{operation} {model}",
            kind=trace.SpanKind.CLIENT,
            attributes={
                "gen_ai.operation.name": operation,
                "gen_ai.provider.name": "openai",
                "gen_ai.request.model": model,
                "gen_ai.request.stream": stream,
                **self._server,
            },
        )
        self._request_id: str | None = None
        self._completion = Completion()

    def current(self) -> AbstractContextManager[object]:
        return _use(self._call)

    @contextmanager
    def sending(self, repeats: int) -> Iterator[dict[str, str]]:
        """Start an attempt's span, and give the headers that continue its trace."""
        self._request_id = None
        attributes = {"http.request.method": "POST", "url.full": self._url, **self._server}
        if repeats:
            attributes["http.request.resend_count"] = repeats
        parent = trace.set_span_in_context(self._call)
        self._attempt = _tracer.start_span("POST", parent, trace.SpanKind.CLIENT, attributes)
        with _use(self._attempt), suppress_http_instrumentation():
            headers: dict[str, str] = {}
            propagate.inject(headers)
            yield headers

    def responded(self, status: int, request_id: str | None, completion: Completion) -> None:
        """`completion` is read at the end, so it may go on being filled."""
        self._attempt.set_attribute("http.response.status_code", status)
        self._request_id, self._completion = request_id, completion

    def attempt_failed(self, failure: Failure, *, is_final: bool) -> None:
        """A failure that a retry overcomes stays off the call's span."""
        self._request_id = failure.request_id
        for span in (self._attempt, self._call) if is_final else (self._attempt,):
            names.record_failure(span, failure)
            span.set_status(trace.StatusCode.ERROR, failure.sentence)
        self._end(self._attempt)
        self._attempt = trace.INVALID_SPAN

    def end(self, *, cancelled: bool) -> None:
        completion = self._completion
        facts: dict[str, str | int | None] = {
            "gen_ai.response.id": completion.id,
            "gen_ai.response.model": completion.model,
            "gen_ai.usage.input_tokens": completion.input_tokens,
            "gen_ai.usage.output_tokens": completion.output_tokens,
        }
        self._call.set_attributes({name: one for name, one in facts.items() if one is not None})
        for span in (self._attempt, self._call):
            if cancelled:
                span.set_attribute(names.CANCELLED, True)
            self._end(span)

    def _end(self, span: trace.Span) -> None:
        if self._request_id:
            span.set_attribute(names.REQUEST_ID, self._request_id)
        span.end()


def _use(span: trace.Span) -> AbstractContextManager[object]:
    # An exception's own text can quote a header, and with it the key.
    return trace.use_span(span, record_exception=False, set_status_on_exception=False)
