"""Functions and classes, and what a name can hold at a given place."""

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property, partial

from tree_sitter import Node

from tellwhy_lint.syntax import values as ir
from tellwhy_lint.syntax.control_flow import block_of, can_follow, contains, within
from tellwhy_lint.syntax.parsing import Parsed, start_of
from tellwhy_lint.syntax.reader import Reader, fixed

# `body.update(error=...)` adds to a variable, as an assignment to one of its fields does.
GROWING_METHODS = ("update", "setdefault", "append", "extend", "push")
# Bounds the work for a name that is assigned over and over.
_MAX_BINDINGS = 24
# What follows a name that is called, has a field read, or is only the start of a longer name.
_ONLY_USED = re.compile(rb"[\w(]|\.(?!update|setdefault|append|extend|push)\w+[(,).]")
_DEFINES = re.compile(rb"(?:def|class|function|import) $")


class Scope:
    """The module, a class or a function. Its names are collected when first asked for."""

    def __init__(
        self, scopes: "Scopes", node: Node, parent: "Scope | None", is_class: bool
    ) -> None:
        self._scopes = scopes
        self._reader = scopes.parsed.reader
        self.node = node
        self.end = node.end_byte
        self.parent = parent
        self.is_class = is_class
        self.children: list[Scope] = []

    @cached_property
    def name(self) -> str:
        """Its own name, or that of the variable or field that holds it."""
        for node in (self.node, self.node.parent):
            part = node.child_by_field_name if node else None
            if part and (name := part("name") or part("key") or part("left")):
                return self._reader.text(name).rpartition(".")[2]
        return ""

    def chain(self) -> Iterator["Scope"]:
        scope: Scope | None = self
        while scope:
            yield scope
            scope = scope.parent

    def own(self, capture: str) -> list[Node]:
        """The captured nodes that are in this scope and in none inside it."""
        nodes, found = self._scopes.parsed.nodes[capture], []
        start = self.node.start_byte if self.parent else 0
        for stop, resume in [*((c.node.start_byte, c.end) for c in self.children), (self.end, 0)]:
            first = bisect_left(nodes, start, key=start_of)
            found += nodes[first : bisect_left(nodes, stop, first, key=start_of)]
            start = resume
        return found

    def may_bind(self, name: str) -> bool:
        """A quick no for most names of classes and modules, which a function only uses."""
        if self.parent is None or not name or "bindings" in vars(self):
            return True
        code, word, at = self._reader.source, name.encode(), self.node.start_byte
        while (at := code.find(word, at, self.end)) >= 0:
            if not _ONLY_USED.match(code, at + len(word)) or _DEFINES.search(
                code, max(at - 9, 0), at
            ):
                return True
            at += len(word)
        return False

    @cached_property
    def parameters(self) -> dict[str, ir.Binding]:
        is_function = self.parent and not self.is_class
        return {b.name: b for b in self._reader.parameters(self.node)} if is_function else {}

    @cached_property
    def bindings(self) -> dict[str, list[ir.Binding]]:
        by_name = defaultdict(list)
        for binding in sorted(self._collect(), key=lambda each: each.node.start_byte):
            by_name[binding.name].append(binding)
        return dict(by_name)

    def _collect(self) -> Iterator[ir.Binding]:
        reader = self._reader
        for site in self.own("site"):
            yield from reader.bindings(site)
        for call in self.own("growth"):
            callee = call.child_by_field_name("function")
            owner = callee.child_by_field_name("object") if callee else None
            if owner and owner.type == "identifier":
                yield ir.Binding(
                    reader.text(owner), call, partial(_added, reader, call), ir.Role.ADDS
                )
        for child in self.children:
            if title := child.node.child_by_field_name("name"):
                yield ir.Binding(reader.text(title), child.node, fixed(ir.Definition(child.node)))
        for statement in self.own("import"):
            for each in self._scopes.imports[statement.id]:
                # `import a.b` binds `a`.
                name, dot, _ = each.alias.partition(".")
                yield ir.Binding(name, statement, fixed(ir.Imported(name) if dot else each.target))
        for catch in map(reader.catch, self.own("catch")):
            if catch.name.isidentifier():
                yield ir.Binding(catch.name, catch.node, fixed(catch.error), ir.Role.INSIDE)
            elif catch.name:  # `catch ({ message })`
                for name in catch.name.strip("{} ").replace(" ", "").split(","):
                    yield ir.Binding(
                        name, catch.node, fixed(ir.Member(catch.error, name)), ir.Role.INSIDE
                    )

    @cached_property
    def set_by_constructor(self) -> dict[str, list[ir.Value]]:
        """Of a class: what `self.name = ...` gives each field."""
        fields = defaultdict(list)
        for method in (each for each in self.children if each.name in ("__init__", "constructor")):
            for binding in (*method.bindings.get("self", ()), *method.bindings.get("this", ())):
                match binding.read():
                    case ir.Record([(name, value)]):
                        fields[name].append(value)
        return fields

    @cached_property
    def results(self) -> list[tuple[Node, ir.Value]]:
        """Each `return`, with what it returns."""
        body = self.node.child_by_field_name("body")
        if body and body.type not in ("block", "statement_block", "class_body"):
            return [(body, self._reader.value(body))]
        return [(node, self._reader.read_inner(node)) for node in self.own("return")]


