"""HTTP statuses, as numbers and by name."""

import re
from collections.abc import Iterable
from http import HTTPStatus

from tellwhy_lint.facts.names import name_of, snake
from tellwhy_lint.facts.source import Source
from tellwhy_lint.syntax.values import Imported, Literal, Member, Name, Value

_CODE_OF = {name.lower(): status.value for name, status in HTTPStatus.__members__.items()}
# `HTTP_502_BAD_GATEWAY`, `HTTPBadGateway`, `BadGatewayError`, `HTTP_STATUS_BAD_GATEWAY`
_NAMED = re.compile(
    r"(?:http_)?(?:response_|status_)?(?:(\d{3})_?)?(.*?)(_error|_exception|_response)?"
)


def code_in(constant: object) -> int | None:
    """The status in a number or in a status line."""
    if isinstance(constant, str) and re.fullmatch(r"\d{3}( [A-Z][A-Za-z ]{1,30})?", constant):
        constant = int(constant[:3])
    return constant if isinstance(constant, int) and 100 <= constant < 600 else None


def code_of(value: Value) -> int | None:
    """The status that this very value spells. Call it on values that cannot be followed further."""
    if isinstance(value, Literal):
        return code_in(value.value)
    if not isinstance(value, Name | Member | Imported):
        return None
    name = name_of(value)
    if name.islower() and "gateway" not in name:  # `result.ok`, `job.created`
        return None
    found = _NAMED.fullmatch(snake(name))
    if found is None:
        return None
    if found[1] and name.upper().startswith(("HTTP", "STATUS")):
        return int(found[1])
    return _CODE_OF.get(found[2]) or _CODE_OF.get(found[2] + (found[3] or ""))


def codes_of(source: Source, values: Iterable[Value]) -> set[int]:
    origins = (origin for value in values for origin in source.flow.origins(value))
    return {code for code in map(code_of, origins) if code}
