"""Findings that a team has accepted for now, known by their source and not by their line."""

import json
import posixpath
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import msgspec

from tellwhy_lint.findings import Finding, LintError
from tellwhy_lint.formats import fingerprint
from tellwhy_lint.project.summaries import replace_file
from tellwhy_lint.rules.hygiene import DEAD_GUARD
from tellwhy_lint.run import Result
from tellwhy_lint.settings import Settings

DEFAULT_NAME = "tellwhy-baseline.json"
_VERSION = 1

# A file's path from the project's root, a rule's code, and a fingerprint.
Key = tuple[str, str, str]


class _Version(msgspec.Struct):
    version: int


class _Stored(_Version):
    findings: dict[str, dict[str, dict[str, Annotated[int, msgspec.Meta(ge=1)]]]]


def read_baseline(file: Path) -> Counter[Key]:
    fix = "Restore it, or delete it and run `tellwhy lint --write-baseline`."
    try:
        document = json.loads(file.read_bytes())
        if (version := msgspec.convert(document, _Version).version) > _VERSION:
            raise LintError(f"{file} has format {version}, from a later tellwhy. Upgrade tellwhy.")
        stored = msgspec.convert(document, _Stored)
    except OSError as error:
        fix = "`tellwhy lint --write-baseline` makes one."
        raise LintError(f"Cannot read the baseline {file}: {error.strerror}. {fix}") from None
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        raise LintError(f"{file} is not a baseline: {error}. {fix}") from None
    return Counter(
        {
            (path, code, identity): count
            for path, codes in stored.findings.items()
            for code, counts in codes.items()
            for identity, count in counts.items()
        }
    )


def subtract(known: Counter[Key], result: Result, settings: Settings) -> tuple[list[Finding], int]:
    """The findings that are new, and how many entries of the baseline have since been fixed."""
    left, new = known.copy(), []
    for finding in result.findings:
        if left[key := _key(finding, settings)] > 0:
            left[key] -= 1
        else:
            new.append(finding)
    return new, sum(left[key] for key in _seen_again(known, result, settings))


def write_baseline(file: Path, result: Result, settings: Settings) -> Counter[Key]:
    """Entries for the files and rules that this run left out stay as they are."""
    known = read_baseline(file) if file.exists() else Counter()
    for key in _seen_again(known, result, settings):
        del known[key]
    # A dead guard is a mistake in the config, not old code.
    known.update(_key(each, settings) for each in result.findings if each.code != DEAD_GUARD.code)
    findings: dict[str, dict[str, dict[str, int]]] = {}
    for (path, code, identity), count in sorted(known.items()):
        findings.setdefault(path, {}).setdefault(code, {})[identity] = count
    text = json.dumps({"version": _VERSION, "findings": findings}, indent=2) + "\n"
    try:
        replace_file(file, text.encode())
    except OSError as error:
        raise LintError(f"Cannot write the baseline {file}: {error.strerror}.") from None
    return known


def _seen_again(keys: Iterable[Key], result: Result, settings: Settings) -> list[Key]:
    """The entries that this run would have found, if they were still there."""
    checked = {posixpath.relpath(path, settings.root) for path in result.checked}
    return [
        key
        for key in keys
        if (key[0] in checked and key[1] in settings.selected)
        or (key[0] not in checked and not Path(settings.root, key[0]).exists())
    ]


def _key(finding: Finding, settings: Settings) -> Key:
    return posixpath.relpath(finding.filename, settings.root), finding.code, fingerprint(finding)
