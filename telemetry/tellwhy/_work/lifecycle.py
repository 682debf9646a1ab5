"""The steps that every door takes: open a span, catch an exception, finish, and end."""

import asyncio
import contextlib
import time
import traceback
from typing import Any, NamedTuple

from opentelemetry import context, trace
from opentelemetry.trace import INVALID_SPAN, Span, SpanKind, StatusCode

from tellwhy import _attributes as attributes
from tellwhy._diagnosis.describe import describe_failure
from tellwhy._errors.codes import Code
from tellwhy._errors.failure import Failure
from tellwhy._runtime import sentry
from tellwhy._runtime.events import CapExhausted, emit
from tellwhy._runtime.logs import log_failure
from tellwhy._scrubbing import scrub
from tellwhy._verdict.judge import Evidence
from tellwhy._verdict.wording import failure_from_evidence
from tellwhy._work.envelope import answerable
from tellwhy._work.upstream import failure_from_exception
from tellwhy._work.work import Work, current_work


class _Crash(NamedTuple):
    error: Exception
    # Formatted and scrubbed once, for the span and the log line.
    traceback: str


class Lifecycle:
    """Inside `with`, the work and its span are current. It may be entered again and again.

    `finish` settles the outcome, and `end` closes the span. They are two steps because a server
    span of the framework's own ends with the response's last byte, and background tasks follow.
    """

    def __init__(self, work: Work) -> None:
        self.work = work
        self.is_cancelled = False
        # The request's method, and the pattern of the framework's route once that is known.
        self.method = ""
        self.http_route: str | None = None
        self._time, self._clock_at_start = time.time(), time.monotonic()
        self._span: Span = INVALID_SPAN
        self._is_traced = self._owns_span = self._has_reported = False
        self._trace_context = context.get_current()
        self._crash: _Crash | None = None

    def __enter__(self) -> None:
        self._tokens = current_work.set(self.work), context.attach(self._trace_context)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind and issubclass(kind, asyncio.CancelledError | GeneratorExit | KeyboardInterrupt):
            self.is_cancelled = True
        # A generator may be inside a span of its own when it yields.
        self._trace_context = context.get_current()
        work_token, trace_token = self._tokens
        # A generator that is finalised in another task has nothing to reset there.
        try:
            current_work.reset(work_token)
        except ValueError:
            return
        context.detach(trace_token)

    def open_span(
        self,
        tracer: trace.Tracer,
        name: str,
        kind: SpanKind,
        known: dict[str, Any],
        parent: context.Context | None = None,
    ) -> None:
        self._is_traced = self._owns_span = True
        self._span = tracer.start_span(name, parent, kind, known)
        self._trace_context = trace.set_span_in_context(self._span, parent)

    def adopt_span(self, span: Span, known: dict[str, Any]) -> None:
        """Use a span that another instrumentation has opened, and will end."""
        self._is_traced, self._span = True, span
        span.set_attributes(known)

    def caught(self, error: Exception, *, propagates: bool = False) -> Failure:
        """Make an exception the work's failure. After `finish`, it is only logged."""
        while isinstance(error, ExceptionGroup) and len(error.exceptions) == 1:
            error = error.exceptions[0]
        work = self.work
        failure = error if isinstance(error, Failure) else failure_from_exception(error)
        crash = None if failure else _Crash(error, _scrubbed_traceback(error))
        if failure is not error:
            # Code that trips over a provider's error body has failed because of that error.
            failure = work.call_failure or failure
        failure = answerable(failure or _failure_of_crash(error))
        if crash and not propagates:
            sentry.capture(error)
        if work.finished:
            self._report(failure, crash)
        else:
            work.failure, self._crash = failure, crash
        return failure

    def finish(self) -> None:
        work, span = self.work, self._span
        if work.finished:
            return
        work.finished = True
        if work.call_failure and not work.failure:
            work.failure = work.call_failure
            span.set_attribute(attributes.ERROR_CAUGHT, True)
        failure = work.failure
        # A caller may close as soon as it has a stream's end mark.
        is_whole = work.stream and work.stream.completion.ended and not work.is_inside_event
        cancelled = self.is_cancelled and not (is_whole or failure)
        if span.is_recording():
            self._describe(cancelled=cancelled)
        if failure:
            self._report(failure, self._crash)
        if work.on_record:
            duration_s, ids = time.monotonic() - self._clock_at_start, span.get_span_context()
            work.on_record(work.to_record(self._time, duration_s, ids, cancelled=cancelled))

    def end(self) -> None:
        """Call it inside `with`. A second call reports a call that has failed since the first."""
        work = self.work
        self.finish()
        if work.call_failure and not self._has_reported:
            self._report(work.call_failure, None)
        if self._owns_span:
            self._owns_span = False
            self._span.end()
        # A task that outlives the work keeps the context, which must not keep bodies or frames.
        work.stream = work.unhandled = self._crash = None

    def _describe(self, *, cancelled: bool) -> None:
        work, span = self.work, self._span
        failure, call = work.failure, work.calls[-1] if work.calls else None
        status = work.status or (failure.status if failure and self.method else None)
        if self.http_route:
            span.update_name(f"{self.method} {self.http_route}")
        values = {
            "http.route": self.http_route,
            "http.response.status_code": status,
            attributes.KEY_ID: work.key_id,
            attributes.CONNECTION: call.connection if call else work.connection,
            attributes.UPSTREAM_REQUEST_ID: call.request_id if call else work.upstream_request_id,
            attributes.CANCELLED: cancelled,
        }
        span.set_attributes(
            {name: value for name, value in values.items() if value} | account_attributes(work)
        )
        if failure is None:
            if status and status >= 500:
                span.set_attribute(attributes.ERROR_TYPE, str(status))
                span.set_status(StatusCode.ERROR)
            return
        attributes.record_failure(span, failure)
        if self._crash:
            # Scrubbed here, because the host may export this span with no `configure` of ours.
            said = describe_failure(self._crash.error, "no message", 400)
            texts = {"exception.message": said, "exception.stacktrace": self._crash.traceback}
            span.record_exception(self._crash.error, texts)
        # OpenTelemetry's conventions leave a server span's status unset for a 4xx.
        if not status or not 400 <= status < 500:
            span.set_status(StatusCode.ERROR, failure.code)

    def _report(self, failure: Failure, crash: _Crash | None) -> None:
        work, self._has_reported = self.work, True
        if crash or self._is_traced:
            with sentry.without_events() if crash else contextlib.nullcontext():
                log_failure(failure, crash.traceback if crash else None)
        is_cap = failure.code is Code.ALLOWANCE_EXHAUSTED
        if is_cap and work.plan and work.account_id not in work.announced_caps:
            work.announced_caps.add(work.account_id)
            emit(CapExhausted(limit_usd=work.plan.limit_usd, trialing=work.plan.trialing))


def account_attributes(work: Work) -> dict[str, Any]:
    """Whose work it is. Calls carry these too, because they may outlive the work's span."""
    known: dict[str, Any] = {}
    if work.account_id:
        known[attributes.ACCOUNT_ID] = work.account_id
    if work.own_key:
        known[attributes.OWN_KEY] = True
    # The plan matters only to the wording and the event of a failure.
    if work.plan and (work.failure or work.call_failure):
        known[attributes.TRIALING] = work.plan.trialing
        if work.plan.limit_usd is not None:
            known[attributes.LIMIT_USD] = work.plan.limit_usd
    return known


def _scrubbed_traceback(error: Exception) -> str:
    return scrub("".join(traceback.format_exception(error)).rstrip())


def _failure_of_crash(error: Exception) -> Failure:
    detail = f"{type(error).__name__}: {describe_failure(error, 'no message', 400)}"
    return failure_from_evidence(Evidence("service"), detail=detail)
