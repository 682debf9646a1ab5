"""The syntax of TypeScript and JavaScript."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import ClassVar

from tree_sitter import Node

from tellwhy_lint.syntax import values as ir
from tellwhy_lint.syntax.reader import Reader, children, cut, fixed, join, member_of, unescape

DEFAULT_EXPORT = "default"
_MAX_PATTERN_DEPTH = 8
_TYPE_IMPORT = re.compile(r"(?:import|export)\s+type\b\s*(?!\s|from\s*['\"]|[,=])")


class ScriptReader(Reader):
    QUERY = """
        [(call_expression) (new_expression)] @call
        [(variable_declarator) (assignment_expression) (augmented_assignment_expression)
         (for_in_statement) (export_statement) (field_definition)] @site
        [(function_declaration) (function_expression) (arrow_function) (method_definition)
         (generator_function) (generator_function_declaration)] @function
        [(class_declaration) (class)] @class
        (return_statement) @return
        (throw_statement) @raise
        (yield_expression) @yield
        (catch_clause) @catch
        (decorator) @decorator
        [(import_statement) (export_statement)] @import
    """
    RESPELLINGS: ClassVar = {b"export type *": b"export      *", b"import defer ": b"import       "}

    def callee_name(self, call: Node) -> str:
        callee = call.child_by_field_name("function") or call.child_by_field_name("constructor")
        if callee and callee.type == "parenthesized_expression":  # Compiled: `(0, lib.name)(...)`.
            return getattr(self.value(callee), "name", "")
        if callee and callee.named_child_count:
            callee = callee.child_by_field_name("property")
        return self.text(callee)

    def bindings(self, site: Node) -> Iterator[ir.Binding]:
        part = site.child_by_field_name
        value, right = partial(self.field, site, "value"), partial(self.field, site, "right")
        match site.type:
            case "variable_declarator" if part("value"):
                is_var = site.parent is not None and site.parent.type == "variable_declaration"
                yield from self._bind(
                    site, part("name"), value, ir.Role.REPLACES if is_var else ir.Role.BLOCK
                )
            case "assignment_expression":
                yield from self._assign(site, part("left"), right)
            case "augmented_assignment_expression":
                yield from self._bind(site, part("left"), right, ir.Role.ADDS)
            case "for_in_statement":
                yield from self._bind(site, part("left"), member_of(right, ir.ANY), ir.Role.INSIDE)
            case "field_definition" | "public_field_definition":
                yield ir.Binding(self.text(part("name") or part("property")), site, value)
            case "enum_declaration":
                yield ir.Binding(self.text(part("name")), site, partial(self.field, site, "body"))
            case "export_statement" if part("value"):
                yield ir.Binding(DEFAULT_EXPORT, site, value)
            case "export_statement" if not part("source"):
                for node, name, alias in self._specifiers(site):
                    if name != alias:
                        yield ir.Binding(alias, site, fixed(ir.Name(name, node)))

    def _assign(
        self, site: Node, target: Node | None, read: Callable[[], ir.Value]
    ) -> Iterator[ir.Binding]:
        match self.value(target):
            case ir.Member(ir.Name("module"), "exports"):
                yield ir.Binding(DEFAULT_EXPORT, site, read)
            case ir.Member(ir.Name("exports") | ir.Member(ir.Name("module"), "exports"), key):
                yield ir.Binding(
                    DEFAULT_EXPORT, site, lambda: ir.Record([(key, read())]), ir.Role.ADDS
                )
            case _:
                yield from self._bind(site, target, read, ir.Role.REPLACES)

    def _bind(
        self,
        site: Node,
        target: Node | None,
        read: Callable[[], ir.Value],
        role: ir.Role,
        depth: int = 0,
    ) -> Iterator[ir.Binding]:
        if target is None or depth > _MAX_PATTERN_DEPTH:
            return
        part, bind = (
            target.child_by_field_name,
            partial(self._bind, site, role=role, depth=depth + 1),
        )
        match target.type:
            case "identifier":
                yield ir.Binding(self.text(target), site, read, role)
            case "shorthand_property_identifier_pattern":
                yield ir.Binding(self.text(target), site, member_of(read, self.text(target)), role)
            case "pair_pattern":
                yield from bind(part("value"), member_of(read, self._key(part("key"))))
            case "object_assignment_pattern" | "assignment_pattern":
                for binding in bind(part("left"), read):
                    binding.read = partial(self._or_default, binding.read, part("right"))
                    yield binding
            case "object_pattern":
                for item in children(target):
                    yield from bind(item, read)
            case "array_pattern":
                for position, item in enumerate(children(target)):
                    yield from bind(item, member_of(read, str(position)))
            case "rest_pattern":  # What is left once the named fields are taken out.
                yield from bind(target.named_child(0), ir.Derived)
            case _:
                yield from self.bind_member(site, target, read)

    def _or_default(self, read: Callable[[], ir.Value], default: Node | None) -> ir.Value:
        return ir.Choice([read(), self.value(default)]) if default else read()

    def parameters(self, function: Node) -> Iterator[ir.Binding]:
        only = function.child_by_field_name("parameter")
        nodes = [only] if only else children(function.child_by_field_name("parameters"))
        for position, node in enumerate(nodes):
            part = node.child_by_field_name
            pattern = part("pattern") or node
            name = self.text(part("left") or pattern)
            given = ir.Parameter(name, position, self.text(part("type")).lstrip(": "), function)
            read = partial(self._or_default, fixed(given), part("value"))
            yield from self._bind(function, pattern, read, ir.Role.REPLACES)

    def imports(self, statement: Node) -> Iterator[ir.Import]:
        clause = next(iter(children(statement)), statement)
        source = statement.child_by_field_name("source") or clause.child_by_field_name("source")
        if source is None:
            return
        module = self.key(source)
        names = [
            (() if name == DEFAULT_EXPORT else (name,), alias)
            for _, name, alias in self._specifiers(statement)
        ]
        for node in children(clause):
            if node.type in ("identifier", "namespace_import"):
                names.append(((), self.text(node).split()[-1]))
        everything = ir.ANY if statement.type == "export_statement" else ""
        for path, alias in names or [((), everything)]:
            yield ir.Import(statement, ir.Imported(module, path), alias)

    def is_type_only(self, statement: Node) -> bool:
        if statement.type == "call_expression":  # `typeof import("./a")`, `import("./a").Job`
            parent = statement.parent
            while parent and parent.type == "member_expression":
                parent = parent.parent
            return parent is not None and "type" in parent.type.split("_")
        if _TYPE_IMPORT.match(text := self.text(statement)):
            return True
        names = [self.text(node).split() for node, _, _ in self._specifiers(statement)]
        has_only_names = bool(names) and text.partition("{")[0].strip() in ("import", "export")
        return has_only_names and all(len(name) > 1 and name[0] == "type" for name in names)

    def _specifiers(self, statement: Node) -> Iterator[tuple[Node, str, str]]:
        for clause in children(statement):
            for group in children(clause) if clause.type == "import_clause" else [clause]:
                if group.type in ("named_imports", "export_clause"):
                    for node in children(group):
                        name = self.text(node.child_by_field_name("name"))
                        yield node, name, self.text(node.child_by_field_name("alias")) or name

    def catch(self, clause: Node) -> ir.Catch:
        name = self.text(clause.child_by_field_name("parameter"))
        return ir.Catch(clause, clause.child_by_field_name("body") or clause, name, ir.Caught())

    def bases(self, class_: Node) -> list[ir.Value]:
        heritage = [node for node in children(class_) if node.type == "class_heritage"]
        return [
            self.value(base.child_by_field_name("value") or base)
            for node in heritage
            for base in children(node)
        ]

    def _call(self, node: Node) -> ir.Value:
        part = node.child_by_field_name
        callee, given = self.value(part("function") or part("constructor")), part("arguments")
        if given and given.type == "template_string":
            return self.value(given)
        args = [self.value(arg) for arg in children(given)]
        match callee, args:
            case ir.Name("require" | "import"), [ir.Literal(str(module))]:
                return ir.Imported(module)
            case ir.Member(whole, "slice" | "substring" | "substr"), [_, *_]:
                return cut(whole, ":".join([*map(self.text, children(given)), ""][:2]))
        return ir.Call(callee, args, [], node)

    def _member(self, node: Node) -> ir.Value:
        return ir.Member(
            self.field(node, "object"), self.text(node.child_by_field_name("property"))
        )

    def _subscript(self, node: Node) -> ir.Value:
        return ir.Member(self.field(node, "object"), self.key(node.child_by_field_name("index")))

    def _string(self, node: Node) -> ir.Value:
        return join(
            [
                self.read_inner(part)
                if part.type == "template_substitution"
                else ir.Literal(unescape(self.text(part)))
                for part in node.named_children
            ]
        )

    def _object(self, node: Node) -> ir.Value:
        fields: list[tuple[str, ir.Value]] = []
        for item in children(node):
            if item.type == "spread_element":
                fields.append((ir.SPREAD, self.read_inner(item)))
            elif item.type == "shorthand_property_identifier":
                fields.append((self.text(item), self.read_name(item)))
            elif item.type == "method_definition":
                fields.append((self._key(item.child_by_field_name("name")), ir.Definition(item)))
            elif item.type in ("pair", "enum_assignment"):
                key = item.child_by_field_name("key") or item.child_by_field_name("name")
                fields.append((self._key(key), self.field(item, "value")))
        return ir.Record(fields)

    def _key(self, node: Node | None) -> str:
        return self.text(node) if node and node.type == "property_identifier" else self.key(node)

    def _conditional(self, node: Node) -> ir.Value:
        return ir.Choice([self.field(node, "consequence"), self.field(node, "alternative")])

    READERS: ClassVar = {
        "number": Reader.read_number,
        "array": Reader.read_items,
        "binary_expression": Reader.read_operation,
        "member_expression": _member,
        "subscript_expression": _subscript,
        "ternary_expression": _conditional,
        **dict.fromkeys(("identifier", "this", "super", "import"), Reader.read_name),
        **dict.fromkeys(("null", "undefined"), Reader.read_nothing),
        **dict.fromkeys(("call_expression", "new_expression"), _call),
        **dict.fromkeys(("string", "template_string"), _string),
        **dict.fromkeys(("object", "enum_body"), _object),
        **dict.fromkeys(("true", "false", "unary_expression"), Reader.read_derived),
        **dict.fromkeys(
            ("arrow_function", "function_expression", "class"), lambda _, node: ir.Definition(node)
        ),
        **dict.fromkeys(
            ("assignment_expression", "sequence_expression", "type_assertion"), Reader.read_last
        ),
        **dict.fromkeys(
            (
                "as_expression",
                "await_expression",
                "computed_property_name",
                "non_null_expression",
                "parenthesized_expression",
                "satisfies_expression",
                "spread_element",
            ),
            Reader.read_inner,
        ),
    }


class TypeScriptReader(ScriptReader):
    QUERY = ScriptReader.QUERY.replace(
        "(field_definition)", "(public_field_definition) (enum_declaration)"
    ).replace("(class)", "(class) (abstract_class_declaration)")
