"""What a wire protocol must say of itself. The defaults are those of OpenAI's APIs."""

import contextlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, TypedDict

import msgspec
from msgspec import Raw

from tellwhy._errors.codes import Code
from tellwhy._errors.failure import Failure
from tellwhy._protocols.json_text import (
    MAX_ITEMS,
    MAX_REQUEST_VALUES,
    UNDECODABLE,
    as_strict_json,
    has_too_many_values,
)
from tellwhy._protocols.state import Found, Node, References, digest

Document = dict[str, Any]

# LiteLLM seals a response's owner and origin into its id.
MAX_ID_LENGTH = 2048
_MAX_STATE_IDS = 1000
_MAX_FINISH_REASONS = 128
_MAX_REASON_LENGTH = 100
_MAX_TOKENS = 1 << 40


@dataclass(frozen=True, slots=True)
class Route:
    """`operation` is OpenTelemetry's name for what the model does.

    A route without one does no inference: it succeeds even on a spent key, so its success
    clears no failure.
    """

    protocol: "Protocol"
    method: str
    path: str
    operation: str | None = None

    @property
    def names_model(self) -> bool:
        return self.method == "POST" and self.protocol.is_optional and "{id}" not in self.path


@dataclass(slots=True)
class Completion:
    """What an answer has said of itself so far. Its content is never kept."""

    id: str | None = None
    model: str | None = None
    finish_reasons: list[str] = field(default_factory=list)
    input_tokens: int | None = None
    output_tokens: int | None = None
    # It holds output, or it names why it has none: filtered, refused, out of tokens, queued.
    is_answer: bool = False
    # A stream may stop once it is `finished`, and has nothing more to say once it has `ended`.
    finished: bool = False
    ended: bool = False
    # The ids of the answer and its items, which a later request can name if the answer is stored.
    stored_ids: dict[str, None] = field(default_factory=dict)
    # The upstream says that it does not store this answer, whatever the request asked.
    is_stateless: bool = False
    # What outlives even an unstored answer: containers, files, and digests of encrypted content.
    made_ids: dict[str, None] = field(default_factory=dict)
    encrypted: dict[str, None] = field(default_factory=dict)

    def note_stored(self, thing: Mapping[str, Any]) -> None:
        _add_ids(self.stored_ids, [thing.get("id")])

    def note_state(self, output: object, shape: Any = Node) -> None:
        found = Found()
        with contextlib.suppress(*UNDECODABLE):
            msgspec.convert(output, shape, dec_hook=found.note)
        if found.ids or found.encrypted:
            _add_ids(self.made_ids, found.ids)
            _add_ids(self.encrypted, map(digest, found.encrypted))

    def note_names(self, document: Mapping[str, Any]) -> None:
        self.id = self.id or name_in(document, "id")
        self.model = self.model or name_in(document, "model")

    def note_finish(self, reason: object) -> None:
        if isinstance(reason, str) and reason and len(self.finish_reasons) < _MAX_FINISH_REASONS:
            self.finish_reasons.append(reason[:_MAX_REASON_LENGTH])

    def note_tokens(self, input_tokens: object, output_tokens: object) -> None:
        if (count := token_count(input_tokens)) is not None:
            self.input_tokens = count
        if (count := token_count(output_tokens)) is not None:
            self.output_tokens = count


class RequestFields(msgspec.Struct):
    """What every protocol reads of a request. A subclass adds where stored state can be named."""

    # Raw, so that nothing is built from a huge value in the wrong place.
    model: Raw = Raw()
    stream: Raw = Raw()


class Request(NamedTuple):
    """What routing needs. `model` is None only where the protocol lets a request leave it out."""

    model: str | None
    stream: bool
    references: References


class CommonFields(TypedDict, total=False):
    """What every protocol reads of a body."""

    id: Any
    model: Any
    usage: Any
    object: Any
    type: Any
    error: Any
    code: Any
    message: Any
    base_resp: Any


class RoutineEvent(msgspec.Struct, gc=False, kw_only=True):
    """An event that decodes as this holds no error. A protocol adds what else makes it routine."""

    error: None = None
    code: None = None
    base_resp: None = None
    object: None = None
    type: None = None


