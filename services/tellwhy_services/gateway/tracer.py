"""The gateway's spans as plain values, for when they go nowhere but into our own store.

The OpenTelemetry SDK validates, locks and copies each span for its processors, which is a large
part of a small request. This implements the same public API without any of that.
"""

import os
import random
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import SpanContext, SpanKind, Status, StatusCode, TraceFlags

from tellwhy import scrub
from tellwhy._internal import printable, scrub_attributes
from tellwhy_services.store.rows import OwnSpan

# Sampled, with a random trace id.
_NEW_TRACE = TraceFlags(0x03)
_KINDS = {kind: kind.name.lower() for kind in SpanKind}
_sdk_tracer = trace.get_tracer("tellwhy")


def server_tracer(add_span: Callable[[OwnSpan], None] | None) -> trace.Tracer:
    """Any `OTEL_` variable may ask for export, sampling or limits, which are the SDK's job."""
    if add_span and not any(name.startswith("OTEL_") for name in os.environ):
        return _Tracer(add_span)
    return _sdk_tracer


def start_client_span(name: str, attributes: dict[str, Any]) -> trace.Span:
    """By the tracer that made the request's span."""
    current = trace.get_current_span()
    if type(current) is _Span:
        return _Span(current.add_span, name, SpanKind.CLIENT, attributes, current.context)
    return _sdk_tracer.start_span(name, kind=SpanKind.CLIENT, attributes=attributes)


class _Tracer(trace.Tracer):
    def __init__(self, add_span: Callable[[OwnSpan], None]) -> None:
        self._add_span = add_span

    def start_span(
        self,
        name: str,
        context: Context | None = None,
        kind: SpanKind = SpanKind.INTERNAL,
        attributes: Mapping[str, Any] | None = None,
        *_: Any,
        **__: Any,
    ) -> trace.Span:
        parent = trace.get_current_span(context).get_span_context()
        known = dict(attributes or ())
        return _Span(self._add_span, name, kind, known, parent if parent.is_valid else None)

    @contextmanager
    def start_as_current_span(self, *args: Any, **kwargs: Any) -> Iterator[trace.Span]:  # type: ignore[override]
        with trace.use_span(self.start_span(*args, **kwargs), end_on_exit=True) as span:
            yield span


class _Span(trace.Span):
    def __init__(
        self,
        add_span: Callable[[OwnSpan], None],
        name: str,
        kind: SpanKind,
        attributes: dict[str, Any],
        parent: SpanContext | None,
    ) -> None:
        span_id = random.getrandbits(64) or 1
        if parent:
            flags = TraceFlags(parent.trace_flags & _NEW_TRACE | TraceFlags.SAMPLED)
            self.context = SpanContext(parent.trace_id, span_id, False, flags, parent.trace_state)
        else:
            self.context = SpanContext(random.getrandbits(128) or 1, span_id, False, _NEW_TRACE)
        self.add_span = add_span
        self._parent_id = parent.span_id if parent else None
        self._name = name
        self._kind = kind
        self._attributes = attributes
        self._status = "unset"
        self._status_message: str | None = None
        self._events: list[dict[str, Any]] = []
        self._start_ns = time.time_ns()
        self._has_ended = False

    def end(self, end_time: int | None = None) -> None:
        if self._has_ended:
            return
        self._has_ended = True
        message = self._status_message
        self.add_span(
            OwnSpan(
                self.context.trace_id,
                self.context.span_id,
                self._parent_id,
                _clean(self._name),
                _KINDS[self._kind],
                self._start_ns,
                end_time or time.time_ns(),
                scrub_attributes(self._attributes),
                self._status,
                message and _clean(message),
                self._events or None,
            )
        )

    def get_span_context(self) -> SpanContext:
        return self.context

    def is_recording(self) -> bool:
        return not self._has_ended

    def update_name(self, name: str) -> None:
        self._name = name

    def set_attribute(self, key: str, value: Any) -> None:
        self._attributes[key] = value

    def set_attributes(self, attributes: Mapping[str, Any]) -> None:
        self._attributes.update(attributes)

    def set_status(self, status: Status | StatusCode, description: str | None = None) -> None:
        if isinstance(status, Status):
            description, status = status.description, status.status_code
        self._status, self._status_message = status.name.lower(), description

    def add_event(
        self, name: str, attributes: Mapping[str, Any] | None = None, timestamp: int | None = None
    ) -> None:
        cleaned = scrub_attributes(attributes, event_name=name)
        at = (timestamp or time.time_ns()) / 1e9
        self._events.append({"name": _clean(name), "time": at, "attributes": cleaned})

    def record_exception(
        self,
        exception: BaseException,
        attributes: Mapping[str, Any] | None = None,
        timestamp: int | None = None,
        escaped: bool = False,
    ) -> None:
        kind = type(exception)
        name = f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
        known = {"exception.type": name, "exception.message": str(exception)}
        self.add_event("exception", {**known, **(attributes or {})}, timestamp)


def _clean(text: str) -> str:
    cleaned = scrub(str(text))
    return cleaned if cleaned.isascii() else printable(cleaned)
