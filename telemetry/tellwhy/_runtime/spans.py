"""The one processor that sees a raw span, and its place in the process's tracer provider."""

from collections.abc import Callable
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
)
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import Link, SpanContext, Status

from tellwhy._attributes import REQUEST_ID
from tellwhy._context import telemetry_context
from tellwhy._runtime.state import RUNTIME, report_drop
from tellwhy._runtime.tracer import Provider
from tellwhy._scrubbing import revision, scrub, scrub_attributes


class ScrubbingProcessor(SpanProcessor):
    def __init__(self, flush: Callable[[float], bool]) -> None:
        self._flush = flush
        self._resource_for: tuple[object, ...] = ()
        self._resource = Resource.get_empty()

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        if request := telemetry_context.get():
            span.set_attribute(REQUEST_ID, request.id)
        for processor in RUNTIME.spans.all:
            try:
                processor.on_start(span, parent_context)
            except Exception as error:
                report_drop("spans", "sink_failed", error, count=0)

    def on_end(self, span: ReadableSpan) -> None:
        processors = RUNTIME.spans.all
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
        source = (resource, RUNTIME.configuration, revision())
        if source != self._resource_for:
            self._resource = clean_resource(resource)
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
    """Scrubbed, and under the configured service's name."""
    if configuration := RUNTIME.configuration:
        resource = resource.merge(configuration.service)
    return Resource(scrub_attributes(resource.attributes), resource.schema_url)


def _clean_span(span: ReadableSpan, resource: Resource) -> ReadableSpan:
    status, scope = span.status, span.instrumentation_scope
    # The SDK's own mapping copies itself at once, and is slow to read entry by entry.
    attributes = span.attributes.copy()  # type: ignore[attr-defined]
    if status.description:
        status = Status(status.status_code, scrub(status.description))
    return ReadableSpan(
        name=scrub(str(span.name)),
        context=span.context and _clean_context(span.context),
        parent=span.parent and _clean_context(span.parent),
        resource=resource,
        attributes=scrub_attributes(attributes),
        events=[_clean_event(event) for event in span.events] if span._events else (),
        links=[_clean_link(link) for link in span.links] if span._links else (),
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


def install(flush: Callable[[float], bool]) -> None:
    # OpenTelemetry has no public way to take back a provider or a processor.
    provider: Any = trace.get_tracer_provider()
    scrubbing = ScrubbingProcessor(flush)
    if isinstance(provider, trace.ProxyTracerProvider):
        trace.set_tracer_provider(Provider(scrubbing))
        RUNTIME.undo.callback(_unset_provider)
    elif hasattr(provider, "add_span_processor"):
        provider.add_span_processor(scrubbing)
        RUNTIME.undo.callback(_remove_processor, provider, scrubbing)


def _unset_provider() -> None:
    trace._TRACER_PROVIDER = None
    trace._TRACER_PROVIDER_SET_ONCE = type(trace._TRACER_PROVIDER_SET_ONCE)()


def _remove_processor(provider: Any, scrubbing: ScrubbingProcessor) -> None:
    if others := _processors_of(provider):
        provider._active_span_processor._span_processors = tuple(
            other for other in others if other is not scrubbing
        )


def service_resource(service_name: str) -> Resource:
    """The environment wins over the argument, as it does in every OpenTelemetry SDK."""
    return Resource({SERVICE_NAME: service_name}).merge(OTELResourceDetector().detect())


def unprotected_exporters() -> list[type]:
    """The classes of what the application's own provider feeds with raw spans."""
    provider = trace.get_tracer_provider()
    if isinstance(provider, trace.ProxyTracerProvider):
        return []
    if not isinstance(provider, TracerProvider):
        return [type(provider)]
    return [
        type(getattr(processor, "span_exporter", processor))
        for processor in _processors_of(provider)
        if not isinstance(processor, ScrubbingProcessor)
    ]


def _processors_of(provider: object) -> tuple[SpanProcessor, ...]:
    return getattr(getattr(provider, "_active_span_processor", None), "_span_processors", ())
