"""TW003: an import across a boundary, directly or through other modules."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING

from tellwhy_lint.findings import Finding
from tellwhy_lint.rules.rule import Rule
from tellwhy_lint.settings import Boundary

if TYPE_CHECKING:  # The graph is made of what the other rules find in each file.
    from tellwhy_lint.project.graph import Graph


def crossings(graph: Graph, boundary: Boundary, paths: list[str]) -> Iterator[Finding]:
    """Each crossing is reported once, at the import by which it leaves the tier."""
    guarded, forbidden = boundary.guarded.matches, boundary.forbidden.matches
    paths = [path for path in paths if guarded(path) and not forbidden(path)]
    if not boundary.allow_indirect:
        graph.read_ahead(paths, lambda path: not guarded(path) and not forbidden(path))
    clean: set[str] = set()
    for path in paths:
        for location, target in graph.imports_of(path):
            if chain := _chain(graph, boundary, target, clean):
                way = " -> ".join(map(graph.short, [path, *chain]))
                yield location.finding(path, RULE.code, f"This import crosses a boundary: {way}")


def _chain(graph: Graph, boundary: Boundary, start: str, clean: set[str]) -> list[str]:
    """The shortest way from `start` to a forbidden file. `clean` gathers those with none."""
    reached_from: dict[str, str | None] = {start: None}
    waiting = deque([start])
    while waiting:
        path = waiting.popleft()
        if boundary.forbidden.matches(path):
            chain = [path]
            while before := reached_from[chain[-1]]:
                chain.append(before)
            return chain[::-1]
        if not (boundary.allow_indirect or path in clean or boundary.guarded.matches(path)):
            for _, target in graph.imports_of(path):
                if target not in reached_from:
                    reached_from[target] = path
                    waiting.append(target)
    clean.update(reached_from)
    return []


RULE = Rule(
    code="TW003",
    name="tier-import",
    summary="An import across a line of `[[lint.boundaries]]`, directly or through other modules.",
    why="A tier that imports another loads its code and state, and cannot ship or fail alone.",
    instead="Move what both need into a module that imports neither, or talk over the wire.",
    bad="""\
# app/server/routes.py, with from = ["app/server"] and forbid = ["app/worker"]
from app.worker.queue import QUEUE_NAME
""",
    good="""\
# app/server/routes.py
from app.shared.names import QUEUE_NAME
""",
)
