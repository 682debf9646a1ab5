"""The user's own rules: a pattern that a file must hold never, or an exact number of times."""

from collections.abc import Iterator

from tellwhy_lint.settings import CustomRule
from tellwhy_lint.summary import Lines, Location, Report


def check(rule: CustomRule, lines: Lines) -> Iterator[Report]:
    code, message = rule.description.code, rule.description.summary
    found = [hit.span() for hit in rule.pattern.finditer(lines.text)]
    if rule.count:
        message += f" (found {len(found)}, expected {rule.count})"
    if len(found) < rule.count:
        yield Report(Location(), code, message)
    for start, end in found[rule.count :]:
        yield Report(lines.of_offsets(start, end), code, message)
