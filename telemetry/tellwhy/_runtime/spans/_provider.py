"""The process's tracer provider: ours, or the application's with our boundary added."""

import os
from collections.abc import Iterator
from typing import Any

from opentelemetry import trace
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider, sampling

from tellwhy._runtime.outlets import SPANS
from tellwhy._runtime.settings import number_from
from tellwhy._runtime.spans._boundary import Boundary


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
