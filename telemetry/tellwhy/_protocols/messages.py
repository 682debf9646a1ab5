"""Anthropic's Messages."""

import re
import uuid
from collections.abc import Mapping, Sequence
from typing import ClassVar, Literal

import msgspec

from tellwhy._errors.codes import Code
from tellwhy._errors.failure import Failure
from tellwhy._protocols.protocol import (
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
    token_count,
)
from tellwhy._protocols.state import Container, Encrypted, Found, Nested, References, Resource

# These do not say why an answer is empty.
_NORMAL_STOPS = (None, "", "end_turn", "tool_use")
# OpenTelemetry counts cached tokens as input. Anthropic reports them apart.
_INPUT_COUNTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
_STATELESS_BLOCKS = ("text", "text_delta", "thinking", "thinking_delta", "tool_use")
_IDENTIFIER = re.compile(r"[a-z][a-z0-9_.]{0,63}")
_MAX_UNSUPPORTED = 32


class _FollowUp(msgspec.Struct):
    previous_message_id: str | None = None


class _Request(RequestFields):
    messages: Nested = None
    system: Nested = None
    container: Container | None = None
    thread: _FollowUp | None = None
    diagnostics: _FollowUp | None = None
    resumption: Encrypted | None = None
    fallback_credit_token: Encrypted | None = None


class _StopDetails(msgspec.Struct):
    resumption: Encrypted | None = None
    fallback_credit_token: Encrypted | None = None


class _Answer(msgspec.Struct):
    container: Resource | None = None
    stop_details: _StopDetails | None = None


class _RoutineDelta(msgspec.Struct, gc=False):
    encrypted_content: None = None


class _Delta(RoutineEvent, gc=False, kw_only=True):
    type: Literal["content_block_delta"]  # type: ignore[assignment]
    delta: _RoutineDelta | None = None


class Messages(Protocol):
    name = "messages"
    paths = (("POST", "/v1/messages", "chat"), ("POST", "/v1/messages/count_tokens", None))
    telling_keys = frozenset({"content"})
    event_prefixes = ("message_", "content_block_")
    client_header = b"anthropic-version"
    request_headers = ("anthropic-version", "anthropic-beta")
    response_headers = ()
    tenant_headers = ("anthropic-workspace-id", "anthropic-user-profile-id")
    request_fields = _Request
    routine_event = _Delta
    always_folds = True
    error_types: ClassVar[Mapping[Code, str]] = {
        **Protocol.error_types,
        Code.ALLOWANCE_EXHAUSTED: "billing_error",
        Code.UPSTREAM_UNAVAILABLE: "api_error",
    }

    def read(self, document: Document, completion: Completion) -> None:
        match document.get("type"):
            case "message_start":
                _read_message(part(document, "message"), completion)
            case "content_block_start" | "content_block_delta":
                block = part(document, "content_block") or part(document, "delta")
                completion.is_answer |= _is_output(block)
                _note_block(block, completion)
            case "message_delta":
                _read_message({**document, **part(document, "delta")}, completion)
            case "message_stop":
                completion.finished = completion.ended = True
            case _:
                _read_message(document, completion)

    def text(self, document: Document) -> str:
        blocks = [part(document, "delta"), *parts(document, "content")]
        return "".join(block["text"] for block in blocks if isinstance(block.get("text"), str))

    def references(self, fields: _Request, found: Found) -> References:
        thread, compared = (
            [one.previous_message_id] if one and one.previous_message_id else []
            for one in (fields.thread, fields.diagnostics)
        )
        stores = bool(fields.thread or fields.diagnostics)
        # On this code the SDK replays the conversation as a new thread.
        lost = {one: {"error_code": "thread_not_found"} for one in thread}
        return References([*thread, *found.ids], compared, (), found.last_digest(), stores, lost)

    def error_details(self, error: Document) -> Document | None:
        details = part(part(error, "error"), "details")
        if not _is_identifier(details.get("error_code")):
            return None
        kept = {"error_code": details["error_code"]}
        if isinstance(features := details.get("unsupported"), list):
            kept["unsupported"] = list(filter(_is_identifier, features[:_MAX_UNSUPPORTED]))
        return kept

    def error_body(self, envelope: Document, failure: Failure) -> Document:
        error = super().error_body(envelope, failure)["error"]
        if failure.details:
            error["details"] = failure.details
        return {"type": "error", "error": error, "request_id": failure.request_id}

    def error_event(self, body: Document, failure: Failure, last_event: Document) -> bytes:
        # Anthropic's SDKs skip an event that has no name.
        return event_bytes(body, named=True)

    def keep_alive(self, last_event: Document) -> bytes:
        return event_bytes({"type": "ping"}, named=True)

    def sample_body(self, route: Route, text: str) -> Document:
        if not route.operation:
            return {"input_tokens": 5}
        return {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": "test-model",
            "content": [{"type": "text", "text": text}],
            "stop_reason": "end_turn",
            "stop_sequence": None,
            "usage": {"input_tokens": 5, "output_tokens": 3},
        }

    def sample_events(self, route: Route, words: Sequence[str]) -> list[bytes]:
        usage = {"input_tokens": 5, "output_tokens": 0}
        nothing: Document = {"content": [], "stop_reason": None, "usage": usage}
        begun = self.sample_body(route, "") | nothing
        block, stop = {"type": "text", "text": ""}, {"stop_reason": "end_turn"}
        deltas = ({"type": "text_delta", "text": word} for word in words)
        events: list[Document] = [
            {"type": "message_start", "message": begun},
            {"type": "content_block_start", "index": 0, "content_block": block},
            *({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas),
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": stop, "usage": {"output_tokens": 3}},
            {"type": "message_stop"},
        ]
        return [event_bytes(event, named=True) for event in events]


def _read_message(message: Document, completion: Completion) -> None:
    completion.note_names(message)
    completion.note_stored(message)
    if message.get("container") or message.get("stop_details"):
        completion.note_state(message, _Answer)
    blocks = parts(message, "content")
    for block in blocks:
        _note_block(block, completion)
    usage = part(message, "usage")
    counts = [count for name in _INPUT_COUNTS if (count := token_count(usage.get(name)))]
    # A later event may repeat only some of the counts.
    input_tokens = max(sum(counts), completion.input_tokens or 0) if counts else None
    completion.note_tokens(input_tokens, usage.get("output_tokens"))
    completion.note_finish(stop_reason := message.get("stop_reason"))
    completion.is_answer |= (
        stop_reason not in _NORMAL_STOPS
        or any(map(_is_output, blocks))
        # `message_start` counts a token before there is one.
        or bool(stop_reason and completion.output_tokens)
    )


def _note_block(block: Document, completion: Completion) -> None:
    if block.get("type") not in _STATELESS_BLOCKS:
        completion.note_state(block)


def _is_identifier(value: object) -> bool:
    return isinstance(value, str) and _IDENTIFIER.fullmatch(value) is not None


def _is_output(block: Document) -> bool:
    return has_value(block, ignoring=("type",))


PROTOCOL = Messages()
