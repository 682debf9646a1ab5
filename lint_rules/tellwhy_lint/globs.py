"""Path patterns, as ruff reads them: `*` also crosses folders, and `{a,b}` is either."""

import posixpath
import re
from collections.abc import Iterable

_TOKEN = re.compile(r"\*\*/|\*+|\?|\[!?[^\]]+\]|\{[^{}]*\}|.", re.DOTALL)


class Globs:
    """Matches a file, or a folder and all in it. A pattern that starts with `!` makes an exception.

    Patterns count from `root`. With `anywhere`, one that has no slash also matches at any depth.
    """

    def __init__(self, patterns: Iterable[str], root: str, *, anywhere: bool = False) -> None:
        self.patterns = tuple(patterns)
        self._root = root
        self._anywhere = anywhere
        self._included = self._compile(p for p in self.patterns if not p.startswith("!"))
        self._excepted = self._compile(p[1:] for p in self.patterns if p.startswith("!"))

    def matches(self, path: str) -> bool:
        return bool(self._included.match(path)) and not self._excepted.match(path)

    def _compile(self, patterns: Iterable[str]) -> re.Pattern[str]:
        options = "|".join(map(self._expression, patterns)) or "(?!)"
        return re.compile(rf"(?:{options})(?:/|\Z)", re.DOTALL)

    def _expression(self, pattern: str) -> str:
        pattern = pattern.replace("\\", "/").rstrip("/")
        if self._anywhere and "/" not in pattern:
            pattern = f"**/{pattern}"
        base, pattern = self._root, posixpath.normpath(pattern)
        if pattern.startswith(f"{base}/"):
            pattern = pattern.removeprefix(base)
        while pattern.startswith("../"):
            base, pattern = posixpath.dirname(base), pattern[3:]
        inside = "" if pattern == "." else f"/{_translate(pattern.lstrip('/'))}"
        return re.escape(base.rstrip("/")) + inside


def _translate(pattern: str) -> str:
    return "".join(map(_translate_token, _TOKEN.findall(pattern)))


def _translate_token(token: str) -> str:
    if token == "**/":
        return "(?:.*/)?"
    if token[0] in "*?":
        return ".*" if token[0] == "*" else "[^/]"
    if len(token) == 1:
        return re.escape(token)
    if token[0] == "{":
        return f"(?:{'|'.join(map(_translate, token[1:-1].split(',')))})"
    # Next.js names folders like `[id]`, so the brackets also stand for themselves.
    letters = re.escape(token[1:-1].removeprefix("!")).replace(r"\-", "-")
    return f"(?:[{'^' if token[1] == '!' else ''}{letters}]|{re.escape(token)})"
