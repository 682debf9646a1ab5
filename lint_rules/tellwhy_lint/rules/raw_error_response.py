"""TW002: an error body that does not come from the envelope helper."""

from collections.abc import Iterator

from tellwhy_lint.facts.constants import has_error_key, shapes_of
from tellwhy_lint.facts.names import snake
from tellwhy_lint.facts.responses import responses
from tellwhy_lint.facts.source import Source
from tellwhy_lint.rules.rule import ConstantUse, Rule
from tellwhy_lint.settings import Settings


def check(source: Source) -> Iterator[ConstantUse]:
    helpers = source.settings.envelope_names
    for response in source.facts(responses):
        if response.is_envelope or not response.bodies:
            continue
        # The helper itself has to build the body.
        if not any(
            snake(scope.name) in helpers for scope in source.scopes.around(response.node).chain()
        ):
            yield from (
                ConstantUse(response.node, each) for each in shapes_of(source, response.bodies)
            )


def check_constant(constant: int | str, settings: Settings) -> str | None:
    if isinstance(constant, str) and has_error_key(constant):
        return "This response's body has an `error` key but does not come from the envelope helper."
    return None


RULE = Rule(
    code="TW002",
    name="raw-error-response",
    summary="A response with an `error` key that does not come from the envelope helper.",
    why="A home-made error has no code, action or request id, so no caller can act on it.",
    instead="Return `error_response(Failure(...))`, or name your own helper in `envelope_helpers`.",
    bad="""\
def create(request):
    return JSONResponse({"error": "name is required"}, status_code=400)
""",
    good="""\
def create(request):
    return tellwhy.error_response(tellwhy.Failure("bad_request", "A name is required."))
""",
    check=check,
    check_constant=check_constant,
)
