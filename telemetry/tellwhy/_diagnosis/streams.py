"""Reads a completion's event stream and tells a whole one from a broken one."""

from collections.abc import Sequence
from typing import NamedTuple

from tellwhy._diagnosis.answers import Answer, read_answer
from tellwhy._diagnosis.headers import Headers
from tellwhy._diagnosis.judge import judge
from tellwhy._diagnosis.rule import Rule
from tellwhy._diagnosis.verdict import Diagnosis, Reason
from tellwhy._sse import MAX_EVENT_BYTES, EventSplitter, StreamEvent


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
        good = []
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
        last = self.feed(b"\n\n")
        if not self.failure and not self.finished:
            self._break("unfinished-stream", "ended with neither [DONE] nor a finish reason")
        return last

    def _read(self, event: StreamEvent) -> None:
        if event.data is None:
            return
        if event.data.strip() == b"[DONE]":
            if self._has_content:
                self.done = self.finished = True
            else:
                self._break("empty-stream", "ended with no content")
            return
        answer = read_answer(event.data)
        if answer is None:
            self._break("half-event", "had half an event")
        elif answer.reports_error or event.name == b"error":
            self.failed_data = event.data
            self.failure = judge(200, event.data, self._headers, self._rules, self._request)
        else:
            self._note(answer)

    def _note(self, answer: Answer) -> None:
        self.response_id = self.response_id or answer.id
        self.model = self.model or answer.model
        for choice in answer.choices or ():
            self._has_content = True
            if choice.finish_reason:
                self.finished = True
                self.finish_reasons.append(choice.finish_reason)
        if isinstance(usage := answer.usage, dict):
            self.usage = Usage(usage.get("prompt_tokens"), usage.get("completion_tokens"))

    def _break(self, rule: str, what: str) -> None:
        reason = Reason.BROKEN_STREAM
        detail = f"status 200: the stream {what}"
        self.failure = Diagnosis(reason.cause, reason, reason.scope, None, detail, rule)
