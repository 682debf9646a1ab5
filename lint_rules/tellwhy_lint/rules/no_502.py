"""TW001: a 502 that is sent or raised."""

from collections.abc import Iterator

from tellwhy_lint.facts.constants import code_in, code_of
from tellwhy_lint.facts.responses import responses
from tellwhy_lint.facts.source import Source
from tellwhy_lint.rules.rule import ConstantUse, Rule
from tellwhy_lint.settings import Settings
from tellwhy_lint.syntax.values import Imported


def check(source: Source) -> Iterator[ConstantUse]:
    for response in source.facts(responses):
        origins = (each for status in response.statuses for each in source.flow.origins(status))
        for origin in origins:
            if code := code_of(origin):
                yield ConstantUse(response.node, code)
            elif isinstance(origin, Imported):
                yield ConstantUse(response.node, origin)


def check_constant(constant: int | str, settings: Settings) -> str | None:
    return "Status 502 is sent or raised here." if code_in(constant) == 502 else None


RULE = Rule(
    code="TW001",
    name="no-502",
    summary="A 502 that is sent or raised.",
    why="Callers read 502 as temporary: they retry and drop the body, so the real cause is lost.",
    instead="Diagnose the failure and answer with its code; for a real outage that is a 503.",
    bad="""\
if upstream.is_error:
    raise HTTPException(status_code=502, detail="Provider error")
""",
    good="""\
if upstream.is_error:
    raise tellwhy.Failure("upstream_unavailable")
""",
    check=check,
    check_constant=check_constant,
)
