"""TW009: a catch-all handler that drops the error without a trace.

Much code fails quietly on purpose. So only an empty handler is reported for its shape alone. Any
other is reported when the code that it guards does work that would be missed.
"""

import re
from collections.abc import Iterator, Sequence

from tree_sitter import Node

from tellwhy_lint.facts.constants import codes_of
from tellwhy_lint.facts.effects import Effect, effect_of, is_cleanup, is_expendable
from tellwhy_lint.facts.errors import handlers
from tellwhy_lint.facts.flow import parts_of
from tellwhy_lint.facts.names import chain_of, last_word, mentions, name_of, vocabulary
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
_PARSING = vocabulary("""
    parse loads json url int float decimal uuid decode urlparse eval fromisoformat strptime validate
    stringify dumps import require
""")
# A refusal, or a few words that are meant for a person.
_TELLING = re.compile(
    rb"""(?i)(?:bad_?request|unauthori[sz]ed|forbidden|not_?found)\w{0,20}\(
        |(?:["'`]|\}:?\ )\w+,?\ \w+,?\ \w""",
    re.VERBOSE,
)
_ON_PURPOSE = re.compile(
    rb"""(?i)best.effort|fire.and.forget|non.?(?:fatal|critical)|fails?.(?:open|soft|safe)
        |(?:never|not|n't)\ (?:raise|throw|fail|break|crash|affect)|silently|swallow
        |(?:error|failure|exception)s?\ (?:are|is)\ ignored
        |ignor\w+\ (?:\w+\ )?(?:error|failure)""",
    re.VERBOSE,
)
_AWAITS_A_TASK = re.compile(r"await [\w.]*task")
_EMPTY = ("pass_statement", "continue_statement", "empty_statement")
_VERDICT = re.compile(r"(?:return |[\w.]+ = )?(?:[Tt]rue|[Ff]alse);?")
# A handler that only undoes, waits or resets the page has not dealt with the failure.
_TIDYING = re.compile(r"rollback|sleep|clear\w*|set(?!Item)[A-Z]\w*")
_BLOCKS = ("block", "statement_block")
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
                is_lost = _loses_a_failure(source, handler)
                yield Violation(handler.node, _MESSAGE if is_lost else EXEMPT)
    for call in source.calls("catch".__eq__):
        if any(name_of(arg).lower() in ("noop", "ignore") for arg in call.args):
            yield _judge_shorthand(source, call.node, call.node, _promise(call.node))
    for call in source.calls("suppress".__eq__):
        if call.args and _catches_all(source, call.args):
            holders = (each for each in ancestors(call.node) if each.type == "with_statement")
            whole = next(holders, call.node)
            yield _judge_shorthand(source, call.node, whole, _body(whole))


def _loses_a_failure(source: Source, handler: Catch) -> bool:
    guarded = _guarded(handler)
    if _is_explained(source, handler.node, guarded) or _is_secondary(source, handler.node, guarded):
        return False
    if handler.node.type in _HANDLERS and _is_empty(source, handler):
        return not _is_one_of_several_tries(source, handler, guarded)
    if _deals_with_it(source, handler):
        return False
    effects = _effects(source, guarded)
    if _VERDICT.fullmatch(source.reader.text(_last_statement(handler))):
        return Effect.WRITE in effects  # Otherwise it asks whether something works, and is told.
    # A bare `except:` also drops Ctrl-C and cancellation, in all but the instant of a parse.
    is_bare = source.is_python and not handler.error.types
    return bool(effects) or (is_bare and not _parses(source, guarded))


def _judge_shorthand(source: Source, call: Node, whole: Node, guarded: Node) -> Violation:
    """`suppress(Exception)` and `.catch(noop)` have no body, so any comment in `whole` counts."""
    is_meant = _is_explained(source, whole, guarded) or _is_secondary(source, call, guarded)
    return Violation(call, _MESSAGE if not is_meant and _effects(source, guarded) else EXEMPT)


def _effects(source: Source, guarded: Node) -> set[Effect]:
    """What the guarded code does that somebody would miss."""
    if is_expendable(source.scopes.around(guarded).name):
        return set()
    calls = map(source.reader.value, source.scopes.inside("call", guarded))
    found = {effect_of(source, call) for call in calls if isinstance(call, Call)}
    if guarded.type in _BLOCKS and len(children(guarded)) > 1:
        # Among several statements, nothing says that an unknown call is what the handler is for.
        found.discard(None if b"await " in (guarded.text or b"") else Effect.ACTION)
    return set(filter(None, found))


def _is_explained(source: Source, handler: Node, guarded: Node) -> bool:
    """By any comment in the handler, or by words such as "best effort" above it in its function."""
    if _gives_a_reason(source, handler):
        return True
    scope = source.scopes.around(guarded)
    around = (handler, *ancestors(handler))
    statement = next((each for each in around if each.type.endswith("statement")), handler)
    # Python's grammar puts a comment above a block's first statement outside the block.
    above = statement.prev_named_sibling or (statement.parent or statement).prev_named_sibling
    prose = [above, *statement.children, *guarded.children]
    if scope.parent:
        holder = scope.node.parent
        is_exported = holder is not None and holder.type == "export_statement"
        prose.append((holder if holder and is_exported else scope.node).prev_named_sibling)
        prose += (each.child(0) for each in children(_body(scope.node))[:1] if source.is_python)
    return any(
        _ON_PURPOSE.search(source.reader.source, *each.byte_range)
        for each in prose
        if each and each.type in ("comment", "string")
    )


