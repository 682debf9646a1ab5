"""TW008: a handler that logs at error level and raises again."""

from collections.abc import Iterator

from tree_sitter import Node

from tellwhy_lint.facts.errors import handlers
from tellwhy_lint.facts.names import chain_of, name_of
from tellwhy_lint.facts.source import Source
from tellwhy_lint.facts.telemetry import emissions
from tellwhy_lint.rules.rule import Rule, Violation
from tellwhy_lint.syntax.control_flow import ancestors, can_follow, within
from tellwhy_lint.syntax.parsing import start_of

_EXITS = ("SystemExit", "Exit", "Abort", "StopIteration", "StopAsyncIteration")


def check(source: Source) -> Iterator[Violation]:
    logs = sorted((each.node for each in source.facts(emissions) if each.is_error), key=start_of)
    catching = {handler.node.id for handler in source.facts(handlers)}
    for handler in source.facts(handlers):
        scope = source.scopes.around(handler.body)
        own_logs = [
            log
            for log in within(logs, handler.body)
            if source.scopes.around(log) is scope
            and next(each for each in ancestors(log) if each.id in catching) == handler.node
        ]
        raises = list(_raises(source, handler.body)) if own_logs else []
        if any(can_follow(log, raised) for log in own_logs for raised in raises):
            yield Violation(handler.node, "This handler logs at error level and raises again.")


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
)
