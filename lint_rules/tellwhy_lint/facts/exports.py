"""What a file imports, and the constants and helpers that other files can import from it."""

import builtins
import posixpath
import re
import sys
from bisect import bisect_left
from collections.abc import Iterator

from tree_sitter import Node

from tellwhy_lint.facts.constants import UNKNOWN, code_of, shapes_of, spell, texts_in
from tellwhy_lint.facts.flow import SELF
from tellwhy_lint.facts.names import name_of
from tellwhy_lint.facts.source import Source
from tellwhy_lint.summary import Export, Reference
from tellwhy_lint.syntax import values as ir
from tellwhy_lint.syntax.script import DEFAULT_EXPORT

_LOADERS = {"import_module", "__import__", "import_string", "resolve_name", "require", "import"}
# A definition with none of these holds nothing that a rule would ask about, so it is not read.
# Each is in lower case and starts with a literal, which `re` finds far quicker than a choice.
_RELEVANT = [
    re.compile(each)
    for each in (
        b"502",
        b"bad_?gate",
        rb"""error(?<!\werror)(?:["']?:|=|["']\] =| ?[,}])""",
        b"://",
        b"mailto:",
    )
]
_RETURNS_A_STATUS = re.compile(rb"(?:return|=>) .*(?:[A-Z]{3}|Gateway)")
_CALLEE = re.compile(rb"(?:new )?(([\w$]+)(?:\.[\w$]+){0,2})[(<]")
_ERROR_SIGNS = (b"rror", b"err", b"exc", b"(e)", b"{e}", b"e.message", b".text", b"502", b"GATEWAY")
_FAILURE_SIGNS = (b"except ", b"catch", b".ok", b'error"', b"error:", b"502")
_LOOK_BACK = 500
_BUILT_IN = frozenset({*dir(builtins), *dir(dict), *dir(list), *dir(str)})
_MAX_ALIAS_BYTES = 200
_MAX_FUNCTION_BYTES = 2000
_MAX_MEMBER_DEPTH = 3


def imports(source: Source) -> Iterator[ir.Import]:
    for statement in source.scopes.imports.values():
        yield from statement
    for node in source.call_nodes(_LOADERS.__contains__):
        match source.reader.value(node):
            case ir.Imported() as target:
                yield ir.Import(node, target)
            case (ir.Call(_, [first, *_]) | ir.Call(_, [], [(_, first), *_])) as call:
                for name in source.flow.strings(first) or _built_name(source, first):
                    yield from (ir.Import(node, each) for each in _loaded(source, call, name))


def callees(source: Source) -> Iterator[tuple[str, ir.Imported]]:
    """The imported functions that may be given an error or a status, by the text that calls them.

    If one of them is a response helper, the file is read again, so others are left out.
    """
    aliases = {i.alias: i.target for found in source.scopes.imports.values() for i in found}
    if source.is_python:
        aliases = {k: v for k, v in aliases.items() if v.module not in sys.stdlib_module_names}
    own, code, seen = {scope.name for scope in source.scopes.all}, source.reader.source, set()
    for node in source.call_nodes(lambda name: not (source.is_python and name in _BUILT_IN)):
        if not (hit := _CALLEE.match(code, node.start_byte)) or hit[1] in seen:
            continue
        root, *names = (text := hit[1].decode()).split(".")
        is_inherited = root in SELF and len(names) == 1 and names[0] not in own
        if root not in aliases and not is_inherited and (source.is_python or root in SELF):
            seen.add(hit[1])
        elif _may_respond(source, node, hit.end()) and source.callee_text(node) == text:
            seen.add(hit[1])
            # Our library's functions vet what they are given.
            found = _imported_as(source, node, aliases.get(root), names)
            yield from ((text, each) for each in found if each.module != "tellwhy")


def _imported_as(
    source: Source, node: Node, root: ir.Imported | None, names: list[str]
) -> list[ir.Imported]:
    if root:
        return [ir.Imported(root.module, (*root.path, *names))]
    call = source.reader.value(node)  # It is bound by `require`, or is a method of a base class.
    origins = source.flow.origins(call.callee) if isinstance(call, ir.Call) else []
    return [each for each in origins if isinstance(each, ir.Imported)]


def _may_respond(source: Source, call: Node, arguments: int) -> bool:
    """Whether it is given or follows an error, or its function is short and may wrap it."""
    code, start = source.reader.source, call.start_byte
    before, given = code[max(start - _LOOK_BACK, 0) : start], code[arguments : call.end_byte]
    if any(map(given.__contains__, _ERROR_SIGNS)) or any(map(before.__contains__, _FAILURE_SIGNS)):
        return True
    scope = source.scopes.around(call)
    is_short = scope.end - scope.node.start_byte < _MAX_FUNCTION_BYTES
    is_assigned = before.endswith((b"= ", b"=", b", ", b": "))
    return is_short and not is_assigned


