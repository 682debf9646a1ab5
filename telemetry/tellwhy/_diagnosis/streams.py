"""Reads a completion's event stream and tells a whole one from a broken one."""

import re
from codecs import BOM_UTF8
from collections.abc import Sequence
from typing import NamedTuple

from tellwhy._diagnosis.answers import Answer, read_answer
from tellwhy._diagnosis.classify import classify
from tellwhy._diagnosis.headers import Headers
from tellwhy._diagnosis.result import Diagnosis
from tellwhy._diagnosis.rule import Rule
from tellwhy._errors.reasons import Reason

# Generous, because a generated image arrives in one event.
MAX_EVENT_BYTES = 16 * 1024 * 1024

_BLANK_LINE = re.compile(rb"\n\n|\n\r\n?|\r\r\n?")


class StreamEvent(NamedTuple):
    """`data` is None for a comment. The `raw` bytes of all events add up to the stream."""

    raw: bytes
    data: bytes | None
    name: bytes | None = None


class EventSplitter:
    """Takes LF, CRLF and CR line ends. Past `MAX_EVENT_BYTES` it sets `overflowed` and stops."""

    def __init__(self) -> None:
        self.overflowed = False
        self._pending = bytearray()

    @property
    def has_partial_event(self) -> bool:
        return bool(self._pending.strip())

    def feed(self, chunk: bytes) -> list[StreamEvent]:
        pending = self._pending
        searched = max(len(pending) - 1, 0)
        pending += chunk
        events = []
        start = 0
        for blank in _BLANK_LINE.finditer(pending, searched):
            events.append(_parse(bytes(pending[start : blank.end()])))
            start = blank.end()
        self._pending = pending[start:] if start else pending
        self.overflowed = len(self._pending) > MAX_EVENT_BYTES
        return events


def _parse(raw: bytes) -> StreamEvent:
    data = []
    name = None
    for line in raw.removeprefix(BOM_UTF8).splitlines():
        field, _, value = line.partition(b":")
        if field == b"data":
            data.append(value.removeprefix(b" "))
        elif field == b"event":
            name = value.strip()
    return StreamEvent(raw, b"\n".join(data) or None, name)


_MAX_CHOICES = 128
_BARE_ERROR = re.compile(rb"\s*(?:error: ?|(?=[{\[<]))")
_LISTED_ERROR = re.compile(rb'\s*\[\s*\{\s*"error"')


class Usage(NamedTuple):
    input_tokens: int | None
    output_tokens: int | None


class StreamReader:
    """Feed it a stream's bytes, split anywhere, and then close it. It does no I/O.

    It hands back good events only, and stops at `[DONE]` or at the first failure. `done` is true
    after `[DONE]`, and `finished` after that or a finish reason. `failed_data` is the data of the
    event that held an error, if one did.
    """

    def __init__(
        self,
        headers: Headers | None = None,
        *,
        rules: Sequence[Rule] = (),
        request: bytes | None = None,
    ) -> None:
        self.failure: Diagnosis | None = None
        self.failed_data: bytes | None = None
        self.done = False
        self.finished = False
        self.response_id: str | None = None
        self.model: str | None = None
        self.finish_reasons: list[str] = []
        self.usage: Usage | None = None
        self._headers = headers
        self._rules = rules
        self._request = request
        self._splitter = EventSplitter()
        self._has_content = False

    def feed(self, chunk: bytes) -> list[StreamEvent]:
        """The good events that this chunk completes."""
        if self.done or self.failure:
            return []
        good: list[StreamEvent] = []
        for event in self._splitter.feed(chunk):
            self._read(event)
            if self.failure:
                return good
            good.append(event)
            if self.done:
                return good
        if self._splitter.overflowed:
            self._break("oversized-event", f"had an event of over {MAX_EVENT_BYTES >> 20} MiB")
        return good

    def close(self) -> list[StreamEvent]:
        """Mark the end of the input. Gives the last event, if only its blank line was missing."""
        last = self.feed(b"\n\n") if self._splitter.has_partial_event else []
        if not self.failure and not self.finished:
            self._break("unfinished-stream", "ended with neither [DONE] nor a finish reason")
        return last

    def _read(self, event: StreamEvent) -> None:
        if event.data is None:
            # Some servers send a bare error body under the content type of a stream.
            if bare := _BARE_ERROR.match(event.raw):
                self._fail(event.raw[bare.end() :])
            return
        if event.data.strip() == b"[DONE]":
            if self._has_content:
                self.done = self.finished = True
            else:
                self._break("empty-stream", "ended with no content")
            return
        answer = read_answer(event.data)
        if event.name == b"error" or (answer and answer.reports_error):
            self._fail(event.data)
        elif answer:
            self._note(answer)
        elif _LISTED_ERROR.match(event.data):
            self._fail(event.data)
        else:
            self._break("half-event", "had an event that is cut short or is not JSON")

    def _fail(self, error: bytes) -> None:
        self.failed_data = error
        self.failure = classify(200, error, self._headers, self._rules, self._request)

    def _note(self, answer: Answer) -> None:
        self.response_id = self.response_id or answer.id
        self.model = self.model or answer.model
        if answer.ends_a_stream:
            self._has_content = self.finished = True
        for choice in answer.choices or ():
            self._has_content = True
            if choice.finish_reason and len(self.finish_reasons) < _MAX_CHOICES:
                self.finished = True
                self.finish_reasons.append(choice.finish_reason)
        if isinstance(usage := answer.usage, dict):
            self.usage = Usage(usage.get("prompt_tokens"), usage.get("completion_tokens"))

    def _break(self, rule: str, what: str) -> None:
        reason = Reason.BROKEN_STREAM
        detail = f"status 200: the stream {what}"
        self.failure = Diagnosis(reason.cause, reason, reason.scope, None, detail, rule)
