"""TW005: an upstream's body, an exception's text or a traceback in a response."""

import builtins
import re
from collections.abc import Iterator

from tellwhy_lint.facts.errors import (
    handler_around,
    holds_exception,
    is_exception,
    takes_an_exception,
)
from tellwhy_lint.facts.frameworks import Response
from tellwhy_lint.facts.names import (
    chain_of,
    last_word,
    mentions,
    name_of,
    root_of,
    snake,
    vocabulary,
)
from tellwhy_lint.facts.responses import is_a_trial, reports_failure, responses, status_codes
from tellwhy_lint.facts.source import Source
from tellwhy_lint.rules.rule import Rule, Violation
from tellwhy_lint.syntax.control_flow import ancestors, conditions
from tellwhy_lint.syntax.values import Call, Caught, Member, Name, Parameter, Value

_TRACEBACKS = vocabulary("format_exc format_exception format_exception_only format_tb format_stack")
# `getErrorMessage(error)` and its kin. A function with any other name may vet what it is given.
_DESCRIBING = re.compile(
    r"vars|describe|(?:get_|to_|extract_|format_|describe_|serialize_)?err(?:or)?(?:_message)?"
)
_ERROR_TEXT = vocabulary("message msg args stack strerror reason body stderr output orig dict read")
_BODIES = vocabulary("text content body data json read aread array_buffer aiter_bytes iter_content")
_REQUESTS = vocabulary("fetch post put patch request urlopen send axios got")
_CLIENTS = vocabulary("requests httpx client session http axios got upstream")
_UPSTREAMS = vocabulary("upstream provider response resp reply res")
_NAMED_BODY = re.compile(r"(raw_)?(upstream|provider)_(error_|response_)?(body|text)")
_WORDING = vocabulary("error errors message msg detail details description reason body data text")
# Fields of a body that say what kind it is, not what the upstream wrote.
_LABELS = vocabulary("id code status type name length count")
# What the runtime raises, or what a handler gets that names no class ("").
_ANY_ERROR = re.compile(r"|any|unknown|Any|object|(?:Base)?Exception|(?:OS|IO)?Error")
# Libraries whose errors quote another server, its address or a query.
_CLIENT_LIBRARY = re.compile(
    r"(?:httpx|requests|aiohttp|urllib|openai|anthropic|litellm|google|boto|stripe|sqlalchemy"
    r"|psycopg|asyncpg|pymongo|mongo|redis|axios|@prisma|@anthropic-ai|@ai-sdk|subprocess)"
)
# A tool server tells the model why its call failed.
_JSON_RPC = re.compile(r"(?i)json_?rpc|-32\d{3}\b")
_MODES = vocabulary("dev development prod production debug")
_ABOUT_THE_INPUT = re.compile("(?i)BadRequest|valid|pars[ei]|ContextWindow")
_INSTANCE_TEST = re.compile(r"(?<![!(]\()(?:isinstance\((\w+), \(?|\b([\w$]+) instanceof )([\w.]+)")


def check(source: Source) -> Iterator[Violation]:
    for response in source.facts(responses):
        if response.bodies and (leak := _leak(source, response)):
            is_rpc = _JSON_RPC.search(source.reader.text(response.node))
            if not is_rpc and not is_a_trial(source, response):
                yield Violation(response.node, f"{leak} is put into this response.")


def _leak(source: Source, response: Response) -> str | None:
    def is_judged_alone(value: Value) -> bool:
        return name_of(value) == "Failure" or source.is_envelope(value)

    # An envelope helper decides for itself what to say about an exception that it is handed.
    bodies = [b for b in response.bodies if not (response.is_envelope and _is_whole(source, b))]
    found = list(source.flow.reach(bodies, inside=True, stop=is_judged_alone))
    if any(_is_a_traceback(v) and not _is_for_developers(source, root_of(v)) for v in found):
        return "A traceback"
    if any(is_exception(source, each) or _is_error_text(source, each) for each in found):
        # A report of many results may well say why some of them failed.
        is_failure = handler_around(source, response.node) or reports_failure(source, response)
        is_failure = is_failure or takes_an_exception(source, source.scopes.around(response.node))
        if is_failure and not _is_meant_for_the_caller(source, response, found):
            return "An exception's text"
    elif any(_is_upstream_body(source, v) for v in found) and reports_failure(source, response):
        return None if _is_transparent(source, response) else "An upstream's body"
    return None


def _is_a_traceback(value: Value) -> bool:
    name = snake(name_of(value))
    return name in _TRACEBACKS or (name == "stack" and isinstance(value, Member))


def _is_for_developers(source: Source, use: Value) -> bool:
    """`NODE_ENV === "development" ? error.stack : undefined`"""
    if not isinstance(use, Name):
        return False
    tests = [test for test, _ in conditions(use.node)]
    tests += (up.children[0] for up in ancestors(use.node) if up.type == "binary_expression")
    return any(mentions(source.reader.text(test), _MODES) for test in tests if test != use.node)


def _is_transparent(source: Source, response: Response) -> bool:
    """A proxy that hands on the status, the headers and the body is meant to change nothing."""
    text = source.reader.text(response.node)
    copies = re.search(r"headers\b(?!['\"]?\s*[:=]\s*\{\s*['\"])", text)
    return bool(copies) and not (response.is_error or status_codes(source, response))


