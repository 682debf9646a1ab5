"""Expressions and bindings, as every language's reader hands them to the rules."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from tree_sitter import Node

SPREAD = "..."  # The key of `**rest` or `...rest` in a Record.
ANY = "*"  # A key or member that is computed at run time.


class Value:
    """An expression. A bare `Value()` is one that we know nothing about."""

    __slots__ = ()


class Derived(Value):
    """A test, a sum or a short cut of a string: it holds nothing of what went into it."""

    __slots__ = ()


@dataclass(slots=True, eq=False)
class Literal(Value):
    value: str | int | None


@dataclass(slots=True, eq=False)
class Name(Value):
    name: str
    node: Node


@dataclass(slots=True, eq=False)
class Member(Value):
    """`owner.name` and `owner["name"]` alike."""

    owner: Value
    name: str


@dataclass(slots=True, eq=False)
class Record(Value):
    fields: list[tuple[str, Value]]


@dataclass(slots=True, eq=False)
class Call(Value):
    callee: Value
    args: list[Value]
    keywords: list[tuple[str, Value]]
    node: Node


@dataclass(slots=True, eq=False)
class Items(Value):
    items: list[Value]


@dataclass(slots=True, eq=False)
class Text(Value):
    """A string put together from parts, in any of the ways to do that."""

    parts: list[Value]


@dataclass(slots=True, eq=False)
class Choice(Value):
    """Any one of these: the arms of a conditional, or the sides of `or`."""

    options: list[Value]


@dataclass(slots=True, eq=False)
class Definition(Value):
    """A function or class of this file."""

    node: Node


@dataclass(slots=True, eq=False)
class Imported(Value):
    """`path` leads from the module to the value; it is empty for the module or its default."""

    module: str
    path: tuple[str, ...] = ()


@dataclass(slots=True, eq=False)
class Parameter(Value):
    name: str
    position: int
    annotation: str
    function: Node


@dataclass(slots=True, eq=False)
class Caught(Value):
    """The error that a handler caught. No `types` means that it catches everything."""

    types: Sequence[Value] = ()


class Role(Enum):
    REPLACES = auto()
    ADDS = auto()  # `body["error"] = ...` or `text += ...`: the earlier value still counts.
    BLOCK = auto()  # `const` and `let`, which end with their block.
    INSIDE = auto()  # A caught error or a loop's variable, which lives inside its statement.


@dataclass(slots=True, eq=False)
class Binding:
    """A name gets a value at `node`. Most are never asked for, so `read` does the work late."""

    name: str
    node: Node
    read: Callable[[], Value]
    role: Role = Role.REPLACES


@dataclass(slots=True, eq=False)
class Import:
    """`alias` is the name that this file knows it by: `*` for all names, empty for none."""

    node: Node
    target: Imported
    alias: str = ""


@dataclass(slots=True, eq=False)
class Catch:
    node: Node
    body: Node
    name: str
    error: Caught
