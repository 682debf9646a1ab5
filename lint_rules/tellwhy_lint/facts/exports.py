"""What a file imports, and the constants that other files can import from it."""

import posixpath
import re
from collections.abc import Iterator

from tellwhy_lint.facts.constants import (
    UNKNOWN,
    code_of,
    is_header_name,
    shapes_of,
    spell,
    texts_in,
)
from tellwhy_lint.facts.frameworks import STATUS_KEYS
from tellwhy_lint.facts.names import name_of, snake
from tellwhy_lint.facts.scopes import Scope
from tellwhy_lint.facts.source import Source
from tellwhy_lint.syntax.script import DEFAULT_EXPORT
from tellwhy_lint.syntax.values import (
    ANY,
    Call,
    Definition,
    Import,
    Imported,
    Member,
    Name,
    Record,
    Value,
)

_LOADERS = {"import_module", "__import__", "import_string", "resolve_name", "require", "import"}
# A definition with none of these holds nothing that a rule would ask about, so it is not read.
_RELEVANT = re.compile(rb"""502|[Bb][Aa][Dd]_?[Gg][Aa][Tt][Ee]|://|mailto:|\berror["']?\s*[:=,}]""")
_MAX_FUNCTION_BYTES = 2000
_MAX_MEMBER_DEPTH = 3


def imports(source: Source) -> Iterator[Import]:
    for statement in source.scopes.imports.values():
        yield from statement
    for node in source.call_nodes(_LOADERS.__contains__):
        match source.reader.value(node):
            case Imported() as target:
                yield Import(node, target)
            case (Call(_, [first, *_]) | Call(_, [], [(_, first), *_])) as call:
                for name in source.flow.strings(first) or _built_name(source, first):
                    yield from (Import(node, each) for each in _loaded(source, call, name))


def _built_name(source: Source, name: Value) -> list[str]:
    match name:
        case Call(Member(_, "join" | "resolve"), [Name("__dirname"), *rest]):
            return [posixpath.join(".", *spell(source, rest))]
    # Of `f"app.worker.{name}"`, the package is known.
    known = "".join(spell(source, [name])).partition(UNKNOWN)[0]
    return [known] if known.strip("./") else []


def _loaded(source: Source, call: Call, name: str) -> Iterator[Imported]:
    if not source.is_python:
        yield Imported(name)
        return
    given = dict(call.keywords)
    package = given.get("package") or next(iter(call.args[1:]), Value())
    if name.startswith(".") and (packages := source.flow.strings(package)):
        rest = name.lstrip(".")
        name = ".".join([packages[0].rsplit(".", len(name) - len(rest) - 1)[0], rest])
    members = source.flow.strings(Member(given.get("fromlist", Value()), ANY))
    module = name.partition(":")[0].removesuffix(".")
    yield from [Imported(module, (member,)) for member in members] or [Imported(module)]


def exports(source: Source) -> Iterator[tuple[str, int | str | Imported]]:
    """Each constant under its dotted name. A default export and its fields have no first name."""
    for name, bindings in source.scopes.module.bindings.items():
        for binding in bindings:
            node = binding.node
            if "import" in node.type:
                continue
            is_short = node.end_byte - node.start_byte < 200
            if (
                is_short
                or name == DEFAULT_EXPORT
                or _RELEVANT.search(source.reader.source, node.start_byte, node.end_byte)
            ):
                yield from _constants(
                    source, () if name == DEFAULT_EXPORT else (name,), binding.read()
                )


def _constants(
    source: Source, path: tuple[str, ...], value: Value
) -> Iterator[tuple[str, int | str | Imported]]:
    name, values = ".".join(path), [value]
    for origin in source.flow.origins(value):
        if isinstance(origin, Definition):
            values += _stands_for(source, origin)
        if len(path) < _MAX_MEMBER_DEPTH:
            for key, member in _members(source, origin):
                yield from _constants(source, (*path, key), member)
    for origin in (origin for each in values for origin in source.flow.origins(each)):
        if code := code_of(origin):
            yield name, code
        elif isinstance(origin, Imported):
            yield name, origin
    texts = (text for text, _ in texts_in(source, values))
    for text in (*shapes_of(source, values), *texts):
        if isinstance(text, str) and (_RELEVANT.search(text.encode()) or is_header_name(text)):
            yield name, text


def _members(source: Source, value: Value) -> Iterator[tuple[str, Value]]:
    if isinstance(value, Record):
        yield from value.fields
    elif isinstance(value, Definition) and (scope := source.scopes.around(value.node)).is_class:
        for name, bindings in scope.bindings.items():
            node = bindings[-1].node
            if _RELEVANT.search(source.reader.source, node.start_byte, node.end_byte):
                yield name, bindings[-1].read()


def _stands_for(source: Source, definition: Definition) -> list[Value]:
    node = definition.node
    scope = source.scopes.around(node)
    if scope.is_class:
        return class_statuses(source, definition)
    is_short = node.end_byte - node.start_byte < _MAX_FUNCTION_BYTES
    return [value for _, value in scope.results] if is_short else []


def class_statuses(source: Source, class_: Definition) -> list[Value]:
    """The statuses that a class fixes for its instances, and its bases, which may fix one too."""
    scope = source.scopes.around(class_.node)
    if not scope.is_class:
        return []
    found = source.reader.bases(class_.node)
    for name, bindings in scope.bindings.items():
        found += [each.read() for each in bindings if snake(name) in STATUS_KEYS]
    for method in scope.children:
        if method.name in ("__init__", "constructor"):
            found += _set_by_constructor(source, method)
    return found


def _set_by_constructor(source: Source, method: Scope) -> Iterator[Value]:
    given: list[Value] = []
    for site in method.own("site"):
        if snake(name_of(source.reader.field(site, "left"))) in STATUS_KEYS:
            given.append(source.reader.field(site, "right"))
    for node in method.own("call"):
        if source.reader.callee_name(node) in ("super", "__init__"):
            if isinstance(call := source.reader.value(node), Call):
                given += [*call.args, *(v for key, v in call.keywords if snake(key) in STATUS_KEYS)]
    # A parameter's default is not fixed: each caller may pass another status.
    yield from (v for v in given if not (isinstance(v, Name) and v.name in method.parameters))
