"""TW002: an error body that does not come from the envelope helper."""

import re
from collections.abc import Iterator

from tellwhy_lint.facts.constants import has_error_key, shapes_of
from tellwhy_lint.facts.names import snake
from tellwhy_lint.facts.responses import responses
from tellwhy_lint.facts.source import Source
from tellwhy_lint.findings import EXEMPT
from tellwhy_lint.rules.rule import ConstantUse, Rule, Violation
from tellwhy_lint.settings import Settings

# JSON-RPC has a key of its own, and so has OAuth (RFC 6749, 6750, 7591 and 8628). That key is
# optional, so OAuth's codes count too; those that any API might use count only on their own.
_STANDARD_BODY = re.compile(
    r"""["'](?:jsonrpc|error_description|error_uri)["']\s*:
    | ["']error["']\s*:\s*["'](?:invalid_(?:client|grant|scope|redirect_uri|client_metadata|target)
        |unauthorized_client|unsupported_(?:grant|response|token)_type|insufficient_scope
        |authorization_pending|slow_down|expired_token)["']
    | \A\{\s*["']error["']\s*:\s*["'](?:invalid_request|invalid_token|access_denied)["']\s*\}""",
    re.VERBOSE,
)


def check(source: Source) -> Iterator[Violation | ConstantUse]:
    helpers = source.settings.envelope_names
    for response in source.facts(responses):
        if response.is_envelope or not response.bodies:
            continue
        # The helper itself has to build the body.
        if any(snake(each.name) in helpers for each in source.scopes.around(response.node).chain()):
            continue
        shapes = list(shapes_of(source, response.bodies))
        # `{"jsonrpc": "2.0"}` may get its `error` in a later statement.
        if not response.is_sent or any('"jsonrpc":' in s for s in shapes if isinstance(s, str)):
            yield Violation(response.node, EXEMPT)
        else:
            yield from (ConstantUse(response.node, each) for each in shapes)


def check_constant(constant: int | str, settings: Settings) -> str | None:
    if not isinstance(constant, str) or not has_error_key(constant):
        return None
    if _STANDARD_BODY.search(constant):
        return EXEMPT
    return "This response's body has an `error` key but does not come from the envelope helper."


def advise(is_python: bool, settings: Settings) -> str:
    if helpers := settings.envelope_helpers:
        # A project in both languages has a helper in each, and Python's is in snake case.
        helper = next((each for each in helpers if each.islower() == is_python), helpers[0])
        return f"Build the response with `{helper}(...)`."
    own = "or name your own helper in `envelope_helpers`."
    if is_python:
        return f"Return `error_response(Failure(...))`, {own}"
    return f"Build every error in one function named `errorResponse`, {own}"


RULE = Rule(
    code="TW002",
    name="raw-error-response",
    summary="A response with an `error` key that does not come from the envelope helper.",
    why="A home-made error has no code, action or request id, so no caller can act on it.",
    instead="Build every error with one helper, and name that helper in `envelope_helpers`.",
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
    advise=advise,
)
