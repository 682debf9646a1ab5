"""A finding, and the description of the rule behind it. Nothing here knows any one rule."""

from dataclasses import dataclass

import msgspec

# The message of code that has a rule's shape and is fine all the same. It is never shown. But an
# ignore comment on it counts as used, so a rule can grow more lenient and fail nobody's gate.
EXEMPT = "exempt"


class LintError(Exception):
    """A bad argument, path or baseline. Its text names the cause and the fix."""


class ConfigError(LintError):
    """The config file must be changed."""


class Span(msgspec.Struct, frozen=True, order=True, array_like=True, gc=False):
    """Rows and columns count characters from 1; `end_column` is one past the last."""

    row: int = 1
    column: int = 1
    end_row: int = 1
    end_column: int = 1


class Helper(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A function that is handed an exception, at a call of it or else at the response in it."""

    name: str
    is_call: bool


class Finding(msgspec.Struct, frozen=True, gc=False):
    """`source` holds the whole lines of `span`, or nothing if they must not be shown.

    Findings of one rule with the same `cause` have one fix. `calls` are the calls that make a
    finding of a helper function. `instead` replaces the rule's own advice.
    """

    filename: str
    span: Span
    code: str
    message: str
    source: str = ""
    cause: str = ""
    instead: str = ""
    helper: Helper | None = None
    calls: tuple["Finding", ...] = ()


def position(finding: Finding) -> tuple[str, Span, str, str]:
    """The order in which findings are shown."""
    return finding.filename, finding.span, finding.code, finding.message


@dataclass(frozen=True)
class Description:
    """What a reader of a finding needs to know: why it matters and what to do instead."""

    code: str
    name: str
    summary: str
    why: str
    instead: str
