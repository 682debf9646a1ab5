"""TW010: a failed call to an HTTP API is reported by its status alone, and its body is never read.

Code notices a failure in one of three ways: it tests the response's status, it handles an error
that carries the response, or it calls aiohttp's `raise_for_status`, whose error carries no body.
"""

import re
from bisect import bisect_left
from collections.abc import Iterator
from itertools import islice

from tree_sitter import Node

from tellwhy_lint.facts.api_calls import HTTP_METHODS, is_api_request, is_request
from tellwhy_lint.facts.constants import tests_for_failure
from tellwhy_lint.facts.errors import guarded_by, handlers
from tellwhy_lint.facts.names import last_word, mentions, name_of, vocabulary
from tellwhy_lint.facts.source import Source
from tellwhy_lint.facts.telemetry import Channel, emissions
from tellwhy_lint.rules.rule import Rule, Violation
from tellwhy_lint.syntax.control_flow import ancestors, can_follow, contains, ends_in_exit, within
from tellwhy_lint.syntax.parsing import start_of
from tellwhy_lint.syntax.reader import children
from tellwhy_lint.syntax.values import Call, Member, Name, Parameter

_TESTED = re.compile(r"(?<![\w$.])([\w$]+)(\.(?:ok|status\w*|is_\w+)\b)?")
_FIELD = re.compile(rb"(?:[?!]?\.response\b)?(?:[?!]?\.(body\??\.cancel|\w+))?")
# What a response or its error can be asked that gives nothing of the body.
_NOT_BODY = re.compile(
    rb"status\w*|reason\w*|ok|is_\w+|headers|url|request|method|type|code|name|redirected|elapsed"
    rb"|content_type|a?close|release|config|message|stack|raise_for_status|.*cancel"
)
_ONLY_LOOKED_AT = vocabulary("""
    if_statement parenthesized_expression not_operator unary_expression binary_expression
    boolean_operator comparison_operator interpolation template_substitution as_pattern_target
""")
_RESPONSE_TYPE = re.compile(r"(httpx2?|requests)\.Response|ClientResponse|AxiosResponse")
# A branch for one of these statuses knows what went wrong.
_UNDERSTOOD = re.compile(r"(?:==|in) ?[(\[]?(?:40[13459]|41[0236]|429)\b")
_MAX_USES, _MAX_CALLS_BACK = 300, 40
_MESSAGE = "This reports that `{}` failed, and its body, which says why, is never read."


def check(source: Source) -> Iterator[Violation]:
    for node, name in (*_after_a_test(source), *_in_a_handler(source), *_raised_by_aiohttp(source)):
        own = source.scopes.around(node).own("call")
        end = bisect_left(own, node.end_byte, key=start_of)
        calls = map(source.reader.value, own[max(end - _MAX_CALLS_BACK, 0) : end])
        requests = [each for each in calls if isinstance(each, Call) and is_request(source, each)]
        if not requests or is_api_request(source, requests[-1]):
            yield Violation(node, _MESSAGE.format(name))


def _after_a_test(source: Source) -> Iterator[tuple[Node, str]]:
    """`if (!response.ok) throw new Error(...)`, and the other ways to write that."""
    done = set()
    for test in (each.parent for each in source.find(b"if") if each.type in ("if", "elif")):
        condition = test.child_by_field_name("condition") if test else None
        text = source.reader.text(condition)
        fails = tests_for_failure(text)
        if not test or not condition or fails is None or (fails and _UNDERSTOOD.search(text)):
            continue
        if not (response := _tested_response(source, condition)):
            continue
        bound, branches = _bound_at(source, response.node), _failure_branches(test, fails)
        reports = [each for branch in branches for each in _reports(source, branch)]
        reads = _reads(source, response.name, source.scopes.around(test).node)
        if (
            reports
            and bound not in done
            and not any(
                any(contains(branch, read) for branch in branches) or _run_together(read, report)
                for read in reads
                for report in reports
                if _bound_at(source, read) == bound
            )
        ):
            done.add(bound)
            yield min(reports, key=start_of), response.name


def _in_a_handler(source: Source) -> Iterator[tuple[Node, str]]:
    """axios, httpx and requests raise an error that holds the response, and prints its status."""
    for handler in source.facts(handlers):
        tried, name = source.reader.text(guarded_by(handler.node)), re.escape(handler.name)
        types = set(map(source.name, handler.error.types))
        raisers = re.findall(r"(\w*)\.raise_for_status\(", tried)
        is_typed = "HTTPStatusError" in types or (
            "HTTPError" in types
            and raisers
            and "StatusError" not in source.reader.text(handler.node.parent)
        )
        named = rf"\b{name}\b" if is_typed else rf"\b{name}\??\.response[?!]?\.status"
        reports = [
            r for r in _reports(source, handler.body) if re.search(named, source.reader.text(r))
        ]
        if not name or not reports or re.search(r"(?s)\.(text|json|a?read)\b.*raise_for", tried):
            continue
        report = min(reports, key=start_of)
        reads = [
            r
            for each in {handler.name, *raisers} - {""}
            for r in _reads(source, each, handler.body)
        ]
        fields = [r for r in reads if source.reader.source.startswith((b".", b"?."), r.end_byte)]
        # Python's errors print as their status alone, so only a bare `raise` hands one on.
        raises = (
            each for each in source.scopes.inside("raise", handler.body) if not children(each)
        )
        handed_on = raises if source.is_python else reads
        if not fields and not any(_run_together(each, report) for each in handed_on):
            yield report, f"{handler.name}.response"


