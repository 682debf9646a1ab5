"""TW003: an import across a boundary, directly or through other modules."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Protocol

from tellwhy_lint.findings import Finding
from tellwhy_lint.rules.rule import Rule
from tellwhy_lint.settings import Boundary
from tellwhy_lint.summary import Edge


class ImportGraph(Protocol):
    def imports_of(self, path: str) -> list[Edge]: ...

    def read_ahead(self, paths: list[str], follow: Callable[[str], bool]) -> None: ...

    def short(self, path: str) -> str: ...


def crossings(graph: ImportGraph, boundary: Boundary, paths: list[str]) -> Iterator[Finding]:
    """Each crossing is reported once, at the import by which it leaves the tier."""
    guarded, forbidden = boundary.guarded.matches, boundary.forbidden.matches
    paths = [path for path in paths if guarded(path) and not forbidden(path)]
    if not boundary.allow_indirect:
        graph.read_ahead(paths, lambda path: not guarded(path) and not forbidden(path))
    search = _Search(graph, boundary)
    for path in paths:
        for edge in graph.imports_of(path):
            if not (chain := search.chain(edge)):
                continue
            files = [graph.short(each) for each in (path, *(link.target for link in chain))]
            message = f"This import crosses a boundary: {' -> '.join(files)}"
            cause = f"the import at {files[-2]}:{chain[-1].location.span.row}" if chain[1:] else ""
            yield edge.location.finding(path, RULE.code, message, cause)


class _Search:
    def __init__(self, graph: ImportGraph, boundary: Boundary) -> None:
        self._graph = graph
        self._boundary = boundary
        self._dead_ends: set[str] = set()

    def chain(self, first: Edge) -> list[Edge]:
        """The shortest chain of imports that starts with `first` and ends in a forbidden file."""
        if self._boundary.forbidden.matches(first.target):
            return [first]
        if self._boundary.allow_indirect or first.is_type_only:
            return []
        chains, waiting = {first.target: [first]}, deque([first.target])
        while waiting:
            if self._boundary.forbidden.matches(path := waiting.popleft()):
                return chains[path]
            if path not in self._dead_ends and not self._boundary.guarded.matches(path):
                for edge in self._graph.imports_of(path):
                    if not edge.is_type_only and edge.target not in chains:
                        chains[edge.target] = [*chains[path], edge]
                        waiting.append(edge.target)
        self._dead_ends.update(chains)
        return []


RULE = Rule(
    code="TW003",
    name="tier-import",
    summary="An import that crosses `[[lint.boundaries]]`, or breaks `[[lint.layers]]`.",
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
