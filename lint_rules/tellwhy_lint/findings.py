"""A finding, and the description of the rule behind it. Nothing here knows any one rule."""

from dataclasses import dataclass

import msgspec


class LintError(Exception):
    """Bad usage or config. Its text names the cause and the fix."""


class Span(msgspec.Struct, frozen=True, order=True, array_like=True, gc=False):
    """Rows and columns count characters from 1; `end_column` is one past the last."""

    row: int = 1
    column: int = 1
    end_row: int = 1
    end_column: int = 1


class Finding(msgspec.Struct, frozen=True, order=True, gc=False):
    """`source` holds the whole lines of `span`, or nothing if they must not be shown."""

    filename: str
    span: Span
    code: str
    message: str
    source: str = ""


@dataclass(frozen=True)
class Description:
    """What a reader of a finding needs to know: why it matters and what to do instead."""

    code: str
    name: str
    summary: str
    why: str
    instead: str
