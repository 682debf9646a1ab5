"""What imports what, and the constants and helpers that arrive that way.

Files are read as imports lead to them, whether or not they were asked for.
"""

import posixpath
from collections.abc import Callable, Iterator

from tellwhy_lint.project.files import Files
from tellwhy_lint.project.modules import PythonModules, ScriptModules
from tellwhy_lint.project.summaries import Summaries
from tellwhy_lint.settings import Settings
from tellwhy_lint.summary import Edge, Export, Helper, Reference, Summary
from tellwhy_lint.syntax.parsing import language_of
from tellwhy_lint.syntax.values import ANY

Found = tuple[list[str], tuple[str, ...]]


class Graph:
    def __init__(self, files: Files, summaries: Summaries, settings: Settings) -> None:
        self._files = files
        self._summaries = summaries
        self._root = settings.root
        self._python = PythonModules(files, settings)
        self.scripts = ScriptModules(files)
        self._found: dict[tuple[str, bool, Reference], Found] = {}
        self._imports: dict[str, list[Edge]] = {}

    def short(self, path: str) -> str:
        return posixpath.relpath(path, self._root)

    def summary(self, path: str) -> Summary:
        return self._summaries.of(path) if self._is_source(path) else Summary()

    def find(self, importer: str, reference: Reference) -> Found:
        """The files that an import loads, its own module last, and the names to look up there."""
        folder, is_python = importer.rpartition("/")[0], language_of(importer) == "python"
        key = (folder, is_python, reference)
        if key not in self._found:
            self._found[key] = (self._python if is_python else self.scripts).find(folder, reference)
        return self._found[key]

    def imports_of(self, path: str) -> list[Edge]:
        if path not in self._imports:
            self._imports[path] = list(dict.fromkeys(self._edges(path)))
        return self._imports[path]

    def read_ahead(self, paths: list[str], follow: Callable[[str], bool]) -> None:
        """Read all that `paths` lead to, a level at a time, so that the cores share the work."""
        seen = set(paths)
        while paths:
            self._summaries.read(filter(self._is_source, paths))
            targets = {edge.target for path in paths for edge in self.imports_of(path)}
            paths = sorted(filter(follow, targets - seen))
            seen |= targets

    def read_callees(self, paths: list[str]) -> None:
        """Read the modules whose functions `paths` call, together, so that the cores share them."""
        found = (self.find(p, each)[0] for p in paths for each in self.summary(p).callees.values())
        self._summaries.read(filter(self._is_source, {loaded[-1] for loaded in found if loaded}))

    def _edges(self, path: str) -> Iterator[Edge]:
        for line in self.summary(path).imports:
            for reference, _ in line.names:
                loaded, names = self.find(path, reference)
                for target in reversed(loaded):
                    # The packages around a file were loaded before it, not by it.
                    is_around = path.startswith(target.removesuffix("/__init__.py") + "/")
                    if not is_around or (target == loaded[-1] and names):
                        yield Edge(line.location, target, line.is_type_only)

    def _is_source(self, path: str) -> bool:
        return language_of(path) is not None and self._files.is_file(path)


Names = tuple[str, ...]

_MAX_PATH_LENGTH = 12
_MAX_LOOKUPS = 2000


class Exports:
    """Finds the constants and helpers behind an import, through any re-exports."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._values: dict[tuple[str, Names], list[int | str | Helper]] = {}
        self._aliases: dict[str, dict[str, list[Reference]]] = {}
        self.visited: set[str] = set()

    def values(self, importer: str, reference: Reference) -> list[int | str | Helper]:
        loaded, names = self._graph.find(importer, reference)
        if not loaded:
            return []
        if (start := (loaded[-1], names)) not in self._values:
            self._values[start] = list(self._search(start))
        return self._values[start]

    def helpers_of(self, path: str) -> dict[str, Helper]:
        """The response helpers that a file imports and calls."""
        return {
            name: found
            for name, reference in self._graph.summary(path).callees.items()
            for found in self.values(path, reference)
            if isinstance(found, Helper)
        }

    def home(self, importer: str, reference: Reference) -> str:
        """In words, where a name that has `values` is imported from."""
        loaded, names = self._graph.find(importer, reference)
        return f"`{'.'.join(names) or 'default'}` of {self._graph.short(loaded[-1])}"

    def _search(self, start: tuple[str, Names]) -> Iterator[int | str | Helper]:
        waiting, seen = [start], {start}
        for path, names in waiting:
            for found in self._look_up(path, names):
                if isinstance(found, Reference):
                    loaded, rest = self._graph.find(path, found)
                    if loaded and len(rest) < _MAX_PATH_LENGTH and len(seen) < _MAX_LOOKUPS:
                        if (place := (loaded[-1], rest)) not in seen:
                            seen.add(place)
                            waiting.append(place)
                else:
                    yield found

    def _look_up(self, path: str, names: Names) -> Iterator[Export]:
        self.visited.add(path)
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
