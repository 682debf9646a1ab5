"""The ids in whatever someone pasted: an id, a sentence, a log line or a whole e-mail."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass

from tellwhy._internal import printable
from tellwhy_services.errors import SetupError

LONGEST_TEXT = 20_000
_MAX_CLUES = 40
_SHORTEST_PART = 4

_TERMINAL_STYLE = re.compile(r"\x1b\[[0-9;]*m")
# Editors turn hyphens into dashes, and mail and chat programs add marks that cannot be seen.
_AS_TYPED = str.maketrans(
    dict.fromkeys("\u2010\u2011\u2012\u2013\u2212", "-")
    | dict.fromkeys("\u00ad\u200b\u200c\u200d\u200e\u200f\u2060\ufeff", "")
)
_HYPHEN = r"\s{0,8}-[\s>]{0,8}"
_UUID = re.compile(rf"[0-9a-f]{{8}}(?:{_HYPHEN}[0-9a-f]{{4}}){{3}}{_HYPHEN}[0-9a-f]{{12}}", re.I)
_TRACE_ID = re.compile(r"(?<![0-9a-f])[0-9a-f]{32}(?![0-9a-f])", re.I)
_ID = r"[A-Za-z0-9][\w.:/+=-]{0,199}"
_LABELLED = re.compile(
    r"(?:\(req\s{1,8}|(?:(?<![\w-])|\bx-)request[ _-]?id"
    rf"[\\\"']{{0,2}}\s?[:=][\s\\\"']{{0,8}})({_ID})",
    re.I | re.ASCII,
)
_WORD = re.compile(r"[A-Za-z0-9][\w.-]{5,199}", re.ASCII)


@dataclass(frozen=True, slots=True)
class Clues:
    """`named` are given as request ids. `whole` is all of the text, on one line."""

    whole: str
    named: list[str]
    uuids: list[str]
    trace_ids: list[str]
    words: list[str]

    @property
    def beginnings(self) -> list[str]:
        """What may be the first part of an id."""
        cut_short = [word for word in self.words if re.match(r"[0-9a-fA-F]{8}", word)]
        parts = [self.whole] if " " not in self.whole else self.named or cut_short
        return [part for part in parts if len(part) >= _SHORTEST_PART]


def read_clues(pasted: str) -> Clues:
    if len(pasted) > LONGEST_TEXT:
        raise SetupError(
            f"That is over {LONGEST_TEXT:,} characters. Give the line that holds the request id."
        )
    text = unicodedata.normalize("NFKC", _TERMINAL_STYLE.sub("", pasted)).translate(_AS_TYPED)
    text = printable(" ".join(text.split()))
    if not (whole := text.strip("\"'`“”‘’«»<>()[]*.,;:#… ")):  # noqa: RUF001
        raise SetupError("Give a request id or a part of one, a trace id, or a pasted sentence.")
    trace_ids = _distinct(found.lower() for found in _TRACE_ID.findall(text))
    uuids = [re.sub(r"[\s>]", "", found).lower() for found in _UUID.findall(text)]
    words = (word.rstrip(".-") for word in _WORD.findall(text))
    return Clues(
        whole=whole,
        named=_distinct(found.rstrip(".:") for found in _LABELLED.findall(text)),
        uuids=_distinct([*uuids, *map(_with_hyphens, trace_ids)]),
        trace_ids=trace_ids,
        words=_distinct(word for word in words if re.search(r"[0-9_]", word)),
    )


def _with_hyphens(digits: str) -> str:
    return "-".join((digits[:8], digits[8:12], digits[12:16], digits[16:20], digits[20:]))


def _distinct(values: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(values))[:_MAX_CLUES]
