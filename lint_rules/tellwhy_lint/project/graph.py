"""What imports what. Files are read as imports lead to them, whether or not they were asked for."""

import posixpath
from collections.abc import Callable, Iterator

from tellwhy_lint.project.files import Files
from tellwhy_lint.project.python_modules import PythonModules
from tellwhy_lint.project.script_modules import ScriptModules
from tellwhy_lint.project.summaries import Summaries
from tellwhy_lint.settings import Settings
from tellwhy_lint.summary import Place, Reference, Summary
from tellwhy_lint.syntax.languages import language_of

Found = tuple[list[str], tuple[str, ...]]


class Graph:
    def __init__(self, files: Files, summaries: Summaries, settings: Settings) -> None:
        self._files = files
        self._summaries = summaries
        self._root = settings.root
        self._python = PythonModules(files, settings)
        self.scripts = ScriptModules(files)
        self._found: dict[tuple[str, bool, Reference], Found] = {}
        self._imports: dict[str, list[tuple[Place, str]]] = {}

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

    def imports_of(self, path: str) -> list[tuple[Place, str]]:
        if path not in self._imports:
            self._imports[path] = list(dict.fromkeys(self._edges(path)))
        return self._imports[path]

    def read_ahead(self, paths: list[str], follow: Callable[[str], bool]) -> None:
        """Read all that `paths` lead to, a level at a time, so that the cores share the work."""
        seen = set(paths)
        while paths:
            self._summaries.read(filter(self._is_source, paths))
            targets = {target for path in paths for _, target in self.imports_of(path)}
            paths = sorted(filter(follow, targets - seen))
            seen |= targets

    def _edges(self, path: str) -> Iterator[tuple[Place, str]]:
        for line in self.summary(path).imports:
            for reference, _ in line.names:
                loaded, names = self.find(path, reference)
                for target in reversed(loaded):
                    # The packages around a file were loaded before it, not by it.
                    is_around = path.startswith(target.removesuffix("/__init__.py") + "/")
                    if not is_around or (target == loaded[-1] and names):
                        yield line.place, target

    def _is_source(self, path: str) -> bool:
        return language_of(path) is not None and self._files.is_file(path)
