"""What an answer says about itself, for the span and the record. Its content is never read."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from tellwhy._internal import StreamReader, one_line

_MAX_TOKENS = 1 << 40


class _Choice(msgspec.Struct, gc=False):
    finish_reason: Any = None


class _Usage(msgspec.Struct, gc=False):
    prompt_tokens: Any = None
    completion_tokens: Any = None


class _Answer(msgspec.Struct, gc=False):
    id: Any = None
    model: Any = None
    choices: list[_Choice] | None = None
    usage: _Usage | None = None


_decode = msgspec.json.Decoder(_Answer).decode


class Completion(NamedTuple):
    id: object = None
    model: object = None
    finish_reasons: Sequence[object] = ()
    input_tokens: int | None = None
    output_tokens: int | None = None

    def attributes(self) -> dict[str, Any]:
        reasons = [one_line(why) for why in self.finish_reasons[:128] if isinstance(why, str)]
        values = {
            "gen_ai.response.id": _name(self.id),
            "gen_ai.response.model": _name(self.model),
            "gen_ai.response.finish_reasons": reasons or None,
            "gen_ai.usage.input_tokens": self.input_tokens,
            "gen_ai.usage.output_tokens": self.output_tokens,
        }
        return {name: value for name, value in values.items() if value is not None}


def of_body(body: bytes) -> Completion:
    try:
        answer = _decode(body)
    except (ValueError, RecursionError):
        return Completion()
    usage = answer.usage or _Usage()
    reasons = [choice.finish_reason for choice in answer.choices or ()]
    tokens = _count(usage.prompt_tokens), _count(usage.completion_tokens)
    return Completion(answer.id, answer.model, reasons, *tokens)


def of_stream(reader: StreamReader) -> Completion:
    used, made = reader.usage or (None, None)
    reasons = reader.finish_reasons
    return Completion(reader.response_id, reader.model, reasons, _count(used), _count(made))


def _count(value: object) -> int | None:
    return value if type(value) is int and 0 <= value < _MAX_TOKENS else None


def _name(value: object) -> str | None:
    return value if isinstance(value, str) and len(value) <= 256 else None
