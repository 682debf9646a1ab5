"""What a text says once its escapes and base64 are undone, and where it said it."""

import re
from binascii import a2b_base64
from bisect import bisect_right
from collections.abc import Iterator
from urllib.parse import unquote

_ESCAPE = re.compile(
    r"%[0-7][0-9A-Fa-f]|%[C-Fc-f][0-9A-Fa-f](?:%[89ABab][0-9A-Fa-f]){1,3}"
    r"|\\u[0-9A-Fa-f]{4}|\\x[0-7][0-9A-Fa-f]|\\[\\/\"'nrt]"
)
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t"}
_BASE64_RUN = re.compile(r"[A-Za-z0-9+/_-]{11,}")
_STANDARD_ALPHABET = str.maketrans("-_", "+/")
_READABLE = re.compile(rb"[\t-\r -~\x80-\xff]{8,}")


class Unescaped:
    """A text with one layer of URL and JSON escapes undone."""

    def __init__(self, source: str) -> None:
        self._ends = [0]
        self._shifts = [0]
        self.text = _ESCAPE.sub(self._undo, source)

    def _undo(self, match: re.Match[str]) -> str:
        escape = match[0]
        if escape[0] == "%":
            plain = unquote(escape)
        elif len(escape) > 2:
            plain = chr(int(escape[2:], 16))
        else:
            plain = _CONTROLS.get(escape[1], escape[1])
        shift = self._shifts[-1] + len(escape) - len(plain)
        self._ends.append(match.end() - shift)
        self._shifts.append(shift)
        return plain

    def in_source(self, position: int) -> int:
        return position + self._shifts[bisect_right(self._ends, position) - 1]


def has_escapes(text: str) -> bool:
    return ("%" in text or "\\" in text) and _ESCAPE.search(text) is not None


def base64_runs(text: str) -> Iterator[tuple[int, int, str]]:
    """Each run that may be base64: its start, its end, and the text that it would hold."""
    for match in _BASE64_RUN.finditer(text):
        run = match[0]
        # Encoded text is rich in capitals. Ids and snake_case names have none.
        if run.lower() == run:
            continue
        run = run.translate(_STANDARD_ALPHABET)
        # The run may begin with something else, such as a path, so each alignment is tried.
        decoded = b"\0".join([_decode(run[skip:]) for skip in range(4)])
        if readable := _READABLE.findall(decoded):
            yield *match.span(), b"\n".join(readable).decode(errors="replace")


def _decode(run: str) -> bytes:
    return a2b_base64((run[:-1] if len(run) % 4 == 1 else run) + "==")
