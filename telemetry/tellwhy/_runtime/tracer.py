"""The tracer provider of a process that has none: the SDK's, with a short way for plain spans.

Checking attributes one by one is half of what the SDK spends on a span. The short way reaches into
the SDK's classes to skip that, and a test holds it to the same results.
"""

from collections.abc import Mapping
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk import trace as sdk
from opentelemetry.sdk.trace import sampling
from opentelemetry.trace import SpanContext, SpanKind, TraceFlags

from tellwhy._runtime.state import RUNTIME

_SCALARS = frozenset({str, int, float, bool})
_TEXT = frozenset({str})
_SAMPLED = TraceFlags(TraceFlags.SAMPLED)
_SAMPLED_AND_RANDOM = TraceFlags(TraceFlags.SAMPLED | TraceFlags.RANDOM_TRACE_ID)


class Provider(sdk.TracerProvider):
    def __init__(self, scrubbing: sdk.SpanProcessor) -> None:
        super().__init__(sampler=_ConfiguredSampler(), shutdown_on_exit=False)
        super().add_span_processor(scrubbing)

    def get_tracer(self, *args: Any, **kwargs: Any) -> trace.Tracer:
        tracer = super().get_tracer(*args, **kwargs)
        if type(tracer) is sdk.Tracer:
            # Kept where the SDK looks for it, to hand it out again and to update it after a fork.
            tracer = self._tracers[tracer._instrumentation_scope] = _Tracer(tracer)
        return tracer

    def add_span_processor(self, span_processor: sdk.SpanProcessor) -> None:
        """Whatever is added later sees only scrubbed spans too."""
        RUNTIME.undo.enter_context(RUNTIME.spans.attach(span_processor))


class _ConfiguredSampler(sampling.Sampler):
    """A tracer keeps its sampler for good, and this lets `configure` change it all the same."""

    def should_sample(self, *args: Any, **kwargs: Any) -> sampling.SamplingResult:
        configuration = RUNTIME.configuration
        sampler = configuration.sampler if configuration else sampling.ALWAYS_OFF
        return sampler.should_sample(*args, **kwargs)

    def get_description(self) -> str:
        return "tellwhy"


class _Tracer(sdk.Tracer):
    def __init__(self, original: sdk.Tracer) -> None:
        vars(self).update(vars(original))

    def start_span(
        self,
        name: str,
        context: Context | None = None,
        kind: SpanKind = SpanKind.INTERNAL,
        attributes: Mapping[str, Any] | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> trace.Span:
        provider, scope = trace.get_tracer_provider(), self._instrumentation_scope
        if type(provider) is not Provider:
            # Code keeps its tracers for good. After `unconfigure` they follow the next provider.
            other = provider.get_tracer(
                scope.name, scope.version, scope.schema_url, scope.attributes
            )
            return other.start_span(name, context, kind, attributes, *args, **kwargs)
        configuration = RUNTIME.configuration
        if args or kwargs or not configuration or configuration.sampler is not sampling.ALWAYS_ON:
            return super().start_span(name, context, kind, attributes, *args, **kwargs)
        parent = trace.get_current_span(context).get_span_context()
        span = _Span(
            name,
            self._new_context(parent),
            parent if parent.is_valid else None,
            resource=self.resource,
            kind=kind,
            span_processor=self.span_processor,
            limits=self._span_limits,
            instrumentation_info=self.instrumentation_info,
            instrumentation_scope=scope,
        )
        if attributes:
            span.set_attributes(attributes)
        span.start(parent_context=context)
        return span

    def _new_context(self, parent: SpanContext) -> SpanContext:
        ids = self.id_generator
        if not parent.is_valid:
            return SpanContext(
                ids.generate_trace_id(), ids.generate_span_id(), False, _SAMPLED_AND_RANDOM
            )
        flags = _SAMPLED_AND_RANDOM if parent.trace_flags.random_trace_id else _SAMPLED
        return SpanContext(
            parent.trace_id, ids.generate_span_id(), False, flags, parent.trace_state
        )


class _Span(sdk.Span):
    _attributes: Any

    def set_attribute(self, key: str, value: Any) -> None:
        if key and type(key) is str and type(value) in _SCALARS and self._has_room_for(1):
            self._attributes._dict[key] = value
        else:
            super().set_attribute(key, value)

    def set_attributes(self, attributes: Mapping[str, Any]) -> None:
        if (
            _SCALARS.issuperset(map(type, attributes.values()))
            and _TEXT.issuperset(map(type, attributes))
            and "" not in attributes
            and self._has_room_for(len(attributes))
        ):
            self._attributes._dict.update(attributes)
        else:
            for key, value in attributes.items():
                self.set_attribute(key, value)

    def _has_room_for(self, count: int) -> bool:
        own = self._attributes
        is_plain = self._end_time is None and own.max_value_len is None and own.maxlen is not None
        return is_plain and len(own._dict) + count <= own.maxlen
