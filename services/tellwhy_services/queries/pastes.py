"""What can be searched for in whatever someone pasted: an id, a log line or a whole e-mail."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tellwhy._internal import printable
from tellwhy_services.errors import InputError

MAX_PASTE_LENGTH = 20_000
# Fewer digits than this match by chance, even in a small store.
MIN_LIKELY_LENGTH = 6
# Our lists print this much of an id.
PRINTED_LENGTH = 8
_MIN_PART_LENGTH = 4
_MAX_TERMS = 40
_MAX_PARTS = 4

_TERMINAL_STYLE = re.compile(r"\x1b\[[0-9;]*m")
# Editors turn hyphens into dashes, and mail and chat programs add zero-width characters.
_AS_TYPED = str.maketrans(
    dict.fromkeys("\u2010\u2011\u2012\u2013\u2212", "-")
    | dict.fromkeys("\u00ad\u200b\u200c\u200d\u200e\u200f\u2060\ufeff", "")
)
_HYPHEN = r"\s{0,8}-[\s>]{0,8}"
_UUID = re.compile(rf"[0-9a-f]{{8}}(?:{_HYPHEN}[0-9a-f]{{4}}){{3}}{_HYPHEN}[0-9a-f]{{12}}", re.I)
_TRACE_ID = re.compile(r"(?<![0-9a-f])[0-9a-f]{32}(?![0-9a-f])", re.I)
_TRACEPARENT = re.compile(r"\b00-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}\b", re.I)
_ID = r"[A-Za-z0-9][\w.:/+=-]{0,199}"
_LABELLED = re.compile(
    r"(?:\(req\s{1,8}|(?:(?<![\w-])|\bx-)request[ _-]?id"
    rf"[\\\"']{{0,2}}\s?[:=][\s\\\"']{{0,8}})({_ID})",
    re.I | re.ASCII,
)
_WORD = re.compile(r"[A-Za-z0-9][\w.-]{5,199}", re.ASCII)
_DIGITS = r"[0-9a-f][0-9a-f-]{2,34}"
_GAP = r"(?:\.{2,3}|\*{1,30})"
_PART_OF_UUID = re.compile(
    r"(?P<label>\b(?:req(?:uest)?|id|(?P<ends>end(?:s|ing) (?:with|in))|(?:begin|start)s with)\b"
    r"[\s:=#\"'`]{0,4})?"
    rf"(?P<gap>{_GAP}-?)?(?<![0-9a-z_])(?P<first>{_DIGITS})"
    rf"(?: ?{_GAP} ?-?(?P<last>{_DIGITS}))?(?![\w-])"
)
_DATE = re.compile(r"\d{4}-\d\d-\d\d")
# The names and messages of HTTP clients' timeout errors.
_TIMEOUT_ERROR = re.compile(
    r"(?:Timeout(?:Error|Exception)|(?:Read|Write|Connect|Pool)Timeout|AbortError|ETIMEDOUT)(?![\w=])"
    r"|(?i:(?:(?:request|call|read|connect(?:ion)?|operation|socket|stream)s?|:|^) ?timed out"
    r"|deadline exceeded|timeout (?:of \d+ ?ms )?exceeded|i/o timeout|operation was aborted"
    r"|^timeout$)"
)
# Source code names an error without reporting one: in an `except` clause, or as an argument.
_SOURCE_CODE = re.compile(r"\bexcept\b[\w.,*() ]{0,300}(?::|$)|(?<=\w)\([\w.,=( ]{0,300}(?:\)|$)")
_HTTP_ERROR = re.compile(r"\b(?:HTTP\S{0,4}|status|code|error|gets?|got)\W{1,4}[45]\d\d\b", re.I)
_JSON_ESCAPE = re.compile(r"\\+(?:u([0-9a-fA-F]{4})|[nrt])")


class IdPart(NamedTuple):
    """A prefix and a suffix of an id. Either may be empty."""

    begins: str
    ends: str

    @property
    def digits(self) -> int:
        return len("".join(self).replace("-", ""))


@dataclass(frozen=True, slots=True)
class SearchTerms:
    """`whole` is all of the text on one line. `ids` are labelled as ids, or have the form of one.

    `words` may be ids by chance, as a port or a ticket's number may.
    """

    whole: str
    ids: list[str]
    words: list[str]
    parts: list[IdPart]

    @property
    def has_timeout_error(self) -> bool:
        """A client that was answered with a status did not time out."""
        said = _SOURCE_CODE.sub(" ", self.whole)
        return bool(_TIMEOUT_ERROR.search(said)) and not _HTTP_ERROR.search(self.whole)

    @property
    def has_whole_id(self) -> bool:
        return any(_UUID.fullmatch(found) for found in _LABELLED.findall(self.whole))


def parse_paste(pasted: str) -> SearchTerms:
    if len(pasted) > MAX_PASTE_LENGTH:
        raise InputError(
            f"That is over {MAX_PASTE_LENGTH:,} characters. Give the line that holds the id."
        )
    text = unicodedata.normalize("NFKC", _TERMINAL_STYLE.sub("", pasted)).translate(_AS_TYPED)
    text = printable(" ".join(text.split()))
    if not (whole := text.strip("\"'`“”‘’«»<>()[]*.,;:#… ")):  # noqa: RUF001
        raise InputError("Give a request id or a part of one, a trace id, or a pasted sentence.")
    trace_ids = _distinct(found.lower() for found in _TRACE_ID.findall(text))
    uuids = [re.sub(r"[\s>]", "", found).lower() for found in _UUID.findall(text)]
    words = (word.rstrip(".-") for word in _WORD.findall(text))
    # Whole ids are blanked, so that their pieces are not searched for as ids of their own.
    rest = _UUID.sub(";", _TRACEPARENT.sub(";", text))
    named = _distinct(found.rstrip(".:") for found in _LABELLED.findall(rest))
    parts = [*_parts_of_uuids(rest.lower(), alone=" " not in whole)]
    prefixes = [part.begins for part in parts if part.digits >= PRINTED_LENGTH and not part.ends]
    # Another service's ids may have any shape.
    parts += [IdPart(one, "") for one in (named if " " in whole else [whole]) if len(one) <= 200]
    parts = [part for part in dict.fromkeys(parts) if len("".join(part)) >= _MIN_PART_LENGTH]
    return SearchTerms(
        whole=whole,
        ids=_distinct([*uuids, *trace_ids, *named, *prefixes]),
        words=_distinct(word for word in words if re.search(r"[0-9_]", word)),
        parts=parts[:_MAX_PARTS],
    )


def only_words(text: str) -> str:
    """Lower-case words only, so that quoting, wrapping and JSON escapes do not affect a match."""
    unescaped = _JSON_ESCAPE.sub(lambda found: chr(int(found[1] or "20", 16)), text)
    return " ".join(re.findall(r"\w+", unescaped.casefold()))


def _parts_of_uuids(text: str, alone: bool) -> Iterator[IdPart]:
    """Labelled ones first. Dates, and unlabelled numbers within a text, are skipped."""
    for found in sorted(_PART_OF_UUID.finditer(text), key=lambda found: not found["label"]):
        first = found["first"]
        mixed = re.search("[a-f]", first) and re.search("[0-9]", first)
        if _DATE.match(first):
            continue
        if found["last"]:
            yield IdPart(first, found["last"])
        elif alone or found["label"] or (mixed and len(first) >= PRINTED_LENGTH):
            yield IdPart("", first) if found["ends"] or found["gap"] else IdPart(first, "")


def with_hyphens(digits: str, *, at_end: bool = False) -> str:
    """Bare hex digits as they stand at the start, or at the end, of a UUID."""
    if not re.fullmatch("[0-9a-fA-F]{1,32}", digits):
        return digits
    padded = digits.rjust(32) if at_end else digits.ljust(32)
    groups = padded[:8], padded[8:12], padded[12:16], padded[16:20], padded[20:]
    return "-".join(groups).strip(" -")


def _distinct(values: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(values))[:_MAX_TERMS]
