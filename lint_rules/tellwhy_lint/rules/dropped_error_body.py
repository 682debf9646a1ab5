"""TW010: a failed call to an HTTP API is reported by its status alone, and its body is never read.

Code notices a failure in one of three ways: it tests the response's status, it handles an error
that carries the response, or it calls aiohttp's `raise_for_status`, whose error carries no body.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice

from tree_sitter import Node

from tellwhy_lint.facts.api_calls import HTTP_METHODS, clients_of, is_api_request, is_request
from tellwhy_lint.facts.constants import codes_of
from tellwhy_lint.facts.errors import handlers
from tellwhy_lint.facts.names import last_word, mentions, name_of, vocabulary
from tellwhy_lint.facts.scopes import Scope
from tellwhy_lint.facts.source import Source
from tellwhy_lint.facts.telemetry import Channel, emissions
from tellwhy_lint.rules.rule import Rule, Violation
from tellwhy_lint.settings import Settings
from tellwhy_lint.syntax.control_flow import ancestors, can_follow, contains, ends_in_exit, within
from tellwhy_lint.syntax.parsing import start_of
from tellwhy_lint.syntax.reader import children
from tellwhy_lint.syntax.values import Call, Items, Member, Name, Parameter

_STATUS = re.compile(rb"\.(?:ok|status|status_code|statusCode|is_success|is_\w{0,7}error)\b")
_STATUS_OF_AN_ERROR = re.compile(rb"\.response[?!]?\.status")
_READ_BEFORE_RAISING = re.compile(rb"(?s)\.(?:text|content|json|a?read)\b.{0,2000}raise_for_status")
_RAISER = re.compile(r"\b(\w+)\.raise_for_status\(")
_STATUS_FIELDS = vocabulary("status status_code statusCode statusText reason reason_phrase")
# What else a response or its error can be asked that gives nothing of the body.
_NOT_BODY = _STATUS_FIELDS | vocabulary("""
    ok is_success is_error is_client_error is_server_error headers url request method type code name
    redirected elapsed content_type close aclose release config message stack
