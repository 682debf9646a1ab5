"""A whole run: find the files, summarise each, and settle what spans them."""

import gc
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from tellwhy_lint.findings import EXEMPT, Finding, LintError, position
from tellwhy_lint.ignores import apply_ignores
from tellwhy_lint.project.files import Files
from tellwhy_lint.project.graph import Constants, Graph
from tellwhy_lint.project.guards import dead_guards
from tellwhy_lint.project.layers import check_layers
from tellwhy_lint.project.summaries import Cache, Summaries
from tellwhy_lint.rules import RULES
from tellwhy_lint.rules.hygiene import UNCHECKED
from tellwhy_lint.rules.tier_import import crossings
from tellwhy_lint.rules.upstream_detail_leak import move_into_helpers
from tellwhy_lint.settings import Settings
from tellwhy_lint.summary import Location, Summary
from tellwhy_lint.syntax.parsing import language_of


@dataclass(frozen=True)
class Result:
    """Paths are absolute. `warnings` tells, by path, what was left out or checked only in part."""

    checked: list[str]
    findings: list[Finding]
    warnings: dict[str, str]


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
    targets: Sequence[Path],
    settings: Settings,
    *,
    cache_folder: Path | None = None,
    force_exclude: bool = False,
) -> Result:
    files, cache = Files(settings), Cache(cache_folder, settings)
    paths, warnings = _discover(targets, files, settings, force_exclude)
    reason = "This folder was not checked: it cannot be read"
    findings = [
        Location().finding(p, UNCHECKED.code, f"{reason}.") for p in _closed(files, targets)
    ]
    summaries = Summaries(settings, cache)
    summaries.read(paths)
    graph = Graph(files, summaries, settings)
    constants = Constants(graph)
    crossed = defaultdict(list)
    for boundary in settings.boundaries:
        for finding in crossings(graph, boundary, paths):
            crossed[finding.filename].append(finding)
    for layers in settings.layers:
        if any(map(layers.package.matches, paths)):
            members = list(filter(layers.package.matches, files.walk(settings.root, language_of)))
            summaries.read(members)
            for finding in check_layers(graph, layers, members):
                crossed[finding.filename].append(finding)
    helpers: list[Finding] = []
    for path in paths:
        summary = summaries.of(path)
        found = [*_findings_in(path, summary, constants, settings), *crossed[path]]
        helpers += (each for each in found if each.helper and not each.helper.is_call)
        findings += apply_ignores(path, _distinct(found), summary.ignores)
        warnings |= {path: summary.warning} if summary.warning else {}
    findings += set(dead_guards(files, settings, paths))
    cache.save()
    chosen = [each for each in findings if settings.reports(each.code, each.filename)]
    reported = [
        _with_advice(each, settings)
        for each in move_into_helpers(chosen, helpers)
        if each.message != EXEMPT
    ]
    return Result(paths, sorted(reported, key=position), warnings | graph.scripts.broken)


def _discover(
    targets: Sequence[Path], files: Files, settings: Settings, force_exclude: bool
) -> tuple[list[str], dict[str, str]]:
    def wanted(path: str) -> bool:
        if language_of(path):
            return True
        # The config holds each pattern, so it would match them all.
        return path != settings.file and any(r.paths.matches(path) for r in settings.custom_rules)

    paths: set[str] = set()
    warnings = {}
    for target in targets:
        path = target.as_posix()
        if force_exclude and files.is_left_out(path):
            continue
        if target.is_dir():
            paths.update(files.walk(path, wanted))
        elif wanted(path):
            paths.add(path)
        elif not force_exclude:
            warnings[path] = "skipped, because it is not Python, TypeScript or JavaScript"
    return sorted(paths), warnings


def _closed(files: Files, targets: Sequence[Path]) -> list[str]:
    return [path for path in files.unreadable if any(map(Path(path).is_relative_to, targets))]


def _findings_in(
    path: str, summary: Summary, constants: Constants, settings: Settings
) -> Iterator[Finding]:
    for report in summary.reports:
        yield report.location.finding(path, report.code, report.message, helper=report.helper)
    for use in summary.imported_uses:
        fallback = use.fallback
        for value in constants.values(path, use.reference):
            whole = value + use.text_after if isinstance(value, str) else value
            if message := RULES[use.code].check_constant(whole, settings):
                cause, fallback = constants.home(path, use.reference), ""
                yield use.location.finding(path, use.code, message, cause)
        if fallback:
            yield use.location.finding(path, use.code, fallback)


def _distinct(findings: Iterable[Finding]) -> Iterable[Finding]:
    """One finding of a rule to a line: a fault often shows in a call and in the one around it."""
    first: dict[tuple[str, int], Finding] = {}
    for finding in sorted(findings, key=lambda each: (each.span.row, each.span.column)):
        known = first.setdefault(key := (finding.code, finding.span.row), finding)
        if known.message == EXEMPT != finding.message:
            # Baselines and ignore comments know a line's finding by the rows of its first.
            is_alike = known.span.end_row == finding.span.end_row
            first[key] = (
                finding if is_alike else replace(finding, span=known.span, source=known.source)
            )
    return first.values()


def _with_advice(finding: Finding, settings: Settings) -> Finding:
    if rule := RULES.get(finding.code):
        is_python = language_of(finding.filename) == "python"
        return replace(finding, instead=rule.advise(is_python, settings))
    return finding
