"""All that is kept of a file once its syntax tree is gone, and where in the file it stands."""

from bisect import bisect_right
from functools import cached_property
from itertools import accumulate

import msgspec
from tree_sitter import Node

from tellwhy_lint.findings import Finding, Span


class Location(msgspec.Struct, frozen=True, array_like=True, gc=False):
    span: Span = Span()
    source: str = ""

    def finding(self, path: str, code: str, message: str, cause: str = "") -> Finding:
        return Finding(path, self.span, code, message, self.source, cause)


class Reference(msgspec.Struct, frozen=True, array_like=True, gc=False, tag=True):
    """Something in another module. `path` leads to it, and is empty for the module itself."""

    module: str
    path: tuple[str, ...] = ()


class Slot(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A helper's parameter. With a `field`, only that field of the argument is used."""

    position: int
    name: str
    field: str = ""


class Helper(msgspec.Struct, frozen=True, array_like=True, gc=False, tag=True):
    """What a function of the project does with its arguments to make a response.

    An argument becomes the whole body, a part of it, or the status. `codes` are the statuses that
    the function fixes itself. An envelope helper builds the error body around its arguments. One
    that does not `respond` only returns a body, which may or may not be sent. An HTTP error is
    a subclass of a framework's exception.
    """

    bodies: tuple[Slot, ...] = ()
    parts: tuple[Slot, ...] = ()
    statuses: tuple[Slot, ...] = ()
    codes: tuple[int, ...] = ()
    is_error: bool = False
    is_envelope: bool = False
    responds: bool = True
    is_http_error: bool = False


Export = int | str | Reference | Helper


class Report(msgspec.Struct, frozen=True, array_like=True, gc=False):
    location: Location
    code: str
    message: str


class ImportedUse(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A report that depends on the value of an imported constant."""

    location: Location
    code: str
    reference: Reference
    text_after: str


class ImportLine(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """`names` pairs each thing imported with the name that it gets here."""

    location: Location
    names: list[tuple[Reference, str]]
    is_type_only: bool


class Edge(msgspec.Struct, frozen=True, gc=False):
    """An import, with one of the files that it leads to."""

    location: Location
    target: str
    is_type_only: bool


class Ignore(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """An ignore comment. `row` is the line of code that it speaks of."""

    location: Location
    row: int
    codes: list[str]
    has_reason: bool


class Summary(msgspec.Struct, array_like=True, gc=False):
    """`callees` are the imported functions that it calls, by the name that it calls them.

    `warning` tells of a file that was checked only in part, or left out on purpose.
    """

    reports: list[Report] = []
    imported_uses: list[ImportedUse] = []
    imports: list[ImportLine] = []
    exports: dict[str, list[Export]] = {}
    callees: dict[str, Reference] = {}
    ignores: list[Ignore] = []
    warning: str = ""


# Bounds what a finding keeps of its source. Baselines are made from that, so these never change.
_MAX_ROWS = 12
_MAX_ROW_LENGTH = 1000


class Lines:
    def __init__(self, text: str) -> None:
        self.text = text

    @cached_property
    def rows(self) -> list[str]:
        return self.text.split("\n")

    def of_node(self, node: Node) -> Location:
        (row, column), (end_row, end_column) = node.start_point, node.end_point
        return self._location(
            row, self._chars(row, column), end_row, self._chars(end_row, end_column)
        )

    def of_offsets(self, start: int, end: int) -> Location:
        row, end_row = (bisect_right(self._starts, offset) - 1 for offset in (start, end))
        return self._location(row, start - self._starts[row], end_row, end - self._starts[end_row])

    @cached_property
    def _starts(self) -> list[int]:
        return list(accumulate((len(row) + 1 for row in self.rows[:-1]), initial=0))

    def _chars(self, row: int, byte_column: int) -> int:
        line = self.rows[row]
        if line.isascii():
            return byte_column
        return len(line.encode(errors="replace")[:byte_column].decode(errors="ignore"))

    def _location(self, row: int, column: int, end_row: int, end_column: int) -> Location:
        rows = self.rows[row : min(end_row + 1, row + _MAX_ROWS)]
        source = (
            "\n".join(each[:_MAX_ROW_LENGTH] for each in rows) if column < _MAX_ROW_LENGTH else ""
        )
        return Location(Span(row + 1, column + 1, end_row + 1, end_column + 1), source)