""")
_RESPONSES = vocabulary("response resp res upstream")
_RESPONSE_TYPE = re.compile(r"(httpx2?|requests)\.Response|ClientResponse|AxiosResponse")
_SELF_EXPLAINING = {404, 405, 409, 410, 412, 413, 416}
# A branch for one of these knows what it means, unless it just repeats the number.
_WELL_KNOWN = {401, 403, 429}

_TESTS = {"if_statement", "elif_clause"}
_ACCESSES = {"attribute", "member_expression"}
_WRAPPERS = {"parenthesized_expression", "non_null_expression", "as_expression"}
_OPERATIONS = {"comparison_operator", "binary_expression", "boolean_operator"}
_NEGATIONS = {"not_operator", "unary_expression"}
_ASSIGNMENTS = {"assignment", "variable_declarator", "assignment_expression"}
# A function that uses one name this often is left alone, so that its cost stays bounded.
_MAX_USES = 300
_MESSAGE = "This reports that `{}` failed, and its body, which says why, is never read."


def check(source: Source) -> Iterator[Violation]:
    for node, name in (*_after_a_test(source), *_in_a_handler(source), *_raised_by_aiohttp(source)):
        own = source.scopes.around(node).own("call")
        calls = (source.reader.value(each) for each in own if each.end_byte <= node.end_byte)
        requests = [each for each in calls if isinstance(each, Call) and is_request(source, each)]
        if not requests or is_api_request(source, requests[-1]):
            yield Violation(node, _MESSAGE.format(name))


def _after_a_test(source: Source) -> Iterator[tuple[Node, str]]:
    """`if (!response.ok) throw new Error(...)`, and the other ways to write that."""
    for name, reads, uses in _tested_responses(source):
        statuses = _statuses(source, uses)
        branches = [
            branch
            for read in dict.fromkeys([*reads, *statuses])
            for branch in _failure_branches(source, read, statuses)
        ]
        reports = [report for branch in branches for report in _reports(source, branch, statuses)]
        if reports and not any(
            any(contains(branch, use) for branch in branches)
            or any(_run_together(use, report) for report in reports)
            for use in uses
            if _reaches_the_body(source, use)
        ):
            yield min(reports, key=start_of), name


def _in_a_handler(source: Source) -> Iterator[tuple[Node, str]]:
    """axios, httpx and requests raise an error that holds the response, and prints its status."""
    code = source.reader.source
    for handler in source.facts(handlers):
        tried = (handler.node.parent or handler.node).child_by_field_name("body") or handler.body
        types = set(map(source.name, handler.error.types))
        is_for_statuses = "HTTPStatusError" in types or (
            "HTTPError" in types and "raise_for_status" in source.reader.text(tried)
        )
        if not is_for_statuses and not _STATUS_OF_AN_ERROR.search(code, *handler.node.byte_range):
            continue
        uses = _uses(source, handler.name, handler.body) if handler.name.isidentifier() else []
        if _READ_BEFORE_RAISING.search(code, *tried.byte_range):
            continue
        # The handler can also take the body from the variable that the error came out of.
        raisers = _RAISER.findall(source.reader.text(tried))
        if any(
            _reaches_the_body(source, u) for n in raisers for u in _uses(source, n, handler.body)
        ):
            continue
        reads = [
            u for u in uses if _reaches_the_body(source, u) and not _is_only_printed(source, u)
        ]
        reads += (
            each for each in source.scopes.inside("raise", handler.body) if not children(each)
        )
        statuses = _statuses(source, uses)
        mentioned = [*statuses, *uses] if is_for_statuses else statuses
        for report in sorted(_reports(source, handler.body, statuses), key=start_of):
            if any(contains(report, each) for each in mentioned):
                # An error that is raised again on another path helps nobody on this one.
                if not any(
                    _access(source, each)[0] or _run_together(each, report) for each in reads
                ):
                    yield report, f"{handler.name}.response"
                break


def _raised_by_aiohttp(source: Source) -> Iterator[tuple[Node, str]]:
    for call in source.calls("raise_for_status".__eq__):
        match call.callee:
            case Member(Name(name) as response) if _is_from_aiohttp(source, response):
                if not any(
                    _run_together(use, call.node.parent or call.node)
                    for use in _uses(source, name, source.scopes.around(call.node).node)
                    if not contains(call.node, use) and _reaches_the_body(source, use)
                ):
                    yield call.node, name


def _tested_responses(source: Source) -> Iterator[tuple[str, list[Node], list[Node]]]:
    """Each response's name, the reads of its status that may be tests, and all its uses."""
    by_variable: defaultdict[tuple[Scope, str], list[tuple[Node, Name]]] = defaultdict(list)
    for hit in _STATUS.finditer(source.reader.source):
        read = source.root.descendant_for_byte_range(*hit.span())
        if read and read.type in _ACCESSES and _could_be_tested(read):
            match source.reader.value(read):
                case Member(Name(name, node) as variable):
                    by_variable[source.scopes.around(node), name].append((read, variable))
    for (scope, name), found in by_variable.items():
        # One function may use one name for several responses, so each binding counts alone.
        reads, uses = defaultdict(list), defaultdict(list)
        for read, variable in found if len(found) < _MAX_USES else ():
            if _is_response(source, variable):
                reads[_bound_at(source, variable.node)].append(read)
        if reads and len(all_uses := _uses(source, name, scope.node)) < _MAX_USES:
            for use in all_uses:
                uses[_bound_at(source, use)].append(use)
            yield from ((name, reads[bound], uses[bound]) for bound in reads)


def _could_be_tested(read: Node) -> bool:
    holders = (_TESTS, _WRAPPERS, _OPERATIONS, _NEGATIONS, _ASSIGNMENTS)
    return (parent := read.parent) is not None and any(parent.type in each for each in holders)


def _bound_at(source: Source, use: Node) -> int:
    bindings = source.scopes.lookup(source.reader.text(use), use)
    return max((each.node.start_byte for each in bindings), default=-1)


def _is_response(source: Source, variable: Name) -> bool:
    """Whether it holds what an HTTP client gave back, and not what we are about to send."""
    for origin in source.flow.reach([variable], stop=lambda each: isinstance(each, Call)):
        if isinstance(origin, Call):
            return is_request(source, origin) or (
                last_word(variable.name) in _RESPONSES
                and mentions(name_of(origin), HTTP_METHODS | {"fetch", "call", "retry"})
            )
        if isinstance(origin, Parameter):
            is_fetch_response = origin.annotation == "Response" and not source.is_python
            is_typed = is_fetch_response or _RESPONSE_TYPE.search(origin.annotation) is not None
            return is_typed or _follows_a_request(source, origin)
    return False


def _follows_a_request(source: Source, parameter: Parameter) -> bool:
    """`fetch(url).then((response) => ...)`"""
    arguments = parameter.function.parent
    match source.reader.value(arguments.parent if arguments else None):
        case Call(Member(Call() as request, "then")):
            return is_request(source, request)
    return False


