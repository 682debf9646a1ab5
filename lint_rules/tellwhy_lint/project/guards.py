"""Boundaries and custom rules whose paths match no file."""

import re
from collections.abc import Iterator
from pathlib import Path

from tellwhy_lint.findings import Finding
from tellwhy_lint.project.files import Files
from tellwhy_lint.rules.hygiene import DEAD_GUARD
from tellwhy_lint.settings import Globs, Settings
from tellwhy_lint.summary import Lines, Location
from tellwhy_lint.syntax.parsing import language_of


def dead_guards(files: Files, settings: Settings, checked: list[str]) -> Iterator[Finding]:
    """It looks at the whole project, however few files were `checked`."""
    if settings.file is None or not (settings.follows_imports or settings.custom_rules):
        return
    wanted = (lambda path: True) if settings.custom_rules else language_of
    paths = [*checked, *files.walk(settings.root, wanted)]
    sources = list(filter(language_of, paths))
    guards = [(r.paths, paths, f"{r.description.code}'s `paths`") for r in settings.custom_rules]
    guards += [(b.guarded, sources, "This boundary's `from`") for b in settings.boundaries]
    guards += [(b.forbidden, sources, "This boundary's `forbid`") for b in settings.boundaries]
    guards += [(g, sources, "This layer") for s in settings.layers for g in (s.package, *s.order)]
    for globs, candidates, owner in guards:
        for pattern in _dead_patterns(globs, candidates):
            message = f"{owner} has `{pattern}`, which matches no file that is checked."
            for location in _locations(settings.file, pattern):
                yield location.finding(settings.file, DEAD_GUARD.code, message)


def _dead_patterns(globs: Globs, paths: list[str]) -> Iterator[str]:
    exceptions = [each for each in globs.patterns if each.startswith("!")]
    for pattern in globs.patterns:
        alone = [pattern[1:]] if pattern in exceptions else [pattern, *exceptions]
        if not any(map(Globs(alone, globs.root).matches, paths)):
            yield pattern


def _locations(file: str, pattern: str) -> list[Location]:
    lines = Lines(Path(file).read_text(encoding="utf-8-sig"))
    found = re.finditer(f"[\"']{re.escape(pattern)}[\"']", lines.text)
    # In pyproject.toml, other tools' tables above ours can name the same path.
    start = max(lines.text.find("tellwhy.lint"), 0)
    return [lines.of_offsets(*hit.span()) for hit in found if hit.start() > start] or [Location()]
