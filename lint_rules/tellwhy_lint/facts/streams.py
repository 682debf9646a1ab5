"""What is written to a stream that has begun: server-sent events, and error events of any kind."""

import re
from collections.abc import Iterator

from tree_sitter import Node

from tellwhy_lint.facts.constants import whole_bodies
from tellwhy_lint.facts.flow import arguments_of
from tellwhy_lint.facts.frameworks import Response
from tellwhy_lint.facts.names import name_of, snake, vocabulary
from tellwhy_lint.facts.source import Source
from tellwhy_lint.syntax.values import Call, Items, Literal, Record, Text, Value

_FRAME = re.compile(r"\s*(?:event:|data: )")
_FRAME_STARTS = [quote + word for quote in (b'"', b"'", b"`") for word in (b"data: ", b"event: ")]
_WRITERS = vocabulary("enqueue write write_sse write_data send_json send_text")


def events(source: Source) -> Iterator[Response]:
    written = [(node, source.reader.read_inner(node)) for node in source.nodes["yield"]]
    calls = source.calls(lambda name: snake(name) in _WRITERS)
    written += ((call.node, call.args[0]) for call in calls if call.args)
    for node, value in written:
        if response := _event(source, node, value):
            yield response
    # A function that returns a frame is a helper for the stream.
    texts = (
        node for start in filter(source.has_text, _FRAME_STARTS) for node in source.find(start)
    )
    for scope in dict.fromkeys(map(source.scopes.around, texts)):
        for node, value in scope.results:
            if any(map(_is_frame, source.flow.reach([value], stop=source.is_envelope))):
                yield Response(node, [], [value])


def _event(source: Source, node: Node, value: Value) -> Response | None:
    for found in whole_bodies(source, [value]):
        if _is_frame(found):
            return Response(node, [], [value])
        if isinstance(found, Call) and name_of(found) == "ServerSentEvent":
            found = arguments_of(found)[-1] if found.keywords else found
        if isinstance(found, Record):
            fields = dict(found.fields)
            is_error = any(
                getattr(fields.get(k), "value", "") == "error" for k in ("type", "event")
            )
            if "data" in fields and (is_error or source.has_text(b"writeSSE")):
                return Response(node, [], [fields["data"]], is_error)
            if is_error:  # Its keys are a protocol's, so they make no raw error body.
                return Response(node, [], [Items([found])], is_error)
    return None


def _is_frame(value: Value) -> bool:
    first = value.parts[0] if isinstance(value, Text) and value.parts else value
    if isinstance(first, Text):
        return _is_frame(first)
    return isinstance(first, Literal) and _FRAME.match(str(first.value)) is not None
