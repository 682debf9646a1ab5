"""Findings as text, JSON, SARIF or GitHub annotations."""

import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.metadata import distributions
from pathlib import Path
from urllib.parse import quote

import click

from tellwhy_lint.findings import Description, Finding, printable

FORMATS = ("text", "json", "sarif", "github")

_MAX_LINE_WIDTH = 160
_MAX_SARIF_TEXT = 1024
_MAX_PLACES_LISTED = 10


def render(
    findings: Sequence[Finding], output_format: str, *, rules: Iterable[Description], tool: str
) -> str:
    """The whole report. Text is styled, so print it with `click.echo`, which knows terminals."""
    rule_of = {rule.code: rule for rule in rules}
    match output_format:
        case "json":
            return json.dumps([_json(each, rule_of[each.code]) for each in findings], indent=2)
        case "sarif":
            return json.dumps(_sarif(findings, rule_of, tool), indent=2)
        case "github":
            return "\n".join(_github(each, rule_of[each.code], tool) for each in findings)
        case _:
            return "\n".join(_text(each, rule_of[each[0].code]) for each in _by_cause(findings))


def render_statistics(
    findings: Sequence[Finding], output_format: str, *, rules: Iterable[Description]
) -> str:
    """How many findings each rule has, the most first."""
    name_of = {rule.code: rule.name for rule in rules}
    counts = Counter(sorted(each.code for each in findings)).most_common()
    if output_format == "json":
        rows = [{"code": code, "name": name_of[code], "count": count} for code, count in counts]
        return json.dumps(rows, indent=2)
    return "\n".join(f"{count:>5}  {code}  {name_of[code]}" for code, count in counts)


def fingerprint(finding: Finding) -> str:
    """Names a finding by the words of its source, wherever it stands and however it is formatted.

    Baselines store it, so it must never change.
    """
    words = " ".join(re.findall(r"\w+", finding.source or finding.message))
    return hashlib.sha256(words.encode()).hexdigest()[:16]


def version() -> str:
    """Of whichever package installed the linter."""
    found = (each for name in ("tellwhy-lint", "tellwhy") for each in distributions(name=name))
    return next((each.version for each in found), "unknown")


def _by_cause(findings: Sequence[Finding]) -> Iterable[list[Finding]]:
    groups: dict[object, list[Finding]] = {}
    for index, finding in enumerate(findings):
        groups.setdefault((finding.code, finding.cause or index), []).append(finding)
    return groups.values()


def _text(group: list[Finding], rule: Description) -> str:
    finding, *others = group
    span = finding.span
    place = click.style(one_line(finding.filename), bold=True) + f":{span.row}:{span.column}:"
    code = click.style(finding.code, fg="red", bold=True)
    lines = [f"{place} {code} {one_line(finding.message)}", *_excerpt(finding)]
    names_a_cause = others and finding.cause not in (finding.message, rule.summary)
    notes = {"also at": _places(others), "all from": finding.cause if names_a_cause else ""}
    for label, text in (
        notes | {"why": rule.why, "instead": finding.instead or rule.instead}
    ).items():
        lines += [f"  {click.style(f'{label}:', fg='cyan')} {one_line(text)}"] if text else []
    return "\n".join(lines) + "\n"


def _places(findings: Sequence[Finding]) -> str:
    listed = ", ".join(f"{each.filename}:{each.span.row}" for each in findings[:_MAX_PLACES_LISTED])
    more = len(findings) - _MAX_PLACES_LISTED
    return f"{listed} and {more} more" if more > 0 else listed


def _excerpt(finding: Finding) -> Iterator[str]:
    span = finding.span
    line = printable(finding.source.partition("\n")[0]).replace("\t", " ")
    if not line.strip():
        return
    start = span.column - 1
    end = span.end_column - 1 if span.end_row == span.row else len(line)
    left = start - 20 if start > _MAX_LINE_WIDTH // 2 and len(line) > _MAX_LINE_WIDTH else 0
    shown = line[left : left + _MAX_LINE_WIDTH].rstrip()
    marks = " " * (start - left) + "^" * max(min(end - left, len(shown)) - (start - left), 1)
    gutter = f"  {span.row} "
    yield f"{gutter}| {shown}"
    yield f"{' ' * len(gutter)}| {click.style(marks, fg='red')}"


def one_line(text: str) -> str:
    return printable(text).replace("\n", " ")


def _json(finding: Finding, rule: Description) -> dict[str, object]:
    span = finding.span
    return {
        "code": finding.code,
        "name": rule.name,
        "message": finding.message,
        "filename": finding.filename,
        "location": {"row": span.row, "column": span.column},
        "end_location": {"row": span.end_row, "column": span.end_column},
        "why": rule.why,
        "instead": finding.instead or rule.instead,
    }


def _github(finding: Finding, rule: Description, tool: str) -> str:
    span = finding.span
    properties = {"file": finding.filename, "line": span.row, "endLine": span.end_row}
    if span.row == span.end_row:  # GitHub refuses columns on an annotation of several lines.
        properties |= {"col": span.column, "endColumn": span.end_column}
    properties["title"] = f"{tool} {finding.code} ({rule.name})"
    settings = ",".join(
        f"{key}={_escape(str(value)).replace(':', '%3A').replace(',', '%2C')}"
        for key, value in properties.items()
    )
    # The job's log shows only the message, so the place is repeated there.
    headline = f"{finding.filename}:{span.row}:{span.column}: {finding.code} {finding.message}"
    message = "\n".join(filter(None, (headline, rule.why, finding.instead or rule.instead)))
    return f"::error {settings}::{_escape(message)}"


def _escape(text: str) -> str:
    return printable(text.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A"))


def _sarif(
    findings: Sequence[Finding], rule_of: Mapping[str, Description], tool: str
) -> dict[str, object]:
    seen: Counter[tuple[str, str, str]] = Counter()
    results = []
    for finding in findings:
        key = (finding.filename, finding.code, fingerprint(finding))
        seen[key] += 1
        results.append(_sarif_result(finding, f"{key[2]}:{seen[key]}"))
    driver = {"name": tool, "version": version(), "rules": list(map(_sarif_rule, rule_of.values()))}
    run = {"tool": {"driver": driver}, "columnKind": "unicodeCodePoints", "results": results}
    schema = "https://json.schemastore.org/sarif-2.1.0.json"
    return {"$schema": schema, "version": "2.1.0", "runs": [run]}


def _sarif_rule(rule: Description) -> dict[str, object]:
    return {
        "id": rule.code,
        "name": rule.name,
        "shortDescription": {"text": rule.summary[:_MAX_SARIF_TEXT]},
        "fullDescription": {"text": (rule.why or rule.summary)[:_MAX_SARIF_TEXT]},
        "help": {"text": rule.instead or rule.summary},
        "defaultConfiguration": {"level": "error"},
    }


def _sarif_result(finding: Finding, identity: str) -> dict[str, object]:
    span = finding.span
    path = Path(finding.filename)
    uri = path.as_uri() if path.is_absolute() else quote(os.fsencode(path.as_posix()))
    start = {"startLine": span.row, "startColumn": span.column}
    region = start | {"endLine": span.end_row, "endColumn": span.end_column}
    place = {"artifactLocation": {"uri": uri}, "region": region}
    return {
        "ruleId": finding.code,
        "level": "error",
        "message": {"text": finding.message},
        "locations": [{"physicalLocation": place}],
        # GitHub's upload works out `primaryLocationLineHash` itself, and warns of any other value.
        "partialFingerprints": {"tellwhyFingerprint/v1": identity},
    }
