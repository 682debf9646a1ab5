"""One row of a rule table."""

import re
from collections.abc import Collection, Iterator, Set
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from itertools import islice

from tellwhy._diagnosis.error_body import code_key
from tellwhy._errors.codes import Scope
from tellwhy._errors.reasons import Reason

# Each may be searched for in the whole request.
_MAX_PHRASES = 4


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

    def _grounds(self, status: int, code_keys: Set[str], text: str) -> Iterator[str]:
        """Each phrase or code by which the rule applies. A status alone gives an empty one."""
        if self.statuses and status not in self.statuses:
            return
        if self.codes and self._code_keys.isdisjoint(code_keys):
            return
        if self.unless and self._unless.search(text):
            return
        if self.says:
            yield from (phrase[0] for phrase in islice(self._says.finditer(text), _MAX_PHRASES))
        else:
            yield from self._code_keys & code_keys or [""]

    @cached_property
    def _code_keys(self) -> frozenset[str]:
        return frozenset(map(code_key, self.codes))

    @cached_property
    def _says(self) -> re.Pattern[str]:
        return re.compile("|".join(self.says), re.IGNORECASE)

    @cached_property
    def _unless(self) -> re.Pattern[str]:
        return re.compile("|".join(self.unless), re.IGNORECASE)
