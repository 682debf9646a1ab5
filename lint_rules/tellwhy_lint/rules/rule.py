"""What a rule is made of."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from tree_sitter import Node

from tellwhy_lint.facts.source import Source
from tellwhy_lint.findings import Description
from tellwhy_lint.settings import Settings
from tellwhy_lint.syntax.values import Imported


@dataclass(slots=True)
class Violation:
    node: Node
    message: str


@dataclass(slots=True)
class ConstantUse:
    """A constant for the rule's `check_constant`. An imported one waits for its file."""

    node: Node
    constant: int | str | Imported
    text_after: str = ""


@dataclass(frozen=True)
class Rule(Description):
    """`bad` and `good` are Python; `--explain` shows them and the tests run them.

    `instead` is advice for any language, and `in_python` replaces it in that language.
    A rule that is often wrong has `is_default` off.
    """

    bad: str = ""
    good: str = ""
    check: Callable[[Source], Iterable[Violation | ConstantUse]] = lambda source: ()
    check_constant: Callable[[int | str, Settings], str | None] = lambda constant, settings: None
    in_python: str = ""
    is_default: bool = True
