"""Which values are exceptions, and the handlers that catch them."""

import re
from collections.abc import Iterator

from tree_sitter import Node

from tellwhy_lint.facts.names import last_word, name_of, snake
from tellwhy_lint.facts.scopes import Scope
from tellwhy_lint.facts.source import Source
from tellwhy_lint.syntax import values as ir
from tellwhy_lint.syntax.control_flow import ancestors

_ERROR_TYPE = re.compile(r"(Error|Exception)\b(?![\[<])")
# Its text is the sentence, which is written for the customer.
_CLASSIFIED = "Failure"


def handlers(source: Source) -> Iterator[ir.Catch]:
    """`except` and `catch` clauses, and the callbacks of a promise's `.catch`."""
    yield from map(source.reader.catch, source.nodes["catch"])
    for call in () if source.is_python else source.calls(("catch", "then").__contains__):
        match call:
            case ir.Call(ir.Member(_, "catch"), [ir.Definition(node)]) | ir.Call(
                ir.Member(_, "then"), [_, ir.Definition(node)]
            ):
                name = " ".join(source.scopes.around(node).parameters)
                yield ir.Catch(node, node.child_by_field_name("body") or node, name, ir.Caught())


def handler_around(source: Source, node: Node) -> ir.Catch | None:
    [by_node] = source.facts(_handlers_by_node)
    return next((by_node[up.id] for up in ancestors(node) if up.id in by_node), None)


def _handlers_by_node(source: Source) -> Iterator[dict[int, ir.Catch]]:
    yield {handler.node.id: handler for handler in source.facts(handlers)}


def guarded_by(handler: Node) -> Node:
    """The body of the `try`, or the promise before `.catch`."""
    holder = handler.parent or handler
    if holder.type == "arguments" and holder.parent:
        holder = holder.parent.child_by_field_name("function") or holder
    return holder.child_by_field_name("object") or holder.child_by_field_name("body") or holder


def is_exception(source: Source, value: ir.Value) -> bool:
    """Whether this very value is an exception. It is not followed through variables."""
    match value:
        case ir.Caught(types):
            return not types or any(source.name(each) != _CLASSIFIED for each in types)
        case ir.Parameter(name, position, annotation, function):
            if annotation not in ("", "any", "unknown", "Any", "object") and name != "exc":
                return bool(_ERROR_TYPE.search(annotation.partition("|")[0]))
            if (function.id, position) in source.fact_set(_error_parameters):
                return True
            # A parameter named `error` is as often a message, unless it is used as an exception.
            if last_word(name) in ("err", "exc", "ex", "exception"):
                return True
            is_named = last_word(name) in ("e", "error")
            uses = rf"\b{re.escape(name)}(?:\??\.(?:message|stack|args)\b| instanceof )|str\(e\)"
            return is_named and re.search(uses, source.reader.text(function)) is not None
        case ir.Member(owner, "cause" | "__cause__" | "__context__"):
            return holds_exception(source, owner)
        case ir.Call(ir.Member(owner, "exception"), []):  # Of a task, or `sys.exception()`.
            return "log" not in name_of(owner).lower()
        case ir.Member(ir.Call() as call, "1"):
            return name_of(call) == "exc_info"
    return False


def holds_exception(source: Source, value: ir.Value) -> bool:
    found = source.flow.reach([value], stop=lambda each: isinstance(each, ir.Call))
    return any(is_exception(source, each) for each in found)


def takes_an_exception(source: Source, function: Scope) -> bool:
    given = source.flow.reach(each.read() for each in function.parameters.values())
    return any(is_exception(source, each) for each in given)


def _error_parameters(source: Source) -> Iterator[tuple[int, int]]:
    """The function and position of each parameter that a framework fills with an error."""
    for handler in source.facts(handlers):
        yield handler.node.id, 0
    for call in source.calls(("on", "once").__contains__):
        match call.args:
            case [ir.Literal("error"), ir.Definition(node)]:
                yield node.id, 0
    yield from source.facts(app_error_handlers)


def app_error_handlers(source: Source) -> Iterator[tuple[int, int]]:
    """The functions that turn any route's exception into a response, and where they take it."""
    for call in source.calls(("use", "setErrorHandler", "onError").__contains__):
        for found in source.flow.origins(call.args[-1]) if call.args else ():
            if isinstance(found, ir.Definition):
                if name_of(call) != "use" or len(source.scopes.around(found.node).parameters) == 4:
                    yield found.node.id, 0
    for scope, decorators in source.decorators.items():
        for decorator in map(name_of, decorators):
            if snake(decorator).endswith(("errorhandler", "exception_handler")):
                yield scope.node.id, len(scope.parameters) - 1
