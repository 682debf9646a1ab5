"""A response's bytes, read into answers or a `Failure`. There is no I/O here."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tellwhy import Cause, Failure, failure_from_response
from tellwhy._internal import StreamEvent, StreamReader, upstream_request_id
from tellwhy_services.worker.requests import CHAT, Request

_MAX_ERROR_BYTES = 1024 * 1024
# The largest batch of embeddings that OpenAI allows is about half of this.
_MAX_ANSWER_BYTES = 256 * 1024 * 1024


@dataclass(frozen=True, slots=True)
class Answer:
    """A successful response, or one chunk of a stream. `body` is its JSON."""

    body: dict[str, Any]
    request_id: str | None

    @property
    def text(self) -> str:
        """The first choice's text; empty if it has none, as in a tool call."""
        match self.body.get("choices"):
            case [{"delta": {"content": str(text)}} | {"message": {"content": str(text)}}, *_]:
                return text
        return ""


class Reader:
    """Feed it one response's body until `is_done`, then close it. It raises `Failure`."""

    def __init__(self, request: Request, status: int, headers: Mapping[str, str]) -> None:
        self.request_id = upstream_request_id(headers)
        self.is_refusal = not 200 <= status < 300
        self._request = request
        self._status = status
        self._headers = headers
        self._body = bytearray()
        self._limit = _MAX_ERROR_BYTES if self.is_refusal else _MAX_ANSWER_BYTES
        # An error, or the whole answer of a server that cannot stream, comes as plain JSON.
        is_plain = self.is_refusal or "json" in headers.get("content-type", "")
        self._stream = StreamReader(headers) if request.stream and not is_plain else None

    @property
    def is_done(self) -> bool:
        if self._stream:
            return self._stream.done or self._stream.failure is not None
        return len(self._body) > self._limit

    def feed(self, chunk: bytes) -> Iterator[Answer]:
        if self._stream:
            yield from self._chunks(self._stream.feed(chunk))
        else:
            self._body += chunk

    def close(self) -> Iterator[Answer]:
        if not self._stream:
            yield self._whole_answer()
            return
        yield from self._chunks(self._stream.close())
        if broken := self._stream.failure:
            error = self._stream.failed_data
            raise (error and self._failure_in(error)) or self._unusable(broken.detail)

    def failure_so_far(self) -> Failure | None:
        return self._failure_in(bytes(self._body))

    def _failure_in(self, body: bytes) -> Failure | None:
        return failure_from_response(
            self._status, body, self._headers, request=self._request.content
        )

    def _chunks(self, events: Iterable[StreamEvent]) -> Iterator[Answer]:
        for event in events:
            if event.data is not None and event.data.strip() != b"[DONE]":
                yield self._answer(event.data)

    def _whole_answer(self) -> Answer:
        if self.is_done and not self.is_refusal:
            raise self._unusable(f"it is over {self._limit >> 20} MiB")
        if failure := self.failure_so_far():
            raise failure
        answer = self._answer(self._body)
        if not _holds_result(answer.body, self._request.route):
            raise self._unusable("it holds no result")
        return answer

    def _answer(self, data: bytes | bytearray) -> Answer:
        try:
            body = json.loads(data)
        except (ValueError, RecursionError):
            raise self._unusable("it is not JSON") from None
        if not isinstance(body, dict):
            raise self._unusable("it is not a JSON object")
        return Answer(body, self.request_id)

    def _unusable(self, why: str) -> Failure:
        return Failure(
            None,
            f"The answer cannot be used: {why}",
            request_id=self.request_id,
            cause=Cause.OUTAGE,
            status=self._status,
        )


def _holds_result(body: dict[str, Any], route: str) -> bool:
    match body:
        case {"choices": [_, *_] as choices} if route == CHAT:
            return any(_is_reply(choice, body.get("usage")) for choice in choices)
        case {"data": [_, *_] as items} if route != CHAT:
            return all(isinstance(item, dict) and item.get("embedding") for item in items)
    return False


def _is_reply(choice: object, usage: object) -> bool:
    match choice:
        case {"message": dict(message)} if any(v for k, v in message.items() if k != "role"):
            return True
        case {"message": {"content": ""}, "finish_reason": "stop"}:
            # A model may choose to say nothing, but that choice costs a token.
            return isinstance(usage, dict) and bool(usage.get("completion_tokens"))
        case {"message": dict(), "finish_reason": str(reason)}:
            # A filter or the token limit explains the silence, and a retry would only repeat it.
            return reason not in ("stop", "")
    return False
