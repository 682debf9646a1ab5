"""Ignore comments: reading them, applying them, and reporting those that are findings."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Container, Iterable, Iterator, Sequence

from tellwhy_lint.findings import Finding, Span, position
from tellwhy_lint.rules.hygiene import UNEXPLAINED, UNUSED
from tellwhy_lint.summary import Ignore, Lines

_MARK = r"(?:#|//|/\*|<!--)[ \t]*tellwhy:[ \t]*ignore\b"
_COMMENT = re.compile(rf"{_MARK}(?:[ \t]*\[(?P<codes>[^\]\n]*)\])?(?P<rest>.*)")
# What follows belongs to another tool, or closes the comment.
_NOT_REASON = re.compile(r"(?:#|//)\s*(?:noqa|type:|pragma|pyright|pylint|fmt:|eslint).*|\*/.*")
_ONLY_COMMENT = re.compile(r"\s*(?:#|//|\{?/\*|<!--|$)")


def read_ignores(lines: Lines, is_comment: Callable[[Span], bool]) -> Iterator[Ignore]:
    for found in _COMMENT.finditer(lines.text) if "tellwhy:" in lines.text else ():
        location = lines.of_offsets(*found.span())
        if is_comment(location.span):
            codes = (found["codes"] or "").replace(",", " ").upper().split()
            reason = re.search(r"\w", _NOT_REASON.sub("", found["rest"]))
            yield Ignore(location, _row_of_code(lines, location.span.row), codes, bool(reason))


def _row_of_code(lines: Lines, row: int) -> int:
    """A comment on a line of its own speaks of the code just below, past a few more comments."""
    for below in range(row, min(row + 10, len(lines.rows) + 1)):
        if not _ONLY_COMMENT.match(lines.rows[below - 1]):
            return below
    return row


def apply_ignores(
    path: str, findings: Iterable[Finding], ignores: Sequence[Ignore], off: Container[str]
) -> Iterator[Finding]:
    """The findings that no comment suppresses, and then the comments that are findings.

    The rules that are `off` have not run, so nothing is known of the comments that name them.
    """
    ignores = sorted(ignores, key=lambda each: each.row)
    rows = [each.row for each in ignores]
    used: set[tuple[int, str]] = set()
    # Of nested findings, a comment belongs to the innermost.
    owner: dict[tuple[int, str], int] = {}
    for finding in sorted(findings, key=position, reverse=True):
        span, code = finding.span, finding.code
        inside = range(bisect_left(rows, span.row), bisect_right(rows, span.end_row))
        keys = [(index, code) for index in inside if code in ignores[index].codes]
        if own := [key for key in keys if owner.setdefault(key, span.row) == span.row]:
            used.update(own)
        else:
            yield finding
    for index, ignore in enumerate(ignores):
        if not ignore.codes or not ignore.has_reason:
            lacks = "reason" if ignore.codes else "code"
            yield ignore.location.finding(path, UNEXPLAINED.code, f"This ignore gives no {lacks}.")
        if idle := [c for c in ignore.codes if (index, c) not in used and c not in off]:
            message = f"There is no {' or '.join(idle)} here to ignore."
            yield ignore.location.finding(path, UNUSED.code, message)
