"""TW008: a handler that logs at error level and raises again."""

import re
from collections.abc import Iterator

from tree_sitter import Node

from tellwhy_lint.facts.constants import code_of
from tellwhy_lint.facts.errors import handler_around, handlers
from tellwhy_lint.facts.frameworks import STATUS_KEYS, is_http_error
from tellwhy_lint.facts.names import chain_of, name_of, snake
from tellwhy_lint.facts.responses import is_route
from tellwhy_lint.facts.source import Source
from tellwhy_lint.facts.telemetry import emissions
from tellwhy_lint.rules.rule import Rule, Violation
from tellwhy_lint.syntax.control_flow import (
    LOOPS,
    ancestors,
    block_of,
    can_follow,
    contains,
    within,
)
from tellwhy_lint.syntax.parsing import start_of
from tellwhy_lint.syntax.reader import children
from tellwhy_lint.syntax.values import Call, Catch

_MESSAGE = "This handler logs at error level and raises again."
_BODY = re.compile(r"(?i)resp(?:onse)?\??\.(?:text|content|json|data)\b")
_EXITS = ("SystemExit", "Exit", "Abort", "StopIteration", "StopAsyncIteration")


def check(source: Source) -> Iterator[Violation]:
    logs = sorted((each.node for each in source.facts(emissions) if each.is_error), key=start_of)
    for handler in source.facts(handlers):
        scope = source.scopes.around(handler.body)
        own_logs = [
            log
            for log in within(logs, handler.body)
            if source.scopes.around(log) is scope and handler_around(source, log) is handler
        ]
        raises = _raises(source, handler.body) if own_logs else []
        after = [raised for raised in raises if any(can_follow(log, raised) for log in own_logs)]
        if after:
            is_last = (
                _can_carry_on(handler.body, own_logs)
                or _retries(handler)
                or all(
                    _is_a_response(source, raised)
                    or _drops_the_cause(source, handler, own_logs, raised)
                    or _drops_the_body(source, own_logs, raised)
                    for raised in after
                )
            )
            if not is_last:
                yield Violation(handler.node, _MESSAGE)


def _can_carry_on(body: Node, logs: list[Node]) -> bool:
    """After `log(...); if strict: raise`, the line is all that tells of the lenient case."""
    for log in logs:
        blocks = [block_of(log), *(each for each in ancestors(log) if contains(body, each))]
        for statement in (each for block in blocks for each in children(block)):
            if statement.start_byte > log.start_byte and _always_raises(statement):
                return False
    return True


def _retries(handler: Catch) -> bool:
    """In a loop, a handler that does not always raise goes on to the next attempt."""
    in_a_loop = any(each.type in LOOPS for each in ancestors(handler.node))
    statements = children(handler.body)
    goes_on = any(b"continue" in (each.text or b"") for each in statements)
    return in_a_loop and (goes_on or not any(map(_always_raises, statements)))


def _always_raises(statement: Node) -> bool:
    if statement.type == "if_statement":
        arms = [
            statement.child_by_field_name("consequence"),
            *statement.children_by_field_name("alternative"),
        ]
        has_else = arms[-1] is not None and arms[-1].type == "else_clause"
        return has_else and all(arm is not None and _always_raises(arm) for arm in arms)
    if statement.type in ("block", "statement_block", "else_clause", "elif_clause"):
        return any(map(_always_raises, children(statement)[-1:]))
    is_rejection = statement.type == "return_statement" and b"reject(" in (statement.text or b"")
    return is_rejection or statement.type in ("raise_statement", "throw_statement")


def _is_a_response(source: Source, raised: Node) -> bool:
    """A framework sends an HTTP error without logging it, so the handler's line is the only one."""
    error = source.reader.read_inner(raised)
    for made in source.flow.reach([error]):
        if isinstance(made, Call):
            has_status = any(snake(key) in STATUS_KEYS for key, _ in made.keywords) or code_of(
                made.callee
            )
            if is_http_error(source, made) or source.name(made) == "Failure":
                return True
            # In a route, this is the project's own HTTP error, or a function that makes one.
            if has_status or source.name(made)[:1].islower():
                return is_route(source, source.scopes.around(raised))
    return False


def _drops_the_cause(source: Source, handler: Catch, logs: list[Node], raised: Node) -> bool:
    """If the new error holds nothing of the old one, the handler's line is its only record."""
    if source.is_python and source.reader.text(raised.child_by_field_name("cause")) != "None":
        return False
    if not isinstance(source.reader.read_inner(raised), Call):
        return False
    uses = source.find(handler.name.encode(), handler.body) if handler.name else ()
    return all(
        any(contains(log, use) for log in logs)
        for use in uses
        if use.type.endswith("identifier") and source.reader.text(use) == handler.name
        if use.type != "property_identifier"
    )


def _drops_the_body(source: Source, logs: list[Node], raised: Node) -> bool:
    """An HTTP client's error prints only its status, so a line with the body is no repetition."""
    is_unchanged = not isinstance(source.reader.read_inner(raised), Call)
    return is_unchanged and any(_BODY.search(source.reader.text(log)) for log in logs)


def _raises(source: Source, body: Node) -> Iterator[Node]:
    for node in source.scopes.inside("raise", body):
        if name_of(source.reader.read_inner(node)) not in _EXITS:
            yield node
    for node in source.scopes.inside("return", body):
        if chain_of(source.reader.read_inner(node)) == ["Promise", "reject"]:
            yield node


RULE = Rule(
    code="TW008",
    name="log-and-raise",
    summary="A handler that logs at error level and raises again.",
    why="Whoever catches it logs it too, so one failure becomes many error lines and alerts.",
    instead="Raise and let the last handler log it, or log at a lower level here.",
    bad="""\
try:
    reply = client.post(url)
except httpx.HTTPError:
    logger.exception("upstream call failed")
    raise
""",
    good="""\
try:
    reply = client.post(url)
except httpx.HTTPError as error:
    raise UpstreamError("upstream call failed") from error
""",
    check=check,
    is_default=False,
)
