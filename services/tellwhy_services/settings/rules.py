"""`[[diagnosis.rules]]`: an operator's own rules, tried before the built-in ones."""

import re
from typing import Annotated, Self

from pydantic import Field, StringConstraints, model_validator

from tellwhy import Cause, Reason, Rule, Scope
from tellwhy_services.settings.base import Section

_Words = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
_Status = Annotated[int, Field(ge=100, le=599)]


class RuleSection(Section):
    """`says` and `unless` hold plain phrases, so that a pasted message means what it says."""

    name: _Words
    reason: Reason = Field(strict=False)
    statuses: list[_Status] = Field(default_factory=list)
    codes: list[_Words | int] = Field(default_factory=list)
    says: list[_Words] = Field(default_factory=list)
    unless: list[_Words] = Field(default_factory=list)
    scope: Scope | None = Field(default=None, strict=False)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.statuses or self.codes or self.says):
            raise ValueError("it would match every error. Give it statuses, codes or says.")
        if self.reason.cause is Cause.REQUEST and self.scope not in (None, Scope.REQUEST):
            raise ValueError(f"{self.reason} never reaches beyond one request. Remove scope.")
        return self

    def as_rule(self) -> Rule:
        return Rule(
            self.name,
            self.reason,
            statuses=self.statuses,
            codes=[str(code) for code in self.codes],
            says=[_literal(phrase) for phrase in self.says],
            unless=[_literal(phrase) for phrase in self.unless],
            scope=self.scope,
        )


class DiagnosisSection(Section):
    rules: list[RuleSection] = Field(default_factory=list)

    def as_rules(self) -> tuple[Rule, ...]:
        return tuple(rule.as_rule() for rule in self.rules)


def _literal(phrase: str) -> str:
    return re.escape(" ".join(phrase.split()))
