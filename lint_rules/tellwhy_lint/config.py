"""Finding the config file, and turning its `[lint]` table into settings."""

import os
import re
import tomllib
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from tellwhy_lint.facts.names import snake
from tellwhy_lint.findings import Description, LintError
from tellwhy_lint.rules import RULES, hygiene, unapproved_link
from tellwhy_lint.settings import Boundary, CustomRule, Globs, Layers, Settings

_OURS, _PYPROJECT = "tellwhy.toml", "pyproject.toml"
_EXCLUDED = (
    ".direnv .eggs .mypy_cache .next .nox .nuxt .ruff_cache .svelte-kit .tox .venv __pycache__ "
    "__pypackages__ _build _next dist node_modules site-packages venv *.min.js"
)
_NEVER_SOURCE = (".git", ".hg", ".svn", ".tellwhy_cache")

Text = Annotated[str, msgspec.Meta(pattern=r"\S")]
Link = Annotated[str, msgspec.Meta(pattern="(?i)^(https?://|mailto:)")]
Paths = Annotated[list[Text], msgspec.Meta(min_length=1)]


class _BoundaryTable(msgspec.Struct, forbid_unknown_fields=True, rename={"from_": "from"}):
    from_: Paths
    forbid: Paths
    allow_indirect: bool = False


class _LayersTable(msgspec.Struct, forbid_unknown_fields=True):
    package: Text
    order: list[Text] = []


class _CustomTable(msgspec.Struct, forbid_unknown_fields=True):
    code: Text
    pattern: Text
    paths: Paths
    message: Text
    count: Literal["never"] | Annotated[int, msgspec.Meta(ge=0)] = "never"


class _LintTable(msgspec.Struct, forbid_unknown_fields=True):
    select: list[Text] | None = None
    extend_select: list[Text] = []
    ignore: list[Text] = []
    per_file_ignores: dict[str, list[Text]] = {}
    exclude: list[Text] = msgspec.field(default_factory=_EXCLUDED.split)
    extend_exclude: list[Text] = []
    src: list[Text] = []
    approved_links: list[Link] | None = None
    envelope_helpers: list[Text] = []
    redactors: list[Text] = []
    boundaries: list[_BoundaryTable] = []
    layers: list[_LayersTable] = []
    custom: list[_CustomTable] = []


_TABLES: dict[str, type[msgspec.Struct]] = {
    "boundaries": _BoundaryTable,
    "layers": _LayersTable,
    "custom": _CustomTable,
}
# What a key needs, where that is not a list of paths.
_NEEDS = {
    **dict.fromkeys(("select", "extend_select", "ignore"), 'a list of rules, such as ["TW001"]'),
    **dict.fromkeys(("envelope_helpers", "redactors"), 'a list of names, such as ["my_function"]'),
    **{key: f"a list of tables. Write each as [[lint.{key}]]" for key in _TABLES},
    "": "a table. Write it as [lint]",
    "per_file_ignores": 'a list of rules for each path, such as { "tests/*" = ["TW001"] }',
    "approved_links": "a list of links. Start each with https:// or mailto:",
    "package": 'a folder, such as "src/app"',
    "allow_indirect": "true or false",
    "code": 'a code of its own that is not TW…, such as "ACME001"',
    "pattern": 'some text, such as "uuid4"',
    "message": 'some text, such as "Mint the id in one place."',
    "count": '"never" or a whole number, such as 1',
}


class _BadKey(Exception):
    """Its arguments are a key of the lint table, or a flag, and what is wrong with it."""


@dataclass(frozen=True)
class _Config:
    root: Path
    file: Path | None = None
    table_name: str = "lint"
    table: object = field(default_factory=dict)
    product_links: Sequence[str] = ()


@dataclass(frozen=True)
class Flags:
    """`select` replaces the file's choice of rules. The other two add to it and take from it."""

    select: Sequence[str] = ()
    extend_select: Sequence[str] = ()
    ignore: Sequence[str] = ()


def load_settings(
    targets: Sequence[Path], file: Path | None = None, flags: Flags | None = None
) -> Settings:
    config = _find_config(targets, file)
    try:
        return _settings(config, flags or Flags())
    except _BadKey as error:
        key, problem = error.args
        if key.startswith("--"):
            raise LintError(f"{key} {problem}") from None
        full = f"{config.table_name}.{key}".rstrip(".")
        raise LintError(f"{config.file}: `{full}` {problem}") from None


def suggestion(given: str, known: Collection[str]) -> str:
    close = get_close_matches(given, known, n=1, cutoff=0.82)
    return f"Did you mean `{close[0]}`?" if close else f"Use one of: {', '.join(known)}."


