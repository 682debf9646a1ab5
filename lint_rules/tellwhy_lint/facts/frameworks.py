"""How the web frameworks spell a response in a call."""

import re
from dataclasses import dataclass, field
from functools import lru_cache

from tree_sitter import Node

from tellwhy_lint.facts.constants import code_of, codes_of
from tellwhy_lint.facts.names import (
    chain_of,
    last_word,
    mentions,
    name_of,
    root_of,
    snake,
    vocabulary,
)
from tellwhy_lint.facts.source import Source
from tellwhy_lint.syntax import values as ir
from tellwhy_lint.syntax.control_flow import ancestors


@dataclass(slots=True)
class Response:
    """Something sent or raised. Of an exception that no framework sends, only the status counts.

    `codes` are the statuses that a helper fixes, if this is a call of one.
    """

    node: Node
    statuses: list[ir.Value] = field(default_factory=list)
    bodies: list[ir.Value] = field(default_factory=list)
    is_error: bool = False
    is_envelope: bool = False
    codes: tuple[int, ...] = ()


STATUS_KEYS = vocabulary("status status_code http_status http_status_code http_code code")
_NOT_BODY = STATUS_KEYS | vocabulary("""
    headers media_type content_type mimetype charset background dumps safe encoder json_dumps_params
    request log_message retry_after
""")
_FOR_THE_OPERATOR = vocabulary("detail cause")

_RESPONSE_CLASS = re.compile(
    r"((OR|U)?JSON|Json|HTML|PlainText|Streaming(Http)?|EventSource|Next|Http|HTTP)?Response"
    r"|HttpResponse(?!.*Redirect)\w+|make_response|json_response|jsonify"
)
_ERROR_RESPONSE_CLASS = re.compile(r"HttpResponse(BadRequest|Forbidden|NotFound|Gone|ServerError)")
_HTTP_ERROR = re.compile(r"\w*H(TTP|ttp)Exception|HttpError|APIException|abort|create(Http)?Error")
_HTTP_ERROR_MODULES = vocabulary("""
    werkzeug rest_framework aiohttp.web django.http tornado.web litestar sanic falcon
    @nestjs/common http-errors @hapi/boom boom
""")
_LIBRARIES = {each.partition(".")[0] for each in _HTTP_ERROR_MODULES}
_RESPONSE_TYPE = re.compile(r"(Response|Reply)\b")
_STATUS_LIKE = re.compile(r"[A-Z]{2}|^[A-Z]|(?i:status|code|gateway|opt|init)")
_HTTP_CLIENTS = vocabulary("httpx httpx2 requests urllib3 responses respx")

_STATUS_METHODS = vocabulary("""
    status send_status code write_head set_status send_response send_response_only start_response
""")
_BODY_METHODS = vocabulary("json jsonp send end write text html body finish send_json send_text")
RESPONSE_NAMES = vocabulary("res resp rsp response reply ctx")

_RESPONDING = vocabulary("""
    error errors err exception exc fail failure fault abort problem reject refuse respond response
    reply answer send json render next throw raise gateway
""")
_HANDS_ON = vocabulary("return_statement yield arrow_function pair arguments argument_list")
_NOT_RESPONDING = vocabulary("""
    is has should can log logger record track count observe report assert expect mock fake get parse
    classify describe handler errorhandler register add on to check format append capture retry
""")


@lru_cache(maxsize=50_000)
def could_respond(name: str) -> bool:
    first, last = snake(name).partition("_")[0], last_word(name)
    is_named = mentions(name, _RESPONDING) and first not in _NOT_RESPONDING
    return (
        (is_named and last not in ("handler", "code", "status"))
        or snake(name) in _STATUS_METHODS | _BODY_METHODS
        or bool(_RESPONSE_CLASS.fullmatch(name))
        or name.startswith(("HTTP", "Http"))
        or name in ("from_catalogue", "super", "__init__", "assign")
    )


def response_of(source: Source, call: ir.Call, *, is_raised: bool = False) -> Response | None:
    name = source.name(call)
    if source.is_envelope(call) or "Failure" in (name, *chain_of(call)[-2:]):
        return _envelope(call)
    if name == "TRPCError" and call.args:
        options = call.args[0]
        statuses = statuses_by_name(source, ir.Member(options, "code"))
        return Response(call.node, statuses, [ir.Member(options, "message")], is_error=True)
    if name in ("status", "error") and call.args and is_from_context(source, call.callee):
        return Response(call.node, statuses_by_name(source, call.args[0]), call.args[1:])
    if _RESPONSE_CLASS.fullmatch(name) or _is_static_json(source, call):
        return _construction(source, call, name)
    if is_http_error(source, call):
        return Response(call.node, [call.callee, *_statuses(call)], _bodies(call), is_error=True)
    if isinstance(call.callee, ir.Member) and (sent := _method(source, call, call.callee)):
        return sent
    if _is_a_librarys_helper(source, call):
        return Response(call.node, _statuses(call), call.args[2:])
    if is_raised or _carries_status(source, call, name):
        # What a template is given is for the page, whatever its keys are called.
        is_page = source.is_python and name.startswith("render")
        statuses = _statuses(call, len(call.args) * is_page)
        # Following every argument of every helper is slow. Without a 502 in this file, only one
        # that is named like a status or a constant can lead to one.
        if not source.has_text(b"502"):
            statuses = [each for each in statuses if _is_named_like_a_status(each)]
        # An error is reported where it was made, and a class's own status in the class.
        statuses = [v for v in statuses if last_word(name_of(v)) not in ("error", "err", "exc")]
        is_own = chain_of(call)[0] in ("self", "this") or not code_of(call.callee)
        return Response(call.node, statuses if is_own else [call.callee, *statuses])
    return None


