"""TW006: a whole exception object that is serialised or dumped."""

import re
from collections.abc import Iterator

from tellwhy_lint.facts.errors import holds_exception, is_exception
from tellwhy_lint.facts.names import name_of, snake, vocabulary
from tellwhy_lint.facts.source import Source
from tellwhy_lint.rules.rule import Rule, Violation
from tellwhy_lint.syntax.values import Call, Items, Member, Text, Value

_SERIALISERS = vocabulary("""
    dumps dump safe_dump stringify safe_stringify json_stringify safe_json_stringify inspect pformat
    pprint pp jsonable_encoder asdict serialize serialize_error packb vars getmembers
""")
_OF_MODULE = {"encode": "jsonpickle", "dir": "console", "entries": "Object", "assign": "Object"}
_ACCESSES = ("attribute", "subscript")
_MESSAGE = "A whole exception object is serialised here."


def check(source: Source) -> Iterator[Violation]:
    for call in source.calls(
        lambda name: snake(name) in _SERIALISERS or name in (*_OF_MODULE, "toJSON")
    ):
        if _holds_whole_error(source, _serialised(source, call)) and not _is_picked_from(call):
            if not _is_last_resort(source, call):
                yield Violation(call.node, _MESSAGE)
    for node in source.find(b"__dict__" if source.is_python else b"..."):
        whole = node.parent
        if whole is None or (whole.parent and whole.parent.type in _ACCESSES):
            continue
        if whole.type == "attribute" or (whole.parent and whole.parent.type == "object"):
            if holds_exception(source, source.reader.read_inner(whole)):
                yield Violation(whole, _MESSAGE)


def _serialised(source: Source, call: Call) -> list[Value]:
    name = source.name(call)
    if name == "toJSON" and isinstance(call.callee, Member):
        return [call.callee.owner]
    if name in _OF_MODULE and _OF_MODULE[name] not in source.flow.qualified(call):
        return []
    if name == "stringify" and any(isinstance(arg, Items) for arg in call.args[1:2]):
        return []  # It lists the fields to keep.
    if name == "assign":
        return call.args[1:]
    return call.args[:1] or [value for _, value in call.keywords[:1]]


def _holds_whole_error(source: Source, values: list[Value]) -> bool:
    def is_reduced(value: Value) -> bool:
        return isinstance(value, Text) or (isinstance(value, Call) and name_of(value) != "dict")

    found = source.flow.reach(values, inside=True, stop=is_reduced)
    return any(is_exception(source, each) for each in found)


def _is_last_resort(source: Source, call: Call) -> bool:
    """In `error.message ?? JSON.stringify(error)`, what is serialised was no real exception."""
    name, start = re.escape(name_of(call.args[0]) if call.args else ""), call.node.start_byte
    before = source.reader.source[max(start - 200, 0) : start].decode(errors="ignore")
    return re.search(rf"\b{name}\??\.message\s*(?:\|\||\?\?)[^;]*$", before) is not None


def _is_picked_from(call: Call) -> bool:
    """`vars(error)["code"]` takes one field."""
    return name_of(call) == "vars" and (call.node.parent or call.node).type in _ACCESSES


RULE = Rule(
    code="TW006",
    name="serialized-error",
    summary="A whole exception object that is serialised or dumped.",
    why="It comes out as `{}`, or with the request that it carries, authorization header included.",
    instead="Record `error.message`, and `error.cause?.code` for a failed connection.",
    in_python="Record its message or name; `tellwhy.describe_failure(error)` gives a safe line.",
    bad="""\
try:
    job.run()
except JobError as error:
    ledger.write(json.dumps(vars(error)))
""",
    good="""\
try:
    job.run()
except JobError as error:
    ledger.write(tellwhy.describe_failure(error))
""",
    check=check,
    is_default=False,
)
