"""OpenAI's Responses."""

import re
import uuid
from collections.abc import Sequence
from typing import Literal

import msgspec
from msgspec import Raw

from tellwhy._errors.failure import Failure
from tellwhy._errors.reasons import Reason
from tellwhy._protocols.json_text import UNDECODABLE, as_strict_json
from tellwhy._protocols.protocol import (
    Completion,
    Document,
    Protocol,
    RequestFields,
    Route,
    RoutineEvent,
    event_bytes,
    has_value,
    is_unset,
    part,
    parts,
    token_count,
)
from tellwhy._protocols.state import Encrypted, Found, Id, Nested, Node, References

_LAST_EVENTS = ("response.completed", "response.incomplete", "response.cancelled")
# These say why there is no output.
_EXPLAINED = ("queued", "in_progress", "incomplete", "cancelled")
_NOT_OUTPUT = ("id", "type", "role", "status", "phase")
# Input items of these types are self-contained. For others, the provider may load content by id.
_WHOLE_ITEMS = (
    *(None, "message", "function_call", "function_call_output"),
    *("custom_tool_call", "custom_tool_call_output"),
)
# An id of any other form may be a counter, or a model's own choice, such as `msg_0` or `call_0`.
_GENERATED_ITEM_ID = re.compile(r"(?:msg|rs|fco?|ctco?)_[\w-]{20,}", re.ASCII)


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


class _Prompt(msgspec.Struct):
    id: Id | None = None
    variables: dict[str, Nested] | None = None


class _InputItem(Node, gc=False):
    id: str | None = None
    type: str | None = None
    role: Raw = Raw()
    call_id: Raw = Raw()


class _Request(RequestFields):
    previous_response_id: str | None = None
    prompt_cache_options: _CacheOptions | None = None
    conversation: Id | None = None
    prompt: _Prompt | None = None
    input: list[_InputItem | str] | _InputItem | str | None = None
    tools: Nested = None
    store: Raw = Raw()
    background: Raw = Raw()


class _Environment(msgspec.Struct):
    container_id: Id | None = None


class _OutputItem(_Environment):
    """Not its `file_id`, which a model chooses and so a caller can dictate."""

    environment: _Environment | None = None
    encrypted_content: Encrypted | None = None


class _Prewarm(msgspec.Struct):
    prewarm: bool | None = None


class _OutputOptions(msgspec.Struct):
    prompt_cache_options: _Prewarm | None = None
    generate: bool | None = None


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
    request_headers = (*Protocol.request_headers, "x-codex-*", "x-openai-subagent", "version")
    response_headers = (*Protocol.response_headers, "x-codex-turn-state", "x-reasoning-included")
    request_fields = _Request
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
            if response := part(document, "response"):
                _read_response(response, completion, is_final=False)
            item = part(document, "item")
            completion.is_answer |= bool(document.get("delta")) or _is_output(item)
            if item:
                _read_item(item, completion)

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

    def references(self, fields: _Request, found: Found) -> References:
        cache = fields.prompt_cache_options
        responses = (fields.previous_response_id, cache.comparison_response_id if cache else None)
        stores = fields.store != Raw(b"false") or not is_unset(fields.background)
        ids, bare_items, labels = [*filter(None, responses), *found.ids], [], []
        for item in fields.input if isinstance(fields.input, list) else [fields.input]:
            if not (isinstance(item, _InputItem) and item.id):
                continue
            if item.type == "item_reference" or not (item.type or len(item.role)):
                ids.append(item.id)
            elif not (item.type in _WHOLE_ITEMS or item.encrypted_content or item.content):
                bare_items.append(item.id)
            # A short id is not unique across accounts, so it counts only if the answer is stored.
            elif _GENERATED_ITEM_ID.fullmatch(item.id) or (stores and not len(item.call_id)):
                labels.append(item.id)
        return References(ids, bare_items, labels, found.last_digest(), stores)

    def needs_model(self, route: Route, fields: _Request) -> bool:
        # A stored prompt has a model of its own.
        return bool(route.operation) and not (fields.prompt and fields.prompt.id)

    def asks_for_no_output(self, request: bytes) -> bool:
        try:
            asked = msgspec.json.decode(as_strict_json(request), type=_OutputOptions)
        except UNDECODABLE:
            return False
        cache = asked.prompt_cache_options
        return asked.generate is False or bool(cache and cache.prewarm)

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
        # An SSE comment does not reset Codex's idle timeout, so this is an event. Python's SDK
        # fails if that comes before the first real one.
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
    completion.is_stateless |= response.get("store") is False
    completion.note_stored(response)
    for item in output:
        _read_item(item, completion)
    for item in parts(response, "data"):
        if _GENERATED_ITEM_ID.fullmatch(str(item.get("id"))):
            completion.note_stored(item)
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


def _read_item(item: Document, completion: Completion) -> None:
    completion.note_stored(item)
    completion.note_state(item, _OutputItem)
    for content in parts(item, "content"):
        # Other citations name files that the answer has only read.
        for citation in parts(content, "annotations"):
            if citation.get("type") == "container_file_citation":
                completion.note_state(citation)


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