def _raised_by_aiohttp(source: Source) -> Iterator[tuple[Node, str]]:
    if source.has_text(b"aiohttp") and not re.search(
        rb"httpx|import requests", source.reader.source
    ):
        for call in source.calls("raise_for_status".__eq__):
            match call.callee:
                case Member(Name(name) as response) if _is_response(source, response):
                    reads = _reads(source, name, source.scopes.around(call.node).node)
                    if not any(can_follow(each, call.node) for each in reads):
                        yield call.node, name


def _tested_response(source: Source, condition: Node) -> Name | None:
    """The response whose status this tests, also through a variable that holds the status."""
    for name, field in _TESTED.findall(source.reader.text(condition))[:10]:
        variable = Name(name, next(source.find(name.encode(), condition)))
        owners = (each.owner for each in source.flow.step(variable) if isinstance(each, Member))
        for each in [variable] if field else owners:
            if isinstance(each, Name) and _is_response(source, each):
                return each
    return None


def _is_response(source: Source, variable: Name) -> bool:
    """Whether it holds what an HTTP client gave back, and not what we are about to send."""
    for origin in source.flow.reach([variable], stop=lambda each: isinstance(each, Call)):
        if isinstance(origin, Call):
            return is_request(source, origin) or (
                last_word(variable.name) in ("response", "resp", "res", "upstream")
                and mentions(name_of(origin), HTTP_METHODS | {"fetch", "call", "retry"})
            )
        if isinstance(origin, Parameter):
            arguments = origin.function.parent
            match source.reader.value(arguments.parent if arguments else None):
                case Call(Member(Call() as request, "then")):
                    return is_request(source, request)
            is_from_fetch = origin.annotation == "Response" and not source.is_python
            return is_from_fetch or _RESPONSE_TYPE.search(origin.annotation) is not None
    return False


def _bound_at(source: Source, use: Node) -> int:
    """One function may use one name for several responses, so each binding counts alone."""
    bindings = source.scopes.lookup(source.reader.text(use), use)
    return max((each.node.start_byte for each in bindings), default=-1)


def _reads(source: Source, name: str, inside: Node) -> Iterator[Node]:
    """Where the body is read, or the response is handed to code that could read it."""
    for use in islice(source.find(name.encode(), inside), _MAX_USES):
        is_variable = use.type in ("identifier", "shorthand_property_identifier")
        if not is_variable or source.reader.text(use) != name or not (parent := use.parent):
            continue
        part, around = parent.child_by_field_name, source.reader.text(parent.parent)
        if use in (part("name"), part("left"), part("attribute")) or "parameter" in parent.type:
            continue
        if (found := _FIELD.match(source.reader.source, use.end_byte)) and (field := found[1]):
            is_read = not _NOT_BODY.fullmatch(field)
        elif (pattern := part("name")) and pattern.type == "object_pattern":
            is_read = not all(_NOT_BODY.match(each.text or b"") for each in children(pattern))
        else:
            holder = (
                parent.parent if parent.type == "member_expression" and parent.parent else parent
            )
            is_read = holder.type not in _ONLY_LOOKED_AT and not re.match(
                r"[\w.]*\bis\w+\(", around
            )
        if is_read and use != part("parameter"):
            yield use


def _failure_branches(test: Node, fails: bool) -> list[Node]:
    consequence = test.child_by_field_name("consequence") or test
    whole = test.parent if test.type == "elif_clause" and test.parent else test
    if fails or (arms := whole.children_by_field_name("alternative")):
        return [consequence] if fails else [arm for arm in arms if arm.type == "else_clause"]
    rest = children(whole.parent) if ends_in_exit(consequence) else []
    return [each for each in rest if each.start_byte > whole.start_byte]


def _reports(source: Source, branch: Node) -> Iterator[Node]:
    """What tells of the failure: a `raise`, a log line, or a result with a status or an error."""
    returns = source.scopes.inside("return", branch)
    results = [
        r for r in returns if re.search(r"(?i)error|reject|\.status(?!\()", source.reader.text(r))
    ]
    logs = set(within(source.facts(_log_lines), branch)) & set(source.scopes.inside("call", branch))
    for report in (*source.scopes.inside("raise", branch), *logs, *results):
        tests = (up.child_by_field_name("condition") for up in ancestors(report))
        if not any(
            t and contains(branch, t) and _UNDERSTOOD.search(source.reader.text(t)) for t in tests
        ):
            yield report


def _log_lines(source: Source) -> Iterator[Node]:
    logs = [each.node for each in source.facts(emissions) if each.channel is Channel.LOG]
    read = (each for each in logs if source.reader.callee_name(each) not in ("debug", "trace"))
    yield from sorted([*read, *source.call_nodes("print".__eq__)], key=start_of)


def _run_together(use: Node, report: Node) -> bool:
    """Whether one pass through the code can come to both."""
    for parent in ancestors(report):
        if parent.type == "try_statement" and contains(tried := children(parent)[0], report):
            if contains(parent, use) and not contains(tried, use):
                return True
    if use.start_byte < report.end_byte:
        return contains(report, use) or can_follow(use, report)
    return report.type in ("call", "call_expression") and can_follow(report, use)


RULE = Rule(
    code="TW010",
    name="dropped-error-body",
    summary="A failed call to an API that is reported by its status alone, with its body unread.",
    why="Only the body says why: a spent key and a passing outage can have the same status.",
    instead="Put `await response.text()`, or with axios `response.data`, beside the status.",
    in_python="Read the response's text, and put it into the error or log line beside the status.",
    bad="""\
reply = httpx.post(url, json=job)
if reply.is_error:
    raise JobFailed(f"The gateway answered {reply.status_code}.")
""",
    good="""\
reply = httpx.post(url, json=job)
if reply.is_error:
    raise tellwhy.failure_from_response(reply.status_code, reply.content, reply.headers)
""",
    check=check,
    is_default=False,
)