def _is_from_aiohttp(source: Source, response: Name) -> bool:
    code = source.reader.source
    for origin in source.flow.step(response):
        if isinstance(origin, Parameter):
            return "ClientResponse" in origin.annotation
        if isinstance(origin, Call) and name_of(origin) in HTTP_METHODS:
            types = (
                each.annotation if isinstance(each, Parameter) else name_of(each)
                for each in clients_of(source, origin)
            )
            is_the_only_client = b"aiohttp" in code and not re.search(
                rb"httpx|import requests", code
            )
            return is_the_only_client or any("ClientSession" in each for each in types)
    return False


def _uses(source: Source, name: str, inside: Node) -> list[Node]:
    """Where a variable is read. That it is set, or is also the name of a field, does not count."""

    def is_read(node: Node) -> bool:
        if node.type not in ("identifier", "shorthand_property_identifier") or not node.parent:
            return False
        parent = node.parent
        if source.reader.text(node) != name or parent.type == "as_pattern_target":
            return False
        fields = ["name", "attribute", "parameter", *["left"] * (parent.type in _ASSIGNMENTS)]
        return "parameter" not in parent.type and node not in map(
            parent.child_by_field_name, fields
        )

    return list(islice(filter(is_read, source.find(name.encode(), inside)), _MAX_USES))


def _access(source: Source, use: Node) -> tuple[list[str], Node]:
    """The fields that are taken from a response or from an error's, and the whole expression."""
    fields = []
    while (parent := use.parent) and (parent.type in _ACCESSES or parent.type in _WRAPPERS):
        if parent.type in _ACCESSES:
            fields.append(source.reader.text(children(parent)[-1]))
        use = parent
    return fields[fields[:1] == ["response"] :], use


def _unpacked(source: Source, use: Node) -> set[str]:
    """The fields that `const { status, data } = response` takes."""
    fields, whole = _access(source, use)
    pattern = whole.parent.child_by_field_name("name") if whole.parent and not fields else None
    if pattern is None or pattern.type != "object_pattern":
        return set()
    return {source.reader.text(each).partition(":")[0] for each in children(pattern)}


def _statuses(source: Source, uses: list[Node]) -> list[Node]:
    """Each read of the status, and each use of a variable that was made from one."""
    accesses = (_access(source, use) for use in uses)
    reads = [whole for fields, whole in accesses if fields and fields[0] in _STATUS_FIELDS]
    reads += (use for use in uses if _unpacked(source, use) & _STATUS_FIELDS)
    sites = {
        next((up for up in ancestors(read) if up.type in _ASSIGNMENTS), None) for read in reads
    }
    for site in sorted(filter(None, sites), key=start_of):
        for binding in source.reader.bindings(site):
            later = _uses(source, binding.name, source.scopes.around(site).node)
            reads += (each for each in later if each.start_byte > site.end_byte)
    return reads[:_MAX_USES]


def _reaches_the_body(source: Source, use: Node) -> bool:
    """Whether the body is read here, or the response is handed to code that could read it."""
    fields, whole = _access(source, use)
    if fields:
        return fields[0] not in _NOT_BODY and fields[:2] != ["body", "cancel"]
    if unpacked := _unpacked(source, use):
        return not unpacked <= _NOT_BODY
    parent = whole.parent or whole
    if parent.type in _OPERATIONS:
        return _operator(source, parent) in ("or", "||", "??") and not _test_around(whole)
    if parent.type in ("conditional_expression", "ternary_expression"):
        return whole != children(parent)[source.is_python]
    if parent.type in (*_TESTS, *_NEGATIONS, "interpolation", "template_substitution"):
        return False
    return _callee_given(source, whole) not in ("isinstance", "hasattr", "isAxiosError", "type")


def _callee_given(source: Source, argument: Node) -> str:
    holder = argument.parent
    is_given = holder is not None and holder.type in ("arguments", "argument_list")
    return source.reader.callee_name(holder.parent) if is_given and holder and holder.parent else ""


def _is_only_printed(source: Source, use: Node) -> bool:
    """Python's errors print as their status, in a log line and as the cause of another alike."""
    if not source.is_python or not (parent := use.parent) or parent.type == "attribute":
        return False
    is_logged = parent.parent in source.facts(_log_lines)
    is_cause = parent.child_by_field_name("cause") == use
    return is_logged or is_cause or _callee_given(source, use) in ("str", "repr")


def _test_around(node: Node) -> Node | None:
    """The `if` whose condition holds this node."""
    for parent in ancestors(node):
        if parent.type in _TESTS:
            return parent if parent.child_by_field_name("condition") == node else None
        node = parent
    return None


