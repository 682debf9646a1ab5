from enum import StrEnum
from typing import NamedTuple


class State(StrEnum):
    OK = "ok"
    WARNING = "warning"
    FAULT = "fault"


class CheckResult(NamedTuple):
    """`what_to_do` is None when nothing is wrong, or when `found` already says it."""

    name: str
    state: State
    found: str
    what_to_do: str | None = None
