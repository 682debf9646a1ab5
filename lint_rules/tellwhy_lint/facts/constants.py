"""Values as plain statuses and text, the form in which they pass from one file to another."""

import json
import re
from collections.abc import Iterable, Iterator
from http import HTTPStatus

from tellwhy_lint.facts.flow import is_construction
from tellwhy_lint.facts.names import name_of, snake
from tellwhy_lint.facts.source import Source
from tellwhy_lint.syntax import values as ir

_CODE_OF = {name.lower(): status.value for name, status in HTTPStatus.__members__.items()}
# `HTTP_502_BAD_GATEWAY`, `HTTPBadGateway`, `BadGatewayError`, `HTTP_STATUS_BAD_GATEWAY`
_NAMED = re.compile(
    r"(?:http_)?(?:response_|status_)?(?:(\d{3})_?)?(.*?)(_error|_exception|_response)?"
)


def code_in(constant: object) -> int | None:
    """The status in a number or in a status line."""
    if isinstance(constant, str) and re.fullmatch(r"\d{3}( [A-Z][A-Za-z ]{1,30})?", constant):
        constant = int(constant[:3])
    return constant if isinstance(constant, int) and 100 <= constant < 600 else None


def code_of(value: ir.Value) -> int | None:
    """The status that this very value spells. Call it on values that cannot be followed further."""
    if isinstance(value, ir.Literal):
        return code_in(value.value)
    if not isinstance(value, ir.Name | ir.Member | ir.Imported):
        return None
    name = name_of(value)
    if name.islower() and "gateway" not in name:  # `result.ok`, `job.created`
        return None
    found = _NAMED.fullmatch(snake(name))
    if found is None:
        return None
    if found[1] and name.upper().startswith(("HTTP", "STATUS")):
        return int(found[1])
    return _CODE_OF.get(found[2]) or _CODE_OF.get(found[2] + (found[3] or ""))


def codes_of(source: Source, values: Iterable[ir.Value]) -> set[int]:
    origins = (origin for value in values for origin in source.flow.origins(value))
    return {code for code in map(code_of, origins) if code}


_STATUS = r"status(?:_?code)?\)?\s*"
_OK = r"(?:2\d\d|[\w.]*(?:OK|\.ok)\b)"
_FAILED = re.compile(
    rf"(?:not |!)[\w.?]+\.(?:ok|is_success)\b|\.ok ===? false|\.is_(?:server_|client_)?error\b"
    rf"|{_STATUS}(?:>=?\s*[3-5]\d\d|>\s*2\d\d|(?:!==?|not in)\s*[(\[{{]?{_OK}"
    rf"|(?:===?|in)\s*[(\[{{]?[45]\d\d)|(?:not |!)\(?2\d\d <",
    re.IGNORECASE,
)
_SUCCEEDED = re.compile(
    rf"\.(?:ok|is_success)\b|{_STATUS}(?:<=?\s*[2-4]\d\d|(?:===?|in)\s*[(\[{{]?(?!204){_OK})",
    re.IGNORECASE,
)


def tests_for_failure(condition: str) -> bool | None:
    """True if it holds for a failed response, False if for a success, None if it tests neither."""
    return True if _FAILED.search(condition) else False if _SUCCEEDED.search(condition) else None


UNKNOWN = "\N{HORIZONTAL ELLIPSIS}"

_EVENT_PREFIX = re.compile(r"\s*(event:.*\n)?(data:)?\s*")
_JSON_TOKEN = re.compile(r"""(["'])((?:(?!\1).)*)\1(\s*:\s*(?!null\b|\s))?|[{}\[\]]""")
_MAX_JSON_LENGTH = 10_000
_MAX_LAYERS = 6


def whole_bodies(source: Source, bodies: Iterable[ir.Value]) -> Iterator[ir.Value]:
    """All that a body is as a whole: also what is spread into it, or framed as an event."""
    waiting, seen = list(bodies), set()
    for _ in range(_MAX_LAYERS):
        # Each value is read once: text that is built from itself leads back to it in many ways.
        found = [v for v in source.flow.reach(waiting, stop=source.is_envelope) if v not in seen]
        seen.update(found)
        waiting = []
        for value in found:
            yield value
            match value:
                case ir.Record(fields):
                    waiting += (field for key, field in fields if key == ir.SPREAD)
                case ir.Items([ir.Literal() | ir.Call() as chunk]) if _is_bytes(
                    source, chunk
                ):  # For WSGI.
                    waiting.append(chunk)
                case ir.Text(parts):
                    text = "".join(spell(source, parts)).replace(UNKNOWN, "").replace("%s", "")
                    waiting += parts if _EVENT_PREFIX.fullmatch(text) else ()
        if not waiting:
            return


