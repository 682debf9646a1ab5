"""TW005: an upstream's body, an exception's text or a traceback in a response."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from msgspec.structs import replace
from tree_sitter import Node

from tellwhy_lint.facts.constants import codes_of
from tellwhy_lint.facts.errors import UNTYPED, holds_exception, is_exception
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
from tellwhy_lint.facts.responses import reports_failure, responses
from tellwhy_lint.facts.scopes import Scope
from tellwhy_lint.facts.source import Source
from tellwhy_lint.findings import EXEMPT, Finding, Helper, position
from tellwhy_lint.rules.rule import Rule, Violation
from tellwhy_lint.syntax.control_flow import ancestors, conditions
from tellwhy_lint.syntax.values import (
    Call,
    Caught,
    Definition,
    Imported,
    Member,
    Name,
    Parameter,
    Value,
)

_TRACEBACKS = vocabulary("format_exc format_exception format_exception_only format_tb format_stack")
_DESCRIBING = vocabulary("describe format message stringify serialize vars")
_VETTED = vocabulary("safe public friendly user customer client generic")
_ERROR_TEXT = vocabulary("message msg args stack strerror reason body stderr output orig dict read")
_BODIES = vocabulary("text content body data json read aread array_buffer aiter_bytes iter_content")
_REQUESTS = vocabulary("fetch post put patch request urlopen send axios got")
_CLIENTS = vocabulary("requests httpx client session http axios got upstream")
_UPSTREAMS = vocabulary("upstream provider response resp reply res")
_NAMED_BODY = re.compile(r"(raw_)?(upstream|provider)_(error_|response_)?(body|text)")
# Fields of a body that say what kind it is, not what the upstream wrote.
_LABELS = vocabulary("id code status type name length count")
# A parameter with such a name is passed on as it is, so what it holds is the caller's choice.
_PASSED_ON = vocabulary("body payload data content message msg detail details text json obj value")
_ERROR_WORDS = vocabulary("error errors err exception exc fail failure")
# Errors whose text the program, or a parser, wrote about the caller's own input.
_ABOUT_THE_INPUT = re.compile(
    r"^ValueError$|Valid|Invalid|Zod|Decode|Pars|Syntax|(?<!File)NotFound|BadRequest|Conflict|Exists|Unsupported|Not(?:Configured|Allowed)"
)
# Errors whose text comes from the runtime, a database or another server. "" is any error.
_FOREIGN = re.compile(
    r"""^(?:|any|unknown|Any|object|(?:Base)?Exception)$
    |^(?:Runtime|Key|Type|Index|Attribute|OS|IO|File\w+|URL)?Error$
    |API|Api|HTTP(?!Exception)|Http|Client|Connect|Request|Response|Timeout|Upstream|Provider|LLM
    |Gateway|Axios|Fetch|Network|Transport|Process|RateLimit|Authentication|OpenAI|Anthropic|Stripe
    |SQL|Database|Integrity|Operational|Prisma|Redis""",
    re.VERBOSE,
)
_ONLY_PARSES = re.compile(r"\{\s*(?:[\w ]+= )?(?:await )?[\w.]*(?:parse|json|validate\w*)\(.*\s*\}")
_INSTANCE_TEST = re.compile(
    r"(?:isinstance)?\((?P<name>[\w$]+)(?:,| instanceof) (?P<class>[\w.]+)\)"
)

_EXCEPTION = "An exception's text"


def check(source: Source) -> Iterator[Violation]:
    for response in source.facts(responses):
        if not response.bodies:
            continue
        scope = source.scopes.around(response.node)
        leaks = list(_leaks(source, response))
        real = [leak for leak in leaks if leak != EXEMPT and response.is_sent]
        if not real:
            if leaks:
                yield Violation(response.node, EXEMPT)
            elif _sends_a_parameter(source, response, scope):
                yield Violation(response.node, EXEMPT, Helper(scope.name, is_call=False))
        elif _hands_over_an_exception(source, response):
            # If the helper is not found, its name must tell whether it was written for errors.
            message = EXEMPT if mentions(response.helper, _ERROR_WORDS) else _message(real[0])
            yield Violation(response.node, message, Helper(response.helper, is_call=True))
        else:
            helper = Helper(scope.name, is_call=False) if _EXCEPTION in real else None
            yield Violation(response.node, _message(real[0]), helper)


def move_into_helpers(findings: list[Finding], helpers: list[Finding]) -> Iterator[Finding]:
    """A helper that leaks the exception that it is handed is reported, and its calls are not.

    `helpers` are the responses in such helpers, also those that are ignored.
    """
    by_name = defaultdict(list)
    for each in helpers:
        by_name[each.helper].append(each)
    calls: defaultdict[tuple[str, int], list[Finding]] = defaultdict(list)
    others = []
    for finding in findings:
        called = finding.helper if finding.helper and finding.helper.is_call else None
        if called and (found := by_name.get(Helper(called.name, is_call=False))):
            nearest = max(found, key=partial(_closeness, finding))
            calls[nearest.filename, nearest.span.row].append(finding)
        else:
            others.append(finding)
    for finding in others:
        callers = finding.helper and calls.get((finding.filename, finding.span.row))
        if callers and finding.message == EXEMPT:
            in_order = tuple(sorted(callers, key=position))
            yield replace(finding, message=_message(_EXCEPTION), calls=in_order)
        else:
            yield finding


def _closeness(call: Finding, helper: Finding) -> tuple[int, bool]:
    return len(posixpath.commonpath([call.filename, helper.filename])), helper.message != EXEMPT


def _message(leak: str) -> str:
    return f"{leak} is put into this response."


def _hands_over_an_exception(source: Source, response: Response) -> bool:
    """Whether a helper gets the exception itself, and nothing else that leaks."""
    call = source.reader.value(response.node)
    if not response.helper or not isinstance(call, Call):
        return False
    given = [*call.args, *(value for _, value in call.keywords)]
    others = [each for each in given if not _is_whole_exception(source, each)]
    rest = Response(response.node, response.statuses, others, response.is_error)
    return len(others) < len(given) and set(_leaks(source, rest)) <= {EXEMPT}


def _is_whole_exception(source: Source, value: Value) -> bool:
    return isinstance(value, Name) and holds_exception(source, value)


def _sends_a_parameter(source: Source, response: Response, scope: Scope) -> bool:
    """Whether this would leak if its function were handed an exception."""
    if scope in source.decorators or not scope.name or not response.is_sent:
        return False
    for value in source.flow.reach(response.bodies, inside=True):
        is_text = isinstance(value, Member) and snake(value.name) in _ERROR_TEXT
        for each in (
            source.flow.step(value.owner) if is_text and isinstance(value, Member) else [value]
        ):
            if isinstance(each, Parameter) and each.function == scope.node:
                could_be_one = each.annotation in UNTYPED and last_word(each.name) not in _PASSED_ON
                if could_be_one and each.name not in ("req", "request", "res", "code", "status"):
                    return True
    return False


def _leaks(source: Source, response: Response) -> Iterator[str]:
    # The helper decides for itself what to say about an exception that it is handed.
    bodies = [
        b for b in response.bodies if not (response.is_envelope and holds_exception(source, b))
    ]
    found = list(source.flow.reach(bodies, inside=True, stop=lambda v: name_of(v) == "Failure"))
    is_expected = None
    for value in found:
        name = snake(name_of(value))
        if name in _TRACEBACKS or (name == "stack" and isinstance(value, Member)):
            yield "A traceback"
        elif is_exception(source, value) or _is_error_text(source, value):
            if is_expected is None:
                is_expected = _is_meant_for_the_caller(source, response, found)
            yield EXEMPT if is_expected else _EXCEPTION
        elif _is_upstream_body(source, value) and reports_failure(source, response):
            yield "An upstream's body"


def _is_meant_for_the_caller(source: Source, response: Response, values: list[Value]) -> bool:
    """The program's own words are meant for the caller, and in a 4xx so are a parser's."""
    roots = {root for root in map(root_of, values) if isinstance(root, Name)}
    kinds = [kind for root in roots for kind in _classes(source, root)]
    if max(codes_of(source, response.statuses), default=400) >= 500:
        return bool(kinds) and all(_is_own(source, k) and not _FOREIGN.search(k) for k in kinds)
    return bool(kinds) and all(_ABOUT_THE_INPUT.search(k) or not _FOREIGN.search(k) for k in kinds)


def _is_own(source: Source, class_name: str) -> bool:
    """Whether the class is defined in this file, or imported by a path inside the project."""
    for binding in source.scopes.module.bindings.get(class_name, ()):
        match binding.read():
            case Definition():
                return True
            case Imported(module):
                return module.startswith((".", "@/", "~/"))
    return False


def _classes(source: Source, name: Name) -> Iterator[str]:
    """The classes of exception that a variable is known to hold here; "" for any."""
    for value in source.flow.step(name):
        if not is_exception(source, value):
            continue
        tests = (source.reader.text(test) for test, outcome in conditions(name.node) if outcome)
        tested = filter(None, map(_INSTANCE_TEST.fullmatch, tests))
        if narrowed := [test["class"] for test in tested if test["name"] == name.name]:
            yield narrowed[0]
        elif isinstance(value, Caught):
            named = [source.name(each) for each in value.types]
            yield from named or ["SyntaxError" if _guards_a_parse(source, name.node) else ""]
        elif isinstance(value, Parameter):
            decorators = source.decorators.get(source.scopes.around(value.function), ())
            handled = [arg for each in decorators if isinstance(each, Call) for arg in each.args]
            yield source.name(handled[0]) if handled else value.annotation


def _guards_a_parse(source: Source, use: Node) -> bool:
    """JavaScript cannot catch one kind of error, but a `try` may hold nothing except a parse."""
    clause = next((each for each in ancestors(use) if each.type == "catch_clause"), None)
    tried = clause.parent.child_by_field_name("body") if clause and clause.parent else None
    return tried is not None and _ONLY_PARSES.fullmatch(source.reader.text(tried)) is not None


def _is_error_text(source: Source, value: Value) -> bool:
    if isinstance(value, Call):
        if mentions(source.name(value), _DESCRIBING) and not mentions(source.name(value), _VETTED):
            return not source.redacts(value) and any(holds_exception(source, a) for a in value.args)
        value = value.callee
    while isinstance(value, Member) and not value.name.isidentifier():  # `error.args[0]`
        value = value.owner
    is_text = isinstance(value, Member) and snake(value.name) in _ERROR_TEXT
    return is_text and isinstance(value, Member) and holds_exception(source, value.owner)


def _is_upstream_body(source: Source, value: Value, depth: int = 0) -> bool:
    """`upstream.text`, `await reply.json()`, or a field of one."""
    if isinstance(value, Parameter):
        return _NAMED_BODY.fullmatch(snake(value.name)) is not None
    member = value.callee if isinstance(value, Call) else value
    if not isinstance(member, Member) or last_word(member.name) in _LABELS or depth > 4:
        return False
    if snake(member.name) in _BODIES and _is_upstream(source, member.owner):
        return True
    found = source.flow.reach([member.owner]) if member is value else ()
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
