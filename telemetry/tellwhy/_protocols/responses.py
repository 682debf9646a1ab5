"""OpenAI's Responses."""

import uuid
from collections.abc import Sequence
from typing import Literal

import msgspec
from msgspec import Raw

from tellwhy._errors.failure import Failure
from tellwhy._errors.reasons import Reason
from tellwhy._protocols.protocol import (
    Completion,
    Document,
    Protocol,
    References,
    Route,
    RoutineEvent,
    event_bytes,
    has_value,
    name_in,
    part,
    parts,
    token_count,
)

_LAST_EVENTS = ("response.completed", "response.incomplete", "response.cancelled")
# These say why there is no output.
_EXPLAINED = ("queued", "in_progress", "incomplete", "cancelled")
_NOT_OUTPUT = ("id", "type", "role", "status", "phase")
_MAX_INPUT_OBJECTS = 1_000_000
_MAX_STORED_IDS = 1000


class _Delta(RoutineEvent, gc=False, kw_only=True):
    type: Literal[  # type: ignore[assignment]
        "response.output_text.delta",
        "response.reasoning_text.delta",
        "response.reasoning_summary_text.delta",
        "response.function_call_arguments.delta",
        "response.custom_tool_call_input.delta",
    ]
    response: None = None
    status: None = None


class _CacheOptions(msgspec.Struct):
    comparison_response_id: str | None = None


class _Request(msgspec.Struct):
    previous_response_id: str | None = None
    prompt_cache_options: _CacheOptions | None = None
    input: Raw = Raw()
    store: Raw = Raw()
    background: Raw = Raw()


class _InputItem(msgspec.Struct, gc=False):
    id: str | None = None
    type: str | None = None
    role: Raw = Raw()


class Responses(Protocol):
    name = "responses"
    paths = (
        ("POST", "/v1/responses", "chat"),
        ("POST", "/v1/responses/compact", "chat"),
        ("POST", "/v1/responses/input_tokens", None),
        ("GET", "/v1/responses/{id}", None),
        ("DELETE", "/v1/responses/{id}", None),
        ("POST", "/v1/responses/{id}/cancel", None),
        ("GET", "/v1/responses/{id}/input_items", None),
    )
    telling_keys = frozenset({"output", "input_tokens", "deleted", "has_more"})
    event_prefixes = ("response.",)
    request_headers = (*Protocol.request_headers, "x-codex-*", "x-openai-subagent")
    response_headers = (*Protocol.response_headers, "x-codex-turn-state", "x-reasoning-included")
    routine_event = _Delta
    always_folds = True

    def read(self, document: Document, completion: Completion) -> None:
        kind = document.get("type")
        if not (isinstance(kind, str) and kind.startswith(self.event_prefixes)):
            _read_response(document, completion, is_final=True)
        elif kind in _LAST_EVENTS:
            _read_response(part(document, "response"), completion, is_final=True)
            completion.is_answer |= kind != "response.completed"
            completion.finished = completion.ended = True
        else:
            _read_response(part(document, "response"), completion, is_final=False)
            completion.is_answer |= bool(document.get("delta")) or _is_output(document.get("item"))

    def error_in(self, document: Document) -> Document | None:
        response = part(document, "response") or document
        if document.get("type") == "response.failed" or response.get("status") == "failed":
            # The rest of a response repeats the caller's instructions and tools.
            return {"error": document.get("error") or response.get("error") or "it failed"}
        return super().error_in(document)

    def text(self, document: Document) -> str:
        if document.get("type") == "response.output_text.delta":
            texts = [document.get("delta")]
        else:
            contents = (one for item in parts(document, "output") for one in parts(item, "content"))
            texts = [one.get("text") for one in contents if one.get("type") == "output_text"]
        return "".join(text for text in texts if isinstance(text, str))

    def references(self, request: bytes) -> References:
        fields = msgspec.json.decode(request, type=_Request)
        cache = fields.prompt_cache_options
        responses = (fields.previous_response_id, cache and cache.comparison_response_id)
        stores = fields.store != Raw(b"false") or fields.background == Raw(b"true")
        return References([one for one in responses if one], _items(bytes(fields.input)), stores)

    def error_event(self, body: Document, failure: Failure, last_event: Document) -> bytes:
        # OpenAI's SDKs raise only for a top-level error, and Codex reads only the inner one.
        inner = {"code": _codex_code(failure), "message": body["error"]["message"]}
        failed = {
            "type": "response.failed",
            "sequence_number": _sequence_number(last_event) + bool(last_event),
            "response": {"object": "response", "status": "failed", "output": [], "error": inner},
        }
        return event_bytes(failed | body, named=True)

    def keep_alive(self, last_event: Document) -> bytes | None:
        # Codex takes a comment for silence. Before the first event, this one breaks Python's SDK.
        if not last_event:
            return None
        event = {"type": "keepalive", "sequence_number": _sequence_number(last_event)}
        return event_bytes(event, named=True)

    def sample_body(self, route: Route, text: str) -> Document:
        unique = uuid.uuid4().hex
        content = [{"type": "output_text", "text": text, "annotations": []}]
        item = {"id": f"msg_{unique}", "type": "message", "role": "assistant", "content": content}
        if route.path.endswith("input_tokens"):
            return {"object": "response.input_tokens", "input_tokens": 5}
        if route.path.endswith("input_items"):
            return {"object": "list", "data": [item], "has_more": False}
        if route.method == "DELETE":
            return {"id": f"resp_{unique}", "object": "response", "deleted": True}
        return {
            "id": f"resp_{unique}",
            "object": "response",
            "created_at": 0,
            "model": "test-model",
            "status": "completed",
            "output": [item | {"status": "completed"}],
            "usage": {"input_tokens": 5, "output_tokens": 3, "total_tokens": 8},
        }

    def sample_events(self, route: Route, words: Sequence[str]) -> list[bytes]:
        response = self.sample_body(route, "".join(words))
        (item,) = response["output"]
        (content,) = item["content"]
        place = {"item_id": item["id"], "output_index": 0, "content_index": 0}
        begun: Document = {**response, "status": "in_progress", "output": [], "usage": None}
        events: list[tuple[str, Document]] = [
            ("created", {"response": begun}),
            ("output_item.added", {"output_index": 0, "item": item | {"content": []}}),
            ("content_part.added", place | {"part": content | {"text": ""}}),
            *(("output_text.delta", place | {"delta": word}) for word in words),
            ("output_text.done", place | {"text": content["text"]}),
            ("content_part.done", place | {"part": content}),
            ("output_item.done", {"output_index": 0, "item": item}),
            ("completed", {"response": response}),
        ]
        return [
            event_bytes({"type": f"response.{kind}", "sequence_number": number, **rest}, named=True)
            for number, (kind, rest) in enumerate(events)
        ]


