"""The one judgement of an upstream's response, plain or streamed. There is no I/O here."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import msgspec

from tellwhy._diagnosis.classify import classify
from tellwhy._diagnosis.headers import Headers, lower_names, upstream_request_id
from tellwhy._diagnosis.result import Diagnosis
from tellwhy._diagnosis.rule import Rule
from tellwhy._errors.codes import Cause, Scope
from tellwhy._errors.reasons import Reason
from tellwhy._protocols import PROTOCOLS
from tellwhy._protocols.json_text import NOT_JSON, UNDECODABLE, decoder, parse_json, sample_json
from tellwhy._protocols.protocol import Completion, Document, Protocol, Route, name_in
from tellwhy._protocols.sse import (
    BLANK_LINE,
    MAX_EVENT_BYTES,
    PLAIN_EVENT,
    parse_event,
    parse_events,
)

MAX_ERROR_BYTES = 256 << 10
# The largest batch of embeddings that OpenAI allows is about half of this.
MAX_BODY_BYTES = 256 << 20
_MAX_HELD_BYTES = 64 << 10
_DONE = b"[DONE]"
# `b"\r" in data` first tries its operand as an integer, and failing costs more than the search.
_CR = ord("\r")
_PADDING = b" \t\r\n\xef\xbb\xbf"
_FIELDS = (b"data:", b"event:", b"id:", b"retry:", b":")
_DOCUMENT_STARTS = (b"{", b"[", b'"', b"<")
_BARE_ERROR = re.compile(rb"\s*+(?:error: ?|(?=[{\[<]))")
_LISTED_ERROR = re.compile(rb'\[\s*+\{\s*+"error"')
_OTHER = PROTOCOLS["other"]


def diagnose(
    status: int,
    body: bytes | str,
    headers: Headers | None = None,
    *,
    rules: Sequence[Rule] = (),
    request: bytes | None = None,
) -> Diagnosis | None:
    """None for a real success, else what went wrong. It never raises.

    `body` is JSON, HTML, plain text or a whole event stream. `rules` are tried before the built-in
    ones. With the `request` that was sent, what the upstream repeats of it is neither believed nor
    kept in `detail`.
    """
    return ResponseReader(status, headers, rules=rules, request=request).read(body).failure


class ResponseReader:
    """Feed it a response's bytes, split anywhere, until they end or it is `done`. Then close it.

    Both calls give back what may be passed on, unchanged: the whole, good events of a stream, or
    at the close a whole good body. Without a `route`, the protocol is worked out from the bytes.
    After the close, `failure` is None only for a real success.
    """

    def __init__(
        self,
        status: int,
        headers: Headers | None = None,
        *,
        route: Route | None = None,
        rules: Sequence[Rule] = (),
        request: bytes | None = None,
    ) -> None:
        self.status = status
        self.headers = lower_names(headers)
        self.protocol = route.protocol if route else None
        # The content type is often wrong, so this is None until the first bytes tell.
        self.is_stream: bool | None = None
        self.completion = Completion()
        self.failure: Diagnosis | None = None
        # The body, or the data of the one event, that held the error.
        self.error = b""
        self.done = False
        # Events with data, keep-alives apart.
        self.events = 0
        self.has_event_ids = False
        self._route = route
        self._rules = rules
        self._request = request
        self._is_ok = 200 <= status < 300
        self._limit = MAX_BODY_BYTES if self._is_ok else MAX_ERROR_BYTES
        self._unread = bytearray()
        self._padding = 0
        self._held = b""
        self._last_data = b""
        self._decode_routine: Callable[[bytes], object] | None = None

    @property
    def request_id(self) -> str | None:
        """The provider's own id for the request. It is not scrubbed."""
        return upstream_request_id(self.headers)

    @property
    def is_opaque(self) -> bool:
        """Whether this is audio, a file or the like, on a route of which we know nothing."""
        if not (self._route and self._takes_anything() and (self._is_ok or self.status == 304)):
            return False
        # A downloaded JSON file, such as a batch's error file, may hold errors as its content.
        readable = "event-stream" if self._route.method == "GET" else "json|event-stream"
        return not re.search(readable, self._content_type())

    def read(self, body: bytes | str) -> "ResponseReader":
        """Feed it a whole response, and close it."""
        self.feed(body.encode(errors="replace") if isinstance(body, str) else bytes(body or b""))
        self.close()
        return self

    def feed(self, chunk: bytes) -> bytes:
        if self._decode_routine and not self._unread:
            if (routine := self._skip_routine_events(chunk, 0)) == len(chunk):
                return chunk
            return chunk[:routine] + self._feed_events(chunk[routine:])
        if self.done:
            return b""
        if self.is_stream:
            return self._feed_events(chunk)
        self._unread += chunk
        if self.is_stream is None and self._begins_a_stream():
            chunk, self._unread = bytes(self._unread), bytearray()
            return self._feed_events(chunk)
        self.done = len(self._unread) > self._limit
        return b""

    def is_routine(self, chunk: bytes) -> bool:
        """Whether the chunk is whole events that change nothing, so that it need not be fed."""
        if self._unread or not (decode := self._decode_routine):
            return False
        if not (event := PLAIN_EVENT.fullmatch(chunk)) or _CR in chunk:
            counted = self.events
            if not (are_routine := self._skip_routine_events(chunk, 0) == len(chunk)):
                # The whole chunk will be fed, and its events counted then.
                self.events = counted
            return are_routine
        # One event alone is the case for nearly every token, and is worth its own short path.
        try:
            decode(data := event[1])
        except UNDECODABLE:
            return False
        self._last_data = data
        self.events += 1
        return True

    def close(self) -> bytes:
        if not self.is_stream:
            body, self._unread = bytes(self._unread), bytearray()
            self._read_body(body)
            return b"" if self.failure else body
        # An event that lacks only its blank line gets one, because SDKs would drop it.
        rest = self.feed(b"\n\n") if self._unread.strip() else bytes(self._unread)
        if not self._is_ok:
            self._fail(self.error)
        elif not (self.failure or self.completion.ended or self._takes_anything()):
            if self.completion.finished:
                self._end()
            else:
                self._break("unfinished-stream", "the stream ended without its end mark")
        self.done = True
        return b"" if self.failure else self._release(rest, at_end=True)

    def documents(self, good: bytes) -> Iterator[Document]:
        """The JSON objects in what `feed` or `close` gave back, without keep-alives."""
        texts = (event.data for event in parse_events(good)) if self.is_stream else [good]
        for document in map(parse_json, filter(None, texts)):
            if isinstance(document, dict) and not self._is_keep_alive(document):
                yield document

    def last_event(self) -> Document:
        document = sample_json(self._last_data)
        return document if isinstance(document, dict) else {}

    def _begins_a_stream(self) -> bool:
        begun = bytes(self._unread[self._padding : self._padding + 4096]).lstrip(_PADDING)
        if not begun and len(self._unread) > self._padding:
            # Some servers send blank lines for as long as the model thinks.
            begun = bytes(self._unread[self._padding :].lstrip(_PADDING)[:8])
            self._padding = self._padding if begun else len(self._unread)
        if begun.startswith(_DOCUMENT_STARTS):
            self.is_stream = False
        elif begun.startswith(_FIELDS):
            self.is_stream = True
        elif begun and not any(field.startswith(begun) for field in _FIELDS):
            self.is_stream = "event-stream" in self._content_type()
        return bool(self.is_stream)

    def _content_type(self) -> str:
        return self.headers.get("content-type", "").lower()

    def _read_body(self, body: bytes) -> None:
        if not self._is_ok:
            return self._fail(body[:MAX_ERROR_BYTES])
        if len(body) > MAX_BODY_BYTES:
            why = f"the answer is over {MAX_BODY_BYTES >> 20} MiB"
            return self._break("oversized-answer", why, Reason.UNUSABLE_RESPONSE)
        is_empty = False
        for protocol in [self.protocol] if self.protocol else _protocols_of(body):
            document = sample_json(body, protocol.body_fields)
            if not isinstance(document, dict):
                if self._takes_anything() or (self.status == 204 and self._is_query()):
                    return None
                break
            if error := protocol.error_in(document):
                is_whole = error is document and len(body) <= MAX_ERROR_BYTES
                return self._fail(body if is_whole else _as_json(error))
            protocol.read(document, completion := Completion())
            if completion.is_answer or self._may_be_empty(protocol, completion):
                self.protocol, self.completion = protocol, completion
                return None
            is_empty |= bool(completion.finish_reasons)
        return self._fail_as_empty() if is_empty else self._fail(body[:MAX_ERROR_BYTES])

    def _feed_events(self, chunk: bytes) -> bytes:
        unread = self._unread
        searched = max(len(unread) - 1, 0)
        unread += chunk
        start = 0
        while not self.done and (blank := BLANK_LINE.search(unread, max(searched, start))):
            self._read_event(bytes(unread[start : blank.end()]))
            if not self.done:
                start = self._skip_routine_events(unread, blank.end())
        good = bytes(unread[:start])
        del unread[: len(unread) if self.done else start]
        if len(unread) > MAX_EVENT_BYTES:
            self._break("oversized-event", f"an event is over {MAX_EVENT_BYTES >> 20} MiB")
        return self._release(good) if self._is_ok else b""

    def _skip_routine_events(self, events: bytes | bytearray, start: int) -> int:
        """Nearly every event only adds text. One typed decode shows that, and builds nothing."""
        decode, end = self._decode_routine, len(events)
        while decode and start < end and (event := PLAIN_EVENT.match(events, start)):
            if _CR in (data := event[1]):
                break
            try:
                decode(data)
            except UNDECODABLE:
                break
            self._last_data, start = data, event.end()
            self.events += 1
        return start

    def _release(self, good: bytes, *, at_end: bool = False) -> bytes:
        """What comes before the first data waits, so that an early error gets its real status."""
        good, self._held = self._held + good, b""
        if self.events or at_end or len(good) > _MAX_HELD_BYTES:
            return good
        self._held = good
        return b""

    def _read_event(self, raw: bytes) -> None:
        data, name, has_id = parse_event(raw)
        self.has_event_ids |= has_id
        if data is None:
            # Some servers send a bare error body in the middle of a stream.
            if bare := _BARE_ERROR.match(raw):
                self._fail(raw[bare.end() :])
            return None
        if data.startswith(_DONE):
            if not self.protocol or self.protocol.ends_with_done:
                self._end()
            elif not (self.completion.ended or self._takes_anything()):
                self._break("unfinished-stream", "the stream ended without its end mark")
            return None
        document = sample_json(data)
        if name == b"error" or _LISTED_ERROR.match(data):
            # Only the event's name may say that this is an error, and not a bare completion.
            said = data.decode(errors="replace") if document is NOT_JSON else document
            return self._fail(json.dumps({"error": said}).encode(), data)
        if isinstance(document, dict):
            return self._read_document(document, data)
        # Clients skip a named event that they do not know, whatever its data is.
        is_skipped = name not in (None, b"message") and not data.startswith(b"{")
        if document is NOT_JSON and not (is_skipped or self._takes_anything()):
            self._break("half-event", "the stream had an event that is cut short or is not JSON")
        return None

    def _read_document(self, document: Document, data: bytes) -> None:
        protocol = self.protocol = self.protocol or _protocol_of_event(document)
        if error := (protocol or _OTHER).error_in(document):
            is_whole = error is document and len(data) <= MAX_ERROR_BYTES
            return self._fail(data if is_whole else _as_json(error), data)
        completion = self.completion
        if self._is_keep_alive(document) or completion.ended:
            return None
        if protocol:
            protocol.read(document, completion)
        if completion.ended:
            completion.ended = False
            self._end()
        elif completion.is_answer and protocol and protocol.routine_event:
            self._decode_routine = decoder(protocol.routine_event)
        if not self.done:
            self.events += 1
            self._last_data = data
        return None

    def _is_keep_alive(self, document: Document) -> bool:
        return document.get("type") in (self.protocol or _OTHER).keep_alive_types

    def _is_query(self) -> bool:
        return self._route is not None and self._route.operation is None

    def _may_be_empty(self, protocol: Protocol | None, completion: Completion) -> bool:
        if self._is_query():
            return True
        can_tell = protocol and self._request and completion.finish_reasons
        return bool(can_tell and protocol and protocol.asks_for_no_output(self._request or b""))

    def _takes_anything(self) -> bool:
        return self._route is not None and self.protocol is _OTHER

    def _end(self) -> None:
        self._decode_routine = None
        if self.completion.is_answer or self._may_be_empty(self.protocol, self.completion):
            self.completion.ended = True
        else:
            self._fail_as_empty()

    def _fail(self, error: bytes, whole: bytes | None = None) -> None:
        if self._stop():
            self.error = whole or error
            failure = classify(self.status, error, self.headers, self._rules, self._request)
            if self.protocol and failure.cause is Cause.REQUEST:
                document = sample_json(self.error)
                if isinstance(document, dict):
                    failure = replace(failure, details=self.protocol.error_details(document))
            self.failure = failure

    def _fail_as_empty(self) -> None:
        why = "the answer ended normally, with no output and no output tokens"
        self._break("empty-answer", why, Reason.UNUSABLE_RESPONSE, Scope.MODEL)

    def _break(
        self, rule: str, why: str, reason: Reason = Reason.BROKEN_STREAM, scope: Scope | None = None
    ) -> None:
        if self._stop():
            detail = f"status {self.status}, but {why}"
            self.failure = Diagnosis(
                reason.cause, reason, scope or reason.scope, None, detail, rule
            )

    def _stop(self) -> bool:
        """False if the answer is already whole: what follows its end mark cannot spoil it."""
        self.done, self._decode_routine = True, None
        return not (self.completion.ended and self._is_ok)


def _as_json(error: Document) -> bytes:
    try:
        return json.dumps(error).encode()
    except RecursionError:
        return b""


def _protocols_of(body: bytes) -> list[Protocol]:
    keys = sample_json(body, dict[str, msgspec.Raw])
    if not isinstance(keys, dict):
        return []
    return [one for one in PROTOCOLS.values() if not one.telling_keys.isdisjoint(keys)]


def _protocol_of_event(document: Document) -> Protocol | None:
    kind = name_in(document, "type") or ""
    for protocol in PROTOCOLS.values():
        if kind.startswith(protocol.event_prefixes):
            return protocol
    streaming = (one for one in PROTOCOLS.values() if one.ends_with_done)
    return next((one for one in streaming if not one.telling_keys.isdisjoint(document)), None)