def _failure_branches(source: Source, read: Node, statuses: Sequence[Node]) -> list[Node]:
    """The statements that run when this read of the status finds a failure."""
    if not (test := _test_around(read)):
        return []
    consequence = test.child_by_field_name("consequence") or test
    repeats_it = any(contains(consequence, each) for each in statuses)
    understood = _SELF_EXPLAINING if repeats_it else _SELF_EXPLAINING | _WELL_KNOWN
    is_failure = _is_true_on_failure(source, read, test, understood)
    if is_failure is not False:
        return [consequence] if is_failure else []
    whole = test.parent if test.type == "elif_clause" and test.parent else test
    if arms := whole.children_by_field_name("alternative"):
        return [arm for arm in arms if arm.type == "else_clause"]
    rest = children(whole.parent) if ends_in_exit(consequence) else []
    return [each for each in rest if each.start_byte > whole.start_byte]


def _is_true_on_failure(
    source: Source, read: Node, test: Node, understood: set[int]
) -> bool | None:
    """None if the test is about something else, or about a status that is `understood`."""
    field, node = name_of(source.reader.value(read)), read
    is_flag = field in ("ok", "is_success") or field.endswith("error")
    outcome = field.endswith("error") if is_flag else None
    while (parent := node.parent) and parent != test:
        operator = _operator(source, parent)
        if parent.type in _WRAPPERS:
            pass
        elif outcome is None:
            if (
                parent.type not in _OPERATIONS
                or (outcome := _compare(source, parent, node, understood)) is None
            ):
                return None
        elif parent.type in _NEGATIONS or re.search(
            "(==|is) [Ff]alse$", source.reader.text(parent)
        ):
            outcome = not outcome
        elif operator in ("and", "&&"):
            # `ok and X` is also false without a failure, and `failed and X` may know more.
            others = [source.reader.text(each) for each in children(parent) if each != node]
            is_about_status = all(_STATUS.search(each.encode()) for each in others)
            if not is_about_status and (not outcome or any(".headers" in each for each in others)):
                return None
        elif operator not in ("or", "||"):
            return None
        node = parent
    return outcome


def _compare(source: Source, comparison: Node, read: Node, understood: set[int]) -> bool | None:
    operands = children(comparison)
    index = operands.index(read)
    left, right = operands[index : index + 2] if operands[index + 1 :] else operands[index - 1 :]
    operator = source.reader.source[left.end_byte : right.start_byte].decode().strip()
    if right == read:
        operator = operator.translate(str.maketrans("<>", "><"))
    other = source.reader.value(left if right == read else right)
    if not (codes := codes_of(source, other.items if isinstance(other, Items) else [other])):
        return None
    if operator.startswith(">"):
        return True if max(codes) > 200 or operator == ">" else None
    if operator.startswith("<"):
        return False if 200 < min(codes) <= 400 else None
    is_equal = operator in ("==", "===", "in", "is")
    if min(codes) < 300:
        return not is_equal
    return True if is_equal and max(codes) >= 400 and not codes <= understood else None


def _operator(source: Source, operation: Node) -> str:
    return source.reader.text(operation.child_by_field_name("operator"))


def _reports(source: Source, branch: Node, statuses: Sequence[Node]) -> Iterator[Node]:
    """What tells of the failure: a `raise`, a log line, or a result with a status or an error."""
    results = (
        each
        for each in source.scopes.inside("return", branch)
        if any(contains(each, status) for status in statuses)
        or re.search("(?i)error|reject", source.reader.text(each))
    )
    logs = within(source.facts(_log_lines), branch)
    # A test of the status further in has its own say about what stands under it.
    inner = (test for test in map(_test_around, statuses) if test and contains(branch, test))
    arms = [test.child_by_field_name("consequence") or test for test in inner]
    for report in (*source.scopes.inside("raise", branch), *logs, *results):
        if not any(
            contains(arm, report) and not _tests_for_any_failure(source, arm) for arm in arms
        ):
            yield report


def _tests_for_any_failure(source: Source, arm: Node) -> bool:
    condition = source.reader.text((arm.parent or arm).child_by_field_name("condition"))
    return not re.search(r"[^!<>]==| in |<", condition)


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


def advise(is_python: bool, settings: Settings) -> str:
    if is_python:
        return "Read the response's text, and put it into the error or log line beside the status."
    return "Put `await response.text()`, or with axios `response.data`, beside the status."


RULE = Rule(
    code="TW010",
    name="dropped-error-body",
    summary="A failed call to an API that is reported by its status alone, with its body unread.",
    why="Only the body says why: a spent key and a passing outage can have the same status.",
    instead="Read the body, and put it into the error or log line beside the status.",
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
    advise=advise,
    is_default=False,
)
