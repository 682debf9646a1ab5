"""What a run was told to do. Paths in here are absolute, with forward slashes."""

import re
from dataclasses import dataclass

from tellwhy_lint.findings import Description
from tellwhy_lint.globs import Globs


@dataclass(frozen=True)
class Boundary:
    """With `allow_indirect`, a way through other modules is allowed: they are its front door."""

    guarded: Globs
    forbidden: Globs
    allow_indirect: bool = False


@dataclass(frozen=True)
class CustomRule:
    """Each file of `paths` must match `pattern` exactly `count` times."""

    description: Description
    pattern: re.Pattern[str]
    paths: Globs
    count: int


@dataclass(frozen=True)
class Settings:
    """`file` is the config file, if there is one. Names of functions are in snake case."""

    root: str
    file: str | None
    selected: frozenset[str]
    per_file_ignores: tuple[tuple[Globs, frozenset[str]], ...]
    excluded: Globs
    import_roots: tuple[str, ...]
    approved_links: tuple[str, ...]
    envelope_names: frozenset[str]
    redactor_names: frozenset[str]
    boundaries: tuple[Boundary, ...]
    custom_rules: tuple[CustomRule, ...]

    def reports(self, code: str, path: str) -> bool:
        return code in self.selected and not any(
            code in codes and paths.matches(path) for paths, codes in self.per_file_ignores
        )
