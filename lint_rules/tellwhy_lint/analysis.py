"""One file, from its bytes to its summary."""

import posixpath
import re
import sys
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import groupby

from tellwhy_lint.facts.exports import callees, exports, imports
from tellwhy_lint.facts.responses import responses
from tellwhy_lint.facts.source import Source
from tellwhy_lint.findings import Span
from tellwhy_lint.ignores import read_ignores
from tellwhy_lint.rules import RULES, custom
from tellwhy_lint.rules.hygiene import UNCHECKED
from tellwhy_lint.rules.rule import Rule, Violation
from tellwhy_lint.settings import Settings
from tellwhy_lint.summary import (
    Helper,
    ImportedUse,
    ImportLine,
    Lines,
    Location,
    Reference,
    Report,
    Summary,
)
from tellwhy_lint.syntax import parsing
from tellwhy_lint.syntax.values import Imported

_TEST = re.compile(
    r"(?i)(?:^|/)(?:tests|__tests__|__mocks__)/|(?:^|/)conftest|\.(?:test|spec)\.\w+$"
)
_LIKELY_TEST = re.compile(
    r"(?i)(?:^|[/._-])(?:test|testing|e2e|cypress|smoke|mocks?|fakes?|stubs?|fixtures|bench|benchmarks?)[/._-]"
    r"|(?:^|/)(?:examples?|samples?|demos?|cookbook|vendor|vendored|third[_-]party)/"
)
# A route is named after its URL, as in `api/providers/test/route.ts`.
_ROUTE = re.compile(r"/(?:route|\+server)\.\w+$|(?:^|/)(?:api|routes|routers|controllers)/")


def summarise(path: str, data: bytes, settings: Settings, helpers: Mapping[str, Helper]) -> Summary:
    language = parsing.language_of(path)
    if language is None and b"\0" in data and not data.startswith((b"\xff\xfe", b"\xfe\xff")):
        return Summary()  # A picture or the like, in a folder that a custom rule covers.
    try:
        lines, summary = Lines(parsing.decode(path, data)), Summary()
    except parsing.Unreadable as error:
        return unchecked(error)
    for rule in settings.custom_rules:
        if rule.paths.matches(path):
            summary.reports += custom.check(rule, lines)
    if parsing.is_minified(path, data):
        summary.warning = "skipped, because it is minified"
    elif language:
        inside = posixpath.relpath(path, settings.root)
        if _is_test(inside) and not (settings.follows_imports or b"tellwhy:" in data):
            return summary
        source = Source(inside, lines.text, language, settings, helpers)
        _add_source(summary, source, lines)
        source.release()
    else:
        found = read_ignores(lines, lambda span: True)
        # With no grammar, a comment cannot be told from prose about one, so only useful ones count.
        codes = {report.code for report in summary.reports}
        summary.ignores = [each for each in found if codes.intersection(each.codes)]
    return summary


def unchecked(reason: object) -> Summary:
    return Summary([Report(Location(), UNCHECKED.code, f"This file was not checked: {reason}.")])


def _is_test(path: str) -> bool:
    """Tests play providers that fail in every way. Like examples, they serve no real caller."""
    return bool(_TEST.search(path) or (_LIKELY_TEST.search(path) and not _ROUTE.search(path)))


def _add_source(summary: Summary, source: Source, lines: Lines) -> None:
    if not _is_test(source.path):
        for rule in (each for each in RULES.values() if each.code in source.settings.selected):
            _add_rule(summary, rule, source, lines)
        source.facts(responses)  # This finds the helpers, which other files may need.
        summary.callees = {name: _reference(each) for name, each in callees(source)}
    summary.imports = list(_import_lines(source, lines))
    for name, constant in exports(source):
        if constant not in (known := summary.exports.setdefault(name, [])):
            known.append(constant)
    summary.ignores = list(read_ignores(lines, partial(_is_comment, source, lines)))
    if deep := parsing.first_too_deep(source.root):
        message = f"Code that is nested over {parsing.MAX_NESTING} levels deep was not checked."
        summary.reports.append(Report(lines.of_node(deep), UNCHECKED.code, message))
    elif error := parsing.first_syntax_error(source.root):
        row = lines.of_node(error).span.row
        summary.warning = f"cannot parse line {row}; the code around it was checked"


def _add_rule(summary: Summary, rule: Rule, source: Source, lines: Lines) -> None:
    imported_uses: dict[ImportedUse, None] = {}
    for found in rule.check(source):
        if isinstance(found, Violation):
            summary.reports.append(Report(lines.of_node(found.node), rule.code, found.message))
        elif isinstance(found.constant, Imported):
            if source.is_python and found.constant.module in sys.stdlib_module_names:
                continue
            location, reference = lines.of_node(found.node), _reference(found.constant)
            imported_uses[ImportedUse(location, rule.code, reference, found.text_after)] = None
        elif message := rule.check_constant(found.constant, source.settings):
            summary.reports.append(Report(lines.of_node(found.node), rule.code, message))
    summary.imported_uses += imported_uses


def _import_lines(source: Source, lines: Lines) -> Iterator[ImportLine]:
    for _, found in groupby(imports(source), lambda each: each.node.id):
        statement = list(found)
        node, names = statement[0].node, [(_reference(i.target), i.alias) for i in statement]
        if source.settings.follows_imports:
            yield ImportLine(lines.of_node(node), names, source.reader.is_type_only(node))
        else:  # Nothing asks where the import stands, or whether it is for types.
            yield ImportLine(Location(), names, is_type_only=False)


def _reference(imported: Imported) -> Reference:
    return Reference(imported.module, imported.path)


def _is_comment(source: Source, lines: Lines, span: Span) -> bool:
    column = len(lines.rows[span.row - 1][: span.column].encode(errors="replace"))
    node = source.root.descendant_for_point_range(
        (span.row - 1, column - 1), (span.row - 1, column)
    )
    return node is not None and node.type == "comment"
