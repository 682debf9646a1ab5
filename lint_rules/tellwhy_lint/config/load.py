"""The keys of the `[lint]` table."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from tellwhy_lint.config.locate import find_config
from tellwhy_lint.config.selection import codes_named, selected
from tellwhy_lint.config.table import Table
from tellwhy_lint.facts.names import snake
from tellwhy_lint.findings import Description, LintError
from tellwhy_lint.rules import RULES
from tellwhy_lint.settings import Boundary, CustomRule, Globs, Settings

_KEYS = (
    "select ignore per_file_ignores exclude extend_exclude src approved_links envelope_helpers "
    "redactors boundaries custom"
)
_EXCLUDED = (
    ".direnv .eggs .mypy_cache .next .nox .nuxt .ruff_cache .svelte-kit .tox .venv __pycache__ "
    "__pypackages__ _build _next dist node_modules site-packages venv *.min.js"
)
_NEVER_SOURCE = (".git", ".hg", ".svn", ".tellwhy_cache")


def load_settings(
    targets: Sequence[Path],
    file: Path | None = None,
    *,
    select: Sequence[str] = (),
    ignore: Sequence[str] = (),
) -> Settings:
    """`select` replaces the file's choice of rules, and `ignore` takes from it."""
    config = find_config(targets, file)
    table, root = config.lint, config.root.as_posix()
    table.allow_only(*_KEYS.split())
    custom = _custom_rules(table, root)
    rules = [*RULES.values(), *(rule.description for rule in custom)]
    excluded = [
        *_patterns(table, "exclude", _EXCLUDED.split()),
        *_patterns(table, "extend_exclude"),
    ]
    return Settings(
        root=root,
        file=config.file.as_posix() if config.file else None,
        selected=_selected(table, rules, select, ignore),
        per_file_ignores=_per_file_ignores(table.table("per_file_ignores"), rules, root),
        excluded=Globs([*excluded, *_NEVER_SOURCE], root, anywhere=True),
        import_roots=tuple(_import_root(table, config.root, p) for p in table.texts("src", "lib")),
        approved_links=_links(table, config.product_links),
        envelope_names=_functions(table, "envelope_helpers") | {"error_response"},
        redactor_names=_functions(table, "redactors"),
        boundaries=tuple(_boundary(each, root) for each in table.tables("boundaries")),
        custom_rules=custom,
    )


def _selected(
    table: Table, rules: list[Description], select: Sequence[str], ignore: Sequence[str]
) -> frozenset[str]:
    def in_file(key: str, default: list[str]) -> dict[str, int]:
        return codes_named(table.texts(key, "TW001", default), rules, partial(table.mistake, key))

    def in_flag(flag: str, selectors: Sequence[str]) -> dict[str, int]:
        return codes_named(selectors, rules, lambda problem: LintError(f"{flag} {problem}"))

    chosen = selected(in_file("select", ["ALL"]), in_file("ignore", []))
    if select:
        ignored = {code: 0 for code in in_file("ignore", []) if code not in chosen}
        wanted = {code: n + 1 for code, n in in_flag("--select", select).items()}
        unwanted = {code: n + 1 for code, n in in_flag("--ignore", ignore).items()}
        return selected(wanted, ignored | unwanted)
    return chosen.difference(in_flag("--ignore", ignore))


def _per_file_ignores(
    table: Table, rules: list[Description], root: str
) -> tuple[tuple[Globs, frozenset[str]], ...]:
    found = []
    for pattern in table.values:
        codes = codes_named(table.texts(pattern, "TW001"), rules, partial(table.mistake, pattern))
        patterns = ["*", pattern] if pattern.startswith("!") else [pattern]
        found.append(
            (Globs(_valid(table, pattern, patterns), root, anywhere=True), frozenset(codes))
        )
    return tuple(found)


def _patterns(table: Table, key: str, default: Sequence[str] | None = ()) -> list[str]:
    patterns = table.texts(key, "app/server", default)
    if default is None and all(each.startswith("!") for each in patterns):
        raise table.mistake(key, 'has only exceptions. Add what they except from, such as "app".')
    return _valid(table, key, patterns)


def _valid(table: Table, key: str, patterns: list[str]) -> list[str]:
    try:
        Globs(patterns, "/")
    except re.error as error:
        raise table.mistake(key, f"has a broken pattern ({error.msg}). Correct it.") from None
    return patterns


def _import_root(table: Table, root: Path, path: str) -> str:
    if not (root / path).is_dir():
        raise table.mistake("src", f"names `{path}`, which is no folder in {root}. Correct it.")
    return (root / path).resolve().as_posix()


def _links(table: Table, default: list[str]) -> tuple[str, ...]:
    links = table.texts("approved_links", "https://acme.example/support", default)
    for link in links:
        if link not in default and not re.match("https?://|mailto:", link, re.IGNORECASE):
            raise table.mistake(
                "approved_links", f"has `{link}`. Start it with https:// or mailto:."
            )
    return tuple(links)


def _functions(table: Table, key: str) -> frozenset[str]:
    return frozenset(snake(name.rpartition(".")[2]) for name in table.texts(key, "my_function"))


def _boundary(table: Table, root: str) -> Boundary:
    table.allow_only("from", "forbid", "allow_indirect")
    guarded, forbidden = (Globs(_patterns(table, key, None), root) for key in ("from", "forbid"))
    if not isinstance(allow_indirect := table.get("allow_indirect", False), bool):
        raise table.mistake("allow_indirect", "needs true or false.")
    return Boundary(guarded, forbidden, allow_indirect)


def _custom_rules(lint: Table, root: str) -> tuple[CustomRule, ...]:
    rules: dict[str, CustomRule] = {}
    for table in lint.tables("custom"):
        table.allow_only("code", "pattern", "paths", "message", "count")
        code = table.text("code", "ACME001").strip()
        if not re.fullmatch(r"(?!TW\d|ALL$)[A-Z][A-Z0-9]*", code) or code in rules:
            raise table.mistake(
                "code", 'needs a code of its own that is not TW…, such as "ACME001".'
            )
        message = table.text("message", "Mint the id in one place.")
        paths = Globs(_patterns(table, "paths", None), root)
        description = Description(code, code.lower(), message, why="", instead="")
        rules[code] = CustomRule(description, _expression(table), paths, _count(table))
    return tuple(rules.values())


def _expression(table: Table) -> re.Pattern[str]:
    try:
        pattern = re.compile(table.text("pattern", "uuid4"), re.MULTILINE)
    except re.error as error:
        fix = r"Put a backslash before a literal bracket, in single quotes: 'uuid4\('."
        raise table.mistake("pattern", f"is no regular expression ({error}). {fix}") from None
    if pattern.search(""):
        raise table.mistake("pattern", "matches empty text. Make it need at least one character.")
    return pattern


def _count(table: Table) -> int:
    match table.get("count", "never"):
        case "never":
            return 0
        case int(count) if count >= 0 and not isinstance(count, bool):
            return count
    raise table.mistake("count", 'needs "never" or a whole number, such as 1.')
