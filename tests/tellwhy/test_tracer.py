"""Our short way of making a span, held to the SDK's own."""

from hypothesis import given, settings
from hypothesis import strategies as st
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider, sampling

import tellwhy
from tellwhy.testing import record

scalars = st.one_of(st.text(max_size=8), st.integers(), st.booleans(), st.none(), st.binary())
attributes = st.dictionaries(st.text("abc", max_size=2), scalars | st.lists(scalars, max_size=2))
parents = st.none() | st.builds(
    trace.SpanContext,
    st.integers(0, 2),
    st.just(5),
    st.booleans(),
    st.builds(trace.TraceFlags, st.integers(0, 3)),
    st.sampled_from([None, trace.TraceState([("vendor", "1")])]),
)


def made_by(provider, parent, first, second):
    context = parent and trace.set_span_in_context(trace.NonRecordingSpan(parent))
    span = provider.get_tracer("t").start_span("s", context, trace.SpanKind.CLIENT, first)
    span.set_attributes(second)
    for name, value in first.items():
        span.set_attribute(name * 2, value)
    span.end()
    span.set_attribute("late", 1)
    own = span.context
    ids = (span.parent, own.trace_id < 3 and own.trace_id, own.trace_flags, dict(own.trace_state))
    return *ids, span.kind, dict(span.attributes), span.dropped_attributes


def test_a_span_is_what_the_sdk_would_have_made(monkeypatch):
    @settings(max_examples=50)
    @given(parents, attributes, attributes)
    def agree(theirs, parent, first, second):
        ours = trace.get_tracer_provider()
        assert made_by(ours, parent, first, second) == made_by(theirs, parent, first, second)

    for limit in (None, "OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT", "OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT"):
        tellwhy.unconfigure()
        if limit:
            monkeypatch.setenv(limit, "4")
        with record():
            agree(TracerProvider(sampling.ALWAYS_ON, shutdown_on_exit=False))
