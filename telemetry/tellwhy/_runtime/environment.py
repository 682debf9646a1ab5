"""Settings that come from the environment. A bad value is a warning, and never an exception.

Warnings wait in `problems` until `configure` has set up the log.
"""

import math
import os
import re
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Literal
from urllib.parse import unquote, urlsplit

from tellwhy._scrubbing import register_secret
from tellwhy._scrubbing.shapes import names_secret

if TYPE_CHECKING:
    from opentelemetry.sdk.trace.sampling import Sampler

Transport = Literal["http", "grpc"]

_LEVELS = ("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL")
_PROPAGATORS = "OTEL_PROPAGATORS"
_LIMIT = re.compile(r"OTEL_\w*(?:ATTRIBUTE|EVENT|LINK)\w*_LIMIT")
_COMPRESSION = re.compile(r"OTEL_EXPORTER_OTLP_(?:TRACES_|LOGS_)?COMPRESSION")
_PROVIDER = re.compile(r"OTEL_PYTHON_(TRACER|METER|LOGGER)_PROVIDER")

# An ordered set.
problems: dict[str, None] = {}


def _ignore(variable: str, advice: str) -> None:
    problems[f"{variable} is {os.environ[variable]!r}, so it is ignored. {advice}"] = None


def discard_invalid() -> None:
    """Unset the values at which OpenTelemetry itself raises, some of them as it is imported."""
    for variable, text in list(os.environ.items()):
        value = text.strip().lower()
        if _LIMIT.fullmatch(variable) and value and not value.isdecimal():
            _ignore(variable, "Set it to a whole number.")
        elif _COMPRESSION.fullmatch(variable) and value not in ("gzip", "deflate", "none"):
            _ignore(variable, "Use gzip, deflate or none.")
        elif (provider := _PROVIDER.fullmatch(variable)) and text not in _installed(
            f"{provider[1].lower()}_provider"
        ):
            _ignore(variable, "Install that provider.")
        else:
            continue
        del os.environ[variable]
    if asked := os.environ.get(_PROPAGATORS):
        _load_propagators(asked)


def _load_propagators(asked: str) -> None:
    known = {"none", *_installed("propagator")}
    names = [one if one in known else one.lower() for one in asked.replace(",", " ").split()]
    for name in names:
        if name not in known:
            advice = "Install its package, or take it off the list."
            problems[f"{_PROPAGATORS} names {name!r}, which is not installed. {advice}"] = None
    # The variable is put back, because a child process may have the missing one.
    usable = [name for name in names if name in known]
    os.environ[_PROPAGATORS] = ",".join(usable) or "tracecontext,baggage"
    try:
        import_module("opentelemetry.propagate")
    finally:
        os.environ[_PROPAGATORS] = asked


def _installed(kind: str) -> set[str]:
    from importlib.metadata import entry_points

    return entry_points(group=f"opentelemetry_{kind}").names


def number_from(variable: str, default: float, *, least: float, most: float = 2**31) -> float:
    try:
        number = float(os.environ.get(variable, "").strip() or default)
    except ValueError:
        number = math.nan
    if least <= number <= most:
        return number
    _ignore(variable, f"Set it to a number from {least} to {most}.")
    return default


def log_level() -> str:
    level = os.environ.get("TELLWHY_LOG_LEVEL", "").strip().upper() or "INFO"
    if level in _LEVELS:
        return level
    _ignore("TELLWHY_LOG_LEVEL", f"Use one of: {', '.join(_LEVELS)}.")
    return "INFO"


def sampler() -> "Sampler":
    """The standard choices, except that a caller's sampled flag counts for nothing."""
    from opentelemetry.sdk.trace import sampling

    name = os.environ.get("OTEL_TRACES_SAMPLER", "").strip().lower().removeprefix("parentbased_")
    if name == "always_off":
        return sampling.ALWAYS_OFF
    if name == "traceidratio":
        share = number_from("OTEL_TRACES_SAMPLER_ARG", 1.0, least=0, most=1)
        return sampling.TraceIdRatioBased(share)
    if name not in ("", "always_on"):
        _ignore("OTEL_TRACES_SAMPLER", "Use always_on, always_off or traceidratio.")
    return sampling.ALWAYS_ON


def exporters(signal: str) -> set[str]:
    """The exporters that are asked for by name, for `TRACES` or `LOGS`."""
    if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return {"none"}
    variable = f"OTEL_{signal}_EXPORTER"
    chosen = {name.strip() for name in os.environ.get(variable, "").lower().split(",")} - {""}
    for name in sorted(chosen - {"otlp", "console", "none"}):
        advice = "Use otlp, console or none."
        problems[f"{variable} names {name!r}, to which tellwhy sends nothing. {advice}"] = None
    return chosen


def otlp_transport(signal: str, hosts: Transport | None = None) -> Transport | None:
    """How a signal is sent over OTLP, if it is. Also registers the credentials in its settings.

    `hosts` is how the host's own exporter reaches the shared endpoint.
    """
    chosen = exporters(signal)
    endpoint_variable, endpoint = _setting(signal, "ENDPOINT")
    if not ("otlp" in chosen or (endpoint and not chosen)):
        return None
    for header in _setting(signal, "HEADERS")[1].split(","):
        name, _, value = header.partition("=")
        if len(value) >= 20 or names_secret(name.strip()):
            register_secret(unquote(value).strip().rpartition(" ")[2])
    variable, protocol = _setting(signal, "PROTOCOL")
    if hosts == "grpc" and not protocol and signal not in endpoint_variable:
        return hosts
    if protocol.lower() == "grpc":
        if find_spec("opentelemetry.exporter.otlp.proto.grpc"):
            return "grpc"
        problems[
            f"{variable} is 'grpc', but tellwhy's grpc extra is not installed, so nothing is "
            "exported. Install it, or use http/protobuf and the backend's HTTP port, usually 4318."
        ] = None
        return None
    if protocol.lower() not in ("", "http/protobuf"):
        _ignore(variable, "tellwhy sends http/protobuf, or grpc if that is asked for.")
    if endpoint and not _is_http_url(endpoint):
        advice = "Set it to a URL such as http://localhost:4318."
        problems[f"{endpoint_variable} is not a URL, so nothing is sent to it. {advice}"] = None
        return None
    return "http"


def otlp_timeout_s(signal: str) -> float:
    """Python's SDK reads this variable in seconds."""
    return number_from(_setting(signal, "TIMEOUT")[0], 10, least=0.001)


def _is_http_url(endpoint: str) -> bool:
    try:
        url = urlsplit(endpoint)
    except ValueError:
        return False
    register_secret(unquote(url.password or ""))
    return url.scheme in ("http", "https") and bool(url.hostname)


def _setting(signal: str, name: str) -> tuple[str, str]:
    """The variable that applies, the signal's own before the general one, and its value."""
    own, general = f"OTEL_EXPORTER_OTLP_{signal}_{name}", f"OTEL_EXPORTER_OTLP_{name}"
    variable = own if os.environ.get(own) else general
    return variable, os.environ.get(variable, "").strip()
