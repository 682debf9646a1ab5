"""What a language must tell us about its syntax, and the part that all languages share."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from itertools import zip_longest
from typing import Any, ClassVar

from tree_sitter import Node

from tellwhy_lint.syntax import values as ir

_MAX_EXPRESSION_DEPTH = 120
# Showing this many characters of a key is how people redact it.
_MAX_HINT_LENGTH = 20


class Reader(ABC):
    """Reads the nodes of one file. Expressions are read on demand, and each only once."""

    # Captures `call`, `site` (binds a name), `function`, `class`, `return`, `raise`, `yield`,
    # `catch`, `decorator` and `import`.
    QUERY: ClassVar[str]
    # Valid syntax that the grammar does not know, and a spelling of the same length that it does.
    RESPELLINGS: ClassVar[Mapping[bytes, bytes]]
    READERS: ClassVar[Mapping[str, Callable[[Any, Node], ir.Value]]]

    def __init__(self, source: bytes) -> None:
        self.source = source
        self._values: dict[int, ir.Value] = {}
        self._depth = 0

    def text(self, node: Node | None) -> str:
        return self.source[node.start_byte : node.end_byte].decode() if node else ""

    def value(self, node: Node | None) -> ir.Value:
        if node is None:
            return ir.Value()
        if known := self._values.get(key := node.id):
            return known
        read = self.READERS.get(node.type)
        if read is None or self._depth > _MAX_EXPRESSION_DEPTH:
            return ir.Value()
        self._depth += 1
        value = self._values[key] = read(self, node)
        self._depth -= 1
        return value

    def field(self, node: Node, name: str) -> ir.Value:
        return self.value(node.child_by_field_name(name))

    @abstractmethod
    def callee_name(self, call: Node) -> str:
        """The last name before the brackets, found without reading the call."""

    @abstractmethod
    def bindings(self, site: Node) -> Iterator[ir.Binding]: ...

    @abstractmethod
    def parameters(self, function: Node) -> Iterator[ir.Binding]: ...

    @abstractmethod
    def imports(self, statement: Node) -> Iterator[ir.Import]: ...

    @abstractmethod
    def is_type_only(self, statement: Node) -> bool:
        """Whether only a type checker follows this import."""

    @abstractmethod
    def catch(self, clause: Node) -> ir.Catch: ...

    @abstractmethod
    def bases(self, class_: Node) -> list[ir.Value]: ...

    def bind_member(
        self, site: Node, target: Node, read: Callable[[], ir.Value]
    ) -> Iterator[ir.Binding]:
        """`body.error = x` adds a field to `body`."""
        match self.value(target):
            case ir.Member(ir.Name(owner), key):
                yield ir.Binding(owner, site, lambda: ir.Record([(key, read())]), ir.Role.ADDS)

    def read_name(self, node: Node) -> ir.Value:
        return ir.Name(self.text(node), node)

    def read_number(self, node: Node) -> ir.Value:
        try:
            return ir.Literal(int(self.text(node), 0))
        except ValueError:
            return ir.Derived()

    def read_nothing(self, node: Node) -> ir.Value:
        return ir.Literal(None)

    def read_derived(self, node: Node) -> ir.Value:
        return ir.Derived()

    def read_items(self, node: Node) -> ir.Value:
        return ir.Items([self.value(child) for child in children(node)])

    def read_inner(self, node: Node) -> ir.Value:
        inner = children(node)
        return self.value(inner[0]) if inner else ir.Literal(None)

    def read_last(self, node: Node) -> ir.Value:
        return self.value(children(node)[-1]) if node.named_child_count else ir.Value()

    def read_operation(self, node: Node) -> ir.Value:
        operator = self.text(node.child_by_field_name("operator"))
        # A long chain leans left, so it is unrolled rather than recursed into.
        operands, left = [], node
        while (
            left.type == node.type and self.text(left.child_by_field_name("operator")) == operator
        ):
            operands.append(self.field(left, "right"))
            left = left.child_by_field_name("left") or left.children[0]
        operands = [self.value(left), *reversed(operands)]
        match operator:
            case "%" if isinstance(template := operands[0], ir.Literal):
                given = operands[1].items if isinstance(operands[1], ir.Items) else operands[1:]
                return fill(template, given, r"%[sdr]")
            case "+" | "%":
                return ir.Text(operands)
            case "or" | "||" | "??" | "|":
                return ir.Choice(operands)
            case "and" | "&&":
                return operands[-1]
        return ir.Derived()

    def key(self, node: Node | None) -> str:
        match self.value(node):
            case ir.Literal(key):
                return str(key)
        return ir.ANY


def children(node: Node | None) -> list[Node]:
    """The named children, without comments."""
    return [child for child in node.named_children if not child.is_extra] if node else []


def unescape(text: str) -> str:
    """Enough of a string's escapes to find the quotes of JSON and the end of a link."""
    if "\\" not in text:
        return text
    return re.sub(r"\\(.)", lambda hit: "\n" if hit[1] in "nrt" else hit[1], text, flags=re.S)


def join(parts: list[ir.Value]) -> ir.Value:
    texts = [part.value for part in parts if isinstance(part, ir.Literal)]
    return ir.Literal("".join(map(str, texts))) if len(texts) == len(parts) else ir.Text(parts)


def fill(template: ir.Literal, given: list[ir.Value], hole: str) -> ir.Value:
    """A format string with its values in place, in the order in which they are given."""
    texts = map(ir.Literal, re.split(hole, str(template.value)))
    return ir.Text(
        [part for pair in zip_longest(texts, given) for part in pair if part is not None]
    )


def cut(whole: ir.Value, bounds: str) -> ir.Value:
    """A slice. `bounds` is spelt as in Python: `:4` and `-4:` keep too little to matter."""
    hint = re.fullmatch(r"\d?:(\d{1,9})|-(\d{1,9}):", bounds.replace(" ", ""))
    return (
        ir.Derived() if hint and int(hint[1] or hint[2]) <= _MAX_HINT_LENGTH else ir.Choice([whole])
    )


def member_of(read: Callable[[], ir.Value], name: str) -> Callable[[], ir.Value]:
    return lambda: ir.Member(read(), name)


def fixed(value: ir.Value) -> Callable[[], ir.Value]:
    return lambda: value