def _settings(config: _Config, flags: Flags) -> Settings:
    table, root = _validated(config.table), config.root.as_posix()
    custom = _custom_rules(table.custom, root)
    rules = [*RULES.values(), *(rule.description for rule in custom)]
    for key in ("exclude", "extend_exclude"):
        _globs(key, getattr(table, key), root)
    for path in table.src:
        if not (config.root / path).is_dir():
            raise _BadKey("src", f"names `{path}`, which is no folder in {root}. Correct it.")
    links = config.product_links if table.approved_links is None else table.approved_links
    helpers = tuple(name.rpartition(".")[2] for name in table.envelope_helpers)
    return Settings(
        root=root,
        file=config.file.as_posix() if config.file else None,
        selected=_selected(table, rules, bool(links), flags),
        per_file_ignores=tuple(_per_file_ignores(table.per_file_ignores, rules, root)),
        excluded=Globs(
            [*table.exclude, *table.extend_exclude, *_NEVER_SOURCE], root, anywhere=True
        ),
        import_roots=tuple((config.root / path).resolve().as_posix() for path in table.src),
        approved_links=tuple(links),
        envelope_helpers=helpers,
        envelope_names=frozenset({"error_response", *map(snake, helpers)}),
        redactor_names=frozenset(snake(name.rpartition(".")[2]) for name in table.redactors),
        boundaries=tuple(
            _boundary(f"boundaries[{n}]", b, root) for n, b in enumerate(table.boundaries)
        ),
        layers=tuple(_layers(f"layers[{n}]", each, root) for n, each in enumerate(table.layers)),
        custom_rules=custom,
    )


def _boundary(key: str, table: _BoundaryTable, root: str) -> Boundary:
    guarded = _guard(f"{key}.from", table.from_, root)
    return Boundary(guarded, _guard(f"{key}.forbid", table.forbid, root), table.allow_indirect)


def _layers(key: str, table: _LayersTable, root: str) -> Layers:
    folder = Path(root, table.package.strip()).resolve().as_posix()
    order = tuple(_guard(f"{key}.order", [each], folder) for each in table.order)
    return Layers(_guard(f"{key}.package", [table.package.strip()], root), order)


def _validated(table: object) -> _LintTable:
    try:
        return msgspec.convert(_normalised(table), _LintTable)
    except msgspec.ValidationError as error:
        problem, _, path = str(error).removesuffix("`").partition(" - at `$.")
    owner = path.partition("[")[0]
    if named := re.search(r"(unknown|required) field `([^`]*)", problem):
        path = f"{path}.{named[2]}".lstrip(".")
        if named[1] == "unknown":
            known = _TABLES.get(owner, _LintTable).__struct_encode_fields__
            raise _BadKey(path, f"is not a setting. {suggestion(named[2], known)}")
    path = re.sub(r"(\[[\d.]+\])+$", "", path)
    needs = _NEEDS.get(path.rpartition(".")[2], 'a list of paths, such as ["app/server"]')
    raise _BadKey(path, f"needs {needs}.")


def _normalised(value: object) -> object:
    """Keys may be spelt with dashes, as in ruff, and the entries of a list may have loose ends."""
    if isinstance(value, list):
        return [each.strip() if isinstance(each, str) else _normalised(each) for each in value]
    if not isinstance(value, dict):
        return value
    found = {}
    for spelling, inner in value.items():
        if (key := spelling.replace("-", "_")) in found:
            raise _BadKey(spelling, "is set twice, with dashes and with underscores. Keep one.")
        found[key] = inner if isinstance(inner, dict) else _normalised(inner)
    return found


def _selected(
    table: _LintTable, rules: Sequence[Description], has_links: bool, flags: Flags
) -> frozenset[str]:
    """As in ruff: a flag wins over the file, then the more exact selector, and then `ignore`."""
    # Approving a link asks for the rule about links, as a boundary asks for the one about imports.
    optional = {c for c, rule in RULES.items() if not rule.is_default}
    optional -= {unapproved_link.RULE.code} if has_links else set()
    default = {rule.code: 0 for rule in rules if rule.code not in optional}
    chosen = {
        # The rules about the gate itself need no selecting: `select` must not hide a dead guard.
        **{rule.code: 0 for rule in hygiene.RULES},
        **(default if table.select is None else _codes("select", table.select, rules)),
    }
    for code, length in _codes("extend_select", table.extend_select, rules).items():
        chosen[code] = max(length, chosen.get(code, 0))
    ignored = _codes("ignore", table.ignore, rules)
    codes = {code for code, length in chosen.items() if length > ignored.get(code, -1)}
    if flags.select:
        codes &= {rule.code for rule in hygiene.RULES}
    chosen = _codes("--select", flags.select, rules)
    chosen |= _codes("--extend-select", flags.extend_select, rules)
    ignored = _codes("--ignore", flags.ignore, rules)
    return frozenset(c for c in (*codes, *chosen) if chosen.get(c, 0) > ignored.get(c, -1))