def _read_response(response: Document, completion: Completion, *, is_final: bool) -> None:
    completion.note_names(response)
    output = parts(response, "output")
    if response.get("store") is not False:
        ids = [name_in(thing, "id") for thing in (response, *output[:_MAX_STORED_IDS])]
        if len(completion.stored_ids) < _MAX_STORED_IDS:
            completion.stored_ids += [
                one for one in ids if one and one not in completion.stored_ids
            ]
    if not is_final:
        return
    usage = part(response, "usage")
    completion.note_tokens(usage.get("input_tokens"), usage.get("output_tokens"))
    why_cut = part(response, "incomplete_details").get("reason")
    completion.note_finish(why_cut or response.get("status"))
    completion.is_answer |= bool(
        any(map(_is_output, output))
        or completion.output_tokens
        or response.get("status") in _EXPLAINED
        or not {"input_tokens", "deleted", "has_more"}.isdisjoint(response)
    )


def _is_output(item: object) -> bool:
    return has_value(item, _NOT_OUTPUT)


def _items(input_json: bytes) -> list[str]:
    """The ids of earlier output that the input names, and does not repeat."""
    if not input_json.startswith(b"["):
        return []
    try:
        if len(input_json) > _MAX_INPUT_OBJECTS and input_json.count(b"{") > _MAX_INPUT_OBJECTS:
            raise ValueError("`input` holds too many objects")
        items = msgspec.json.decode(input_json, type=list[_InputItem])
    except ValueError:
        # An input of an odd shape is the upstream's to judge, unless it may hide an id.
        if b'"id"' in input_json or b"\\u006" in input_json:
            raise
        return []
    return [
        item.id
        for item in items
        if item.id and (item.type == "item_reference" or not (item.type or len(item.role)))
    ]


def _codex_code(failure: Failure) -> str:
    if failure.reason is Reason.CONTEXT_TOO_LONG:
        return "context_length_exceeded"
    if failure.should_retry:
        return "rate_limit_exceeded" if failure.status == 429 else "server_error"
    # The one code for which Codex stops retrying and still shows our words.
    return "invalid_prompt"


def _sequence_number(event: Document) -> int:
    return token_count(event.get("sequence_number")) or 0


PROTOCOL = Responses()
