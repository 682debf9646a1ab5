"""TW003: imports that cross a boundary, go up a package's layers, or close a cycle."""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from itertools import pairwise

from tellwhy_lint.findings import Finding
from tellwhy_lint.project.graph import Graph
from tellwhy_lint.rules.tier_import import RULE
from tellwhy_lint.settings import Boundary, Layers
from tellwhy_lint.summary import Edge, Location

# For each file or folder, the siblings that it imports, and the imports that do so.
Links = Mapping[str, Mapping[str, list[tuple[str, Location]]]]


def crossings(graph: Graph, boundary: Boundary, paths: list[str]) -> Iterator[Finding]:
    """Each crossing is reported once, at the import by which it leaves the tier."""
    guarded, forbidden = boundary.guarded.matches, boundary.forbidden.matches
    paths = [path for path in paths if guarded(path) and not forbidden(path)]
    if not boundary.allow_indirect:
        graph.read_ahead(paths, lambda path: not guarded(path) and not forbidden(path))
    dead_ends: set[str] = set()
    for path in paths:
        for edge in graph.imports_of(path):
            if chain := _chain(graph, boundary, edge, dead_ends):
                files = [graph.short(each) for each in (path, *(link.target for link in chain))]
                message = f"This import crosses a boundary: {' -> '.join(files)}"
                cause = f"the import at {files[-2]}:{chain[-1].location.span.row}"
                yield edge.location.finding(path, RULE.code, message, cause if chain[1:] else "")


def _chain(graph: Graph, boundary: Boundary, first: Edge, dead_ends: set[str]) -> list[Edge]:
    """The shortest chain of imports that starts with `first` and ends in a forbidden file."""
    if boundary.allow_indirect or first.is_type_only:
        return [first] if boundary.forbidden.matches(first.target) else []
    chains, waiting = {first.target: [first]}, deque([first.target])
    while waiting:
        if boundary.forbidden.matches(path := waiting.popleft()):
            return chains[path]
        if path not in dead_ends and not boundary.guarded.matches(path):
            for edge in graph.imports_of(path):
                if not edge.is_type_only and edge.target not in chains:
                    chains[edge.target] = [*chains[path], edge]
                    waiting.append(edge.target)
    dead_ends.update(chains)
    return []


def check_layers(graph: Graph, layers: Layers, paths: list[str]) -> Iterator[Finding]:
    """`paths` are all the package's files, since a cycle can run through unchecked ones."""
    links: Links = defaultdict(lambda: defaultdict(list))
    members = set(paths)
    for path in paths:
        level = layers.level_of(path)
        if level is None and layers.order:
            yield Location().finding(path, RULE.code, "This file is in none of the layers.")
        for edge in graph.imports_of(path):
            if edge.target == path or edge.target not in members:
                continue
            above = layers.level_of(edge.target)
            if level is not None and above is not None and above < level:
                low, high = (layers.order[each].patterns[0] for each in (level, above))
                message = f"This import goes up from the layer `{low}` to `{high}`."
                yield edge.location.finding(path, RULE.code, message)
            else:
                source, target = _siblings(path, edge.target)
                if (path, edge.location) not in links[source][target]:
                    links[source][target].append((path, edge.location))
    for (source, target), cycle in _weakest_links(links).items():
        folder = source.rpartition("/")[0]
        names = " -> ".join(each.removeprefix(f"{folder}/") for each in cycle)
        message = f"This import closes a cycle in {graph.short(folder)}: {names}"
        yield from (at.finding(path, RULE.code, message) for path, at in links[source][target])


def _siblings(first: str, second: str) -> tuple[str, str]:
    """The two entries of the files' nearest common folder that hold them."""
    one, other = first.split("/"), second.split("/")
    depth = next(n for n, (a, b) in enumerate(zip(one, other, strict=False), 1) if a != b)
    return "/".join(one[:depth]), "/".join(other[:depth])


def _weakest_links(links: Links) -> dict[tuple[str, str], list[str]]:
    """In each cycle, the links that consist of the fewest imports: they are the easiest to cut."""
    found: dict[tuple[str, str], list[str]] = {}
    for start in sorted(links):
        parents = _shortest_paths(links, start)
        for last in (each for each in parents if start in links.get(each, ())):
            parts = [last]
            while parts[0] != start:
                parts.insert(0, parents[parts[0]])
            weights = [len(links[a][b]) for a, b in pairwise([*parts, start])]
            for index in (i for i, weight in enumerate(weights) if weight == min(weights)):
                cycle = [*parts[index:], *parts[: index + 1]]
                if len(cycle) < len(found.setdefault((cycle[0], cycle[1]), cycle)):
                    found[cycle[0], cycle[1]] = cycle
    return found


def _shortest_paths(links: Links, start: str) -> dict[str, str]:
    """A breadth-first search, which gives each part that it reaches with the one before it."""
    parents, waiting = {start: start}, deque([start])
    while waiting:
        for target in links.get(part := waiting.popleft(), ()):
            if target not in parents:
                parents[target] = part
                waiting.append(target)
    return parents
