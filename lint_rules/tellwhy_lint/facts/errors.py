"""Which values are exceptions, and the handlers that catch them."""

import re
from collections.abc import Iterator

from tellwhy_lint.facts.names import last_word, name_of, snake, vocabulary
from tellwhy_lint.facts.source import Source
from tellwhy_lint.syntax.values import (
    Call,
    Catch,
    Caught,
    Definition,
    Literal,
    Member,
    Parameter,
    Value,
)

_ERROR_TYPE = re.compile(r"(Error|Exception)\b(?![\[<])")
UNTYPED = ("", "any", "unknown", "Any", "object")
_ERROR_NAMES = vocabulary("err exc ex exception error")
# Its text is the sentence, which is written for the customer.
_CLASSIFIED = "Failure"


def handlers(source: Source) -> Iterator[Catch]:
    """`except` and `catch` clauses, and the callbacks of a promise's `.catch`."""
    yield from map(source.reader.catch, source.nodes["catch"])
    for call in () if source.is_python else source.calls(("catch", "then").__contains__):
        match call:
            case Call(Member(_, "catch"), [Definition(node)]) | Call(
                Member(_, "then"), [_, Definition(node)]
            ):
                name = " ".join(source.scopes.around(node).parameters)
                yield Catch(node, node.child_by_field_name("body") or node, name, Caught())


def is_exception(source: Source, value: Value) -> bool:
    """Whether this very value is an exception. It is not followed through variables."""
    match value:
        case Caught(types):
            return not types or any(source.name(each) != _CLASSIFIED for each in types)
        case Parameter(name, position, annotation, function):
            if annotation not in UNTYPED:
                return bool(_ERROR_TYPE.search(annotation))
            if last_word(name) in _ERROR_NAMES and (name != "error" or not source.is_python):
                return True
            return (function.id, position) in source.facts(_error_parameters)
        case Member(owner, "cause" | "__cause__" | "__context__"):
            return holds_exception(source, owner)
        case Call(Member(owner, "exception"), []):  # Of a task, or `sys.exception()`.
            return "log" not in name_of(owner).lower()
        case Member(Call() as call, "1"):
            return name_of(call) == "exc_info"
    return False


def holds_exception(source: Source, value: Value) -> bool:
    found = source.flow.reach([value], stop=lambda each: isinstance(each, Call))
    return any(is_exception(source, each) for each in found)


def _error_parameters(source: Source) -> Iterator[tuple[int, int]]:
    """The function and position of each parameter that a framework fills with an error."""
    for handler in source.facts(handlers):
        yield handler.node.id, 0
    for call in source.calls(("on", "once", "use", "setErrorHandler", "onError").__contains__):
        match call:
            case Call(Member(_, "on" | "once"), [Literal("error"), Definition(node)]):
                yield node.id, 0
            case Call(Member(_, "setErrorHandler" | "onError"), [Definition(node)]):
                yield node.id, 0
            case Call(_, [*_, Definition(node)]) if len(source.scopes.around(node).parameters) == 4:
                yield node.id, 0
    for scope, decorators in source.decorators.items():
        for decorator in map(name_of, decorators):
            if snake(decorator).endswith(("errorhandler", "exception_handler")):
                yield scope.node.id, len(scope.parameters) - 1
