"""Python's syntax."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import ClassVar

from tree_sitter import Node

from tellwhy_lint.syntax import values as ir
from tellwhy_lint.syntax.reader import Reader, children, cut, join, member_of, unescape

_PATTERNS = {"pattern_list", "tuple_pattern", "list_pattern", "tuple", "list"}


class PythonReader(Reader):
    QUERY = """
        (call) @call
        [(assignment) (augmented_assignment) (named_expression) (with_item) (for_statement)] @site
        [(function_definition) (lambda)] @function
        (class_definition) @class
        (return_statement) @return
        (raise_statement) @raise
        (yield) @yield
        (except_clause) @catch
        (decorator) @decorator
        [(import_statement) (import_from_statement)] @import
    """
    RESPELLINGS: ClassVar = {b"lazy import ": b"import      ", b"lazy from ": b"from      "}

    def callee_name(self, call: Node) -> str:
        callee = call.child_by_field_name("function")
        if callee and callee.type != "identifier":
            callee = callee.child_by_field_name("attribute")
        return self.text(callee)

    def bindings(self, site: Node) -> Iterator[ir.Binding]:
        part = site.child_by_field_name
        match site.type:
            case "assignment" if right := part("right"):
                yield from self._bind(site, part("left"), partial(self.value, right))
            case "augmented_assignment":
                read = partial(self.field, site, "right")
                yield from self._bind(site, part("left"), read, ir.Role.ADDS)
            case "named_expression":
                yield from self._bind(site, part("name"), partial(self.field, site, "value"))
            case "for_statement":
                each = member_of(partial(self.field, site, "right"), ir.ANY)
                yield from self._bind(site, part("left"), each, ir.Role.INSIDE)
            case "with_item" if (item := part("value")) and item.type == "as_pattern":
                for target in children(item.child_by_field_name("alias")):
                    yield from self._bind(site, target, partial(self.value, item))

    def _bind(
        self,
        site: Node,
        target: Node | None,
        read: Callable[[], ir.Value],
        role: ir.Role = ir.Role.REPLACES,
    ) -> Iterator[ir.Binding]:
        if target is None:
            return
        if target.type == "identifier":
            yield ir.Binding(self.text(target), site, read, role)
        elif target.type in _PATTERNS:
            for position, item in enumerate(children(target)):
                if item.type == "identifier":
                    yield ir.Binding(self.text(item), site, member_of(read, str(position)), role)
        else:
            yield from self.bind_member(site, target, read)

    def parameters(self, function: Node) -> Iterator[ir.Binding]:
        position = 0
        for node in children(function.child_by_field_name("parameters")):
            name = self.text(node.child_by_field_name("name") or next(iter(children(node)), node))
            if name in ("self", "cls", "*", "/"):
                continue
            annotation = self.text(node.child_by_field_name("type"))
            given = ir.Parameter(name.lstrip("*"), position, annotation, function)
            yield ir.Binding(given.name, function, partial(self._or_default, given, node))
            position += 1

    def _or_default(self, given: ir.Parameter, node: Node) -> ir.Value:
        default = node.child_by_field_name("value")
        return ir.Choice([given, self.value(default)]) if default else given

    def imports(self, statement: Node) -> Iterator[ir.Import]:
        module = self._dotted(statement.child_by_field_name("module_name"))
        names = statement.children_by_field_name("name")
        if module and not names:
            yield ir.Import(statement, ir.Imported(module), ir.ANY)
        for node in names:
            name = self._dotted(node.child_by_field_name("name") or node)
            alias = self.text(node.child_by_field_name("alias"))
            if module:
                yield ir.Import(statement, ir.Imported(module, (name,)), alias or name)
            else:
                yield ir.Import(statement, ir.Imported(name), alias or name)

    def is_type_only(self, statement: Node) -> bool:
        node = statement
        while node.start_point.column and (parent := node.parent):
            if parent.type == "if_statement" and node.type == "block":
                condition = self.text(parent.child_by_field_name("condition"))
                if re.fullmatch(r"(\w+\.)?TYPE_CHECKING", condition):
                    return True
            node = parent
        return False

    def _dotted(self, node: Node | None) -> str:
        return "".join(self.text(node).replace("\\", "").split())

    def catch(self, clause: Node) -> ir.Catch:
        *caught, body = children(clause) or [clause]
        alias = caught[0].child_by_field_name("alias") if caught else None
        types: list[ir.Value] = []
        for value in map(self.value, caught):
            types += value.items if isinstance(value, ir.Items) else [value]
        return ir.Catch(clause, body, self.text(alias), ir.Caught(types))

    def bases(self, class_: Node) -> list[ir.Value]:
        return [self.value(base) for base in children(class_.child_by_field_name("superclasses"))]

    def _call(self, node: Node) -> ir.Value:
        args, keywords = [], []
        given = node.child_by_field_name("arguments")
        for arg in [given] if given and given.type != "argument_list" else children(given):
            if arg.type == "keyword_argument":
                name = self.text(arg.child_by_field_name("name"))
                keywords.append((name, self.field(arg, "value")))
            elif arg.type == "dictionary_splat":
                keywords.append((ir.SPREAD, self.read_inner(arg)))
            else:
                args.append(self.value(arg))
        return ir.Call(self.field(node, "function"), args, keywords, node)

    def _attribute(self, node: Node) -> ir.Value:
        return ir.Member(
            self.field(node, "object"), self.text(node.child_by_field_name("attribute"))
        )

    def _subscript(self, node: Node) -> ir.Value:
        index = node.child_by_field_name("subscript")
        if index and index.type == "slice":
            return cut(self.field(node, "value"), self.text(index))
        return ir.Member(self.field(node, "value"), self.key(index))

    def _string(self, node: Node) -> ir.Value:
        text = self.text(node)
        if text[0] in "\"'" and text[1:2] != text[0] and text[-1] == text[0]:  # The plainest kind.
            return ir.Literal(unescape(text[1:-1]))
        parts: list[ir.Value] = []
        is_template = self.text(node.child(0)).lower().strip("rb\"'") in ("f", "t")
        for part in node.named_children:
            if part.type == "string_content":
                text = unescape(self.text(part))
                single = text.replace("{{", "{").replace("}}", "}") if is_template else text
                parts.append(ir.Literal(single))
            elif part.type == "interpolation":
                parts.append(self.field(part, "expression"))
        return join(parts)

    def _strings(self, node: Node) -> ir.Value:
        return join([self.value(part) for part in children(node)])

    def _dictionary(self, node: Node) -> ir.Value:
        return ir.Record(
            [
                (self.key(pair.child_by_field_name("key")), self.field(pair, "value"))
                if pair.type == "pair"
                else (ir.SPREAD, self.read_inner(pair))
                for pair in children(node)
            ]
        )

    def _comprehension(self, node: Node) -> ir.Value:
        """A plain copy holds what it copied. One that picks or rewrites entries does not."""
        match children(node):
            case [entry, loop] if loop.type == "for_in_clause":
                kept = self.text(entry.child_by_field_name("value") or entry)
                names = self.text(loop.child_by_field_name("left")).strip("()").split(",")
                if len(names) == 2 and kept == names[1].strip():
                    return ir.Choice([self.field(loop, "right")])
        return ir.Derived()

    def _conditional(self, node: Node) -> ir.Value:
        return ir.Choice([self.value(arm) for arm in children(node)[::2]])

    READERS: ClassVar = {
        "identifier": Reader.read_name,
        "integer": Reader.read_number,
        "none": Reader.read_nothing,
        "call": _call,
        "attribute": _attribute,
        "subscript": _subscript,
        "string": _string,
        "concatenated_string": _strings,
        "dictionary": _dictionary,
        "dictionary_comprehension": _comprehension,
        "conditional_expression": _conditional,
        "lambda": lambda _, node: ir.Definition(node),
        **dict.fromkeys(("binary_operator", "boolean_operator"), Reader.read_operation),
        **dict.fromkeys(("list", "tuple", "set", "expression_list"), Reader.read_items),
        **dict.fromkeys(("assignment", "named_expression"), Reader.read_last),
        **dict.fromkeys(
            ("await", "parenthesized_expression", "list_splat", "as_pattern"), Reader.read_inner
        ),
        **dict.fromkeys(
            ("comparison_operator", "not_operator", "unary_operator", "true", "false", "float"),
            Reader.read_derived,
        ),
    }