def _gives_a_reason(source: Source, handler: Node) -> bool:
    """Whether there is a comment inside it, other than orders for a tool."""
    start, end = handler.byte_range
    if handler.parent and handler.parent.type == "arguments":  # `.catch(() => null /* why */)`
        end = handler.parent.end_byte
    if source.is_python:  # With no closing brace, it runs to the end of its last line.
        end += len(source.reader.source[end : end + _MAX_LINE_BYTES].partition(b"\n")[0])
    for mark in _COMMENT_MARK.finditer(source.reader.source, start, end):
        node = source.root.descendant_for_byte_range(*mark.span())
        if node and node.type == "comment" and node.start_byte == mark.start():
            words, orders = _DIRECTIVE.subn("", source.reader.text(node))
            if not orders or _WORD.search(words):
                return True
    return False


def _is_empty(source: Source, handler: Catch) -> bool:
    return all(
        each.type in _EMPTY or source.reader.text(each) == "..." for each in children(handler.body)
    )


def _is_one_of_several_tries(source: Source, handler: Catch, guarded: Node) -> bool:
    """If this parse or this candidate works, it is the result. If not, the next one is tried."""
    if source.reader.text(_last_statement(handler)).startswith("continue"):
        is_search = re.search(r"\b(?:return|break)\b", source.reader.text(guarded))
        return bool(is_search) or not _effects(source, guarded)
    after = handler.node.parent and handler.node.parent.next_named_sibling
    has_next = after is not None and after.type != "return_statement"
    returns = bool(within(source.nodes["return"], guarded))
    return returns and has_next and _parses(source, guarded)


def _parses(source: Source, guarded: Node) -> bool:
    names = map(source.reader.callee_name, within(source.nodes["call"], guarded))
    return any(mentions(name, _PARSING) for name in names)


def _deals_with_it(source: Source, handler: Catch) -> bool:
    """Whether it tells somebody, tries again or takes another way. `None` or `[]` is no way."""
    if _TELLING.search(source.reader.source, *handler.body.byte_range):
        return True
    if within(source.facts(_answers), handler.body):
        return False
    names = list(map(source.reader.callee_name, within(source.nodes["call"], handler.body)))
    if "sleep" in names and any(each.type in _LOOPS for each in ancestors(handler.node)):
        return True
    if not all(map(_TIDYING.fullmatch, names)):
        return True
    last = _last_statement(handler)
    if last.type == "expression_statement" and "assignment" in children(last)[0].type:
        last = children(last)[0].child_by_field_name("right") or last
    elif last.type == "return_statement":
        last = next(iter(children(last)), last)
    value = source.reader.value(last)
    parts = parts_of(value) if isinstance(value, Record | Items) else [value]
    return any(isinstance(each, Name | Member | Text | Choice) for each in parts)


def _is_secondary(source: Source, handler: Node, guarded: Node) -> bool:
    """What fails in a log line, another handler or a clean-up must not hide the real error."""
    around = {each.type for each in ancestors(handler)}
    if not around.isdisjoint(_HANDLERS) or source.scopes.around(handler).name == "__del__":
        return True
    statements = children(guarded)
    logs = {each.parent for each in within(source.facts(_emission_nodes), guarded)}
    if statements and logs.issuperset(statements):
        return True
    if _AWAITS_A_TASK.fullmatch(source.reader.text(guarded)):
        return True  # It waits for the end of a task, which is cancelled or watched elsewhere.
    names = list(map(source.reader.callee_name, within(source.nodes["call"], guarded)))
    return "finally_clause" in around and bool(names) and all(map(is_cleanup, names))


def _guarded(handler: Catch) -> Node:
    """The body of the `try`, or the promise before `.catch`."""
    holder = handler.node.parent or handler.node
    is_callback = holder.type == "arguments"
    return _promise(holder.parent) if is_callback and holder.parent else _body(holder)


def _promise(call: Node) -> Node:
    callee = call.child_by_field_name("function") or call
    return callee.child_by_field_name("object") or call


def _body(statement: Node) -> Node:
    return statement.child_by_field_name("body") or statement


def _last_statement(handler: Catch) -> Node:
    is_block = handler.body.type in _BLOCKS
    return (children(handler.body) or [handler.body])[-1] if is_block else handler.body


def _answers(source: Source) -> Iterator[Node]:
    """Responses that surely end a request, unlike a call of any helper named `send...`."""
    found = (each.node for each in source.facts(responses) if each.bodies or not source.is_python)
    return iter(sorted(found, key=start_of))


def _emission_nodes(source: Source) -> Iterator[Node]:
    return iter(sorted((each.node for each in source.facts(emissions)), key=start_of))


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
