"""Names, read as words, so that `api_key`, `apiKey` and `X-API-Key` are one name."""

import re
from functools import lru_cache

from tellwhy_lint.syntax.values import Call, Imported, Member, Name, Parameter, Value

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")


@lru_cache(maxsize=50_000)
def snake(name: str) -> str:
    return "_".join(_WORD.findall(name)).lower()


def vocabulary(words: str) -> frozenset[str]:
    return frozenset(words.split())


def mentions(name: str, words: frozenset[str]) -> bool:
    return not words.isdisjoint(snake(name).split("_"))


def last_word(name: str) -> str:
    return snake(name).rpartition("_")[2]


def name_of(value: Value) -> str:
    """The last name in an expression as it is written: `c` for `a.b.c` and for `a.b.c()`."""
    while isinstance(value, Call):
        value = value.callee
    if isinstance(value, Name | Member | Parameter):
        return value.name
    if isinstance(value, Imported):
        return value.path[-1] if value.path else value.module.rpartition(".")[2]
    return ""


def root_of(value: Value) -> Value:
    """Where a chain starts: `res` for `res.status(400).json`."""
    while isinstance(value, Call | Member):
        value = value.callee if isinstance(value, Call) else value.owner
    return value


def chain_of(value: Value) -> list[str]:
    """Every name along a chain: `["res", "status", "json"]`."""
    names = []
    while isinstance(value, Call | Member):
        if isinstance(value, Member):
            names.append(value.name)
        value = value.callee if isinstance(value, Call) else value.owner
    return [name_of(value), *reversed(names)]
