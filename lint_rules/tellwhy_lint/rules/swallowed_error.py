"""TW009: a catch-all handler that drops the error without a trace."""

import re
from collections.abc import Iterator, Sequence

from tree_sitter import Node

from tellwhy_lint.facts.constants import codes_of
from tellwhy_lint.facts.errors import handlers
from tellwhy_lint.facts.flow import parts_of
from tellwhy_lint.facts.names import chain_of, last_word, mentions, name_of, snake, vocabulary
from tellwhy_lint.facts.responses import responses
from tellwhy_lint.facts.source import Source
from tellwhy_lint.facts.telemetry import emissions
from tellwhy_lint.findings import EXEMPT
from tellwhy_lint.rules.rule import Rule, Violation
from tellwhy_lint.settings import Settings
from tellwhy_lint.syntax.control_flow import ancestors, within
from tellwhy_lint.syntax.parsing import start_of
from tellwhy_lint.syntax.reader import children
from tellwhy_lint.syntax.values import Call, Catch, Choice, Items, Member, Name, Record, Text, Value

_RECORDING = vocabulary("""
    log logger logging print echo warn warning stderr traceback exc exception error errors fail
    failed failure failures record report capture notify alert metric metrics counter inc incr
    increment statsd span reject exit abort toast
""")
# Calls that fail on input of the wrong form, or on something that is not there.
_PARSING = vocabulary("""
    parse loads json text url reg_exp int float decimal uuid big_int atob b_64_decode decode
    decode_uri_component decode_uri urlparse literal_eval fromisoformat strptime ip_address
    ip_network stringify dumps stat stat_sync lstat lstat_sync access access_sync realpath_sync
    require import import_module model_validate model_validate_json validate_python validate_json
    read_file_sync readdir_sync readlink_sync safe_load urlsafe_b_64_decode
""")
_PARSING_WORDS = vocabulary("parse validate decode")
# Calls that can stand beside those, because they do nothing but look at a value or collect it.
_PURE = vocabulary("""
    str string number bool boolean len list dict set isinstance getattr hasattr is_array get has
    strip trim lower upper to_lower_case to_upper_case split join replace slice substring
    startswith endswith starts_with ends_with includes index_of match test group to_string from
    encode all any map filter items keys values entries append push clone is_file is_directory
    exists read_file search char_code_at text_decoder
""")
_PREDICATES = vocabulary("""
    is has can should supports exists valid validate verify check test alive available reachable
    online health healthy ping probe
""")
_CLEANUP = vocabulary("""
    close aclose end rm unlink remove kill terminate cancel abort destroy release quit disconnect
    rollback cleanup stop del delete
""")
_TELLING = re.compile(
    rb"""(?i)(?:bad_?request|unauthori[sz]ed|forbidden|not_?found)\w{0,20}\(
        |\.(?:textContent|innerText|innerHTML)\ =\ ["'`][^"'`]""",
    re.VERBOSE,
)
_LOOPS = ("for_statement", "while_statement")
_HANDLERS = ("except_clause", "catch_clause")
_COMMENT_MARK = re.compile(rb"#|//|/\*")
# `noqa: BLE001`, `type: ignore[misc]` and any other label with a rule's code after it.
_DIRECTIVE = re.compile(
    r"""\b(?:noqa|nosec|NOSONAR|pragma:\ no\ \w+|(?:type|pyright|ty):\ ?ignore(?:\[[\w,\ -]*)?
        |pylint:\ ?\S+(?:,\ \S+)*|eslint-\S+(?:,?\ +[@\w][\w/-]*)*|(?:istanbul|[cv]8)\ ignore\ \w+
        |prettier-ignore|tellwhy:\ ?ignore.*|\w+(?=:\ ?[A-Z]+\d)|[A-Z]+\d+)""",
    re.VERBOSE,
)
_WORD = re.compile(r"[^\W\d_]{2}")
_MAX_LINE_BYTES = 1000
_DISCARDS = re.compile(r"(void|del|_ =) \w+;?")
_MESSAGE = "This handler catches every error and drops it without a trace."


def check(source: Source) -> Iterator[Violation]:
    traces = source.facts(_emission_nodes) + source.nodes["raise"]
    for response in source.facts(responses):
        # A refusal tells the caller what was wrong, and the envelope's failure is logged.
        if response.is_envelope or any(400 <= c < 500 for c in codes_of(source, response.statuses)):
            traces.append(response.node)
    traces.sort(key=start_of)
    for handler in source.facts(handlers):
        if _catches_all(source, handler.error.types) and not within(traces, handler.body):
            if not _uses_the_error(source, handler) and not _records(source, handler):
                excuses = (_falls_back, _is_a_probe, _is_secondary, _tells_the_user)
                is_meant = _gives_a_reason(source, handler.node) or any(
                    each(source, handler) for each in excuses
                )
                yield Violation(handler.node, EXEMPT if is_meant else _MESSAGE)
    for call in source.calls("catch".__eq__):
        if any(name_of(arg).lower() in ("noop", "ignore") for arg in call.args):
            yield Violation(call.node, _MESSAGE)
    for call in source.calls("suppress".__eq__):
        if call.args and _catches_all(source, call.args):
            is_secondary = any(each.type in _HANDLERS for each in ancestors(call.node))
            is_meant = is_secondary or _gives_a_reason(source, call.node)
            yield Violation(call.node, EXEMPT if is_meant else _MESSAGE)


