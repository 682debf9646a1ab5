"""The project's own response helpers, known by what they do with their parameters."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from tellwhy_lint.facts.constants import codes_of, has_error_body, whole_bodies
from tellwhy_lint.facts.errors import is_exception, takes_an_exception
from tellwhy_lint.facts.flow import arguments_of
from tellwhy_lint.facts.frameworks import Response, is_http_error
from tellwhy_lint.facts.names import name_of, snake, vocabulary
from tellwhy_lint.facts.scopes import Scope
from tellwhy_lint.facts.source import Source
from tellwhy_lint.summary import Helper, Slot
from tellwhy_lint.syntax.control_flow import block_of, contains
from tellwhy_lint.syntax.values import Call, Items, Member, Name, Parameter, Record, Value

_ERROR_KEY = re.compile(rb"""error(?<!\werror)["']?\s*[:=,}]""")
_WHAT_WENT_WRONG = vocabulary("error message msg detail code")
# A helper is short. A longer function does some other work, and answers when that fails.
_MAX_HELPER_BYTES = 3000


def http_error_classes(source: Source) -> dict[Scope, Helper]:
    found: dict[str, Scope] = {}
    for scope in (each for each in source.scopes.all if each.is_class):
        if any(
            name_of(b) in found or is_http_error(source, b) for b in source.reader.bases(scope.node)
        ):
            found[scope.name] = scope
    return dict.fromkeys(found.values(), Helper(is_http_error=True))


def find_helpers(
    source: Source, responses: Iterable[Response], *, with_builders: bool
) -> dict[Scope, Helper]:
    """The named functions that put a parameter into a response, or build an error body of one."""
    by_scope = defaultdict(list)
    for response in responses:
        by_scope[source.scopes.around(response.node)].append(response)
    builders = {s for s in _builders(source) if s not in by_scope} if with_builders else set()
    for scope in builders:
        by_scope[scope] = [Response(node, [], [value]) for node, value in scope.results]
    found = {}
    for scope, own in by_scope.items():
        if _may_be_a_helper(source, scope) and any(each.bodies for each in own):
            helper = _helper(source, scope, own, responds=scope not in builders)
            is_used = scope not in builders and (helper.bodies or helper.parts or helper.statuses)
            if (helper.is_envelope or is_used) and not _validates(source, scope, own):
                found[scope] = helper
    return found


def response_by_helper(call: Call, helper: Helper) -> Response:
    parts = _arguments(call, helper.parts)
    bodies = [*_arguments(call, helper.bodies), *([Items(parts)] if parts else [])]
    statuses = _arguments(call, helper.statuses)
    codes = () if statuses else helper.codes
    return Response(call.node, statuses, bodies, helper.is_error, helper.is_envelope, codes)


def _builders(source: Source) -> Iterator[Scope]:
    hits = _ERROR_KEY.finditer(source.reader.source)
    nodes = (source.root.descendant_for_byte_range(*hit.span()) for hit in hits)
    for scope in dict.fromkeys(source.scopes.around(node) for node in nodes if node):
        if _may_be_a_helper(source, scope) and not scope.own("catch"):
            if has_error_body(source, [value for _, value in scope.results]):
                yield scope


def _may_be_a_helper(source: Source, scope: Scope) -> bool:
    """A decorated route is called by its framework, whatever it does with its parameters."""
    is_short = scope.end - scope.node.start_byte < _MAX_HELPER_BYTES
    decorators = set(map(name_of, source.decorators.get(scope, ()))) - {
        "staticmethod",
        "classmethod",
    }
    return is_short and bool(scope.parent and scope.name) and not (scope.is_class or decorators)


def _validates(source: Source, scope: Scope, own: list[Response]) -> bool:
    """`require_team(team_id)` raises only if its check fails, and its argument is no message."""
    if not source.is_python and not scope.own("raise"):
        return False
    given = [*scope.own("return"), *scope.own("yield")]
    return all(
        each.is_error
        and (bool(given) or block_of(each.node) != scope.node.child_by_field_name("body"))
        and not any(contains(statement, each.node) for statement in given)
        for each in own
        if each.bodies
    )


def _helper(source: Source, scope: Scope, own: list[Response], *, responds: bool) -> Helper:
    values = [body for each in own for body in each.bodies]
    bodies = _slots(source, scope, whole_bodies(source, values))
    parts = _slots(source, scope, source.flow.reach(values, inside=True, stop=source.is_envelope))
    given = [status for each in own for status in each.statuses]
    statuses = _slots(source, scope, source.flow.reach(given))
    codes = codes_of(source, given).union(*(each.codes for each in own))
    sent = [each for each in own if each.bodies]
    # `{"error": {...}}` is an API's envelope. `{"error": "..."}` may be any function's result.
    errors = source.flow.reach([Member(each, "error") for each in values])
    is_envelope = (
        bool(sent)
        and all(each.is_envelope or has_error_body(source, each.bodies) for each in sent)
        and (all(each.is_envelope for each in sent) or _words_the_error(source, scope, values))
    )
    return Helper(
        bodies=bodies,
        parts=tuple(each for each in parts if each not in bodies),
        statuses=statuses,
        codes=tuple(sorted(codes)),
        is_error=is_envelope or all(each.is_error for each in own),
        is_envelope=is_envelope,
        responds=responds or any(isinstance(each, Record) for each in errors),
    )


def _words_the_error(source: Source, scope: Scope, bodies: list[Value]) -> bool:
    """Whether it is named for its job, or is told what went wrong by its caller."""
    if takes_an_exception(source, scope) or snake(scope.name).endswith("_response"):
        return True
    fields = [
        field
        for value in source.flow.reach(bodies, inside=True)
        for record in (arguments_of(value) if isinstance(value, Call) else [value])
        if isinstance(record, Record)
        for key, field in record.fields
        if snake(key) in _WHAT_WENT_WRONG
    ]
    return bool(_slots(source, scope, source.flow.reach(fields)))


def _slots(source: Source, scope: Scope, values: Iterable[Value]) -> tuple[Slot, ...]:
    """The parameters among `values`. An exception's leak is the helper's own finding."""
    found = []
    for value in values:
        owner, field = (value.owner, value.name) if isinstance(value, Member) else (value, "")
        for each in source.flow.step(owner) if field and isinstance(owner, Name) else [owner]:
            if isinstance(each, Parameter) and each.function == scope.node:
                if not is_exception(source, each):
                    found.append(Slot(each.position, each.name, field))
    return tuple(dict.fromkeys(found))


def _arguments(call: Call, slots: Iterable[Slot]) -> list[Value]:
    found = []
    for slot in slots:
        given = [value for key, value in call.keywords if key == slot.name]
        for value in given or call.args[slot.position : slot.position + 1]:
            if not slot.field:
                found.append(value)
            elif isinstance(value, Record):
                found += (field for key, field in value.fields if key == slot.field)
    return found
