"""Which files there are, leaving out what is excluded or what git ignores."""

import os
import posixpath
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from pathspec import GitIgnoreSpec
from pathspec.patterns.gitignore import GitIgnorePatternError

from tellwhy_lint.settings import Globs, Settings
from tellwhy_lint.syntax.parsing import language_of, read_bytes

Ignores = tuple[tuple[str, GitIgnoreSpec], ...]
Overlay = Mapping[str, bytes | None]

# `packages/api/src/api` is as deep as projects keep a package.
_MAX_PACKAGE_DEPTH = 4


def is_checked(path: str, settings: Settings) -> bool:
    if language_of(path):
        return True
    # The config holds each custom pattern, so it would match them all.
    return path != settings.file and any(r.paths.matches(path) for r in settings.custom_rules)


class Files:
    """Links to folders are not followed, so a loop of them is harmless.

    The `overlay` replaces what is on disk: with other bytes, or with None for no file.
    """

    def __init__(self, settings: Settings, overlay: Overlay) -> None:
        self._settings = settings
        self.overlay = overlay
        self._overlaid: defaultdict[str, dict[str, bool | None]] = defaultdict(dict)
        for path, data in overlay.items():
            folder, name = posixpath.split(path)
            self._overlaid[folder].setdefault(name, None if data is None else False)
            for above in Path(path).parents if data is not None else ():
                self._overlaid[above.parent.as_posix()][above.name] = True if above.name else None
        self._listings: dict[str, dict[str, bool]] = {}
        self._ignores: dict[str, Ignores] = {}
        self.unreadable: dict[str, str] = {}

    def listing(self, folder: str) -> dict[str, bool]:
        """Each name in a folder, and whether it is a folder itself. Nothing is left out."""
        if folder not in self._listings:
            found = self._listings[folder] = {}
            try:
                with os.scandir(folder) as entries:
                    found.update((e.name, e.is_dir(follow_symlinks=False)) for e in entries)
            except PermissionError as error:
                self.unreadable[folder] = error.strerror or ""
            except (OSError, ValueError):  # An import can name anything.
                pass
            for name, is_folder in self._overlaid.get(folder, {}).items():
                if is_folder is None:
                    found.pop(name, None)
                else:
                    found[name] = is_folder
        return self._listings[folder]

    def read(self, path: str) -> bytes:
        return read_bytes(path, self.overlay.get(path))

    def is_file(self, path: str) -> bool:
        folder, name = posixpath.split(path)
        return self.listing(folder).get(name) is False

    def is_folder(self, path: str) -> bool:
        folder, name = posixpath.split(path)
        return self.listing(folder).get(name, False)

    def walk(self, top: str, wanted: Callable[[str], object]) -> Iterator[str]:
        for path, is_folder in self._walk(top, wanted, lambda folder: True):
            if not is_folder:
                yield path

    @cached_property
    def outer_folders(self) -> list[str]:
        """Where a package can start: near the root, and not inside a Python package."""
        root = self._settings.root

        def enter(folder: str) -> bool:
            is_near = folder.count("/") - root.count("/") < _MAX_PACKAGE_DEPTH
            return is_near and "__init__.py" not in self.listing(folder)

        return [root, *(path for path, _ in self._walk(root, lambda file: False, enter))]

    def is_left_out(self, path: str) -> bool:
        if self._settings.excluded.matches(path):
            return True
        return _is_ignored(self._ignores_in(posixpath.dirname(path)), path, self.is_folder(path))

    def _walk(
        self, top: str, wanted: Callable[[str], object], enter: Callable[[str], bool]
    ) -> Iterator[tuple[str, bool]]:
        excluded, ignores = self._settings.excluded, self._ignores_in(top)
        if (top != self._settings.root and self.is_left_out(top)) or not _is_inside(
            top, self._settings.root
        ):
            # It was asked for by name, so only what is said inside it counts.
            excluded, ignores = Globs(excluded.patterns, top, anywhere=True), self._own_ignores(top)
        waiting = deque([(top, ignores)])
        while waiting:
            folder, ignores = waiting.popleft()
            for name, is_folder in sorted(self.listing(folder).items()):
                path = posixpath.join(folder, name)
                if not (is_folder or wanted(path)) or excluded.matches(path):
                    continue
                if not _is_ignored(ignores, path, is_folder):
                    yield path, is_folder
                    if is_folder and enter(path):
                        waiting.append((path, (*ignores, *self._own_ignores(path))))

    def _ignores_in(self, folder: str) -> Ignores:
        """The ignore files from the top of the repository, or else of the project, down to here."""
        folders = [Path(folder), *Path(folder).parents]
        tops = [each for each in folders if ".git" in self.listing(each.as_posix())]
        top = tops[0].as_posix() if tops else self._settings.root
        inside = (each.as_posix() for each in reversed(folders) if each.is_relative_to(top))
        found = tuple(spec for each in inside for spec in self._own_ignores(each))
        # Git never applies the rules above a project to files that were added in spite of them.
        root = self._settings.root
        return tuple(each for each in found if not _is_ignored((each,), root, is_folder=True))

    def _own_ignores(self, folder: str) -> Ignores:
        if folder not in self._ignores:
            names = self.listing(folder)
            files = [f for f in (".git/info/exclude", ".gitignore") if f.partition("/")[0] in names]
            lines = [line for file in files for line in _valid_lines(Path(folder, file))]
            self._ignores[folder] = ((folder, GitIgnoreSpec.from_lines(lines)),) if lines else ()
        return self._ignores[folder]


def _is_inside(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")


def _valid_lines(file: Path) -> Iterator[str]:
    with suppress(OSError):
        for line in file.read_text(encoding="utf-8-sig", errors="replace").splitlines():
            with suppress(GitIgnorePatternError):  # Git skips a broken line too.
                GitIgnoreSpec.from_lines([line])
                yield line


def _is_ignored(ignores: Ignores, path: str, is_folder: bool) -> bool:
    for folder, spec in reversed(ignores):
        if path.startswith(prefix := f"{folder.rstrip('/')}/"):
            is_ignored = spec.check_file(path.removeprefix(prefix) + "/" * is_folder).include
            if is_ignored is not None:
                return is_ignored
    return False
