"""A cheaper way to make the gateway's spans.

Checking attributes one by one is half of what the SDK spends on a span. This reaches into the
SDK's classes to skip that, and a test holds it to the same results.
"""

from collections.abc import Mapping
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk import trace as sdk
from opentelemetry.trace import SpanContext, SpanKind, TraceFlags

from tellwhy._internal import ScrubbingProvider

_SCALARS = frozenset({str, int, float, bool})
_TEXT = frozenset({str})
_SAMPLED = TraceFlags(TraceFlags.SAMPLED)
_SAMPLED_AND_RANDOM = TraceFlags(TraceFlags.SAMPLED | TraceFlags.RANDOM_TRACE_ID)


class Provider(ScrubbingProvider):
    """Pass it to `trace.set_tracer_provider` before `tellwhy.configure`."""

    def get_tracer(self, *args: Any, **kwargs: Any) -> trace.Tracer:
        tracer = super().get_tracer(*args, **kwargs)
        if type(tracer) is sdk.Tracer:
            # Kept where the SDK looks for it, to hand it out again and to update it after a fork.
            tracer = self._tracers[tracer._instrumentation_scope] = _Tracer(tracer, self)
        return tracer


class _Tracer(sdk.Tracer):
    def __init__(self, original: sdk.Tracer, provider: Provider) -> None:
        vars(self).update(vars(original))
        self._owner = provider

    def start_span(
        self,
        name: str,
        context: Context | None = None,
        kind: SpanKind = SpanKind.INTERNAL,
        attributes: Mapping[str, Any] | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> trace.Span:
        if args or kwargs or not self._owner.keeps_every_span:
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
            instrumentation_scope=self._instrumentation_scope,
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
