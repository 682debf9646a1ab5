"""Which rules `select` and `ignore` leave on."""

from collections.abc import Callable, Iterable, Sequence

from tellwhy_lint.config.table import suggestion
from tellwhy_lint.findings import Description, LintError
from tellwhy_lint.rules import hygiene

Complain = Callable[[str], LintError]


def codes_named(
    selectors: Iterable[str], rules: Sequence[Description], complain: Complain
) -> dict[str, int]:
    """Each code that a selector names, with the length of the most exact one that does."""
    exactness: dict[str, int] = {}
    for selector in selectors:
        by_name = (rule.code for rule in rules if rule.name == selector)
        prefix = "" if selector.upper() == "ALL" else next(by_name, selector.upper())
        codes = [rule.code for rule in rules if rule.code.upper().startswith(prefix.upper())]
        if not codes:
            known = [rule.code for rule in rules]
            raise complain(f"names `{selector}`, which is no rule. {suggestion(selector, known)}")
        exactness |= {code: max(len(prefix), exactness.get(code, 0)) for code in codes}
    return exactness


def selected(select: dict[str, int], ignore: dict[str, int]) -> frozenset[str]:
    """The more exact selector wins, and `ignore` wins a tie.

    The rules about the gate itself need no selecting: a short `select` must not hide a dead guard.
    """
    select = {rule.code: 0 for rule in hygiene.RULES} | select
    return frozenset(code for code, exactness in select.items() if exactness > ignore.get(code, -1))
