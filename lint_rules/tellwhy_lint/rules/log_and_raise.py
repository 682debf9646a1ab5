"""TW008: a handler that logs at error level and raises again."""

import re
from collections.abc import Iterator
from itertools import chain

from tree_sitter import Node

from tellwhy_lint.facts.constants import code_of
from tellwhy_lint.facts.errors import handler_around
from tellwhy_lint.facts.frameworks import is_http_error
from tellwhy_lint.facts.responses import is_route
from tellwhy_lint.facts.source import Source
from tellwhy_lint.facts.telemetry import emissions
from tellwhy_lint.rules.rule import Rule, Violation
from tellwhy_lint.syntax.control_flow import LOOPS, ancestors, can_follow, contains
from tellwhy_lint.syntax.reader import children
from tellwhy_lint.syntax.values import Call, Catch

_BODY = re.compile(r"(?i)resp(?:onse)?\??\.(?:text|content|json|data)\b")
_RAISES = re.compile(
    rb"(?:raise|throw)\b(?! [\w.]*(?:Exit|Abort|Stop\w*Iteration))|return Promise.reject"
)


def check(source: Source) -> Iterator[Violation]:
    for log in (each.node for each in source.facts(emissions) if each.is_error):
        handler, scopes = handler_around(source, log), source.scopes
        if handler and scopes.around(log) is scopes.around(handler.body):
            # After `log(...); if strict: raise`, the line is all that tells of the lenient case.
            blocks = (each for each in ancestors(log) if contains(handler.body, each))
            later = (s for b in blocks for s in children(b) if can_follow(log, s) and s != log)
            raises = next(filter(None, map(_raises_always, later)), [])
            if not _retries(handler) and any(_repeats(source, handler, log, r) for r in raises):
                yield Violation(handler.node, "This handler logs at error level and raises again.")


def _raises_always(statement: Node) -> list[Node]:
    """The `raise` statements in which every way through this statement ends, if it does."""
    if statement.type == "if_statement":
        arms = [statement.child_by_field_name("consequence") or statement.children[0]]
        arms += statement.children_by_field_name("alternative")
        found = [_raises_always(arm) for arm in arms]
        return list(chain(*found)) if arms[-1].type == "else_clause" and all(found) else []
    if statement.type in ("block", "statement_block", "else_clause", "elif_clause"):
        return [each for last in children(statement)[-1:] for each in _raises_always(last)]
    return [statement] if _RAISES.match(statement.text or b"") else []


def _retries(handler: Catch) -> bool:
    """In a loop, a handler that does not always raise goes on to the next attempt."""
    goes_on = b"continue" in (handler.body.text or b"") or not _raises_always(handler.body)
    return goes_on and any(each.type in LOOPS for each in ancestors(handler.node))


def _repeats(source: Source, handler: Catch, log: Node, raised: Node) -> bool:
    """Whether whoever catches what is raised would log what this line has logged."""
    error, text = source.reader.read_inner(raised), source.reader.text
    for made in (each for each in source.flow.reach([error]) if isinstance(each, Call)):
        # A framework sends an HTTP error without logging it. In a route, so it does with our own.
        is_ours = "status" in text(made.node) or code_of(made.callee) or source.name(made).islower()
        in_route = is_route(source, source.scopes.around(raised))
        if is_http_error(source, made) or source.name(made) == "Failure" or (is_ours and in_route):
            return False
    if not isinstance(error, Call):  # An HTTP client's error prints only its status.
        return not _BODY.search(text(log))
    # If the new error holds nothing of the old one, the line is its only record.
    is_chained = source.is_python and text(raised.child_by_field_name("cause")) != "None"
    uses = source.find(handler.name.encode(), handler.body) if handler.name else ()
    variables = (use for use in uses if use.type in ("identifier", "shorthand_property_identifier"))
    return is_chained or any(text(v) == handler.name and not contains(log, v) for v in variables)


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
