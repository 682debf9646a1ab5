"""OpenAI's chat completions, and the older text completions that share their shape."""

from collections.abc import Sequence
from typing import Any, Literal, TypedDict

import msgspec

from tellwhy._protocols.protocol import (
    CommonFields,
    Completion,
    Document,
    Protocol,
    RequestFields,
    Route,
    RoutineEvent,
    event_bytes,
    has_value,
    part,
    parts,
)
from tellwhy._protocols.state import Nested, Resource

_FAILED_FINISHES = ("error", "network_error", "insufficient_system_resource")
# These do not say why an answer is empty.
_NORMAL_FINISHES = ("", "stop", "eos", "end_turn", "tool_calls", "function_call")
_NOT_OUTPUT = ("role", "index", "type")


class _Choice(TypedDict, total=False):
    message: Any
    delta: Any
    text: Any
    finish_reason: Any
    error: Any


class _Body(CommonFields, total=False):
    choices: list[_Choice]


class _Audio(msgspec.Struct):
    voice: Resource | None = None


class _Request(RequestFields):
    messages: Nested = None
    audio: _Audio | None = None


class _RoutineDelta(msgspec.Struct, gc=False):
    audio: None = None


class _RoutineChoice(msgspec.Struct, gc=False):
    delta: _RoutineDelta | None = None
    finish_reason: None = None
    error: None = None


class _Chunk(RoutineEvent, gc=False, kw_only=True):
    choices: list[_RoutineChoice]
    object: Literal["chat.completion.chunk", "text_completion", None] = None  # type: ignore[assignment]
    usage: None = None


class Chat(Protocol):
    name = "chat"
    paths = (
        ("POST", "/v1/chat/completions", "chat"),
        ("POST", "/v1/completions", "text_completion"),
    )
    telling_keys = frozenset({"choices"})
    request_fields = _Request
    body_fields = _Body
    routine_event = _Chunk
    ends_with_done = True

    def read(self, document: Document, completion: Completion) -> None:
        if not completion.is_answer:
            completion.note_names(document)
        usage = part(document, "usage")
        completion.note_tokens(usage.get("prompt_tokens"), usage.get("completion_tokens"))
        choices = parts(document, "choices")
        for choice in choices:
            reason = choice.get("finish_reason") or ""
            completion.note_finish(reason)
            completion.finished |= bool(reason)
            output = [choice.get("message"), choice.get("delta"), choice.get("text")]
            says_why = isinstance(reason, str) and reason.lower() not in _NORMAL_FINISHES
            if says_why or has_value(output, _NOT_OUTPUT):
                completion.is_answer = True
            said = part(choice, "message") or part(choice, "delta")
            if said.get("audio"):
                completion.note_state({"audio": said["audio"]})
        # An empty answer is deliberate if output tokens were counted, as a stop token is one.
        if usage and completion.output_tokens and (choices or completion.finished):
            completion.is_answer = True

    def error_in(self, document: Document) -> Document | None:
        for choice in parts(document, "choices"):
            if has_value(choice.get("error")) or choice.get("finish_reason") in _FAILED_FINISHES:
                return document
        return super().error_in(document)

    def text(self, document: Document) -> str:
        match document.get("choices"):
            case [
                {"delta": {"content": str(text)}}
                | {"message": {"content": str(text)}}
                | {"text": str(text)},
                *_,
            ]:
                return text
        return ""

    def sample_body(self, route: Route, text: str) -> Document:
        usage = {"prompt_tokens": 5, "completion_tokens": 3, "total_tokens": 8}
        message = {"role": "assistant", "content": text}
        return _sample(route, "chat.completion", {"message": message}, text, "stop") | {
            "usage": usage
        }

    def sample_events(self, route: Route, words: Sequence[str]) -> list[bytes]:
        # The Node SDK's stream helper refuses a stream that names no role.
        chunks = [
            self.sample_chunk(route, word, is_first=not place) for place, word in enumerate(words)
        ]
        return [*chunks, self.sample_chunk(route, "", "stop"), b"data: [DONE]\n\n"]

    def sample_chunk(
        self, route: Route, text: str, finish_reason: str | None = None, *, is_first: bool = False
    ) -> bytes:
        delta = {"delta": ({"role": "assistant"} if is_first else {}) | {"content": text}}
        return event_bytes(_sample(route, "chat.completion.chunk", delta, text, finish_reason))


def _sample(route: Route, kind: str, output: Document, text: str, finish: str | None) -> Document:
    if route.operation != "chat":
        kind, output = "text_completion", {"text": text}
    choice = {"index": 0, **output, "finish_reason": finish}
    return {
        "id": "chatcmpl-1",
        "object": kind,
        "created": 0,
        "model": "test-model",
        "choices": [choice],
    }


PROTOCOL = Chat()
