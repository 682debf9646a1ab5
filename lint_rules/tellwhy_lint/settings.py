"""What a run was told to do. Paths in here are absolute, with forward slashes."""

import posixpath
import re
from collections.abc import Iterable
from dataclasses import dataclass

from tellwhy_lint.findings import Description

_TOKEN = re.compile(r"\*\*/|\*+|\?|\[!?[^\]]+\]|\{[^{}]*\}|.", re.DOTALL)


class Globs:
    """Path patterns, as ruff reads them: `*` also crosses folders, and `{a,b}` is either.

    A pattern matches a file, or a folder and all in it. One that starts with `!` is an exception.
    Patterns count from `root`. With `anywhere`, one that has no slash also matches at any depth.
    """

    def __init__(self, patterns: Iterable[str], root: str, *, anywhere: bool = False) -> None:
        self.patterns = tuple(patterns)
        self.root = root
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
        base, pattern = self.root, posixpath.normpath(pattern)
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


@dataclass(frozen=True)
class Boundary:
    """With `allow_indirect`, a way through other modules is allowed: they are its front door."""

    guarded: Globs
    forbidden: Globs
    allow_indirect: bool = False


@dataclass(frozen=True)
class Layers:
    """A package that has no import cycles. `order` lists its layers, the highest first."""

    package: Globs
    order: tuple[Globs, ...]

    def level_of(self, path: str) -> int | None:
        return next((n for n, layer in enumerate(self.order) if layer.matches(path)), None)


@dataclass(frozen=True)
class CustomRule:
    """Each file of `paths` must match `pattern` exactly `count` times."""

    description: Description
    pattern: re.Pattern[str]
    paths: Globs
    count: int


@dataclass(frozen=True)
class Settings:
    """`file` is the config file, if there is one. The `names` of functions are in snake case."""

    root: str
    file: str | None
    selected: frozenset[str]
    per_file_ignores: tuple[tuple[Globs, frozenset[str]], ...]
    excluded: Globs
    import_roots: tuple[str, ...]
    approved_links: tuple[str, ...]
    envelope_helpers: tuple[str, ...]
    envelope_names: frozenset[str]
    redactor_names: frozenset[str]
    boundaries: tuple[Boundary, ...]
    layers: tuple[Layers, ...]
    custom_rules: tuple[CustomRule, ...]

    @property
    def follows_imports(self) -> bool:
        return bool(self.boundaries or self.layers)

    def reports(self, code: str, path: str) -> bool:
        return code in self.selected and not any(
            code in codes and paths.matches(path) for paths, codes in self.per_file_ignores
        )
