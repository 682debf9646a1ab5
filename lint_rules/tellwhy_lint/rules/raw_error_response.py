"""TW002: an error body that does not come from the envelope helper."""

import re
from collections.abc import Iterator

from tellwhy_lint.facts.constants import has_error_key, shapes_of, whole_bodies
from tellwhy_lint.facts.errors import app_error_handlers, takes_an_exception
from tellwhy_lint.facts.flow import is_construction
from tellwhy_lint.facts.frameworks import Response
from tellwhy_lint.facts.names import mentions, snake, vocabulary
from tellwhy_lint.facts.responses import is_a_trial, responses, status_codes, title_of
from tellwhy_lint.facts.source import Source
from tellwhy_lint.rules.rule import ConstantUse, Rule
from tellwhy_lint.settings import Settings
from tellwhy_lint.summary import Helper
from tellwhy_lint.syntax.values import Call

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
# All that a body says when it is only an error. With other keys, a 200 is a report that has one.
_ERROR_KEYS = vocabulary("error message msg detail details code type ok success status")
_HEALTH = vocabulary("health healthz healthcheck ready readyz readiness liveness")
_WEBHOOKS = vocabulary("webhook callback")
_MAX_OTHER_KEYS = 2
_KEY = re.compile(r"""["'](\w+)["']\s*:""")


def check(source: Source) -> Iterator[ConstantUse]:
    for response in source.facts(responses):
        if response.is_envelope or not response.bodies or _is_in_the_helper(source, response):
            continue
        # A function that returns the body is the one place to change, as an envelope helper is.
        if any(map(source.flow.is_a_result, whole_bodies(source, response.bodies))):
            continue
        shapes = list(shapes_of(source, response.bodies))
        # A body may get its `error` in a later statement, so all its shapes count together.
        keys = {key for each in shapes if isinstance(each, str) for key in _KEY.findall(each)}
        is_model = any(isinstance(each, Call) and is_construction(each) for each in response.bodies)
        is_only_an_error = "error" in keys and keys <= _ERROR_KEYS and not is_model
        if "jsonrpc" not in keys and (is_only_an_error or _may_fail(source, response)):
            if not _is_a_report(source, response, keys):
                yield from (ConstantUse(response.node, each) for each in shapes)


def _is_a_report(source: Source, response: Response, keys: set[str]) -> bool:
    """Whether its reader expects another shape, as of a health check, a webhook or a chat."""
    title = title_of(source, response)
    if mentions(title, _WEBHOOKS) or ("status" in keys and mentions(title, _HEALTH)):
        return True
    if len(keys - _ERROR_KEYS) > _MAX_OTHER_KEYS:
        return True
    return not status_codes(source, response) - {200} and is_a_trial(source, response)


def _is_in_the_helper(source: Source, response: Response) -> bool:
    """Some function has to build the body: an envelope helper, or the app's error handler."""
    scopes = list(source.scopes.around(response.node).chain())
    return (
        source.own_helpers.get(scopes[0], Helper()).is_envelope
        or (bool(scopes[0].name) and takes_an_exception(source, scopes[0]))
        or scopes[0].node.id in dict(source.facts(app_error_handlers))
        or any(snake(each.name) in source.settings.envelope_names for each in scopes)
    )


def _may_fail(source: Source, response: Response) -> bool:
    if codes := status_codes(source, response):
        return max(codes) >= 400
    return response.is_error or bool(response.statuses)


def check_constant(constant: int | str, settings: Settings) -> str | None:
    if (
        isinstance(constant, str)
        and has_error_key(constant)
        and not _STANDARD_BODY.search(constant)
    ):
        return "This response's body has an `error` key but does not come from the envelope helper."
    return None


RULE = Rule(
    code="TW002",
    name="raw-error-response",
    summary="A response with an `error` key that does not come from the envelope helper.",
    why="A home-made error has no code, action or request id, so no caller can act on it.",
    instead="Build every error in one function, which takes the code and the message.",
    in_python="Build every error in one function, or return `error_response(Failure(...))`.",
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
