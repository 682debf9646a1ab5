"""Everything that a file sends or raises as a response, and whether it reports a failure."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from tree_sitter import Node

from tellwhy_lint.facts.constants import codes_of, has_error_body, tests_for_failure
from tellwhy_lint.facts.errors import holds_exception
from tellwhy_lint.facts.frameworks import (
    STATUS_KEYS,
    Response,
    could_respond,
    is_from_context,
    is_response_class,
    is_response_object,
    response_of,
    statuses_by_name,
)
from tellwhy_lint.facts.helpers import find_helpers, http_error_classes, response_by_helper
from tellwhy_lint.facts.names import chain_of, last_word, name_of, snake, vocabulary
from tellwhy_lint.facts.scopes import Scope
from tellwhy_lint.facts.source import Source
from tellwhy_lint.facts.streams import events
from tellwhy_lint.syntax.control_flow import ancestors, block_of, conditions
from tellwhy_lint.syntax.values import Call, Choice, Items, Literal, Name, Record, Value

_ROUTES = vocabulary("""
    get post put patch delete head options route api_route errorhandler app_errorhandler
    exception_handler before_request
""")
_BODY_NAMES = vocabulary("""
    body payload data content result response resp reply error err message msg detail text json out
""")
_LAMBDA_KEYS = vocabulary("""
    statusCode statusDescription body headers multiValueHeaders cookies isBase64Encoded ...