def _built_name(source: Source, name: ir.Value) -> list[str]:
    match name:
        case ir.Call(ir.Member(_, "join" | "resolve"), [ir.Name("__dirname"), *rest]):
            return [posixpath.join(".", *spell(source, rest))]
    # Of `f"app.worker.{name}"`, the package is known.
    known = "".join(spell(source, [name])).partition(UNKNOWN)[0]
    return [known] if known.strip("./") else []


def _loaded(source: Source, call: ir.Call, name: str) -> Iterator[ir.Imported]:
    if not source.is_python:
        yield ir.Imported(name)
        return
    given = dict(call.keywords)
    package = given.get("package") or next(iter(call.args[1:]), ir.Value())
    if name.startswith(".") and (packages := source.flow.strings(package)):
        rest = name.lstrip(".")
        name = ".".join([packages[0].rsplit(".", len(name) - len(rest) - 1)[0], rest])
    members = source.flow.strings(ir.Member(given.get("fromlist", ir.Value()), ir.ANY))
    module = name.partition(":")[0].removesuffix(".")
    yield from [ir.Imported(module, (member,)) for member in members] or [ir.Imported(module)]


def exports(source: Source) -> Iterator[tuple[str, Export]]:
    """Each constant under its dotted name. A default export and its fields have no first name."""
    for name, found in source.scopes.module.bindings.items():
        for binding in (each for each in found if "import" not in each.node.type):
            node, path = binding.node, () if name == DEFAULT_EXPORT else (name,)
            # A short definition may be another name for something, here or in another file.
            is_short = node.end_byte - node.start_byte < _MAX_ALIAS_BYTES
            if is_short or not path or _is_relevant(source, node):
                yield from _constants(source, path, binding.read())


def _is_relevant(source: Source, node: Node) -> bool:
    offsets = source.facts(_relevant_offsets)
    return bisect_left(offsets, node.start_byte) < bisect_left(offsets, node.end_byte)


def _relevant_offsets(source: Source) -> Iterator[int]:
    code = source.reader.source.lower()
    wanted = _RELEVANT if "TW007" in source.settings.selected else _RELEVANT[:-2]
    offsets = [scope.node.start_byte for scope in source.own_helpers]
    return iter(
        sorted([*offsets, *(hit.start() for each in wanted for hit in each.finditer(code))])
    )


def _constants(
    source: Source, path: tuple[str, ...], value: ir.Value
) -> Iterator[tuple[str, Export]]:
    name, values = ".".join(path), [value]
    for origin in (itself := source.flow.origins(value)):
        if isinstance(origin, ir.Definition):
            if helper := source.own_helpers.get(source.scopes.around(origin.node)):
                yield name, helper
            values += _stands_for(source, origin)
        if len(path) < _MAX_MEMBER_DEPTH:
            for key, member in _members(source, origin):
                yield from _constants(source, (*path, key), member)
    for origin in (origin for each in values for origin in source.flow.origins(each)):
        if code := code_of(origin):
            yield name, code
        # A function that returns a helper's result is no helper, so only its constants count.
        elif isinstance(origin, ir.Imported) and (origin in itself or name_of(origin).isupper()):
            yield name, Reference(origin.module, origin.path)
    links = texts_in(source, values) if "TW007" in source.settings.selected else ()
    for text in (*shapes_of(source, [value]), *(text for text, _ in links)):
        if isinstance(text, str) and any(each.search(text.lower().encode()) for each in _RELEVANT):
            yield name, text


def _members(source: Source, value: ir.Value) -> Iterator[tuple[str, ir.Value]]:
    if isinstance(value, ir.Record):
        yield from value.fields
    elif isinstance(value, ir.Definition) and _is_relevant(source, value.node):
        scope = source.scopes.around(value.node)
        for name, bindings in scope.bindings.items() if scope.is_class else ():
            if _is_relevant(source, bindings[-1].node):
                yield name, bindings[-1].read()


def _stands_for(source: Source, definition: ir.Definition) -> list[ir.Value]:
    """What a function returns, if that may be a 502 or a link."""
    code = source.reader.source[slice(*definition.node.byte_range)]
    is_short = len(code) < _MAX_FUNCTION_BYTES
    may_hold_one = "TW007" in source.settings.selected or _RETURNS_A_STATUS.search(code)
    is_wanted = b"502" in code or (is_short and may_hold_one)
    scope = source.scopes.around(definition.node)
    return [value for _, value in scope.results] if is_wanted else []
