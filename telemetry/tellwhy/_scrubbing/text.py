"""Scrubbing one text: gather what each finder sees, then put the mark in its place.

The time that this takes grows with the text's length and no faster, whatever the text holds.
"""

import re
from binascii import a2b_base64
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import accumulate
from urllib.parse import unquote

from tellwhy._errors.context import work_context
from tellwhy._scrubbing.known import KNOWN, PIECE, KnownSecrets, may_hold
from tellwhy._scrubbing.prompts import find_quoted_prompts
from tellwhy._scrubbing.shapes import MARK, Found, find_named, find_shapes, lower_case
from tellwhy._text import one_line

_MAX_ESCAPE_LAYERS = 3
_MAX_CACHED_TEXTS = 4096
_MAX_CACHED_LENGTH = 400
# How far past the end of an excerpt a secret that begins inside it is followed.
_EXCERPT_MARGIN = 300

# Ids need no scan. One provider's keys look like them, but for their prefix.
_ID = re.compile(r"(?!fc-)(?:acct_|req_)?[0-9a-f-]*+")
_EMAIL = re.compile(r"(?<![\w.+%-])[\w.+%-]+?(?:@|%40)(?:[\w-]++\.)+[^\W\d_]{2,}")
_ESCAPE = re.compile(
    r"(%[0-7][0-9A-Fa-f]|%[C-Fc-f][0-9A-Fa-f](?:%[89ABab][0-9A-Fa-f]){1,3}"
    r"|\\u[0-9A-Fa-f]{4}|\\x[0-7][0-9A-Fa-f]|\\[\\/\"'nrt])"
)
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t"}
_BASE64_RUN = re.compile(r"[A-Za-z0-9+/_-]{11,}")
_STANDARD_ALPHABET = bytes.maketrans(b"-_", b"+/")
_READABLE = re.compile(rb"[\t-\r -~\x80-\xff]{8,}")

_SECRET_FINDERS = (find_shapes, find_named)

_registered = KnownSecrets()
_patterns: list[re.Pattern[str]] = []
# A cache of clean texts, each with its decoded forms, in which only the current request's own
# keys must still be searched for.
_clean: dict[str, str] = {}
_revision = 0


def register_secret(value: str) -> None:
    """Scrub this value from now on: whole, cut short, URL-encoded, JSON-escaped or in base64.

    A value under six characters is ignored, as it cannot be told from ordinary text.
    """
    if not isinstance(value, str):
        raise TypeError(f"register_secret takes the secret as a str, not {type(value).__name__}.")
    if _registered.add(value):
        _forget_clean_texts()


def register_pattern(regex: str | re.Pattern[str]) -> None:
    """Scrub what this expression matches from now on: its group `secret`, or else all of it."""
    pattern = re.compile(regex)
    if pattern.fullmatch(""):
        raise ValueError(f"The pattern {pattern.pattern!r} matches an empty text. Narrow it.")
    if pattern not in _patterns:
        _patterns.append(pattern)
        _forget_clean_texts()


def _forget_clean_texts() -> None:
    # Replaced, not cleared: a scan that began before the change then writes to the old one.
    global _clean, _revision
    _clean = {}
    _revision += 1


def revision() -> int:
    """Changes with each registration, for those who keep a scrubbed copy of something."""
    return _revision


def scrub(text: str) -> str:
    """The text with `[redacted]` in place of each credential and each quoted prompt."""
    found: list[Found] = []
    readings = _clean.get(text)
    if readings is None:
        found, readings = _scan(text)
    work = work_context.get()
    if work and (secrets := work.secrets) and may_hold(readings, secrets):
        presented = KnownSecrets(secret for secret in secrets if len(secret) >= PIECE)
        found += _find(text, presented, None, ())
    return _mark(text, found) if found else text


def are_clean(texts: Sequence[str]) -> bool:
    """True only if `scrub` would change none of these. Much quicker than asking it about each."""
    readings = list(map(_clean.get, texts))
    index = 0
    for _ in range(readings.count(None)):
        index = readings.index(None, index)
        found, readings[index] = _scan(texts[index])
        if found:
            return False
    work = work_context.get()
    return not (work and work.secrets and may_hold("\n".join(readings), work.secrets))  # type: ignore[arg-type]


def scrub_emails(text: str) -> str:
    return _EMAIL.sub(MARK, text) if "@" in text or "%40" in text else text


def scrubbed_excerpt(text: str, max_length: int = 200) -> str:
    """The start of an untrusted text as one safe line. Only that start is scanned."""
    if len(text) <= max_length + _EXCERPT_MARGIN:
        return one_line(scrub_emails(scrub(text)), max_length)
    start = scrub_emails(scrub(text[: max_length + _EXCERPT_MARGIN]))
    # The cut may have left part of a secret that no longer looks like one, so the margin goes.
    return one_line(start[:-_EXCERPT_MARGIN] + "…", max_length)