def shapes_of(source: Source, bodies: Iterable[ir.Value]) -> Iterator[str | ir.Imported]:
    """Each body as JSON text that shows its keys, whether it is written as an object or as text."""
    for value in whole_bodies(source, bodies):
        match value:
            case ir.Imported():
                yield value
            case ir.Literal(str(text)):
                yield text
            case ir.Record(fields):
                yield _keys_as_json(fields)
            case ir.Call(_, _, fields) if is_construction(value) and not source.is_envelope(value):
                yield _keys_as_json(fields)
            case ir.Text(parts):
                yield "".join(spell(source, parts))


def _is_bytes(source: Source, chunk: ir.Value) -> bool:
    return source.is_python and (isinstance(chunk, ir.Literal) or source.name(chunk) == "encode")


def _keys_as_json(fields: list[tuple[str, ir.Value]]) -> str:
    """Of the values it keeps only a one-word `error`, by which OAuth's bodies are known."""
    shape: dict[str, object] = {}
    for key, value in fields:
        literal = value.value if isinstance(value, ir.Literal) else 1
        if literal is not None:
            shape[key] = literal if key == "error" and str(literal).isidentifier() else 1
    return json.dumps(shape)


def has_error_body(source: Source, bodies: Iterable[ir.Value]) -> bool:
    return any(isinstance(each, str) and has_error_key(each) for each in shapes_of(source, bodies))


def has_error_key(text: str) -> bool:
    """Whether JSON text, which may have holes, is an object with `error` at its top level."""
    start = _EVENT_PREFIX.match(text)
    text = text[start.end() if start else 0 :][:_MAX_JSON_LENGTH]
    if not text.startswith("{") or "error" not in text:
        return False
    depth = 0
    # A template for `str.format` doubles its braces.
    for token in _JSON_TOKEN.finditer(text[1:] if text.startswith("{{") else text):
        depth += {"{": 1, "[": 1, "}": -1, "]": -1}.get(token[0], 0)
        if depth == 1 and token[2] == "error" and token[3]:
            return True
    return False


def spell(source: Source, parts: Iterable[ir.Value], depth: int = 0) -> Iterator[str]:
    """The text of each part, or `UNKNOWN` where this file does not fix it."""
    for part in parts:
        match source.flow.origins(part):
            case [ir.Literal(text)]:
                yield str(text)
            case [ir.Text(inner) as text] if depth < _MAX_LAYERS:
                [spelt] = source.facts(_spelt_texts)
                if (key := (text, depth)) not in spelt:
                    spelt[key] = "".join(spell(source, inner, depth + 1))[:_MAX_JSON_LENGTH]
                yield spelt[key]
            case _:
                yield UNKNOWN


def _spelt_texts(source: Source) -> Iterator[dict[tuple[ir.Value, int], str]]:
    """Without this memory, texts that are made of each other take exponential time."""
    yield {}


def texts_in(source: Source, values: Iterable[ir.Value]) -> Iterator[tuple[str | ir.Imported, str]]:
    """All the text that values hold, put together. An import comes with the text after it."""
    waiting, seen = list(values), set()
    for _ in range(_MAX_LAYERS):
        found = source.flow.reach(waiting, inside=True, stop=lambda each: isinstance(each, ir.Text))
        waiting = []
        for value in (each for each in found if each not in seen):
            seen.add(value)
            if isinstance(value, ir.Imported):
                yield value, ""
            elif isinstance(value, ir.Literal) and isinstance(value.value, str):
                yield value.value, ""
            elif isinstance(value, ir.Text):
                texts = list(spell(source, value.parts))
                yield "".join(texts), ""
                for index, part in enumerate(value.parts):
                    match source.flow.origins(part) if texts[index] == UNKNOWN else None:
                        case [ir.Imported() as imported]:
                            yield imported, "".join(texts[index + 1 : index + 3])
                        case [*_]:
                            waiting.append(part)