class Scopes:
    def __init__(self, parsed: Parsed) -> None:
        self.parsed = parsed
        self.module = Scope(self, parsed.root, None, is_class=False)
        self.imports: dict[int, list[ir.Import]] = {
            node.id: list(parsed.reader.imports(node)) for node in parsed.nodes["import"]
        }
        self.all: list[Scope] = []
        self._starts: list[int] = []
        classes = {node.id for node in parsed.nodes["class"]}
        for node in sorted(parsed.nodes["function"] + parsed.nodes["class"], key=start_of):
            parent = self.around(node)
            scope = Scope(self, node, parent, node.id in classes)
            parent.children.append(scope)
            self.all.append(scope)
            self._starts.append(node.start_byte)

    def around(self, node: Node) -> Scope:
        """The innermost scope at the start of `node`; for a definition, its own."""
        start = node.start_byte
        index = bisect_right(self._starts, start)
        scope = self.all[index - 1] if index else self.module
        while scope.parent and scope.end <= start:
            scope = scope.parent
        return scope

    def after(self, decorator: Node) -> Scope | None:
        """The function or class that a decorator stands on."""
        parent = decorator.parent
        if parent is None or parent.type in ("decorated_definition", "class_body"):
            index = bisect_left(self._starts, decorator.end_byte)
            return self.all[index] if index < len(self.all) else None
        return self.around(parent) if parent.type == "method_definition" else None

    def class_around(self, node: Node) -> Scope | None:
        return next((scope for scope in self.around(node).chain() if scope.is_class), None)

    def inside(self, capture: str, node: Node) -> list[Node]:
        """The captured nodes in `node`, but not those in functions that it defines."""
        scope = self.around(node)
        return [n for n in within(self.parsed.nodes[capture], node) if self.around(n) is scope]

    def lookup(self, name: str, use: Node) -> list[ir.Binding]:
        """The bindings that can be in force where `name` is used."""
        home, found = self.around(use), []
        for scope in home.chain():
            if (scope.is_class and scope is not home) or not scope.may_bind(name):
                continue
            for binding in _in_force(
                scope.bindings.get(name, []), use, runs_later=scope is not home
            ):
                found.append(binding)
                if _settles(binding, use):
                    return found
            if name in scope.parameters:
                return [*found, scope.parameters[name]]
            if any(binding.role is not ir.Role.ADDS for binding in found):
                break
        return found


def _in_force(bindings: list[ir.Binding], use: Node, *, runs_later: bool) -> Iterator[ir.Binding]:
    """The latest first. A function that `runs_later` also sees what is bound below it."""
    before = bisect_right(bindings, use.start_byte, key=lambda each: each.node.start_byte)
    for binding in reversed(bindings[max(before - _MAX_BINDINGS, 0) : before]):
        if binding.role is ir.Role.INSIDE:
            if contains(binding.node, use):
                yield binding
        elif binding.role is ir.Role.BLOCK and not contains(block_of(binding.node), use):
            continue
        elif runs_later or (not contains(binding.node, use) and can_follow(binding.node, use)):
            yield binding
    if runs_later:
        yield from (
            b for b in bindings[before : before + _MAX_BINDINGS] if b.role is not ir.Role.INSIDE
        )


def _settles(binding: ir.Binding, use: Node) -> bool:
    """Whether every way to `use` passes this binding, so that no earlier one counts."""
    if binding.role is ir.Role.REPLACES:
        return contains(block_of(binding.node), use)
    return binding.role is not ir.Role.ADDS


def _added(reader: Reader, call: Node) -> ir.Value:
    match reader.value(call):
        case ir.Call(ir.Member(_, "update"), args, keywords):
            return ir.Record([*((ir.SPREAD, arg) for arg in args), *keywords])
        case ir.Call(ir.Member(_, "setdefault"), [ir.Literal(str(key)), value]):
            return ir.Record([(key, value)])
        case ir.Call(_, args):
            return ir.Items(args)
    return ir.Value()
