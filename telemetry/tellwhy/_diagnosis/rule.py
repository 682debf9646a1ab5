"""One row of a rule table."""

import re
from collections.abc import Collection, Set
from dataclasses import KW_ONLY, dataclass

from tellwhy._diagnosis.error_body import code_key
from tellwhy._errors.codes import Scope
from tellwhy._errors.reasons import Reason


@dataclass(frozen=True)
class Rule:
    """Gives `reason` to an error that meets every condition that is set.

    The error has one of `statuses`; it has one of `codes`, compared without case or punctuation;
    its message matches one of the regular expressions in `says` and none in `unless`, without
    case. `scope` replaces the reason's usual one. A pattern that does not compile is a ValueError.
    """

    name: str
    reason: Reason
    _: KW_ONLY
    statuses: Collection[int] = ()
    codes: Collection[str] = ()
    says: Collection[str] = ()
    unless: Collection[str] = ()
    scope: Scope | None = None

    def __post_init__(self) -> None:
        for name in ("statuses", "codes", "says", "unless"):
            if isinstance(value := getattr(self, name), str | int):
                kind = "string" if isinstance(value, str) else "number"
                raise TypeError(f"{name} of rule {self.name!r} is one {kind}. Give a list.")
        # Whatever could fail does so here, and not in the middle of someone's outage.
        conditions = _Conditions(
            frozenset(self.statuses or ()),
            frozenset(code_key(str(code)) for code in self.codes or ()),
            [self._compile(pattern) for pattern in self.says or ()],
            [self._compile(pattern) for pattern in self.unless or ()],
        )
        scope = self.scope and Scope(self.scope)
        vars(self).update(reason=Reason(self.reason), scope=scope, _conditions=conditions)

    def _compile(self, pattern: str) -> re.Pattern[str]:
        if not isinstance(pattern, str):
            raise TypeError(f"Rule {self.name!r} has the pattern {pattern!r}. Give a string.")
        try:
            return re.compile(pattern, re.IGNORECASE)
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(
                f"Rule {self.name!r} has a bad pattern, {pattern!r}: {error}"
            ) from None


@dataclass(frozen=True, slots=True)
class _Conditions:
    statuses: frozenset[int]
    codes: frozenset[str]
    says: list[re.Pattern[str]]
    unless: list[re.Pattern[str]]


def matches(
    rule: Rule, statuses: Set[int], codes: Set[str], text: str
) -> list[tuple[int, int] | None]:
    """Each stretch of the text by which the rule applies, or one None if it asks for no words."""
    wanted: _Conditions = vars(rule)["_conditions"]
    if wanted.statuses and wanted.statuses.isdisjoint(statuses):
        return []
    if wanted.codes and wanted.codes.isdisjoint(codes):
        return []
    spans: list[tuple[int, int] | None] = [] if wanted.says else [None]
    for pattern in wanted.says:
        if phrase := pattern.search(text):
            spans.append(phrase.span())
    return [] if spans and any(pattern.search(text) for pattern in wanted.unless) else spans
