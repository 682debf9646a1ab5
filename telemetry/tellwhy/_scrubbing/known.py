"""Finds registered secrets, whole or truncated, in time that does not grow with their number."""

import html
import json
import os
import re
import threading
from bisect import bisect_left
from collections.abc import Iterable

from tellwhy._scrubbing.shapes import Found

KNOWN = "registered secret"
# A prefix or suffix of this length counts as the secret.
PIECE = 12
# Anything shorter would blank out ordinary words and numbers.
MIN_LENGTH = 6
_WHOLE_WORD_BELOW = 8
# Up to here, searching for each piece is quicker than looking up each position.
_MAX_SEARCHED_PIECES = 64
_MAX_OVERLAPS = 32
_ORIGIN = re.compile(r"\w++://[^/?#]*/?")
_HAS_ONE_SPELLING = re.compile(r"[A-Za-z0-9_.=+/:|~-]*+").fullmatch

_lock = threading.Lock()


class KnownSecrets:
    """Readers take no lock."""

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        self._ends: set[str] = set()
        self._forwards: list[str] = []
        self._backwards: list[str] = []
        self._short: dict[int, set[str]] = {}
        for secret in secrets:
            self.add(secret)

    def __bool__(self) -> bool:
        return bool(self._ends or self._short)

    def add(self, secret: str) -> bool:
        """True if the secret is new."""
        with _lock:
            added = [self._add(spelling) for spelling in _spellings(secret)]
        return any(added)

    def _add(self, secret: str) -> bool:
        if len(secret) >= PIECE:
            is_new = _insert(self._forwards, secret) and _insert(self._backwards, secret[::-1])
            self._ends.update((secret[:PIECE], secret[-PIECE:]))
            return is_new
        if len(secret) < MIN_LENGTH or secret in self._short.get(len(secret), ()):
            return False
        self._short = {len(secret): set(), **self._short}
        self._short[len(secret)].add(secret)
        return True

    def find(self, text: str) -> list[Found]:
        found: list[Found] = []
        for length, secrets in self._short.items():
            found += (
                Found(start, start + length, KNOWN)
                for start in _positions(text, length, secrets)
                if length >= _WHOLE_WORD_BELOW or _stands_alone(text, start, start + length)
            )
        starts = _positions(text, PIECE, self._ends) if self._ends else []
        if len(starts) > _MAX_OVERLAPS and _count_overlaps(starts) > _MAX_OVERLAPS:
            # A key such as `aaaa…` could begin at each place in a run of `a`. It is not worth
            # trying them all, and not safe to try only some.
            return [Found(0, len(text), KNOWN)]
        covered = 0
        for start in starts:
            if start + PIECE > covered and (one := self._around(text, start, covered)):
                covered = one.end
                found.append(one)
        return found

    def _around(self, text: str, at: int, covered: int) -> Found | None:
        """Extend the prefix or suffix at `at` to the whole or truncated secret, if it is one."""
        shared, is_whole = _longest_start(self._forwards, text, range(at, len(text)))
        end = at + len(shared)
        origin = _ORIGIN.match(shared)
        is_telling = len(shared) >= PIECE + (origin.end() if origin else 0)
        if is_whole or (is_telling and _is_cut(shared, text[end : end + 1])):
            return Found(at, end, KNOWN)
        end = at + PIECE
        # Going back over all that is already covered would take quadratic time.
        back_to = max(covered - 2 * PIECE, 0)
        shared, _ = _longest_start(self._backwards, text, range(back_to, end)[::-1])
        start = end - len(shared)
        if len(shared) >= PIECE and _is_cut(shared, text[max(start - 1, 0) : start]):
            return Found(start, end, KNOWN)
        return None


def may_hold(text: str, secrets: Iterable[str]) -> bool:
    """False only if `KnownSecrets` of the long ones among these would find nothing."""
    for secret in secrets:
        for spelling in _spellings(secret):
            if spelling[:PIECE] in text or spelling[-PIECE:] in text:
                return True
    return False


def _spellings(secret: str) -> Iterable[str]:
    """The ways to write a secret that undoing a text's escapes would not bring back."""
    if _HAS_ONE_SPELLING(secret):
        return (secret,)
    secret = secret.strip()
    # A header's bytes are read as Latin-1, and an upstream may repeat them as UTF-8.
    as_utf8 = secret.encode("latin-1", "replace").decode(errors="replace")
    return {
        spelling
        for plain in ({secret, as_utf8} if max(secret, default="") <= "\xff" else {secret})
        for spelling in (
            plain,
            plain.replace(" ", "+"),
            json.dumps(plain)[1:-1],
            repr(plain)[1:-1],
            html.escape(plain),
        )
    }


def _positions(text: str, length: int, pieces: set[str]) -> list[int]:
    if len(pieces) <= _MAX_SEARCHED_PIECES and not any(map(text.__contains__, tuple(pieces))):
        return []
    return [at for at in range(len(text) - length + 1) if text[at : at + length] in pieces]


def _count_overlaps(starts: list[int]) -> int:
    """How often three matches overlap. Two can be a secret's prefix and suffix."""
    return sum(third - first < PIECE for first, third in zip(starts, starts[2:], strict=False))


def _insert(ordered: list[str], secret: str) -> bool:
    index = bisect_left(ordered, secret)
    if ordered[index : index + 1] == [secret]:
        return False
    ordered.insert(index, secret)
    return True


def _longest_start(ordered: list[str], text: str, along: range) -> tuple[str, bool]:
    """The longest start that a secret shares with the text, read along these positions.

    Also says whether that is all of the secret. No more of the text is read than goes on matching.
    """
    reach = 4 * PIECE
    while True:
        part = along[:reach]
        read = text[part.start : part.stop if part.stop >= 0 else None : part.step]
        index = bisect_left(ordered, read)
        neighbours = ordered[max(index - 1, 0) : index + 1]
        starts = (os.path.commonprefix([secret, read]) for secret in neighbours)  # noqa: RUF071
        shared = max(starts, key=len, default="")
        if len(shared) < reach:
            return shared, shared in neighbours
        reach *= 4


def _is_cut(shared: str, next_character: str) -> bool:
    """Whether this is a truncated secret: it ends at a word boundary, or is too long for chance."""
    return not next_character.isalnum() or len(shared) >= 2 * PIECE


def _stands_alone(text: str, start: int, end: int) -> bool:
    return not (text[max(start - 1, 0) : start].isalnum() or text[end : end + 1].isalnum())


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