def find_secrets(text: str) -> list[str]:
    """The kinds of credential that the text holds, in order. Never their values."""
    kinds: dict[str, None] = {}
    covered = 0
    for found in sorted(
        _find(text, _registered, None, _SECRET_FINDERS), key=lambda found: found.start
    ):
        if found.end > covered:
            kinds[found.kind] = None
            covered = found.end
    return list(kinds)


def holds_any(text: str, secrets: Iterable[str]) -> bool:
    """Whether the text gives one of these away. They are not registered by this."""
    return bool(_find(text, KnownSecrets(secrets), None, ()))


def _scan(text: str) -> tuple[list[Found], str]:
    """What the text holds whoever is calling, and all its readings as one text."""
    clean = _clean
    seen: list[str] = []
    found = _find(text, _registered, seen, (*_SECRET_FINDERS, find_quoted_prompts))
    readings = "\n".join(seen)
    if not found and len(text) <= _MAX_CACHED_LENGTH:
        if len(clean) >= _MAX_CACHED_TEXTS:
            clean.clear()
        clean[text] = readings
    return found, readings


def _find(
    text: str,
    known: KnownSecrets,
    readings: list[str] | None,
    finders: Sequence[Callable[[str, str], list[Found]]],
    layers: int = _MAX_ESCAPE_LAYERS,
) -> list[Found]:
    """Looks in the text, in its base64 and beneath its escapes, and adds each to `readings`.

    With no `finders`, it looks only for the secrets that are `known`.
    """
    found = known.find(text)
    if readings is not None:
        readings.append(text)
    if _patterns and finders:
        found += _find_registered_patterns(text)
    if _ID.fullmatch(text):
        return found
    lower = lower_case(text)
    for finder in finders:
        found += finder(text, lower)
    if lower != text and (readings is not None or known):
        # Encoded text is rich in capitals. Ids and snake_case names have none.
        runs = [run for run in _BASE64_RUN.findall(text) if run.lower() != run]
        decoded = "\n".join(map(_decode_base64, runs))
        if readings is not None:
            readings.append(decoded)
        if decoded and known.find(decoded):
            telling = {run for run in set(runs) if known.find(_decode_base64(run))}
            matches = _BASE64_RUN.finditer(text)
            found += (Found(*match.span(), KNOWN) for match in matches if match[0] in telling)
    if layers and ("%" in text or "\\" in text) and (plain := _Unescaped(text)).text != text:
        found += (
            Found(plain.in_source(start), plain.in_source(end), kind)
            for start, end, kind in _find(plain.text, known, readings, finders, layers - 1)
        )
    return found


def _find_registered_patterns(text: str) -> Iterator[Found]:
    for pattern in _patterns:
        group = pattern.groupindex.get("secret", 0)
        spans = (match.span(group) for match in pattern.finditer(text))
        yield from (Found(start, end, "registered pattern") for start, end in spans if end > start)


def _mark(text: str, found: Iterable[Found]) -> str:
    pieces: list[str] = []
    position = 0
    for start, end, _ in sorted(found):
        if start > position or not pieces:
            pieces += (text[position:start], MARK)
        position = max(position, end)
    return "".join((*pieces, text[position:]))


class _Unescaped:
    """A text with one layer of URL and JSON escapes undone."""

    def __init__(self, source: str) -> None:
        # Plain text and escapes take turns in these.
        self._before = _ESCAPE.split(source)
        self._after = self._before.copy()
        self._after[1::2] = map(_unescape, self._before[1::2])
        self.text = "".join(self._after)

    @cached_property
    def _starts(self) -> list[list[int]]:
        return [[0, *accumulate(map(len, parts))] for parts in (self._before, self._after)]

    def in_source(self, position: int) -> int:
        before, after = self._starts
        index = bisect_right(after, position) - 1
        return before[index] + position - after[index]


@lru_cache(maxsize=1024)
def _unescape(escape: str) -> str:
    if escape[0] == "%":
        return unquote(escape)
    return chr(int(escape[2:], 16)) if len(escape) > 2 else _CONTROLS.get(escape[1], escape[1])


def _decode_base64(run: str) -> str:
    """The text that a run would hold. It may begin with something else, such as a path."""
    # Filled up with zeros, so that each of four copies begins at another place in a group of four.
    filled = run.encode().translate(_STANDARD_ALPHABET) + b"A" * (4 + (1 - len(run)) % 4)
    return b"\n".join(_READABLE.findall(a2b_base64(filled * 4))).decode(errors="replace")