""")
# Most of what a program raises: a built-in error that is given a string and nothing else.
_PLAIN_ERROR = re.compile(
    rb"""(?s)(?:raise\ |throw\ )?(?:new\ )?(?:Value|Type|Runtime|Key|Import|NotImplemented)?
        (?:Error|Exception)(?:\(\s*(?:f?(?:"(?!\d)[^"]*"|'(?!\d)[^']*'|`[^`]*`)\s*)*,?\s*\))?;?""",
    re.VERBOSE,
)
_WRITTEN = rb"(?i:status|http_?[sc]|code|body|data|content|text)\w{0,12}"
_WRITES = [
    re.compile(rb"\." + _WRITTEN + rb"\s*[:=][^=]"),
    re.compile(rb"\[." + _WRITTEN + rb".\]\s*=[^=]"),
]
_MAY_BE_A_STATUS = re.compile(rb"\d\d\d|[A-Z]{3}|tatus|code|jsonify")
_STATUS_FIELD = re.compile(rb"tatus|TATUS|ode\b|ODE\b")
_LAMBDA_HANDLER = re.compile(rb"(?i)\b(?:lambda_?)?handler\b ?[=(:]|\(event[,:)]")
_RECORDS = ("object", "dictionary")
_MAX_HELPER_DEPTH = 3
_SETS_STATUS = re.compile(r"(?:\w+\.)?set\.status\b|reply\.(?:code|status)\(")
_VIEW_CLASS = re.compile(r"(MethodView|Resource)$")


def responses(source: Source) -> Iterator[Response]:
    source.add_helpers(http_error_classes(source))
    direct = [*_calls(source), *_writes(source)]
    direct += [*_returns(source, direct), *_lambda_results(source), *events(source)]
    found = _merge([*direct, *_helper_calls(source, direct)])
    changed = found
    for _ in range(_MAX_HELPER_DEPTH):
        helpers = find_helpers(source, changed, with_builders=changed is found)
        if helpers.items() <= source.own_helpers.items():
            break
        source.add_helpers(helpers)
        calls = list(_helper_calls(source, direct))
        found, callers = _merge([*direct, *calls]), {source.scopes.around(c.node) for c in calls}
        changed = [each for each in found if source.scopes.around(each.node) in callers]
    return iter(found)


def _calls(source: Source) -> Iterator[Response]:
    raised: dict[Value, Node] = {}
    for node in source.nodes["raise"]:
        if _PLAIN_ERROR.fullmatch(source.reader.source, *node.byte_range):
            continue
        error = source.reader.read_inner(node)
        raised |= dict.fromkeys(error.options if isinstance(error, Choice) else [error], node)
    helpers = source.settings.envelope_names
    named = [
        call
        for node in source.call_nodes(lambda name: could_respond(name) or snake(name) in helpers)
        if not _PLAIN_ERROR.fullmatch(source.reader.source, *node.byte_range)
        and isinstance(call := source.reader.value(node), Call)
    ]
    for value in dict.fromkeys([*raised, *named]):
        if isinstance(value, Call):
            if response := _asgi(value) or response_of(source, value, is_raised=value in raised):
                yield response
        elif name_of(value)[:1].isupper():  # `raise BadGateway`
            yield Response(raised[value], [value])
        elif isinstance(value, Record):
            yield Response(raised[value], _fields(value, STATUS_KEYS))
    for decorators in source.decorators.values():
        for call in decorators:
            if isinstance(call, Call) and snake(name_of(call)) in _ROUTES:
                yield Response(call.node, _fields(Record(call.keywords), STATUS_KEYS))


def _asgi(call: Call) -> Response | None:
    match call.args:
        case [Record([("type", Literal(str(kind))), *_]) as message] if "http.response." in kind:
            return _described(call.node, message)
    return None


def _described(node: Node, record: Record) -> Response:
    bodies = _fields(record, frozenset({"body", "json_body"}))
    return Response(node, _fields(record, STATUS_KEYS), bodies)


def _fields(record: Record, keys: frozenset[str]) -> list[Value]:
    return [value for key, value in record.fields if snake(key) in keys]


def _writes(source: Source) -> Iterator[Response]:
    """`response.status_code = 502`, `ctx.body = ...`, and the status of an exception class."""
    code = source.reader.source
    for site, target in source.member_writes if any(each.search(code) for each in _WRITES) else ():
        key, owner = snake(target.name), target.owner
        if key == "status" and name_of(owner) == "set" and is_from_context(source, owner):
            yield Response(site, statuses_by_name(source, source.reader.field(site, "right")))
        elif key in STATUS_KEYS and _has_a_status(source, owner):
            yield Response(site, [source.reader.field(site, "right")])
        elif key in ("body", "data", "content", "text") and _is_being_built(source, owner):
            yield Response(site, [], [source.reader.field(site, "right")])
    for scope in source.scopes.all:
        if (
            scope.is_class
            and _STATUS_FIELD.search(code, scope.node.start_byte, scope.end)
            and is_response_class(source, scope.node)
        ):
            for name, bindings in scope.bindings.items():
                if snake(name).removeprefix("default_") in STATUS_KEYS:
                    yield from (Response(each.node, [each.read()]) for each in bindings)


def _has_a_status(source: Source, owner: Value) -> bool:
    if isinstance(owner, Name) and owner.name in ("self", "this"):
        home = source.scopes.class_around(owner.node)
        return home is not None and is_response_class(source, home.node)
    names = map(name_of, source.flow.reach([owner]))
    is_error = any(last_word(name) in ("err", "error", "exc", "exception") for name in names)
    return is_error or is_response_object(source, owner) or holds_exception(source, owner)


def _is_being_built(source: Source, owner: Value) -> bool:
    if not source.is_python:
        return chain_of(owner) in (["ctx"], ["ctx", "response"])
    made = [each for each in source.flow.step(owner) if isinstance(each, Call)]
    return any(source.name(each) in ("Response", "HttpResponse", "make_response") for each in made)


def _returns(source: Source, found: list[Response]) -> Iterator[Response]:
    """Whatever a route returns, and from any function a body together with its status."""
    routes = {scope for scope in source.scopes.all if is_route(source, scope)}
    # Elysia and Fastify send what a handler returns after it has set the status.
    setters = (each.node for each in found if not each.bodies)
    routes |= {
        source.scopes.around(n) for n in setters if _SETS_STATUS.match(source.reader.text(n))
    }
    for node in source.nodes["return"]:
        in_route = bool(routes) and source.scopes.around(node) in routes
        code = source.reader.source[node.start_byte : node.end_byte]
        is_pair = b"," in code and node.children[1].type in ("expression_list", "tuple")
        names_502 = b"502" in code or b"BAD_GATEWAY" in code
        if in_route or names_502 or (is_pair and _MAY_BE_A_STATUS.search(code)):
            result = source.reader.read_inner(node)
            for arm in result.options if isinstance(result, Choice) else [result]:
                yield from _returned(source, node, arm, in_route)


def _returned(source: Source, node: Node, result: Value, in_route: bool) -> Iterator[Response]:
    match result:
        case Items([body, status, *rest]) if source.is_python and len(rest) < 2:
            first, second = codes_of(source, [body]), codes_of(source, [status])
            is_body = not isinstance(body, Name) or last_word(body.name) in _BODY_NAMES
            if first and not second:
                yield Response(node, [body], [status] if in_route else [])
            elif in_route or name_of(body) == "jsonify" or (is_body and second and not first):
                yield Response(node, [status], [body])
            return
        # `return { status: 502, message }` classifies a failure for its caller to send.
        case Record() if not in_route and _fields(result, _BODY_NAMES):
            yield Response(node, _fields(result, STATUS_KEYS))
    if in_route:
        yield Response(node, [], [result])


def _lambda_results(source: Source) -> Iterator[Response]:
    """A serverless handler gives `{statusCode, body}`, and so does many an HTTP client."""
    for key in source.find(b"statusCode"):
        node = next((up for up in islice(ancestors(key), 3) if up.type in _RECORDS), None)
        record = source.reader.value(node)
        if not node or not isinstance(record, Record) or "statusCode" not in dict(record.fields):
            continue
        if _LAMBDA_KEYS.issuperset(dict(record.fields)):
            response = _described(node, record)
            if _LAMBDA_HANDLER.search(source.reader.source) or (
                response.bodies and codes_of(source, response.statuses)
            ):
                yield response


def is_route(source: Source, scope: Scope) -> bool:
    for decorator in source.decorators.get(scope, ()):
        *owner, name = chain_of(decorator)
        is_mock = name == "patch" and (not owner or "mock" in owner)
        if snake(name) in _ROUTES and not is_mock:
            return True
    home = scope.parent
    if home and home.is_class and scope.name in _ROUTES:
        return any(_VIEW_CLASS.search(name_of(base)) for base in source.reader.bases(home.node))
    return False


def _helper_calls(source: Source, direct: list[Response]) -> Iterator[Response]:
    calls = [each for each in source.helper_calls() if not each[1].is_http_error]
    found = [response_by_helper(call, helper) for call, helper in calls if helper.responds]
    if builders := [each for each in calls if not each[1].responds]:
        bodies = (each.bodies for each in (*direct, *found))
        sent = {value for each in bodies for value in source.flow.reach(each, inside=True)}
        found += (response_by_helper(call, helper) for call, helper in builders if call in sent)
    return iter(found)


def _merge(found: list[Response]) -> list[Response]:
    """`make_response(jsonify(body), 400)` is one response, not two."""
    by_node: dict[int, Response] = {}
    for response in found:
        if first := by_node.get(response.node.id):
            _absorb(first, response)
        else:
            by_node[response.node.id] = replace(response, bodies=list(response.bodies))
    for response in list(by_node.values()):
        for body in response.bodies if response.node.id in by_node else ():
            if isinstance(body, Call) and body.node != response.node:
                if inner := by_node.pop(body.node.id, None):
                    if inner.bodies or inner.is_envelope:
                        response.bodies[response.bodies.index(body)] = Value()
                    _absorb(response, inner)
    return list(by_node.values())


def _absorb(response: Response, other: Response) -> None:
    response.statuses = [*response.statuses, *other.statuses]
    response.bodies += other.bodies
    response.codes += other.codes
    response.is_error |= other.is_error
    response.is_envelope |= other.is_envelope


# A route that tries out a connection or a key is there to show why that failed.
_TRIAL = re.compile(r"(?:^|_)(?:test|probe|debug|diagnos[a-z]+)(?:_|$)")
_PATH = re.compile(rb"""[@\w.]*\(\s*["'`]([\w/:{}<>.-]+)""")
_CHECK = re.compile(r"(?:^|_)(?:verify|validate|check)")


def reports_failure(source: Source, response: Response) -> bool:
    if response.is_error:
        return True
    if codes := status_codes(source, response):
        return max(codes) >= 400
    if has_error_body(source, response.bodies):
        return True
    for test, outcome in conditions(response.node):
        if (fails := tests_for_failure(source.reader.text(test))) is not None:
            return fails == outcome
    return False


def is_a_trial(source: Source, response: Response) -> bool:
    title = title_of(source, response)
    is_result = not response.is_error and max([0, *status_codes(source, response)]) < 400
    return bool(_TRIAL.search(title) or (is_result and _CHECK.search(title)))


def title_of(source: Source, response: Response) -> str:
    """The words that name a response's route: in its functions, its path and its file."""
    scopes = [each for each in source.scopes.around(response.node).chain() if each.parent]
    holders = (each.node.parent for each in scopes if each.node.parent != source.root)
    hits = (_PATH.match(source.reader.source, up.start_byte) for up in holders if up)
    paths = (hit[1].decode() for hit in hits if hit)
    return snake(" ".join([*(each.name for each in scopes), *paths, source.path[-30:]]))


def status_codes(source: Source, response: Response) -> set[int]:
    """Its possible statuses. `res.writeHead(500)` counts for a `res.end(body)` beside it."""
    if codes := codes_of(source, response.statuses).union(response.codes):
        return codes
    [setters] = source.facts(_status_setters)
    return setters.get(block_of(response.node).id, set())


def _status_setters(source: Source) -> Iterator[dict[int, set[int]]]:
    codes: dict[int, set[int]] = defaultdict(set)
    for response in source.facts(responses):
        if not response.bodies and (found := codes_of(source, response.statuses)):
            codes[block_of(response.node).id] |= found
    yield codes