def _gives_a_reason(source: Source, handler: Node) -> bool:
    """Whether a comment inside it has words for a reader, and not only orders for a tool."""
    start, end = handler.byte_range
    if source.is_python:  # With no closing brace, it runs to the end of its last line.
        end += len(source.reader.source[end : end + _MAX_LINE_BYTES].partition(b"\n")[0])
    for mark in _COMMENT_MARK.finditer(source.reader.source, start, end):
        node = source.root.descendant_for_byte_range(*mark.span())
        if node and node.type == "comment" and node.start_byte == mark.start():
            if _WORD.search(_DIRECTIVE.sub("", source.reader.text(node))):
                return True
    return False


def _falls_back(source: Source, handler: Catch) -> bool:
    """Whether it ends with another way to get the value. A plain `None` or `[]` is no such way."""
    is_block = handler.body.type in ("block", "statement_block")
    last = (children(handler.body) or [handler.body])[-1] if is_block else handler.body
    if within(source.nodes["catch"], handler.body) or _waits_to_retry(source, handler):
        return True
    if last.type == "expression_statement" and "assignment" in children(last)[0].type:
        last = children(last)[0].child_by_field_name("right") or last
    elif last.type == "return_statement":
        last = next(iter(children(last)), last)
    elif is_block:
        return False
    if within(source.facts(_response_nodes), handler.body):
        return False
    value = source.reader.value(last)
    parts = parts_of(value) if isinstance(value, Record | Items) else [value]
    return any(isinstance(each, Name | Member | Call | Text | Choice) for each in parts)


def _waits_to_retry(source: Source, handler: Catch) -> bool:
    names = map(source.reader.callee_name, within(source.nodes["call"], handler.body))
    return "sleep" in names and any(each.type in _LOOPS for each in ancestors(handler.node))


def _is_a_probe(source: Source, handler: Catch) -> bool:
    """Whether the failure is the answer: the code only parses or asks, and carries on without."""
    statements = [source.reader.text(each).rstrip(";") for each in children(handler.body)]
    if (promise := _promise_of(source, handler)) is not None:
        # A promise that is kept in a variable is awaited, and its error seen, somewhere else.
        is_kept = isinstance(promise, Name | Member)
        says_no = source.reader.text(handler.body) == "false"
        return is_kept or says_no or snake(name_of(promise)) in _PARSING
    tried = _tried(handler)
    names = {snake(source.reader.callee_name(call)) for call in within(source.nodes["call"], tried)}
    parsers = {name for name in names if name in _PARSING or mentions(name, _PARSING_WORDS)}
    returns = bool(within(source.nodes["return"], tried))
    if statements in ([], ["pass"], ["..."]):
        # One attempt to parse among several: if it works it returns, and else the next one runs.
        after = handler.node.parent and handler.node.parent.next_named_sibling
        return bool(parsers and returns and after) and "return" not in source.reader.text(after)[:6]
    is_predicate = mentions(source.scopes.around(tried).name, _PREDICATES)
    if is_predicate and statements in (["return False"], ["return false"]):
        return True
    if statements == ["continue"] and returns:
        return True  # It tries one candidate after another.
    if not names:
        return bool(within(source.nodes["import"], tried))
    # JavaScript cannot catch one kind of error, so this is its only way to try a parse.
    is_synchronous = not source.is_python and "await " not in source.reader.text(tried)
    return bool(parsers) and (is_synchronous or names <= parsers | _PURE)


def _is_secondary(source: Source, handler: Catch) -> bool:
    """What fails in telemetry, another handler or a clean-up must not hide the real error."""
    around = {each.type for each in ancestors(handler.node)}
    if not around.isdisjoint(_HANDLERS) or source.scopes.around(handler.node).name == "__del__":
        return True
    if (promise := _promise_of(source, handler)) is not None:
        return "finally_clause" in around and mentions(name_of(promise), _CLEANUP)
    statements = children(_tried(handler))
    logs = {each.parent for each in within(source.facts(_emission_nodes), _tried(handler))}
    if statements and logs.issuperset(statements):
        return True
    names = [source.reader.callee_name(c) for c in within(source.nodes["call"], _tried(handler))]
    return "finally_clause" in around and bool(names) and all(mentions(n, _CLEANUP) for n in names)


def _response_nodes(source: Source) -> Iterator[Node]:
    return iter(sorted((each.node for each in source.facts(responses)), key=start_of))


def _emission_nodes(source: Source) -> Iterator[Node]:
    return iter(sorted((each.node for each in source.facts(emissions)), key=start_of))


def _tried(handler: Catch) -> Node:
    return (handler.node.parent or handler.node).child_by_field_name("body") or handler.node


def _promise_of(source: Source, handler: Catch) -> Value | None:
    """What stands before `.catch`, if the handler is a callback."""
    holder = handler.node.parent
    match source.reader.value(holder.parent) if holder and holder.type == "arguments" else None:
        case Call(Member(promise)):
            return promise
    return None


def _tells_the_user(source: Source, handler: Catch) -> bool:
    """With a refusal, or with words on the page."""
    return _TELLING.search(source.reader.source, *handler.body.byte_range) is not None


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


def advise(is_python: bool, settings: Settings) -> str:
    if is_python:
        return "Catch only what you expect, log the error, or say in a comment why it is dropped."
    return ""


RULE = Rule(
    code="TW009",
    name="swallowed-error",
    summary="A catch-all handler that drops the error with no trace and no reason.",
    why="Whatever fails here fails in silence, the failures that nobody foresaw included.",
    instead="Log the error, or say in a comment inside the handler why it does not matter.",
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
    advise=advise,
)
