"""Calls that write to a log, a span or an analytics service."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum

from tree_sitter import Node

from tellwhy_lint.facts.flow import arguments_of
from tellwhy_lint.facts.names import chain_of, mentions, name_of, root_of, snake, vocabulary
from tellwhy_lint.facts.source import Source
from tellwhy_lint.syntax import values as ir


class Channel(StrEnum):
    LOG = "a log"
    SPAN = "a span"
    ANALYTICS = "analytics"


@dataclass(slots=True)
class Emission:
    node: Node
    channel: Channel
    payload: list[ir.Value]
    is_error: bool = False


_ERROR_LEVELS = vocabulary("error exception critical fatal aerror aexception acritical afatal")
# These name a log call on nearly any object; the other methods need a logger before the dot.
_SURE_LEVELS = vocabulary("debug info warning warn critical fatal adebug ainfo awarning aerror")
_LOGGER_METHODS = _ERROR_LEVELS | vocabulary("""
    log alog msg trace success verbose silly http notice dir table bind new child contextualize
    set_bindings print
""")
_LOG_FUNCTIONS = vocabulary("""
    log logger bind_contextvars bound_contextvars logger_adapter log_debug log_info log_warn
    log_warning log_error log_exception log_event debug_log dbg
""")
_LOGGERS = vocabulary(
    "log logs logger logging loguru structlog console pino winston bunyan logfire"
)
# winston and loguru let a project add levels, as in `logger.security(...)`.
_OWN_LEVEL = re.compile(rb"logger\.([a-z]+)\(")
_NO_LEVELS = vocabulary("add remove configure on init start opt patch catch")
# `print` talks to a person, unless it writes to stderr or starts with a tag like `[auth]`.
_PRINTED_LOG = re.compile(r"""(?s)print\(\s*(?:f?["'](?:\[[\w -]+\]|DEBUG)|.*file=[\w.]*stderr)""")
_USER_NOTICES = vocabulary("messages message toast notification st response next_response parser")

_SPAN_METHODS = vocabulary("""
    set_attribute set_attributes add_event start_span start_as_current_span start_active_span
    record_exception set_tag set_tags set_extra set_extras set_context add_breadcrumb set_baggage
    capture_message capture_exception
""")
_ELEMENTS = vocabulary("el element input node document")
_TRACERS = vocabulary("span tracer trace sentry scope baggage otel telemetry")
_SURE_SPAN_METHODS = _SPAN_METHODS - vocabulary("set_context set_tag set_tags set_extra")

_ANALYTICS_METHODS = vocabulary("""
    capture capture_immediate track identify alias group group_identify page screen set set_once
    people_set register log_event emit set_person_properties set_user_properties
""")
_ANALYTICS_FUNCTIONS = vocabulary("track track_event capture_event send_analytics gtag")
_ANALYTICS = vocabulary("""
    posthog hog ph analytics mixpanel amplitude segment rudder rudderanalytics tracker tellwhy
""")


_EMITTING = _SURE_LEVELS.union(
    _LOGGER_METHODS, _SPAN_METHODS, _ANALYTICS_METHODS, _LOG_FUNCTIONS, _ANALYTICS_FUNCTIONS
)


def emissions(source: Source) -> Iterator[Emission]:
    levels = {name.decode() for name in _OWN_LEVEL.findall(source.reader.source)} - _NO_LEVELS
    for call in source.calls(lambda name: name in levels or snake(name) in _EMITTING):
        name = snake(source.name(call))
        is_level = name in levels and chain_of(call)[-2:-1] == ["logger"]
        if channel := Channel.LOG if is_level else _channel(source, call, name):
            is_error = channel is Channel.LOG and _is_error_level(call, name)
            yield Emission(call.node, channel, _payload(call, channel), is_error)


def _channel(source: Source, call: ir.Call, name: str) -> Channel | None:
    if name in _ANALYTICS_METHODS and (_belongs(source, call, _ANALYTICS) or _names_a_person(call)):
        return Channel.ANALYTICS
    if name in _ANALYTICS_FUNCTIONS:
        return Channel.ANALYTICS
    if name in _SPAN_METHODS:
        has_name = any(isinstance(arg, ir.Literal | ir.Text) for arg in call.args[:1])
        is_sure = name in _SURE_SPAN_METHODS and (
            has_name or name not in ("add_event", "start_span")
        )
        is_sure = is_sure and not mentions("_".join(chain_of(call)), _ELEMENTS)
        return Channel.SPAN if is_sure or _belongs(source, call, _TRACERS) else None
    return Channel.LOG if _is_log(source, call, name) else None


def _is_log(source: Source, call: ir.Call, name: str) -> bool:
    if name == "print":
        return _PRINTED_LOG.match(source.reader.text(call.node)) is not None
    if not isinstance(call.callee, ir.Member):
        is_sure = name in _LOG_FUNCTIONS or name in _SURE_LEVELS - {"fatal", "critical"}
        return is_sure or (name in _LOGGER_METHODS and _belongs(source, call, _LOGGERS))
    receiver = call.callee.owner
    if snake(name_of(receiver)) in _USER_NOTICES:
        return False
    if name in _SURE_LEVELS or name in _LOG_FUNCTIONS:
        return name_of(receiver).lower() not in ("math", "np", "numpy", "torch")
    if name not in _LOGGER_METHODS:
        return False
    if _belongs(source, call, _LOGGERS):
        return True
    # A logger made in another file can have any name.
    is_foreign = any(isinstance(each, ir.Imported) for each in source.flow.step(receiver))
    return name in _ERROR_LEVELS and is_foreign and not name_of(receiver).istitle()


def _belongs(source: Source, call: ir.Call, owners: frozenset[str]) -> bool:
    """Whether the receiver is named after one of `owners`, or was made by or typed as one."""
    receiver = call.callee.owner if isinstance(call.callee, ir.Member) else call.callee
    if isinstance(call.callee, ir.Member) and mentions("_".join(chain_of(receiver)), owners):
        return True
    starts = [root_of(receiver)]
    for site, target in source.member_writes if isinstance(receiver, ir.Member) else ():
        if target.name == name_of(receiver):
            starts.append(source.reader.field(site, "right"))
    for _ in range(3):  # `child = base.bind()`, `base = get_logger()`
        found = list(source.flow.reach([*starts, receiver], stop=lambda v: isinstance(v, ir.Call)))
        if any(mentions(_description(each), owners) for each in found if each is not call.callee):
            return True
        starts = [root_of(each) for each in found if isinstance(each, ir.Call)]
    return False


def _description(value: ir.Value) -> str:
    if isinstance(value, ir.Parameter):
        return value.annotation
    return " ".join(
        [value.module, *value.path] if isinstance(value, ir.Imported) else chain_of(value)
    )


def _names_a_person(call: ir.Call) -> bool:
    records = [each for each in arguments_of(call) if isinstance(each, ir.Record)]
    return any(snake(key) == "distinct_id" for record in records for key, _ in record.fields)


def _is_error_level(call: ir.Call, name: str) -> bool:
    if name in ("log", "alog") and len(call.args) > 1 and chain_of(call)[0] != "console":
        level = call.args[0]
        text = str(level.value) if isinstance(level, ir.Literal) else name_of(level)
        return text.lower() in (*_ERROR_LEVELS, "40", "50")
    return name.removeprefix("log_") in _ERROR_LEVELS


def _payload(call: ir.Call, channel: Channel) -> list[ir.Value]:
    match call.args:
        case [ir.Literal(str(key)), value] if channel is Channel.SPAN:
            return [ir.Record([(key, value), *call.keywords])]
    return arguments_of(call)
