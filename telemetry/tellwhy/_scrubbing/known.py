"""Secrets that are known by value, whole or cut short, at a cost that ignores their number."""

import re
import threading
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from os.path import commonprefix

from tellwhy._scrubbing.shapes import Found

# This much of a secret's start or end gives it away.
PIECE = 12
# Anything shorter would blank out ordinary words and numbers.
SHORTEST = 6
_WHOLE_WORD_BELOW = 8
_ORIGIN = re.compile(r"\w+://[^/?#]*/?")
KNOWN = "registered secret"


class KnownSecrets:
    def __init__(self, secrets: Iterable[str] = ()) -> None:
        self._lock = threading.Lock()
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
        secret = secret.strip()
        with self._lock:
            added = [self._add(form) for form in (secret, secret.replace(" ", "+"))]
        return any(added)

    def _add(self, secret: str) -> bool:
        if len(secret) >= PIECE:
            is_new = _insert(self._forwards, secret) and _insert(self._backwards, secret[::-1])
            self._ends.update((secret[:PIECE], secret[-PIECE:]))
            return is_new
        if len(secret) < SHORTEST or secret in self._short.get(len(secret), ()):
            return False
        # A new mapping, because readers take no lock.
        self._short = {len(secret): set(), **self._short}
        self._short[len(secret)].add(secret)
        return True

    def find(self, text: str) -> Iterator[Found]:
        for length, secrets in self._short.items():
            for start in _positions(text, length, secrets):
                if length >= _WHOLE_WORD_BELOW or _stands_alone(text, start, start + length):
                    yield Found(start, start + length, KNOWN)
        covered = 0
        for start in _positions(text, PIECE, self._ends):
            if start + PIECE > covered and (found := self._around(text, start)):
                covered = found.end
                yield found

    def _around(self, text: str, at: int) -> Found | None:
        """The secret whose first or last piece lies at `at`, unless the text goes another way."""
        shared, is_whole = _longest_start(self._forwards, text[at : at + _REACH])
        end = at + len(shared)
        origin = _ORIGIN.match(shared)
        is_telling = len(shared) >= PIECE + (origin.end() if origin else 0)
        if is_whole or (is_telling and _is_cut(shared, text[end : end + 1])):
            return Found(at, end, KNOWN)
        end = at + PIECE
        shared, _ = _longest_start(self._backwards, text[max(end - _REACH, 0) : end][::-1])
        start = end - len(shared)
        if len(shared) >= PIECE and _is_cut(shared, text[max(start - 1, 0) : start]):
            return Found(start, end, KNOWN)
        return None


# The longest secret that is matched in one step: a private key or a service account's file.
_REACH = 16_384


def _positions(text: str, length: int, pieces: set[str]) -> list[int]:
    if not pieces:
        return []
    return [at for at in range(len(text) - length + 1) if text[at : at + length] in pieces]


def _insert(ordered: list[str], secret: str) -> bool:
    index = bisect_left(ordered, secret)
    if ordered[index : index + 1] == [secret]:
        return False
    ordered.insert(index, secret)
    return True


def _longest_start(ordered: list[str], text: str) -> tuple[str, bool]:
    """The longest start that `text` shares with a secret, and whether it is all of that secret."""
    index = bisect_left(ordered, text)
    neighbours = ordered[max(index - 1, 0) : index + 1]
    starts = (commonprefix([secret, text]) for secret in neighbours)  # noqa: RUF071
    shared = max(starts, key=len, default="")
    return shared, shared in neighbours


def _is_cut(shared: str, next_character: str) -> bool:
    """A word that merely begins like a secret goes on; no chance gives twice the piece."""
    return not next_character.isalnum() or len(shared) >= 2 * PIECE


def _stands_alone(text: str, start: int, end: int) -> bool:
    return not (text[max(start - 1, 0) : start].isalnum() or text[end : end + 1].isalnum())