def _is_whole(source: Source, value: Value) -> bool:
    found = source.flow.reach([value], stop=lambda each: isinstance(each, Call | Member))
    return any(is_exception(source, each) for each in found)


def _is_meant_for_the_caller(source: Source, response: Response, values: list[Value]) -> bool:
    """The project's own exceptions are worded for the caller, and so are most that make a 4xx."""
    codes = status_codes(source, response)
    is_refusal = bool(codes) and min(codes) >= 400 and max(codes) < 500
    names = [each for each in values if isinstance(each, Name | Call | Member)]
    given = [arg for each in names if isinstance(each, Call) for arg in each.args]
    roots = {root for root in map(root_of, [*names, *given]) if isinstance(root, Name)}
    kinds = [(root, kind) for root in roots for kind in _classes(source, root)]
    for root, (owner, _, kind) in ((root, each.rpartition(".")) for root, each in kinds):
        origin = source.flow.qualified(Name(owner.partition(".")[0] or kind, root.node))
        if _ANY_ERROR.fullmatch(kind):
            # JavaScript cannot catch one class, and throws a plain `Error` to refuse a request.
            is_parsing = _ABOUT_THE_INPUT.search(source.reader.text(response.node)) is not None
            is_meant = (is_parsing and max(codes, default=0) < 500) or (
                is_refusal and not source.is_python
            )
        elif _CLIENT_LIBRARY.match(origin[0]):
            is_meant = is_refusal and _ABOUT_THE_INPUT.search(kind) is not None
        else:
            is_meant = max(codes, default=0) < 500 or not hasattr(builtins, kind)
        if not is_meant and not _is_for_developers(source, root):
            return False
    return bool(kinds)


def _classes(source: Source, name: Name) -> Iterator[str]:
    """The classes of exception that a variable is known to hold here; "" for any."""
    for value in source.flow.step(name):
        if not is_exception(source, value):
            continue
        tests = (source.reader.text(test) for test, outcome in conditions(name.node) if outcome)
        tested = (hit for test in tests for hit in _INSTANCE_TEST.findall(test))
        if narrowed := [kind for *names, kind in tested if name.name in names and kind != "Error"]:
            yield narrowed[0]
        elif isinstance(value, Caught):
            yield from [".".join(chain_of(each)) for each in value.types] or [""]
        elif isinstance(value, Parameter):
            decorators = source.decorators.get(source.scopes.around(value.function), ())
            handled = [arg for each in decorators if isinstance(each, Call) for arg in each.args]
            yield ".".join(chain_of(handled[0])) if handled else value.annotation.split(" ")[0]


def _is_error_text(source: Source, value: Value) -> bool:
    if isinstance(value, Call):
        if _DESCRIBING.fullmatch(snake(source.name(value))):
            return any(holds_exception(source, a) for a in value.args)
        value = value.callee
    while isinstance(value, Member) and not value.name.isidentifier():  # `error.args[0]`
        value = value.owner
    return (
        isinstance(value, Member)
        and snake(value.name) in _ERROR_TEXT
        and holds_exception(source, value.owner)
    )


def _is_upstream_body(source: Source, value: Value, depth: int = 0) -> bool:
    """`upstream.text`, `await reply.json()`, or a field of one."""
    if isinstance(value, Parameter):
        return _NAMED_BODY.fullmatch(snake(value.name)) is not None
    member = value.callee if isinstance(value, Call) else value
    if not isinstance(member, Member) or last_word(member.name) in _LABELS or depth > 4:
        return False
    if snake(member.name) in _BODIES and _is_upstream(source, member.owner):
        return True
    is_wording = member is value and (depth > 0 or mentions(member.name, _WORDING))
    found = source.flow.reach([member.owner]) if is_wording else ()
    return any(_is_upstream_body(source, each, depth + 1) for each in found)


def _is_upstream(source: Source, value: Value) -> bool:
    if last_word(name_of(value)) in ("request", "req") and not isinstance(value, Call):
        return False
    for found in source.flow.reach([value]):
        if isinstance(found, Call):
            *owners, name = source.flow.qualified(found)
            if name in _REQUESTS or mentions("_".join(owners), _CLIENTS):
                return not {"objects", "db", "cache"} & set(chain_of(found))
        elif isinstance(found, Parameter) and "Response" in found.annotation:
            return True
    return isinstance(value, Name | Member) and mentions(value.name, _UPSTREAMS)


RULE = Rule(
    code="TW005",
    name="upstream-detail-leak",
    summary="An upstream's body, an exception's text or a traceback in a response.",
    why="That text can hold keys, hosts and the operator's billing links, and helps no customer.",
    instead="Answer in your own words, and write that text to the log with the request's id.",
    bad="""\
try:
    reply = client.post(url)
except httpx.HTTPError as error:
    raise HTTPException(status_code=503, detail=str(error))
""",
    good="""\
try:
    reply = client.post(url)
except httpx.HTTPError as error:
    raise tellwhy.Failure("upstream_unavailable", detail=tellwhy.describe_failure(error))
""",
    check=check,
)
