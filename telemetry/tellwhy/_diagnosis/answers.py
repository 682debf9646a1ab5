"""The shapes of a good answer. Typed decoding skips the rest, such as text and vectors."""

from codecs import BOM_UTF8
from typing import Any

import msgspec
from msgspec import Raw, Struct

_ABSENT = Raw()
_NOTHING = (b"", b"null", b"{}", b"[]")
_FAILED_FINISHES = ("error", "network_error", "insufficient_system_resource")
_ERROR_KINDS = ("error", "response.failed")
_LAST_EVENTS = ("message_stop", "response.completed", "response.incomplete")
# What msgspec raises for text that is not the JSON that was asked for.
UNDECODABLE = (ValueError, RecursionError, msgspec.DecodeError)


class _Choice(Struct, gc=False):
    message: Raw = _ABSENT
    delta: Raw = _ABSENT
    text: Raw = _ABSENT
    finish_reason: Any = None
    error: Any = None


class _Item(Struct, gc=False):
    id: Any = None
    embedding: Raw = _ABSENT


class _Status(Struct, gc=False):
    status_code: Any = None


class Answer(Struct, gc=False):
    """A whole response or one event of a stream."""

    id: Any = None
    model: Any = None
    object: Any = None
    type: Any = None
    choices: list[_Choice] | None = None
    data: list[_Item] | None = None
    usage: Any = None
    error: Any = None
    base_resp: _Status | None = None
    code: Any = None
    message: Any = None
    # The other APIs that a worker may talk to: Anthropic's, Gemini's, Responses and Ollama's.
    content: Raw = _ABSENT
    candidates: Raw = _ABSENT
    output: Raw = _ABSENT
    done: Any = None

    @property
    def ends_a_stream(self) -> bool:
        return self.type in _LAST_EVENTS

    @property
    def reports_error(self) -> bool:
        if _is_error(self.error) or self.type in _ERROR_KINDS or self.object == "error":
            return True
        if self.base_resp and self.base_resp.status_code:
            return True
        if self.code not in (None, 0, 200) and isinstance(self.message, str):
            return not self.has_result
        for choice in self.choices or ():
            if _is_error(choice.error) or choice.finish_reason in _FAILED_FINISHES:
                return True
        return False

    @property
    def has_result(self) -> bool:
        for choice in self.choices or ():
            if _holds(choice.message) or _holds(choice.text):
                return True
        if self.data:
            return all(_holds(item.embedding) or item.id for item in self.data)
        return self.done is True or any(map(_holds, (self.content, self.candidates, self.output)))


_decode = msgspec.json.Decoder(Answer).decode


def read_answer(body: bytes) -> Answer | None:
    """None unless the body is a JSON object that could be an answer."""
    try:
        return _decode(body.removeprefix(BOM_UTF8))
    except UNDECODABLE:
        return None


def _is_error(error: object) -> bool:
    # Servers with fixed response types send an error object with every field empty.
    return any(error.values()) if isinstance(error, dict) else bool(error)


def _holds(value: Raw) -> bool:
    return len(value) > 4 or bytes(value) not in _NOTHING
