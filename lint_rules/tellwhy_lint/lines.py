"""From offsets in a file to the rows, columns and lines that a person sees."""

from bisect import bisect_right
from functools import cached_property
from itertools import accumulate

from tree_sitter import Node

from tellwhy_lint.findings import Span
from tellwhy_lint.summary import Place

# Bounds what a finding keeps of its source. Baselines are made from that, so these never change.
_MOST_ROWS = 12
_LONGEST_ROW = 1000


class Lines:
    def __init__(self, text: str) -> None:
        self.text = text
        self.rows = text.split("\n")

    def of_node(self, node: Node) -> Place:
        (row, column), (end_row, end_column) = node.start_point, node.end_point
        return self._place(row, self._chars(row, column), end_row, self._chars(end_row, end_column))

    def of_offsets(self, start: int, end: int) -> Place:
        row, end_row = (bisect_right(self._starts, offset) - 1 for offset in (start, end))
        return self._place(row, start - self._starts[row], end_row, end - self._starts[end_row])

    @cached_property
    def _starts(self) -> list[int]:
        return list(accumulate((len(row) + 1 for row in self.rows[:-1]), initial=0))

    def _chars(self, row: int, byte_column: int) -> int:
        line = self.rows[row]
        if line.isascii():
            return byte_column
        return len(line.encode(errors="replace")[:byte_column].decode(errors="ignore"))

    def _place(self, row: int, column: int, end_row: int, end_column: int) -> Place:
        rows = self.rows[row : min(end_row + 1, row + _MOST_ROWS)]
        source = "\n".join(each[:_LONGEST_ROW] for each in rows) if column < _LONGEST_ROW else ""
        return Place(Span(row + 1, column + 1, end_row + 1, end_column + 1), source)
