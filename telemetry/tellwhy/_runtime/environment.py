"""Settings that come from the environment. A bad one is refused by name."""

import math
import os
from urllib.parse import unquote, urlsplit

from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SpanExporter

from tellwhy._scrubbing import register_secret
from tellwhy._scrubbing.shapes import names_secret

_LEVELS = ("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL")


def number_from(variable: str, default: float, *, least: float, most: float = math.inf) -> float:
    text = os.environ.get(variable, "").strip()
    try:
        number = float(text or default)
    except ValueError:
        number = math.nan
    if not (least <= number <= most and math.isfinite(number)):
        allowed = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{variable} is {text!r}. Set it to a number {allowed}, or unset it.")
    return number


def log_level() -> str:
    level = os.environ.get("TELLWHY_LOG_LEVEL", "").strip().upper() or "INFO"
    if level not in _LEVELS:
        raise ValueError(f"TELLWHY_LOG_LEVEL is {level!r}. Use one of: {', '.join(_LEVELS)}.")
    return level


def span_exporters(*, has_otlp_already: bool) -> list[SpanExporter]:
    exporters: list[SpanExporter] = []
    if "console" in _chosen("TRACES"):
        exporters.append(ConsoleSpanExporter())
    if not has_otlp_already and wants_otlp("TRACES"):
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

        exporters.append(OTLPSpanExporter())
    return exporters


def wants_otlp(signal: str) -> bool:
    """Also checks the signal's settings, and registers the credentials among them."""
    chosen = _chosen(signal)
    variable, endpoint = _setting(signal, "ENDPOINT")
    if not ("otlp" in chosen or (endpoint and not chosen)):
        return False
    url = urlsplit(endpoint)
    if endpoint and not (url.scheme in ("http", "https") and url.hostname):
        raise ValueError(f"{variable} must be a URL, such as http://localhost:4318.")
    variable, protocol = _setting(signal, "PROTOCOL")
    if protocol not in ("", "http/protobuf"):
        raise ValueError(
            f"{variable} is {protocol!r}, but tellwhy sends http/protobuf. Unset it and use the "
            "backend's HTTP port, usually 4318."
        )
    register_secret(unquote(url.password or ""))
    for header in _setting(signal, "HEADERS")[1].split(","):
        name, _, value = header.partition("=")
        if len(value) >= 20 or names_secret(name.strip()):
            register_secret(unquote(value).strip().rpartition(" ")[2])
    return True


def _chosen(signal: str) -> set[str]:
    if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return {"none"}
    variable = f"OTEL_{signal}_EXPORTER"
    chosen = {name.strip() for name in os.environ.get(variable, "").lower().split(",")} - {""}
    if unknown := chosen - {"otlp", "console", "none"}:
        raise ValueError(f"{variable} names {min(unknown)!r}. Use otlp, console or none.")
    return chosen


def _setting(signal: str, name: str) -> tuple[str, str]:
    """The variable that applies, the signal's own before the general one, and its value."""
    own, general = f"OTEL_EXPORTER_OTLP_{signal}_{name}", f"OTEL_EXPORTER_OTLP_{name}"
    variable = own if os.environ.get(own) else general
    return variable, os.environ.get(variable, "").strip()
