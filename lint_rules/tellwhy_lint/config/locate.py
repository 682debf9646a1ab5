"""Which file holds the config, and where the project starts."""

import os
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tellwhy_lint.config.table import Table
from tellwhy_lint.findings import LintError

_OURS, _PYPROJECT = "tellwhy.toml", "pyproject.toml"


@dataclass(frozen=True)
class Config:
    root: Path
    file: Path | None
    lint: Table
    product_links: list[str]


def find_config(targets: Sequence[Path], given: Path | None) -> Config:
    """`given`, or else the nearest config at or above the targets, or the current folder's."""
    if given is not None:
        given = given.parent.resolve() / given.name
        return _config_of(given, _read(given))
    start = Path(os.path.commonpath(targets))
    start = start if start.is_dir() else start.parent
    folders = list(_up_to_the_repository(start))
    for folder in (*folders, Path.cwd()):
        if config := _config_in(folder):
            return config
    root = _root_without_config(folders)
    return Config(root, None, Table({}, "lint", _OURS), [])


def _up_to_the_repository(start: Path) -> Iterator[Path]:
    for folder in (start, *start.parents):
        yield folder
        if (folder / ".git").exists():
            return


def _root_without_config(folders: list[Path]) -> Path:
    if (folders[-1] / ".git").exists():
        return folders[-1]
    for folder in folders:
        is_marked = any((folder / name).is_file() for name in (_PYPROJECT, "package.json"))
        if is_marked or folder == Path.cwd():
            return folder
    return next(each for each in folders if not (each.parent / "__init__.py").exists())


def _config_in(folder: Path) -> Config | None:
    ours, pyproject = folder / _OURS, folder / _PYPROJECT
    documents = {path: _read(path) for path in (ours, pyproject) if path.is_file()}
    with_table = [path for path, found in documents.items() if _table(path, found).values]
    if len(with_table) == 2:
        raise LintError(f"Both {ours} and {pyproject} have a lint table. Keep one of them.")
    chosen = with_table[0] if with_table else ours
    return _config_of(chosen, documents[chosen]) if chosen in documents else None


def _config_of(file: Path, document: dict[str, Any]) -> Config:
    beside = file.with_name(_OURS)
    has_product_beside = file.name == _PYPROJECT and beside.is_file()
    product = Table(_read(beside) if has_product_beside else document, "", file).table("product")
    links = [link for key, link in product.values.items() if key.endswith("_url")]
    return Config(file.parent, file, _table(file, document), list(map(str, links)))


def _table(file: Path, document: dict[str, Any]) -> Table:
    top = Table(document, "", file)
    in_pyproject = top.table("tool").table("tellwhy").table("lint")
    return in_pyproject if file.name == _PYPROJECT or in_pyproject.values else top.table("lint")


def _read(file: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise LintError(f"Cannot read {file}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise LintError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise LintError(f"{file} is not valid TOML: {error}.") from None
