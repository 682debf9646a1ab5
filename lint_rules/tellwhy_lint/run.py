"""A whole run: find the files, summarise each, and settle what spans them."""

import gc
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from tellwhy_lint.findings import Finding, LintError, position
from tellwhy_lint.ignores import apply_ignores
from tellwhy_lint.project.files import Files, Overlay, is_checked
from tellwhy_lint.project.graph import Exports, Graph
from tellwhy_lint.project.guards import dead_guards
from tellwhy_lint.project.imports import check_layers, crossings
from tellwhy_lint.project.summaries import Cache, Summaries
from tellwhy_lint.rules import RULES, raw_error_response
from tellwhy_lint.rules.hygiene import UNCHECKED
from tellwhy_lint.settings import Settings
from tellwhy_lint.summary import Helper, Location, Summary
from tellwhy_lint.syntax.parsing import language_of

_OTHER_LANGUAGES = {
    **{f".{name.lower()}": name for name in ("Astro", "Dart", "Go", "Java", "Lua", "PHP")},
    **{f".{name.lower()}": name for name in ("C", "Scala", "Svelte", "Swift", "Vue")},
    ".cpp": "C++",
    ".cs": "C#",
    ".ex": "Elixir",
    ".ipynb": "Jupyter",
    ".kt": "Kotlin",
    ".rb": "Ruby",
    ".rs": "Rust",
}


@dataclass(frozen=True)
class Result:
    """Paths are absolute. `warnings` tells, by path, what was left out or checked only in part.

    `skipped` counts the source files in each language that the rules cannot read.
    """

    checked: list[str]
    findings: list[Finding]
    warnings: dict[str, str]
    skipped: Counter[str]


def resolve_targets(paths: Sequence[Path]) -> list[Path]:
    for path in paths:
        if not path.exists() and not path.is_symlink():
            raise LintError(f"{path} does not exist. Give the files or folders to check.")
    return [p.resolve() if p.is_dir() else p.parent.resolve() / p.name for p in paths or [Path()]]


@contextmanager
def _without_the_collector() -> Iterator[None]:
    """Summaries hold no cycles, and there are so many that looking for some takes seconds."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_the_collector()
def check(
    settings: Settings, cache: Cache, targets: list[Path], overlay: Overlay, force_exclude: bool
) -> Result:
    files = Files(settings, overlay)
    paths, skipped, warnings = _discover(targets, files, settings, force_exclude)
    closed = [p for p in files.unreadable if any(map(Path(p).is_relative_to, targets))]
    message = "This folder was not checked: it cannot be read."
    findings = [Location().finding(path, UNCHECKED.code, message) for path in closed]
    with closing(Summaries(files, settings, cache)) as summaries:
        summaries.read(paths)
        graph = Graph(files, summaries, settings)
        _apply_helpers(paths, graph, summaries)
        exports, off = Exports(graph), RULES.keys() - settings.selected
        crossed = defaultdict(list)
        for finding in _bad_imports(paths, files, graph, settings):
            crossed[finding.filename].append(finding)
        for path in paths:
            summary = summaries.of(path)
            found = [*_findings_in(path, summary, exports, settings), *crossed[path]]
            findings += apply_ignores(path, _distinct(found), summary.ignores, off)
            warnings |= {path: summary.warning} if summary.warning else {}
    findings += set(dead_guards(files, settings, paths))
    cache.save()
    chosen = [_with_advice(f, settings) for f in findings if settings.reports(f.code, f.filename)]
    return Result(paths, sorted(chosen, key=position), warnings | graph.scripts.broken, skipped)


def _discover(
    targets: Sequence[Path], files: Files, settings: Settings, force_exclude: bool
) -> tuple[list[str], Counter[str], dict[str, str]]:
    found: set[str] = set()
    warnings = {}
    for path in map(Path.as_posix, targets):
        if (force_exclude and files.is_left_out(path)) or files.overlay.get(path, b"") is None:
            continue
        if Path(path).is_dir():
            found.update(files.walk(path, lambda f: is_checked(f, settings) or _other_language(f)))
        elif is_checked(path, settings) or force_exclude:
            found.add(path)
        else:
            warnings[path] = "skipped, because it is not Python, TypeScript or JavaScript"
    skipped = Counter(filter(None, map(_other_language, sorted(found))))
    return sorted(path for path in found if is_checked(path, settings)), skipped, warnings


def _other_language(path: str) -> str | None:
    return _OTHER_LANGUAGES.get(path[path.rfind(".") :].lower())


def _apply_helpers(paths: list[str], graph: Graph, summaries: Summaries) -> None:
    """Read again the files that call another file's response helper.

    The files that they import from go first, because a helper may wrap a third file's helper.
    """
    exports = Exports(graph)
    graph.read_callees(paths)
    for path in paths:
        exports.helpers_of(path)
    for batch in (sorted(exports.visited), paths):
        graph.read_callees(batch)
        summaries.read_with({path: found for path in batch if (found := exports.helpers_of(path))})
        exports = Exports(graph)


def _bad_imports(
    paths: list[str], files: Files, graph: Graph, settings: Settings
) -> Iterator[Finding]:
    for boundary in settings.boundaries:
        yield from crossings(graph, boundary, paths)
    for layers in settings.layers:
        if any(map(layers.package.matches, paths)):
            members = list(filter(layers.package.matches, files.walk(settings.root, language_of)))
            graph.read_ahead(members, lambda path: False)
            yield from check_layers(graph, layers, members)


def _findings_in(
    path: str, summary: Summary, exports: Exports, settings: Settings
) -> Iterator[Finding]:
    for report in summary.reports:
        yield report.location.finding(path, report.code, report.message)
    for use in summary.imported_uses:
        for value in exports.values(path, use.reference):
            if isinstance(value, Helper):
                continue
            whole = value + use.text_after if isinstance(value, str) else value
            if message := RULES[use.code].check_constant(whole, settings):
                cause = exports.home(path, use.reference)
                yield use.location.finding(path, use.code, message, cause)


def _distinct(findings: Iterable[Finding]) -> Iterable[Finding]:
    """One finding of a rule to a line: a fault often shows in a call and in the one around it."""
    first: dict[tuple[str, int], Finding] = {}
    for finding in sorted(findings, key=lambda each: (each.span.row, each.span.column)):
        first.setdefault((finding.code, finding.span.row), finding)
    return first.values()


def _with_advice(finding: Finding, settings: Settings) -> Finding:
    is_python, helpers = language_of(finding.filename) == "python", settings.envelope_helpers
    if finding.code == raw_error_response.RULE.code and helpers:
        # A project in both languages has a helper in each, and Python's is in snake case.
        helper = next((each for each in helpers if each.islower() == is_python), helpers[0])
        return replace(finding, instead=f"Build the response with `{helper}(...)`.")
    rule = RULES.get(finding.code)
    return replace(finding, instead=rule.in_python) if rule and is_python else finding
