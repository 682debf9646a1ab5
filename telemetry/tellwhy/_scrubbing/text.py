"""Scrubbing one text: gather what each finder sees, then put the mark in its place."""

import re
from binascii import a2b_base64
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from urllib.parse import unquote

from tellwhy._context import current_request
from tellwhy._scrubbing.known import KNOWN, PIECE, KnownSecrets
from tellwhy._scrubbing.prompts import PROMPT, find_quoted_prompts
from tellwhy._scrubbing.shapes import MARK, Found, find_named, find_shapes

_ESCAPE_LAYERS = 3
_MAX_REMEMBERED = 4096
_LONGEST_REMEMBERED = 400
_ID = re.compile(r"(?:acct_)?[0-9a-f-]*")
_EMAIL = re.compile(r"(?<![\w.+%-])[\w.+%-]++(?:@|%40)(?:[\w-]++\.)+[^\W\d_]{2,}")

_registered = KnownSecrets()
_patterns: list[re.Pattern[str]] = []
# Telemetry repeats itself. Texts found clean are kept with all their decoded readings, so that
# only the current request's own keys remain to be looked for.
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
    request = current_request.get()
    return scrub_with(text, () if request is None else request.secrets)


def scrub_with(text: str, request_secrets: Sequence[str]) -> str:
    clean = _clean
    readings = clean.get(text)
    if readings is None:
        seen: list[str] = []
        if found := list(_find(text, _registered, seen)):
            return _mark(text, found + _find_presented(text, request_secrets))
        readings = "\n".join(seen)
        if len(text) <= _LONGEST_REMEMBERED:
            if len(clean) >= _MAX_REMEMBERED:
                clean.clear()
            clean[text] = readings
    for secret in request_secrets:
        if secret[:PIECE] in readings or secret[-PIECE:] in readings:
            return _mark(text, _find_presented(text, request_secrets))
    return text


def find_secrets(text: str) -> list[str]:
    """The kinds of credential that the text holds, in order. Never their values."""
    kinds: dict[str, None] = {}
    covered = 0
    for found in sorted(_find(text, _registered, []), key=lambda found: found.start):
        if found.kind != PROMPT and found.end > covered:
            kinds[found.kind] = None
            covered = found.end
    return list(kinds)


def holds_any(text: str, secrets: Iterable[str]) -> bool:
    """Whether the text gives one of these away. They are not registered by this."""
    return any(found.kind == KNOWN for found in _find(text, KnownSecrets(secrets), []))


def scrub_emails(text: str) -> str:
    return _EMAIL.sub(MARK, text) if "@" in text or "%40" in text else text


def _find_presented(text: str, secrets: Sequence[str]) -> list[Found]:
    presented = KnownSecrets(secret for secret in secrets if len(secret) >= PIECE)
    return list(_find(text, presented, [])) if presented else []


def _find(
    text: str, known: KnownSecrets, readings: list[str], layers: int = _ESCAPE_LAYERS
) -> Iterator[Found]:
    readings.append(text)
    yield from known.find(text)
    for pattern in _patterns:
        group = pattern.groupindex.get("secret", 0)
        spans = (match.span(group) for match in pattern.finditer(text))
        yield from (Found(start, end, "registered pattern") for start, end in spans if end > start)
    if _ID.fullmatch(text):
        return
    lowered = text.lower()
    yield from find_shapes(text, lowered)
    yield from find_named(text, lowered)
    yield from find_quoted_prompts(text, lowered)
    for start, end, decoded in base64_runs(text):
        readings.append(decoded)
        if any(known.find(decoded)):
            yield Found(start, end, KNOWN)
    if layers and has_escapes(text):
        plain = Unescaped(text)
        for start, end, kind in _find(plain.text, known, readings, layers - 1):
            yield Found(plain.in_source(start), plain.in_source(end), kind)


def _mark(text: str, found: Iterable[Found]) -> str:
    pieces: list[str] = []
    position = 0
    for start, end, _ in sorted(found):
        if start > position or not pieces:
            pieces += (text[position:start], MARK)
        position = max(position, end)
    return "".join((*pieces, text[position:]))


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