def statuses_by_name(source: Source, status: ir.Value) -> list[ir.Value]:
    """tRPC writes a status as "BAD_GATEWAY", and Elysia may write it as "Bad Gateway"."""
    return [
        status,
        *(ir.Member(ir.Value(), snake(text).upper()) for text in source.flow.strings(status)),
    ]


def is_from_context(source: Source, value: ir.Value) -> bool:
    """Elysia hands `set`, `status` and `error` to a handler, as in `({ set, status }) => ...`."""
    for found in source.flow.reach([value]) if not source.is_python else ():
        match found:
            case ir.Imported("elysia"):
                return True
            case ir.Member(ir.Parameter(position=0) | ir.Name("ctx" | "context" | "c"), name):
                return name in ("set", "status", "error") and (
                    found is not value or source.has_text(b"lysia")
                )
    return False


def _is_a_librarys_helper(source: Source, call: ir.Call) -> bool:
    """`send(res, 400, body)`, where the project does not hold the function's source."""
    match call.args:
        case [ir.Name() as response, ir.Literal(int()), _, *_] if not source.is_python:
            is_given = any(isinstance(each, ir.Parameter) for each in source.flow.step(response))
            return is_given and is_response_object(source, response) and not source.helper(call)
    return False


def _is_named_like_a_status(value: ir.Value) -> bool:
    is_field = isinstance(value, ir.Member) and value.name in ("status", "status_code")
    names = "_".join(chain_of(value)[-2:-1] if is_field else chain_of(value))
    return not names or _STATUS_LIKE.search(names) is not None


def _envelope(call: ir.Call) -> Response:
    bodies = [
        ir.Record([each for each in body.fields if each[0] not in _FOR_THE_OPERATOR])
        if isinstance(body, ir.Record)
        else body
        for body in _bodies(call, _FOR_THE_OPERATOR)
    ]
    return Response(call.node, _statuses(call), bodies, is_error=True, is_envelope=True)


def _is_static_json(source: Source, call: ir.Call) -> bool:
    if source.name(call) != "json" or not call.args:
        return False
    if isinstance(call.callee, ir.Member):
        return source.name(call.callee.owner) in ("Response", "NextResponse")
    return source.flow.qualified(call)[0].startswith(("@remix-run", "@sveltejs", "sanic"))


def _construction(source: Source, call: ir.Call, name: str) -> Response:
    if source.flow.qualified(call)[0] in _HTTP_CLIENTS:
        return Response(call.node, _statuses(call))
    if name == "jsonify":
        return Response(call.node, [], [*call.args, ir.Record(call.keywords)])
    named = [value for key, value in call.keywords if snake(key) not in _NOT_BODY]
    is_error = bool(_ERROR_RESPONSE_CLASS.match(name))
    return Response(
        call.node, _statuses(call, skip=1), [*call.args[:1], *named, *_own_headers(call)], is_error
    )


def is_http_error(source: Source, value: ir.Value) -> bool:
    """Whether this makes an exception that a framework turns into a response, text and all."""
    name = source.name(value)
    if isinstance(value, ir.Call) and (helper := source.helper(value)):
        return helper.is_http_error
    if name == "HttpError" and isinstance(value, ir.Call):  # Many an HTTP client has one too.
        return bool(codes_of(source, value.args[:1]))
    if name == "throw" or _HTTP_ERROR.fullmatch(name):
        receiver = chain_of(value)[:-1]
        return name not in ("abort", "throw") or (
            receiver in ([], ["flask"], ["ctx"]) and (source.is_python or name == "throw")
        )
    if source.is_python and source.packages.isdisjoint(_LIBRARIES):  # Following a name is slow.
        return False
    module = ".".join(source.flow.qualified(value))
    is_theirs = any(module.startswith(f"{each}.") for each in _HTTP_ERROR_MODULES)
    return is_theirs and (name[:1].isupper() or "boom" in module)


def _method(source: Source, call: ir.Call, method: ir.Member) -> Response | None:
    """`res.status(400).json(body)` and its kin."""
    name = snake(method.name)
    is_known = name in _STATUS_METHODS or name in _BODY_METHODS or name == "send_error"
    if not (call.args and is_known and _is_outgoing(source, method.owner, name)):
        return None
    if name == "send_error":
        return Response(call.node, call.args[:1], call.args[1:], is_error=True)
    if name in _STATUS_METHODS:
        return Response(call.node, call.args[:1])
    response = Response(call.node, _statuses(call, skip=1), call.args[:1])
    if isinstance(call.args[0], ir.Literal) and isinstance(call.args[0].value, int):
        response = Response(call.node, call.args[:1], call.args[1:])
    link: ir.Value = method.owner
    while isinstance(link, ir.Call) and isinstance(link.callee, ir.Member):
        if snake(link.callee.name) in _STATUS_METHODS:
            response.statuses += link.args[:1]
        link = link.callee.owner
    return response


