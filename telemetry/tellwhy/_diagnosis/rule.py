"""One row of a rule table."""

import re
from collections.abc import Collection
from dataclasses import KW_ONLY, dataclass
from functools import cached_property

from tellwhy._codes import Scope
from tellwhy._diagnosis.report import Report, code_key
from tellwhy._diagnosis.verdict import Reason


@dataclass(frozen=True)
class Rule:
    """Gives `reason` to an error that meets every condition that is set.

    The error has one of `statuses`; it has one of `codes`, compared without case or punctuation;
    its message matches one of the regular expressions in `says` and none in `unless`, without
    case. `scope` replaces the reason's usual one.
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
        for name in ("codes", "says", "unless"):
            if isinstance(getattr(self, name), str):
                raise TypeError(f"{name} of rule {self.name!r} is one string. Give a list.")

    def matches(self, report: Report) -> bool:
        return (
            (not self.statuses or report.status in self.statuses)
            and (not self.codes or not self._code_keys.isdisjoint(report.code_keys))
            and (not self.says or self._says.search(report.text) is not None)
            and (not self.unless or self._unless.search(report.text) is None)
        )

    @cached_property
    def _code_keys(self) -> frozenset[str]:
        return frozenset(map(code_key, self.codes))

    @cached_property
    def _says(self) -> re.Pattern[str]:
        return re.compile("|".join(self.says), re.IGNORECASE)

    @cached_property
    def _unless(self) -> re.Pattern[str]:
        return re.compile("|".join(self.unless), re.IGNORECASE)
