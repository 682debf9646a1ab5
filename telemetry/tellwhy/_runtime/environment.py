"""Settings that come from the environment.

A value that would lose telemetry is refused by name. One that OpenTelemetry's specification says
to ignore is ignored with a warning, which `configure` logs once it can.
"""

import math
import os
from importlib import import_module
from typing import TYPE_CHECKING
from urllib.parse import unquote, urlsplit

from tellwhy._scrubbing import register_secret
from tellwhy._scrubbing.shapes import names_secret

if TYPE_CHECKING:
    from opentelemetry.sdk.trace.sampling import Sampler

_LEVELS = ("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL")
_PROPAGATORS = "OTEL_PROPAGATORS"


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


def sampler(warnings: list[str]) -> "Sampler":
    """The standard choices, except that a caller's sampled flag counts for nothing."""
    from opentelemetry.sdk.trace import sampling

    name = os.environ.get("OTEL_TRACES_SAMPLER", "").strip().lower()
    match name.removeprefix("parentbased_"):
        case "always_off":
            return sampling.ALWAYS_OFF
        case "traceidratio":
            try:
                share = number_from("OTEL_TRACES_SAMPLER_ARG", 1.0, least=0, most=1)
                return sampling.TraceIdRatioBased(share)
            except ValueError as error:
                warnings.append(f"{error} Until then, every trace is kept.")
        case unknown if unknown not in ("", "always_on"):
            warnings.append(
                f"OTEL_TRACES_SAMPLER is {name!r}, which tellwhy does not know, so every trace is "
                "kept. Use always_on, always_off or traceidratio, or unset it."
            )
    return sampling.ALWAYS_ON


def load_propagators() -> None:
    """Import OpenTelemetry's propagators, which raises if one that is asked for is missing."""
    asked = os.environ[_PROPAGATORS]
    os.environ[_PROPAGATORS] = ",".join(_propagators()[0])
    try:
        import_module("opentelemetry.propagate")
    finally:
        os.environ[_PROPAGATORS] = asked


def check_propagators(warnings: list[str]) -> None:
    warnings += (
        f"{_PROPAGATORS} names {name!r}, which is not installed, so it is ignored. Install its "
        "package, or take it off the list."
        for name in _propagators()[1]
    )


def _propagators() -> tuple[list[str], list[str]]:
    """Of those that are asked for, the installed and the missing."""
    asked = os.environ.get(_PROPAGATORS, "").replace(",", " ").split()
    if not asked:
        return [], []
    from importlib.metadata import entry_points

    known = {"none", *entry_points(group="opentelemetry_propagator").names}
    asked = [name if name in known else name.lower() for name in asked]
    return [name for name in asked if name in known], [name for name in asked if name not in known]


def exporters(signal: str) -> set[str]:
    """The exporters that are asked for by name, for `TRACES` or `LOGS`."""
    if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return {"none"}
    variable = f"OTEL_{signal}_EXPORTER"
    chosen = {name.strip() for name in os.environ.get(variable, "").lower().split(",")} - {""}
    if unknown := chosen - {"otlp", "console", "none"}:
        raise ValueError(f"{variable} names {min(unknown)!r}. Use otlp, console or none.")
    return chosen


def wants_otlp(signal: str) -> bool:
    """Also checks the signal's settings, and registers the credentials among them."""
    chosen = exporters(signal)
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


def _setting(signal: str, name: str) -> tuple[str, str]:
    """The variable that applies, the signal's own before the general one, and its value."""
    own, general = f"OTEL_EXPORTER_OTLP_{signal}_{name}", f"OTEL_EXPORTER_OTLP_{name}"
    variable = own if os.environ.get(own) else general
    return variable, os.environ.get(variable, "").strip()
