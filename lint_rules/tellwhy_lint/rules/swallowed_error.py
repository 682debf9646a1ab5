"""TW009: a failed call to a model or an HTTP API is swallowed without a trace."""

import re
from collections.abc import Iterator, Sequence

from tree_sitter import Node

from tellwhy_lint.facts.api_calls import is_api_request, is_model_call, is_request
from tellwhy_lint.facts.errors import guarded_by, handlers
from tellwhy_lint.facts.names import name_of
from tellwhy_lint.facts.responses import responses, status_codes
from tellwhy_lint.facts.source import Source
from tellwhy_lint.rules.rule import Rule, Violation
from tellwhy_lint.syntax.control_flow import LOOPS, ancestors, contains, within
from tellwhy_lint.syntax.values import Call, Catch, Value

_FAILED_CALL = re.compile(r"(?:Base)?Exception|.*(?:API|HTTP|Request|Client|OpenAI|Anthropic).*")
# A handler that only waits, or only resets a page's state, leaves no trace.
_IDLE = re.compile(r"sleep|setTimeout|Promise|set(?!\w*(?:Err|Fail|Stat|Mess))[A-Z]\w*")
# It marks the failure, or answers whether something works.
_TELLS = re.compile(rb"(?i)err|fail|(?:return|=>?|:) (?:true|false)\b|\+=|\+\+")
_COMMENT = re.compile(rb"#|//|/\*")
_DIRECTIVE = re.compile(r"(?:#|//|/\*)\s*(?:noqa|nosec|pragma|type:|pylint|eslint|tellwhy:)[^-]*$")
_MESSAGE = "A failed call to a model or an API is swallowed here without a trace."


def check(source: Source) -> Iterator[Violation]:
    for handler in source.facts(handlers):
        if _catches_a_call(source, handler.error.types) and _is_silent(source, handler):
            if _loses_a_call(source, handler.node, guarded_by(handler.node)):
                yield Violation(handler.node, _MESSAGE)
    for call in source.calls(("suppress", "catch").__contains__):
        if name_of(call) == "suppress" and call.args and _catches_a_call(source, call.args):
            whole = next((up for up in ancestors(call.node) if up.type == "with_statement"), None)
        else:
            whole = call.node if [name_of(arg) for arg in call.args] == ["noop"] else None
        if whole and _loses_a_call(source, whole, whole):
            yield Violation(call.node, _MESSAGE)


def _catches_a_call(source: Source, types: Sequence[Value]) -> bool:
    return not types or any(_FAILED_CALL.fullmatch(source.name(each)) for each in types)


def _is_silent(source: Source, handler: Catch) -> bool:
    body, text = handler.body, source.reader.text(handler.body)
    if within(source.nodes["raise"], body):
        return False
    if any(re.search(rf"\b{name}\b", text) for name in re.findall(r"\w+", handler.name)):
        return False
    # A bare 500 tells the caller that something failed, but nobody can ever learn what.
    for response in source.facts(responses) if within(source.nodes["call"], body) else ():
        if contains(body, response.node) and (codes := status_codes(source, response)):
            is_refusal = any(400 <= code < 500 for code in codes)
            others = any(not contains(response.node, c) for c in within(source.nodes["call"], body))
            return not (is_refusal or response.is_envelope or others)
    names = map(source.reader.callee_name, within(source.nodes["call"], body))
    return all(map(_IDLE.fullmatch, names)) and not _TELLS.search(text.encode())


def _loses_a_call(source: Source, handler: Node, guarded: Node) -> bool:
    calls = map(source.reader.value, source.scopes.inside("call", guarded))
    return (
        any(
            is_model_call(source, c) or _asks_an_api(source, c)
            for c in calls
            if isinstance(c, Call)
        )
        and not _gives_a_reason(source, handler)
        and not _raises_in_the_end(source, guarded)
    )


def _asks_an_api(source: Source, call: Call) -> bool:
    return is_request(source, call) and is_api_request(source, call)


def _gives_a_reason(source: Source, handler: Node) -> bool:
    """Whether it holds a comment other than an order to a tool."""
    code, (start, end) = source.reader.source, handler.byte_range
    for mark in _COMMENT.finditer(code, start, end + len(code[end : end + 500].split(b"\n")[0])):
        node = source.root.descendant_for_byte_range(*mark.span())
        if node and node.type == "comment" and not _DIRECTIVE.match(source.reader.text(node)):
            return True
    return False


def _raises_in_the_end(source: Source, guarded: Node) -> bool:
    """A retry loop that raises once it has run out has not swallowed the failure."""
    loop = next((each for each in ancestors(guarded) if each.type in LOOPS), None)
    raises = source.scopes.around(guarded).own("raise")
    return loop is not None and any(each.start_byte > guarded.end_byte for each in raises)


RULE = Rule(
    code="TW009",
    name="swallowed-error",
    summary="A failed call to a model or an HTTP API that is swallowed without a trace.",
    why="A spent key or an outage then looks like an empty answer, and nobody learns of it.",
    instead="Log the error, or say in a comment inside the handler why it does not matter.",
    bad="""\
try:
    reply = client.chat.completions.create(model=model, messages=messages)
except Exception:
    reply = None
""",
    good="""\
try:
    reply = client.chat.completions.create(model=model, messages=messages)
except Exception as error:
    logger.warning("no title was made: {}", error)
    reply = None
""",
    check=check,
    is_default=False,
)
