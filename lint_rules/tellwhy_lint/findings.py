"""A finding, and the description of the rule behind it. Nothing here knows any one rule."""

import re
from dataclasses import dataclass

import click
import msgspec

# Controls, lone surrogates and the marks that reorder text on screen.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Replace what a terminal would obey. Newlines and tabs stay."""
    return _UNPRINTABLE.sub("\N{REPLACEMENT CHARACTER}", text)


class LintError(click.ClickException):
    """A bad argument, path, config or baseline. Its text names the cause and the fix."""

    exit_code = 2

    def format_message(self) -> str:
        return printable(self.message)


class Span(msgspec.Struct, frozen=True, order=True, array_like=True, gc=False):
    """Rows and columns count characters from 1; `end_column` is one past the last."""

    row: int = 1
    column: int = 1
    end_row: int = 1
    end_column: int = 1


class Finding(msgspec.Struct, frozen=True, gc=False):
    """`source` holds the whole lines of `span`, or nothing if they must not be shown.

    Findings of one rule with the same `cause` have one fix. `instead` replaces the rule's advice.
    """

    filename: str
    span: Span
    code: str
    message: str
    source: str = ""
    cause: str = ""
    instead: str = ""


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