def _is_outgoing(source: Source, receiver: ir.Value, method: str) -> bool:
    chain = chain_of(receiver)
    if method in _STATUS_METHODS - {"status", "code"} or method == "send_error":
        return True
    if chain[-1] == "wfile" or {"status", "writeHead"} & set(chain[1:]):
        return True
    if is_response_object(source, receiver) or is_response_object(source, root_of(receiver)):
        return not {"fetch", "post", "put", "patch", "request", "locals"} & set(chain[1:])
    given = [each for each in source.flow.step(root_of(receiver)) if isinstance(each, ir.Parameter)]
    if source.is_python:
        is_tornado = chain == ["self"] and source.has_text(b"RequestHandler")
        return is_tornado and method in ("write", "finish")
    return bool(given) and (method in ("json", "status") or chain[0] == "c")


def is_response_object(source: Source, value: ir.Value) -> bool:
    for found in source.flow.step(value) if isinstance(value, ir.Name | ir.Member) else ():
        if isinstance(found, ir.Call) and re.search("(R|_r)esponse$|^jsonify$", source.name(found)):
            return True
        if isinstance(found, ir.Parameter):
            uses = (f"{found.name}.{use}".encode() for use in ("writeHead(", "statusCode = "))
            is_used = any(any(source.find(use, found.function)) for use in uses)
            if is_used or _RESPONSE_TYPE.search(found.annotation) or _is_second(source, found):
                return True
    return isinstance(value, ir.Name | ir.Member) and last_word(value.name) in RESPONSE_NAMES


def _is_second(source: Source, parameter: ir.Parameter) -> bool:
    """Node hands a route its response after its request."""
    names = list(source.scopes.around(parameter.function).parameters)
    if source.is_python or parameter.position != (2 if len(names) == 4 else 1):
        return False
    arguments = parameter.function.parent
    call = arguments.parent if arguments and arguments.type == "arguments" else None
    route = source.reader.callee_name(call) if call else ""
    is_route = route in vocabulary("get post put patch delete all use createServer")
    return is_route or last_word(names[0]) in ("req", "request")


def _carries_status(source: Source, call: ir.Call, name: str) -> bool:
    """A helper or class from anywhere, whose name says that it makes an answer or an error."""
    if name in ("super", "__init__"):
        home = source.scopes.class_around(call.node)
        return home is not None and is_response_class(source, home.node)
    if name == "assign":
        return bool(call.args) and last_word(name_of(call.args[0])) in ("error", "err")
    if not mentions(name, _RESPONDING):
        return False
    if name[:1].isupper() or name in ("next", "start_response"):
        return True
    # `saveFailure(502)` only records one. What sends one is given the response, or makes it.
    use = next(up.type for up in ancestors(call.node) if "await" not in up.type)
    given = () if source.is_python else call.args[:2]
    return use in _HANDS_ON or any(is_response_object(source, each) for each in given)


def is_response_class(source: Source, class_: Node) -> bool:
    names = [source.scopes.around(class_).name, *map(source.name, source.reader.bases(class_))]
    return mentions("_".join(names), vocabulary("error exception response http failure"))


def _statuses(call: ir.Call, skip: int = 0) -> list[ir.Value]:
    """Every argument that could be a status. A rule looks for the number among them."""
    found = [value for key, value in call.keywords if snake(key) in STATUS_KEYS]
    options = [value for key, value in call.keywords if key == ir.SPREAD]
    for arg in call.args[skip:]:
        if isinstance(arg, ir.Record):
            found += [value for key, value in arg.fields if snake(key) in STATUS_KEYS]
            options += [value for key, value in arg.fields if key == ir.SPREAD]
        elif not isinstance(arg, ir.Text) and (not isinstance(arg, ir.Literal) or code_of(arg)):
            found.append(arg)
            options += [arg] if isinstance(arg, ir.Name | ir.Member) else []
    return found + [ir.Member(each, key) for each in options for key in ("status", "status_code")]


def _bodies(call: ir.Call, unsent: frozenset[str] = frozenset()) -> list[ir.Value]:
    named = [(key, value) for key, value in call.keywords if snake(key) not in _NOT_BODY | unsent]
    bodies = [ir.Record([each]) if each[0] == "error" else each[1] for each in named]
    return [*call.args, *bodies, *_own_headers(call)]


def _own_headers(call: ir.Call) -> list[ir.Value]:
    """The caller reads these too. They are wrapped, so that their names are not a body's keys."""
    return [
        ir.Items([v]) for key, v in call.keywords if key == "headers" and isinstance(v, ir.Record)
    ]
