"""Foreign text made safe for one line of a log or a terminal."""

import re

# Controls, lone surrogates and the marks that reorder text on screen.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Replace what a terminal would obey. Newlines and tabs stay."""
    return text if text.isprintable() else _UNPRINTABLE.sub("\N{REPLACEMENT CHARACTER}", text)


def one_line(text: str, max_length: int | None = None) -> str:
    """Fold white space and cut. Scrub first: a cut can hide a secret's shape."""
    line = printable(" ".join(text.split()))
    if max_length is None or len(line) <= max_length:
        return line
    return line[: max_length - 1].rstrip() + "…" if max_length > 0 else ""
