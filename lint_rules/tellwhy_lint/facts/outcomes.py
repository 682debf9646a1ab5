"""Whether a response reports a failure. Success may carry an upstream's body, and any link."""

import re
from collections import defaultdict
from collections.abc import Iterator

from tree_sitter import Node

from tellwhy_lint.facts.constants import has_error_key, shapes_of
from tellwhy_lint.facts.errors import handlers
from tellwhy_lint.facts.frameworks import STATUS_KEYS, Response
from tellwhy_lint.facts.names import name_of, snake
from tellwhy_lint.facts.responses import responses
from tellwhy_lint.facts.source import Source
from tellwhy_lint.facts.statuses import codes_of
from tellwhy_lint.syntax.paths import ancestors, block_of, conditions

_STATUS = r"status(?:_?code)?\)?\s*"
_FAILED = re.compile(
    rf"(?:not |!)[\w.?]+\.(?:ok|is_success)\b|\.is_(?:server_|client_)?error\b"
    rf"|{_STATUS}(?:>=?\s*[2-5]\d\d|!==?\s*2\d\d|(?:===?|in)\s*[(\[{{]?[45]\d\d)",
    re.IGNORECASE,
)
_SUCCEEDED = re.compile(rf"\.(?:ok|is_success)\b|{_STATUS}(?:<=?\s*[2-4]\d\d|===?\s*2\d\d)", re.I)
# After one of these, only success is left.
_FAILURES_HANDLED = re.compile(
    rf"(?:not |!)[\w.?]+\.(?:ok|is_success)\b|\.is_error\b|raise_for_status"
    rf"|{_STATUS}(?:>=?\s*(?:400|399|300|299)|!==?\s*200)",
    re.IGNORECASE,
)
_LOOK_BACK = 8000


def reports_failure(source: Source, response: Response) -> bool:
    if response.is_error:
        return True
    if codes := codes_of(source, response.statuses) or _codes_set_nearby(source, response):
        return max(codes) >= 400
    if any(
        isinstance(shape, str) and has_error_key(shape)
        for shape in shapes_of(source, response.bodies)
    ):
        return True
    if (guarded := _is_on_a_failure_path(source, response.node)) is not None:
        return guarded
    # A status that is passed on, with failures not set aside first, is sometimes a failure.
    written = (each for each in response.statuses if snake(name_of(each)) in STATUS_KEYS)
    if not any(source.reader.text(response.node).count(name_of(each)) for each in written):
        return False
    end = response.node.start_byte
    start = max(source.scopes.around(response.node).node.start_byte, end - _LOOK_BACK)
    return not _FAILURES_HANDLED.search(source.reader.source[start:end].decode(errors="ignore"))


def _codes_set_nearby(source: Source, response: Response) -> set[int]:
    """`res.writeHead(500)` and `res.end(body)` are two statements of one block."""
    [setters] = source.facts(_status_setters)
    return setters.get(block_of(response.node).id, set())


def _status_setters(source: Source) -> Iterator[dict[int, set[int]]]:
    codes: dict[int, set[int]] = defaultdict(set)
    for response in source.facts(responses):
        if not response.bodies and (found := codes_of(source, response.statuses)):
            codes[block_of(response.node).id] |= found
    yield codes


def _is_on_a_failure_path(source: Source, node: Node) -> bool | None:
    for test, outcome in conditions(node):
        text = source.reader.text(test)
        if _FAILED.search(text):
            return outcome
        if _SUCCEEDED.search(text):
            return not outcome
    catching = {handler.node.id for handler in source.facts(handlers)}
    return any(parent.id in catching for parent in ancestors(node)) or None
