"""How commands print. Foreign text passes through `text`, so it is never markup or a secret."""

import json
from collections.abc import Iterable, Sequence

import click
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from tellwhy import scrub
from tellwhy._internal import printable

GOOD, WARN, BAD, QUIET = "green", "yellow", "red", "dim"


def console(*, stderr: bool = False) -> Console:
    """A console that reads no markup, and wraps lines only on a terminal."""
    out = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not out.is_terminal:
        # Piped output is for grep, so a sentence or an id must stay on one line.
        out.width = 10_000
    return out


def text(value: object, style: str = "") -> Text:
    if isinstance(value, Text):
        return value
    return Text("" if value is None else printable(scrub(str(value))), style)


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for header in headers:
        table.add_column(header, overflow="fold")
    for row in rows:
        table.add_row(*map(text, row))
    console().print(table)


def print_fields(fields: Iterable[tuple[str, object]]) -> None:
    """Labels and values in two columns. Empty values are left out."""
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style=QUIET, no_wrap=True)
    grid.add_column(overflow="fold")
    for label, value in fields:
        if value not in (None, ""):
            grid.add_row(label, text(value))
    console().print(grid)
