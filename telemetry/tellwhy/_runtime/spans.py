"""Traces: the tracer provider, and the one processor that sees a raw span."""

import os
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import (
    Event,
    ReadableSpan,
    Span,
    SpanProcessor,
    TracerProvider,
    sampling,
)
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import Link, SpanContext, Status

from tellwhy._attributes import REQUEST_ID
from tellwhy._context import current_request
from tellwhy._runtime.environment import number_from
from tellwhy._runtime.sinks import SPANS, report_drop
from tellwhy._scrubbing import revision, scrub, scrub_attributes


class Boundary(SpanProcessor):
    def __init__(self, flush: Callable[[float], bool]) -> None:
        self._flush = flush
        self.service = Resource.get_empty()
        self._resource_for: tuple[object, ...] = ()
        self._resource = self.service

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        if request := current_request.get():
            span.set_attribute(REQUEST_ID, request.id)
        for processor in SPANS.receivers:
            try:
                processor.on_start(span, parent_context)
            except Exception as error:
                report_drop("spans", "sink_failed", error, count=0)

    def on_end(self, span: ReadableSpan) -> None:
        processors = SPANS.receivers
        if not processors:
            return
        try:
            cleaned = _clean_span(span, self._clean_resource(span.resource))
        except Exception as error:
            report_drop("spans", "scrub_failed", error)
            return
        for processor in processors:
            try:
                processor.on_end(cleaned)
            except Exception as error:
                report_drop("spans", "sink_failed", error)

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        return self._flush(timeout_millis / 1000)

    def shutdown(self) -> None:
        self.force_flush(5000)

    def _clean_resource(self, resource: Resource) -> Resource:
        # Tuples compare by identity first, so this costs nothing while nothing changes.
        source = (resource, self.service, revision())
        if source != self._resource_for:
            self._resource = clean_resource(resource.merge(self.service))
            self._resource_for = source
        return self._resource


class SpanSink(SpanProcessor):
    """Hands each finished span to a function."""

    def __init__(self, take: Callable[[ReadableSpan], object]) -> None:
        self._take = take

    def on_end(self, span: ReadableSpan) -> None:
        self._take(span)

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        return True


def clean_resource(resource: Resource) -> Resource:
    return Resource(scrub_attributes(resource.attributes), resource.schema_url)


def _clean_span(span: ReadableSpan, resource: Resource) -> ReadableSpan:
    status, scope = span.status, span.instrumentation_scope
    if status.description:
        status = Status(status.status_code, scrub(status.description))
    return ReadableSpan(
        name=scrub(str(span.name)),
        context=span.context and _clean_context(span.context),
        parent=span.parent and _clean_context(span.parent),
        resource=resource,
        attributes=scrub_attributes(span.attributes),
        events=[_clean_event(event) for event in span.events],
        links=[_clean_link(link) for link in span.links],
        kind=span.kind,
        status=status,
        start_time=span.start_time,
        end_time=span.end_time,
        instrumentation_scope=_clean_scope(scope, revision())
        if scope and scope.attributes
        else scope,
    )


def _clean_event(event: Event) -> Event:
    attributes = scrub_attributes(event.attributes, event_name=event.name)
    return Event(scrub(str(event.name)), attributes, event.timestamp)


def _clean_link(link: Link) -> Link:
    return Link(_clean_context(link.context), scrub_attributes(link.attributes))


def _clean_context(context: SpanContext) -> SpanContext:
    """`tracestate` is the caller's own text, and it is exported."""
    if not context.trace_state or scrub(header := context.trace_state.to_header()) == header:
        return context
    return SpanContext(context.trace_id, context.span_id, context.is_remote, context.trace_flags)


@lru_cache(maxsize=256)
def _clean_scope(scope: InstrumentationScope, _revision: int) -> InstrumentationScope:
    attributes = scrub_attributes(scope.attributes)
    return InstrumentationScope(scope.name, scope.version, scope.schema_url, attributes)


class _Provider(TracerProvider):
    def __init__(self, boundary: Boundary) -> None:
        super().__init__(sampler=_sampler(), shutdown_on_exit=False)
        super().add_span_processor(boundary)

    def add_span_processor(self, span_processor: SpanProcessor) -> None:
        """Whatever is added later is behind the boundary too."""
        SPANS.attached += (span_processor,)


def install(boundary: Boundary) -> None:
    provider = trace.get_tracer_provider()
    if isinstance(provider, trace.ProxyTracerProvider):
        trace.set_tracer_provider(_Provider(boundary))
    elif hasattr(provider, "add_span_processor"):
        provider.add_span_processor(boundary)


def service_resource(service_name: str) -> Resource:
    """The environment wins over the argument, as it does in every OpenTelemetry SDK."""
    return Resource({SERVICE_NAME: service_name}).merge(OTELResourceDetector().detect())


def unprotected_exporters() -> list[str]:
    """What the application's own provider feeds with raw spans, by class name."""
    provider = trace.get_tracer_provider()
    if not isinstance(provider, TracerProvider):
        return [type(provider).__name__]
    return list(_exporters_of(provider))


def _exporters_of(provider: Any) -> Iterator[str]:
    # The SDK has no public way to list its processors.
    for processor in getattr(provider._active_span_processor, "_span_processors", ()):
        if not isinstance(processor, Boundary):
            yield type(getattr(processor, "span_exporter", processor)).__name__


def _sampler() -> sampling.Sampler:
    """The standard choices, except that a caller's sampled flag counts for nothing."""
    name = os.environ.get("OTEL_TRACES_SAMPLER", "").strip().lower()
    match name.removeprefix("parentbased_"):
        case "" | "always_on":
            return sampling.ALWAYS_ON
        case "always_off":
            return sampling.ALWAYS_OFF
        case "traceidratio":
            share = number_from("OTEL_TRACES_SAMPLER_ARG", 1.0, least=0, most=1)
            return sampling.TraceIdRatioBased(share)
    raise ValueError(
        f"OTEL_TRACES_SAMPLER is {name!r}. Use always_on, always_off or traceidratio, or unset it."
    )
