"""TW009: a catch-all handler that drops the error without a trace."""

import re
from collections.abc import Iterator, Sequence

from tellwhy_lint.facts.constants import codes_of
from tellwhy_lint.facts.errors import handlers
from tellwhy_lint.facts.names import chain_of, last_word, mentions, name_of, vocabulary
from tellwhy_lint.facts.responses import responses
from tellwhy_lint.facts.source import Source
from tellwhy_lint.facts.telemetry import emissions
from tellwhy_lint.rules.rule import Rule, Violation
from tellwhy_lint.syntax.control_flow import within
from tellwhy_lint.syntax.parsing import start_of
from tellwhy_lint.syntax.values import Catch, Value

_RECORDING = vocabulary("""
    log logger logging print echo warn warning stderr traceback exc exception error errors fail
    failed failure failures record report capture notify alert metric metrics counter inc incr
    increment statsd span reject exit abort toast
""")
_DISCARDS = re.compile(r"(void|del|_ =) \w+;?")
_MESSAGE = "This handler catches every error and drops it without a trace."


def check(source: Source) -> Iterator[Violation]:
    traces = [each.node for each in source.facts(emissions)] + source.nodes["raise"]
    for response in source.facts(responses):
        # A refusal tells the caller what was wrong, and the envelope's failure is logged.
        if response.is_envelope or any(400 <= c < 500 for c in codes_of(source, response.statuses)):
            traces.append(response.node)
    traces.sort(key=start_of)
    for handler in source.facts(handlers):
        if _catches_all(source, handler.error.types) and not within(traces, handler.body):
            if not _uses_the_error(source, handler) and not _records(source, handler):
                yield Violation(handler.node, _MESSAGE)
    for call in source.calls("catch".__eq__):
        if any(name_of(arg).lower() in ("noop", "ignore") for arg in call.args):
            yield Violation(call.node, _MESSAGE)
    for call in source.calls("suppress".__eq__):
        if call.args and _catches_all(source, call.args):
            yield Violation(call.node, _MESSAGE)


def _catches_all(source: Source, types: Sequence[Value]) -> bool:
    return not types or any(source.name(each) in ("Exception", "BaseException") for each in types)


def _uses_the_error(source: Source, handler: Catch) -> bool:
    body = handler.body
    for name in re.findall(r"[\w$]+", handler.name):
        for node in source.find(name.encode(), body):
            is_variable = node.type in ("identifier", "shorthand_property_identifier")
            if is_variable and source.reader.text(node) == name:
                if not _DISCARDS.fullmatch(source.reader.text(node.parent)):
                    return True
    return False


def _records(source: Source, handler: Catch) -> bool:
    """Calls something named for recording, or counts or marks the failure."""
    for node in within(source.nodes["call"], handler.body):
        if mentions("_".join(chain_of(source.reader.value(node))), _RECORDING):
            return True
    for site in within(source.nodes["site"], handler.body):
        target = source.reader.text(site.child_by_field_name("left"))
        is_state = last_word(target) in ("status", "state", "outcome")
        if mentions(source.reader.text(site) if is_state else target, _RECORDING):
            return True
    return False


RULE = Rule(
    code="TW009",
    name="swallowed-error",
    summary="A catch-all handler that drops the error without a trace.",
    why="Whatever fails here fails in silence, the failures that nobody foresaw included.",
    instead="Catch only the errors that you expect, or log or record the one that you caught.",
    bad="""\
try:
    meter.flush()
except Exception:
    pass
""",
    good="""\
try:
    meter.flush()
except Exception as error:
    logger.warning("usage was not flushed: {}", error)
""",
    check=check,
)
