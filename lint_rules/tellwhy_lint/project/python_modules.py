"""From a Python import to the files that it loads."""

import posixpath
import sys
from collections import defaultdict
from functools import cached_property

from tellwhy_lint.project.files import Files
from tellwhy_lint.settings import Settings
from tellwhy_lint.summary import Reference

_INIT = "__init__.py"


class PythonModules:
    def __init__(self, files: Files, settings: Settings) -> None:
        self._files = files
        self._settings = settings
        self._roots: dict[str, list[str]] = {}

    def find(self, folder: str, reference: Reference) -> tuple[list[str], tuple[str, ...]]:
        """Each package on the way and then the module, and the names that are left to look up.

        A package with no `__init__.py` is given as its folder.
        """
        module = reference.module.lstrip(".")
        names = (*filter(None, module.split(".")), *reference.path)
        if level := len(reference.module) - len(module):
            base = posixpath.normpath(posixpath.join(folder, *[".."] * (level - 1)))
            loaded = self._descend(base, names)
            return [self._package(base), *loaded], names[len(loaded) :]
        if not names or names[0] in sys.stdlib_module_names:
            return [], ()
        roots = [*self._roots_of(folder), *self._homes.get(names[0], ())]
        loaded = max((self._descend(root, names) for root in roots), key=len, default=[])
        # A folder that shares only its name with an installed package, such as `redis/`.
        if len(loaded) == 1 and "." in module and not self._files.is_file(loaded[0]):
            return [], ()
        return loaded, names[len(loaded) :]

    def _descend(self, folder: str, names: tuple[str, ...]) -> list[str]:
        loaded: list[str] = []
        for name in names:
            path, listing = posixpath.join(folder, name), self._files.listing(folder)
            is_package = listing.get(name, False)
            if not is_package or _INIT not in self._files.listing(path):
                for ending in (".py", ".pyi"):
                    if name + ending in listing:
                        return [*loaded, path + ending]
            if not is_package:
                break
            loaded.append(self._package(folder := path))
        return loaded

    def _package(self, folder: str) -> str:
        return posixpath.join(folder, _INIT) if _INIT in self._files.listing(folder) else folder

    def _roots_of(self, folder: str) -> list[str]:
        """The folders above a file that can be on its `sys.path`, the nearest first."""
        if folder not in self._roots:
            root, above, roots = self._settings.root, folder, list(self._settings.import_roots)
            while above != root and above != posixpath.dirname(above):
                if _INIT not in self._files.listing(above):
                    roots.append(above)
                above = posixpath.dirname(above)
            self._roots[folder] = [*roots, root]
        return self._roots[folder]

    @cached_property
    def _homes(self) -> dict[str, list[str]]:
        """Where each package that could be installed stands: in any folder, or in `src`."""
        homes = defaultdict(list)
        for folder in self._files.outer_folders:
            listing = self._files.listing(folder)
            if _INIT in listing:
                homes[posixpath.basename(folder)].append(posixpath.dirname(folder))
            elif posixpath.basename(folder) == "src" or "pyproject.toml" in listing:
                for name in listing:
                    homes[name.removesuffix(".py")].append(folder)
        return homes
