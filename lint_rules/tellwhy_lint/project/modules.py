"""From an import to the files that it loads, in Python and in TypeScript or JavaScript."""

import json
import posixpath
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from tellwhy_lint.project.files import Files
from tellwhy_lint.settings import Settings
from tellwhy_lint.summary import Reference
from tellwhy_lint.syntax.parsing import Unreadable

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


_ENDINGS = (".ts", ".tsx", ".mts", ".cts", ".js", ".jsx", ".mjs", ".cjs", ".d.ts")
_COMPILED = re.compile(r"\.[cm]?jsx?$")
# tsconfig.json allows comments and trailing commas. A string is matched first, and kept.
_COMMENT = re.compile(r'("(?:\\.|[^"\\])*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
_TRAILING_COMMA = re.compile(r'("(?:\\.|[^"\\])*")|,(?=\s*[}\]])')

# A pattern with at most one `*`, and the absolute patterns that it stands for.
Aliases = list[tuple[str, list[str]]]


class ScriptModules:
    def __init__(self, files: Files) -> None:
        self._files = files
        self._aliases: dict[str, Aliases] = {}
        self.broken: dict[str, str] = {}

    def find(self, folder: str, reference: Reference) -> tuple[list[str], tuple[str, ...]]:
        """The module's file, and the names to look up in it."""
        module = reference.module
        if module in (".", "..") or module.startswith(("./", "../")):
            path = _join(folder, module)
            return [self._file(path) or path], reference.path
        for pattern, targets in (*self._aliases_in(folder), *self._workspaces):
            before, star, after = pattern.partition("*")
            if module.startswith(before) and module.endswith(after) if star else module == pattern:
                middle = module.removeprefix(before).removesuffix(after)
                paths = [posixpath.normpath(each.replace("*", middle)) for each in targets]
                if found := next(filter(None, map(self._file, paths)), None):
                    return [found], reference.path
        return [], ()

    def _file(self, path: str) -> str | None:
        stems = (path, _COMPILED.sub("", path), f"{path}/index")
        paths = (path, *(stem + ending for stem in stems for ending in _ENDINGS))
        return next(filter(self._files.is_file, paths), None)

    def _aliases_in(self, folder: str) -> Aliases:
        """Those of each config from here up, the nearest and then the most exact first."""
        if folder not in self._aliases:
            names, found = self._files.listing(folder), []
            for name in ("tsconfig.json", "jsconfig.json"):
                if name in names:
                    found += self._compiler_aliases(_join(folder, name), [])
            if "package.json" in names:
                found += _mapped(folder, self._read(_join(folder, "package.json")).get("imports"))
            found.sort(key=lambda alias: -len(alias[0].partition("*")[0]))
            above = posixpath.dirname(folder)
            is_top = above == folder or ".git" in names
            self._aliases[folder] = found + ([] if is_top else self._aliases_in(above))
        return self._aliases[folder]

    def _compiler_aliases(self, file: str, seen: list[str]) -> Aliases:
        base = paths = paths_folder = None
        for folder, options in self._options(file, [file]):
            if base is None and isinstance(options.get("baseUrl"), str):
                base = _join(folder, options["baseUrl"])
            if paths is None and "paths" in options:
                paths, paths_folder = options["paths"], folder
        found = _mapped(base or paths_folder or "", paths) + (
            [("*", [f"{base}/*"])] if base else []
        )
        seen.append(file)
        for path in _texts(self._read(file).get("references")):
            other = _join(posixpath.dirname(file), path)
            if other.endswith(".json") and other not in seen:
                found += self._compiler_aliases(other, seen)
        return found

    def _options(self, file: str, seen: list[str]) -> Iterator[tuple[str, dict[str, Any]]]:
        """A config's own options, then those that it extends, each with its folder."""
        folder, config = posixpath.dirname(file), self._read(file)
        if isinstance(options := config.get("compilerOptions"), dict):
            yield folder, options
        for parent in reversed(list(_texts(config.get("extends")))):
            path = _join(folder, parent.removesuffix(".json") + ".json")
            if path not in seen:
                seen.append(path)
                yield from self._options(path, seen)

    @cached_property
    def _workspaces(self) -> Aliases:
        """The project's own packages, which its other packages import by name."""
        found: Aliases = []
        for folder in self._files.outer_folders:
            package = self._read(_join(folder, "package.json"))
            if isinstance(name := package.get("name"), str):
                entries = list(_texts([package.get("exports"), package.get("main"), "src", "."]))
                exported = _mapped(folder, package.get("exports"))
                found += [(name + key[1:], paths) for key, paths in exported if key[:1] == "."]
                found += _mapped(folder, {name: entries, f"{name}/*": ["*", "src/*"]})
        return found

    def _read(self, file: str) -> dict[str, Any]:
        if not self._files.is_file(file):
            return {}
        try:
            text = _COMMENT.sub(r"\1", self._files.read(file).decode("utf-8-sig"))
            found = json.loads(_TRAILING_COMMA.sub(r"\1", text).strip() or "{}")
        except (Unreadable, ValueError, RecursionError) as error:
            self.broken[file] = f"its import aliases are not followed: {error}"
            return {}
        return found if isinstance(found, dict) else {}


def _join(folder: str, path: str) -> str:
    return posixpath.normpath(posixpath.join(folder, path))


def _mapped(folder: str, mapping: object) -> Aliases:
    items = mapping.items() if isinstance(mapping, dict) else ()
    return [(key, [_join(folder, path) for path in _texts(paths)]) for key, paths in items]


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _texts(each)