class Protocol:
    """Subclass this in a new file of this folder, and put an instance in its `PROTOCOL`."""

    name: ClassVar[str]
    # Each is a method, a path and an operation: see `Route`.
    paths: ClassVar[Sequence[tuple[str, str, str | None]]] = ()
    # False for what every connection speaks, and `connections.protocols` does not list.
    is_optional: ClassVar[bool] = True

    # With no route to go by, a body is known by one of these keys, and an event also by its type.
    telling_keys: ClassVar[frozenset[str]] = frozenset()
    event_prefixes: ClassVar[tuple[str, ...]] = ()
    # A header that only this protocol's clients send, on whatever route.
    client_header: ClassVar[bytes | None] = None

    # The headers that travel up and down, in lower case. A `*` at the end stands for any ending.
    request_headers: ClassVar[Sequence[str]] = ("openai-beta",)
    response_headers: ClassVar[Sequence[str]] = ("openai-model", "openai-version")
    # These choose a part of the key's account, so they go up only with the account's own key.
    tenant_headers: ClassVar[Sequence[str]] = ("openai-organization", "openai-project")

    request_fields: ClassVar[type[RequestFields]] = RequestFields
    # A narrower type keeps large parts of a body, such as vectors, from being built in memory.
    body_fields: ClassVar[Any] = Document
    # Once a stream holds an answer, an event of this type must change nothing in `read`.
    routine_event: ClassVar[type[RoutineEvent] | None] = None
    keep_alive_types: ClassVar[tuple[str, ...]] = ("ping", "keepalive")
    # Whether `data: [DONE]` ends a stream.
    ends_with_done: ClassVar[bool] = False

    # True if every client shows only `message`, which must then hold the whole sentence.
    always_folds: ClassVar[bool] = False
    error_types: ClassVar[Mapping[Code, str]] = {
        Code.ALLOWANCE_EXHAUSTED: "insufficient_quota",
        Code.KEY_INVALID: "authentication_error",
        Code.SUBSCRIPTION_INACTIVE: "billing_error",
        Code.RATE_LIMITED: "rate_limit_error",
        Code.UPSTREAM_UNAVAILABLE: "server_error",
        Code.BAD_REQUEST: "invalid_request_error",
    }

    def __init__(self) -> None:
        self.routes = tuple(Route(self, *path) for path in self.paths)

    def read(self, document: Document, completion: Completion) -> None:
        """Note what a whole body, or one event of a stream, says. It holds no error."""
        raise NotImplementedError

    def error_in(self, document: Document) -> Document | None:
        """The part of a body or an event that reports an error, if it reports one."""
        # Servers with fixed response types send an error object with every field empty.
        reports_error = (
            has_value(document.get("error"))
            or "error" in (document.get("type"), document.get("object"))
            or part(document, "base_resp").get("status_code")
            or (
                document.get("code") not in (None, 0, 200)
                and isinstance(document.get("message"), str)
                and not any(document.get(key) for key in self.telling_keys)
            )
        )
        return document if reports_error else None

    def text(self, document: Document) -> str:
        """The text of a body or an event, for a caller who wants only that."""
        return ""

    def read_request(self, route: Route, body: bytes) -> Request:
        """One pass over the body. Raises as msgspec does, or `OverflowError` with the limit."""
        shape = self.request_fields if route.operation != "text_completion" else RequestFields
        if shape is not RequestFields and has_too_many_values(body):
            raise OverflowError(f"{MAX_REQUEST_VALUES:,} JSON values")
        try:
            fields = msgspec.json.decode(body, type=shape, dec_hook=(found := Found()).note)
        except msgspec.DecodeError:
            strict = as_strict_json(body)
            fields = msgspec.json.decode(strict, type=shape, dec_hook=(found := Found()).note)
        try:
            model: str | None = msgspec.json.decode(fields.model, type=str)
        except ValueError:
            model = None if is_unset(fields.model) and not self.needs_model(route, fields) else ""
        references = References() if shape is RequestFields else self.references(fields, found)
        # Lenient servers also stream for `1` and `"true"`.
        return Request(model, not is_unset(fields.stream), references)

    def references(self, fields: Any, found: Found) -> References:
        """`fields` is the request as `request_fields`, and `found` has the ids nested in it."""
        return References(found.ids)

    def needs_model(self, route: Route, fields: Any) -> bool:
        return True

    def asks_for_no_output(self, request: bytes) -> bool:
        """Whether an empty answer is what this request wanted."""
        return False

    def error_details(self, error: Document) -> Document | None:
        """The part of a provider's error by which this protocol's clients repair a request."""
        return None

    def error_body(self, envelope: Document, failure: Failure) -> Document:
        kind = self.error_types[envelope["error"]["code"]]
        return {"error": {**envelope["error"], "type": kind, "param": failure.parameter}}

    def error_event(self, body: Document, failure: Failure, last_event: Document) -> bytes:
        """A stream's last event, in the form that makes this protocol's clients raise it."""
        return event_bytes(body)

    def keep_alive(self, last_event: Document) -> bytes | None:
        """An event that clients skip. Without one, a comment is sent."""
        return None

    def sample_body(self, route: Route, text: str) -> Document:
        """A success, for `tellwhy.testing`."""
        raise NotImplementedError

    def sample_events(self, route: Route, words: Sequence[str]) -> list[bytes]:
        """A successful stream, for `tellwhy.testing`. Empty if the protocol has no streams."""
        return []


def event_bytes(document: Document, *, named: bool = False) -> bytes:
    name = f"event: {document['type']}\n" if named else ""
    return f"{name}data: {json.dumps(document, separators=(',', ':'))}\n\n".encode()


def part(document: Mapping[str, Any], key: str) -> Document:
    """An object inside a document. Anything else in its place reads as an empty one."""
    value = document.get(key)
    return value if isinstance(value, dict) else {}


def parts(document: Mapping[str, Any], key: str) -> list[Document]:
    value = document.get(key)
    items = value[:MAX_ITEMS] if isinstance(value, list) else ()
    return [item for item in items if isinstance(item, dict)]


def has_value(value: object, ignoring: Sequence[str] = ()) -> bool:
    """False for null, an empty text, and any list or object that holds only such things."""
    unread = [value]
    while unread:
        if isinstance(item := unread.pop(), dict):
            unread += (inner for key, inner in item.items() if key not in ignoring)
        elif isinstance(item, list):
            unread += item[:MAX_ITEMS]
        elif item:
            return True
    return False


def is_unset(value: Raw) -> bool:
    return len(value) <= len(b"false") and bytes(value) in (b"", b"null", b"false", b"0")


def name_in(document: Mapping[str, Any], key: str) -> str | None:
    value = document.get(key)
    return value if isinstance(value, str) and is_id(value) else None


def is_id(text: str) -> bool:
    return 0 < len(text) <= MAX_ID_LENGTH and text.isascii() and text.isprintable()


def _add_ids(known: dict[str, None], ids: Iterable[object]) -> None:
    for one in ids:
        if len(known) < _MAX_STATE_IDS and isinstance(one, str) and is_id(one):
            known[one] = None


def token_count(value: object) -> int | None:
    return int(value) if isinstance(value, int | float) and 0 <= value < _MAX_TOKENS else None
