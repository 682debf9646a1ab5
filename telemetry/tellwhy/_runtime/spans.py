"""The one processor that sees a raw span, and its place in the process's tracer provider."""

from collections.abc import Callable, Iterator
from functools import cache, lru_cache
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
from tellwhy._errors.context import work_context
from tellwhy._runtime.environment import Transport
from tellwhy._runtime.export import drain, flush
from tellwhy._runtime.state import RUNTIME, report_drop
from tellwhy._scrubbing import revision, scrub, scrub_attributes
from tellwhy._text import printable

_last_resource: tuple[object, Resource] = (None, Resource.get_empty())


class ScrubbingProcessor(SpanProcessor):
    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        if work := work_context.get():
            span.set_attribute(REQUEST_ID, work.id)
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
            cleaned = _clean_span(span, clean_resource(span.resource))
        except Exception as error:
            report_drop("spans", "scrub_failed", error)
            return
        for processor in processors:
            try:
                processor.on_end(cleaned)
            except Exception as error:
                report_drop("spans", "sink_failed", error)

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        return flush(timeout_millis / 1000)

    def shutdown(self) -> None:
        drain()


class ScrubbingProvider(TracerProvider):
    """The provider of a process that had none. A processor added to it sees scrubbed spans."""

    def __init__(self) -> None:
        super().__init__(sampler=_ConfiguredSampler(), shutdown_on_exit=False)
        super().add_span_processor(ScrubbingProcessor())

    def add_span_processor(self, span_processor: SpanProcessor) -> None:
        RUNTIME.spans.add(span_processor)


class _ConfiguredSampler(sampling.Sampler):
    """A tracer keeps its sampler for good, and this lets `configure` change it all the same."""

    def should_sample(self, *args: Any, **kwargs: Any) -> sampling.SamplingResult:
        if configuration := RUNTIME.configuration:
            return configuration.sampler.should_sample(*args, **kwargs)
        sampler = sampling.ALWAYS_ON if RUNTIME.spans.all else sampling.ALWAYS_OFF
        return sampler.should_sample(*args, **kwargs)

    def get_description(self) -> str:
        return "tellwhy"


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
    global _last_resource
    # Tuples compare by identity first, so this costs nothing while nothing changes.
    source, (last_source, cleaned) = (resource, RUNTIME.configuration, revision()), _last_resource
    if source != last_source:
        if configuration := RUNTIME.configuration:
            resource = resource.merge(configuration.service)
        cleaned = Resource(scrub_attributes(resource.attributes), resource.schema_url)
        _last_resource = source, cleaned
    return cleaned


def _clean_span(span: ReadableSpan, resource: Resource) -> ReadableSpan:
    status, scope = span.status, span.instrumentation_scope
    # The SDK's own mapping copies itself at once, and is slow to read entry by entry.
    attributes = span.attributes.copy()  # type: ignore[attr-defined]
    if status.description:
        status = Status(status.status_code, _clean_text(status.description))
    return ReadableSpan(
        name=_clean_text(span.name),
        context=span.context and _clean_context(span.context),
        parent=span.parent and _clean_context(span.parent),
        resource=resource,
        attributes=scrub_attributes(attributes),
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


def _clean_text(text: object) -> str:
    # One lone surrogate in a name would keep its whole batch from being encoded.
    cleaned = scrub(str(text))
    return cleaned if cleaned.isascii() else printable(cleaned)


def _clean_event(event: Event) -> Event:
    attributes = scrub_attributes(event.attributes, event_name=event.name)
    return Event(_clean_text(event.name), attributes, event.timestamp)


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


def hosts_provider() -> Any:
    """The tracer provider that the application or another library has set, if any."""
    provider = trace.get_tracer_provider()
    return None if isinstance(provider, trace.ProxyTracerProvider | ScrubbingProvider) else provider


def hosts_transport() -> Transport | None:
    """How the host's provider sends spans over OTLP, if it does, so that we need not."""
    if not (provider := hosts_provider()):
        return None
    # logfire follows the environment with exporters of its own.
    if type(provider).__module__.startswith("logfire."):
        return "http"
    for processor in _processors_of(provider):
        for kind in type(getattr(processor, "span_exporter", None)).__mro__:
            if kind.__name__ == "OTLPSpanExporter":
                return "grpc" if ".grpc." in kind.__module__ else "http"
    return None


def _processors_of(provider: object) -> Iterator[object]:
    """A provider does not list its processors, so this follows its attributes and theirs."""
    unread, seen = [provider], set()
    while unread:
        for value in list(getattr(unread.pop(), "__dict__", {}).values()):
            for one in value if type(value) in (list, tuple) else [value]:
                # By its class, because to ask a lazy proxy itself would evaluate it.
                is_part = hasattr(type(one), "on_end") or hasattr(type(one), "add_span_processor")
                if is_part and id(one) not in seen:
                    seen.add(id(one))
                    unread.append(one)
                    yield one


@cache
def install() -> None:
    """Once for good: OpenTelemetry cannot take back a provider or a processor."""
    provider: Any = trace.get_tracer_provider()
    if isinstance(provider, trace.ProxyTracerProvider):
        trace.set_tracer_provider(ScrubbingProvider())
    elif hosts_provider() and hasattr(provider, "add_span_processor"):
        provider.add_span_processor(ScrubbingProcessor())


def service_resource(service_name: str) -> Resource:
    """The environment wins over the argument, as it does in every OpenTelemetry SDK."""
    return Resource({SERVICE_NAME: service_name}).merge(OTELResourceDetector().detect())
