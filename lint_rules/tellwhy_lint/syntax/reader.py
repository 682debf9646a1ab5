"""What a language must tell us about its syntax, and the part that all languages share."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from itertools import zip_longest
from typing import Any, ClassVar

from tree_sitter import Node

from tellwhy_lint.syntax.values import (
    ANY,
    Binding,
    Catch,
    Choice,
    Derived,
    Import,
    Items,
    Literal,
    Member,
    Name,
    Record,
    Role,
    Text,
    Value,
)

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
    READERS: ClassVar[Mapping[str, Callable[[Any, Node], Value]]]

    def __init__(self, source: bytes) -> None:
        self.source = source
        self._values: dict[int, Value] = {}
        self._depth = 0

    def text(self, node: Node | None) -> str:
        return self.source[node.start_byte : node.end_byte].decode() if node else ""

    def value(self, node: Node | None) -> Value:
        if node is None:
            return Value()
        if known := self._values.get(node.id):
            return known
        read = self.READERS.get(node.type)
        if read is None or self._depth > _MAX_EXPRESSION_DEPTH:
            return Value()
        self._depth += 1
        value = self._values[node.id] = read(self, node)
        self._depth -= 1
        return value

    def field(self, node: Node, name: str) -> Value:
        return self.value(node.child_by_field_name(name))

    @abstractmethod
    def callee_name(self, call: Node) -> str:
        """The last name before the brackets, found without reading the call."""

    @abstractmethod
    def bindings(self, site: Node) -> Iterator[Binding]: ...

    @abstractmethod
    def parameters(self, function: Node) -> Iterator[Binding]: ...

    @abstractmethod
    def imports(self, statement: Node) -> Iterator[Import]: ...

    @abstractmethod
    def is_type_only(self, statement: Node) -> bool:
        """Whether only a type checker follows this import."""

    @abstractmethod
    def catch(self, clause: Node) -> Catch: ...

    @abstractmethod
    def bases(self, class_: Node) -> list[Value]: ...

    def bind_member(self, site: Node, target: Node, read: Callable[[], Value]) -> Iterator[Binding]:
        """`body.error = x` adds a field to `body`."""
        match self.value(target):
            case Member(Name(owner), key):
                yield Binding(owner, site, lambda: Record([(key, read())]), Role.ADDS)

    def read_name(self, node: Node) -> Value:
        return Name(self.text(node), node)

    def read_number(self, node: Node) -> Value:
        try:
            return Literal(int(self.text(node), 0))
        except ValueError:
            return Derived()

    def read_nothing(self, node: Node) -> Value:
        return Literal(None)

    def read_derived(self, node: Node) -> Value:
        return Derived()

    def read_items(self, node: Node) -> Value:
        return Items([self.value(child) for child in children(node)])

    def read_inner(self, node: Node) -> Value:
        inner = children(node)
        return self.value(inner[0]) if inner else Literal(None)

    def read_last(self, node: Node) -> Value:
        return self.value(children(node)[-1]) if node.named_child_count else Value()

    def read_operation(self, node: Node) -> Value:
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
            case "%" if isinstance(template := operands[0], Literal):
                given = operands[1].items if isinstance(operands[1], Items) else operands[1:]
                return fill(template, given, r"%[sdr]")
            case "+" | "%":
                return Text(operands)
            case "or" | "||" | "??" | "|":
                return Choice(operands)
            case "and" | "&&":
                return operands[-1]
        return Derived()

    def key(self, node: Node | None) -> str:
        match self.value(node):
            case Literal(key):
                return str(key)
        return ANY


def children(node: Node | None) -> list[Node]:
    """The named children, without comments."""
    return [child for child in node.named_children if not child.is_extra] if node else []


def unescape(text: str) -> str:
    """Enough of a string's escapes to find the quotes of JSON and the end of a link."""
    if "\\" not in text:
        return text
    return re.sub(r"\\(.)", lambda hit: "\n" if hit[1] in "nrt" else hit[1], text, flags=re.S)


def join(parts: list[Value]) -> Value:
    texts = [part.value for part in parts if isinstance(part, Literal)]
    return Literal("".join(map(str, texts))) if len(texts) == len(parts) else Text(parts)


def fill(template: Literal, given: list[Value], hole: str) -> Value:
    """A format string with its values in place, in the order in which they are given."""
    texts = map(Literal, re.split(hole, str(template.value)))
    return Text([part for pair in zip_longest(texts, given) for part in pair if part is not None])


def cut(whole: Value, bounds: str) -> Value:
    """A slice. `bounds` is spelt as in Python: `:4` and `-4:` keep too little to matter."""
    hint = re.fullmatch(r"\d?:(\d{1,9})|-(\d{1,9}):", bounds.replace(" ", ""))
    return Derived() if hint and int(hint[1] or hint[2]) <= _MAX_HINT_LENGTH else Choice([whole])


def member_of(read: Callable[[], Value], name: str) -> Callable[[], Value]:
    return lambda: Member(read(), name)


def fixed(value: Value) -> Callable[[], Value]:
    return lambda: value
