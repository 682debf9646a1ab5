"""The values of a name that is imported from another file, through any number of re-exports."""

from collections.abc import Iterator

from tellwhy_lint.project.graph import Graph
from tellwhy_lint.summary import Reference
from tellwhy_lint.syntax.values import ANY

Names = tuple[str, ...]

_LONGEST_PATH = 12
_MOST_PLACES = 2000


class Constants:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._values: dict[tuple[str, Names], list[int | str]] = {}
        self._aliases: dict[str, dict[str, list[Reference]]] = {}

    def values(self, importer: str, reference: Reference) -> list[int | str]:
        loaded, names = self._graph.find(importer, reference)
        if not loaded:
            return []
        if (start := (loaded[-1], names)) not in self._values:
            self._values[start] = list(self._search(start))
        return self._values[start]

    def _search(self, start: tuple[str, Names]) -> Iterator[int | str]:
        waiting, seen = [start], {start}
        for path, names in waiting:
            for found in self._look_up(path, names):
                if not isinstance(found, Reference):
                    yield found
                    continue
                loaded, rest = self._graph.find(path, found)
                if loaded and len(rest) < _LONGEST_PATH and len(seen) < _MOST_PLACES:
                    if (place := (loaded[-1], rest)) not in seen:
                        seen.add(place)
                        waiting.append(place)

    def _look_up(self, path: str, names: Names) -> Iterator[int | str | Reference]:
        exports = self._graph.summary(path).exports
        yield from exports.get(".".join(names), ())
        if names[-1:] == (ANY,):  # `STATUS_OF[kind]` is any of its values.
            owner = ".".join(names[:-1])
            yield from (
                v for key in exports if key.rpartition(".")[0] == owner for v in exports[key]
            )
        for length in range(len(names)):
            for found in exports.get(".".join(names[:length]), ()):
                if isinstance(found, Reference):
                    yield Reference(found.module, found.path + names[length:])
        aliases = self._aliases_of(path)
        first = names[0] if names else "default"
        for found in aliases.get(first, ()):
            yield Reference(found.module, found.path + names[1:])
        if names and first not in aliases and first not in exports:
            yield from (Reference(found.module, names) for found in aliases.get(ANY, ()))

    def _aliases_of(self, path: str) -> dict[str, list[Reference]]:
        if path not in self._aliases:
            aliases = self._aliases[path] = {}
            for line in self._graph.summary(path).imports:
                for reference, alias in line.names:
                    aliases.setdefault(alias, []).append(reference)
        return self._aliases[path]