def _codes(key: str, selectors: Iterable[str], rules: Sequence[Description]) -> dict[str, int]:
    """Each code that a selector names, with the length of the most exact one that does."""
    lengths: dict[str, int] = {}
    for selector in selectors:
        by_name = (rule.code for rule in rules if rule.name == selector)
        prefix = "" if selector.upper() == "ALL" else next(by_name, selector.upper())
        codes = [rule.code for rule in rules if rule.code.startswith(prefix)]
        if not codes:
            hint = suggestion(selector, [rule.code for rule in rules])
            raise _BadKey(key, f"names `{selector}`, which is no rule. {hint}")
        lengths |= {code: max(len(prefix), lengths.get(code, 0)) for code in codes}
    return lengths


def _per_file_ignores(
    table: dict[str, list[str]], rules: Sequence[Description], root: str
) -> Iterator[tuple[Globs, frozenset[str]]]:
    for pattern, selectors in table.items():
        key = f"per_file_ignores.{pattern}"
        patterns = ["*", pattern] if pattern.startswith("!") else [pattern]
        codes = _codes(key, map(str.strip, selectors), rules)
        yield _globs(key, patterns, root, anywhere=True), frozenset(codes)


def _globs(key: str, patterns: list[str], root: str, *, anywhere: bool = False) -> Globs:
    try:
        return Globs(patterns, root, anywhere=anywhere)
    except re.error as error:
        raise _BadKey(key, f"has a broken pattern ({error.msg}). Correct it.") from None


def _guard(key: str, patterns: list[str], root: str) -> Globs:
    if all(each.startswith("!") for each in patterns):
        raise _BadKey(key, 'has only exceptions. Add what they except from, such as "app".')
    return _globs(key, patterns, root)


def _custom_rules(tables: list[_CustomTable], root: str) -> tuple[CustomRule, ...]:
    rules: dict[str, CustomRule] = {}
    for index, table in enumerate(tables):
        key, code = f"custom[{index}]", table.code.strip()
        if not re.fullmatch(r"(?!TW\d|ALL$)[A-Z][A-Z0-9]*", code) or code in rules:
            raise _BadKey(f"{key}.code", f"needs {_NEEDS['code']}.")
        rules[code] = CustomRule(
            Description(code, code.lower(), table.message, why="", instead=""),
            _expression(f"{key}.pattern", table.pattern),
            _guard(f"{key}.paths", table.paths, root),
            0 if table.count == "never" else table.count,
        )
    return tuple(rules.values())


def _expression(key: str, text: str) -> re.Pattern[str]:
    try:
        pattern = re.compile(text, re.MULTILINE)
    except re.error as error:
        fix = r"Put a backslash before a literal bracket, in single quotes: 'uuid4\('."
        raise _BadKey(key, f"is no regular expression ({error}). {fix}") from None
    if pattern.search(""):
        raise _BadKey(key, "matches empty text. Make it need at least one character.")
    return pattern


def _find_config(targets: Sequence[Path], given: Path | None) -> _Config:
    """`given`, or else the nearest config at or above the targets, or the current folder's."""
    if given is not None:
        return _read_config(given.parent.resolve() / given.name)
    start = Path(os.path.commonpath(targets))
    folders = list(_up_to_the_repository(start if start.is_dir() else start.parent))
    for folder in (*folders, Path.cwd()):
        files = (folder / _OURS, folder / _PYPROJECT)
        configs = [_read_config(file) for file in files if file.is_file()]
        with_table = [config for config in configs if config.table]
        if len(with_table) == 2:
            raise LintError(f"Both {files[0]} and {files[1]} have a lint table. Keep only one.")
        if with_table or files[0].is_file():
            return (with_table or configs)[0]
    return _Config(_root_without_config(folders))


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


def _read_config(file: Path) -> _Config:
    document, ours = _read_toml(file), file.with_name(_OURS)
    match document:
        case {"tool": {"tellwhy": {"lint": table}}} if table:
            name = "tool.tellwhy.lint"
        case _:
            name, table = "lint", {} if file.name == _PYPROJECT else document.get("lint", {})
    match _read_toml(ours) if file.name == _PYPROJECT and ours.is_file() else document:
        case {"product": dict(product)}:
            links = [str(link) for key, link in product.items() if key.endswith("_url")]
        case _:
            links = []
    return _Config(file.parent, file, name, table, links)


def _read_toml(file: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise LintError(f"Cannot read {file}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise LintError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise LintError(f"{file} is not valid TOML: {error}.") from None
