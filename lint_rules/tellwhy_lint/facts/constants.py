"""Values as plain numbers and text, the form in which they pass from one file to another."""

import json
import re
from collections.abc import Iterable, Iterator

from tellwhy_lint.facts.flow import is_construction
from tellwhy_lint.facts.source import Source
from tellwhy_lint.syntax.values import (
    SPREAD,
    Call,
    Imported,
    Items,
    Literal,
    Record,
    Text,
    Value,
)

UNKNOWN = "\N{HORIZONTAL ELLIPSIS}"

_EVENT_PREFIX = re.compile(r"\s*(event:.*\n)?(data:)?\s*")
_JSON_TOKEN = re.compile(r"""(["'])((?:(?!\1).)*)\1(\s*:\s*(?!null\b|\s))?|[{}\[\]]""")
_LONGEST_JSON = 10_000
_MOST_LAYERS = 6


def shapes_of(source: Source, bodies: Iterable[Value], depth: int = 0) -> Iterator[str | Imported]:
    """Each body as JSON text that shows its keys, whether it is written as an object or as text."""
    for value in source.flow.reach(bodies) if depth < _MOST_LAYERS else ():
        match value:
            case Imported():
                yield value
            case Literal(str(text)):
                yield text
            case Record(fields):
                yield _keys_as_json(fields)
                yield from shapes_of(source, (v for key, v in fields if key == SPREAD), depth + 1)
            case Call(_, _, fields) if is_construction(value) and not source.is_envelope(value):
                yield _keys_as_json(fields)
            case Items([Literal() | Call() as chunk]) if _is_bytes(source, chunk):  # A WSGI body.
                yield from shapes_of(source, [chunk], depth + 1)
            case Text(parts):
                text = "".join(spell(source, parts))
                yield text
                if _EVENT_PREFIX.fullmatch(text.replace(UNKNOWN, "").replace("%s", "")):
                    yield from shapes_of(source, parts, depth + 1)


def _is_bytes(source: Source, chunk: Value) -> bool:
    return source.is_python and (isinstance(chunk, Literal) or source.name(chunk) == "encode")


def _keys_as_json(fields: list[tuple[str, Value]]) -> str:
    filled = (
        key for key, value in fields if not (isinstance(value, Literal) and value.value is None)
    )
    return json.dumps(dict.fromkeys(filled, 1))


def has_error_key(text: str) -> bool:
    """Whether JSON text, which may have holes, is an object with `error` at its top level."""
    start = _EVENT_PREFIX.match(text)
    text = text[start.end() if start else 0 :][:_LONGEST_JSON]
    if not text.startswith("{") or "error" not in text:
        return False
    depth = 0
    # A template for `str.format` doubles its braces.
    for token in _JSON_TOKEN.finditer(text[1:] if text.startswith("{{") else text):
        depth += {"{": 1, "[": 1, "}": -1, "]": -1}.get(token[0], 0)
        if depth == 1 and token[2] == "error" and token[3]:
            return True
    return False


def spell(source: Source, parts: Iterable[Value], depth: int = 0) -> Iterator[str]:
    """The text of each part, or `UNKNOWN` where this file does not fix it."""
    for part in parts:
        match source.flow.origins(part):
            case [Literal(text)]:
                yield str(text)
            case [Text(inner)] if depth < _MOST_LAYERS:
                yield "".join(spell(source, inner, depth + 1))[:_LONGEST_JSON]
            case _:
                yield UNKNOWN


def texts_in(source: Source, values: Iterable[Value]) -> Iterator[tuple[str | Imported, str]]:
    """All the text that values hold, put together. An import comes with the text after it."""
    waiting, seen = list(values), set()
    for _ in range(_MOST_LAYERS):
        found = source.flow.reach(waiting, inside=True, stop=lambda each: isinstance(each, Text))
        waiting = []
        for value in (each for each in found if each not in seen):
            seen.add(value)
            if isinstance(value, Imported):
                yield value, ""
            elif isinstance(value, Literal) and isinstance(value.value, str):
                yield value.value, ""
            elif isinstance(value, Text):
                texts = list(spell(source, value.parts))
                yield "".join(texts), ""
                for index, part in enumerate(value.parts):
                    match source.flow.origins(part) if texts[index] == UNKNOWN else None:
                        case [Imported() as imported]:
                            yield imported, "".join(texts[index + 1 : index + 3])
                        case [*_]:
                            waiting.append(part)
