"""What a rule is made of."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from tree_sitter import Node

from tellwhy_lint.facts.source import Source
from tellwhy_lint.findings import Description, Helper
from tellwhy_lint.settings import Settings
from tellwhy_lint.syntax.values import Imported


@dataclass(slots=True)
class Violation:
    node: Node
    message: str
    helper: Helper | None = None


@dataclass(slots=True)
class ConstantUse:
    """A constant for the rule's `check_constant`. An imported one waits for its file.

    `fallback` is the message for an import of which `check_constant` has nothing to say.
    """

    node: Node
    constant: int | str | Imported
    text_after: str = ""
    fallback: str = ""


@dataclass(frozen=True)
class Rule(Description):
    """`bad` and `good` are Python; `--explain` shows them and the tests run them.

    `instead` is advice for any language, and `advise` may fit it to a file: it is told whether that
    is Python. A rule that `is_opt_in` is off until it is chosen.
    """

    bad: str = ""
    good: str = ""
    check: Callable[[Source], Iterable[Violation | ConstantUse]] = lambda source: ()
    check_constant: Callable[[int | str, Settings], str | None] = lambda constant, settings: None
    advise: Callable[[bool, Settings], str] = lambda is_python, settings: ""
    is_opt_in: bool = False
