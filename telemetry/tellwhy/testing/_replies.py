"""What a scripted upstream can answer."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

Ending = Literal["clean", "cut", "stall"]
_USAGE = {"prompt_tokens": 5, "completion_tokens": 3, "total_tokens": 8}


@dataclass(frozen=True)
class Reply:
    """One answer. A list as `body` is sent piece by piece; a number in it is a pause in seconds.

    `ending` says what follows the last piece: a `clean` end, a `cut` connection, or a `stall`.
    With no `status`, nothing at all is sent before the ending.
    """

    status: int | None = 200
    body: bytes | str | Sequence[bytes | str | float] = b""
    headers: Mapping[str, str] = field(default_factory=dict)
    ending: Ending = "clean"

    @classmethod
    def json(cls, status: int, document: object, headers: Mapping[str, str] | None = None) -> Self:
        return cls(
            status, json.dumps(document), {"content-type": "application/json", **(headers or {})}
        )

    @classmethod
    def error(cls, status: int, message: str, headers: Mapping[str, str] | None = None) -> Self:
        """A provider's own error, in the OpenAI shape."""
        return cls.json(status, {"error": {"message": message, "code": status}}, headers)

    @classmethod
    def completion(cls, text: str = "Hello there.") -> Self:
        message = {"role": "assistant", "content": text}
        choice = {"index": 0, "message": message, "finish_reason": "stop"}
        return cls.json(200, _completion("chat.completion", choice) | {"usage": _USAGE})

    @classmethod
    def stream(cls, *pieces: bytes | str | float, ending: Ending = "clean") -> Self:
        """An event stream of exactly these pieces. `Reply.chunk` makes one that holds text."""
        return cls(200, pieces, {"content-type": "text/event-stream"}, ending)

    @classmethod
    def streamed_completion(cls, text: str = "Hello there.") -> Self:
        first, *rest = text.split(" ")
        words = [first, *(f" {word}" for word in rest)]
        return cls.stream(*map(cls.chunk, words), cls.chunk("", "stop"), "data: [DONE]\n\n")

    @staticmethod
    def chunk(text: str, finish_reason: str | None = None) -> str:
        choice = {"index": 0, "delta": {"content": text}, "finish_reason": finish_reason}
        return f"data: {json.dumps(_completion('chat.completion.chunk', choice))}\n\n"

    @classmethod
    def capped_key(cls) -> Self:
        return cls.error(
            403, "Key limit exceeded (total limit). Manage it using https://provider.example/keys"
        )

    @classmethod
    def no_credit(cls) -> Self:
        return cls.error(402, "Insufficient credits. Add more at https://provider.example/credits")

    @classmethod
    def dead_key(cls) -> Self:
        return cls.error(401, "User not found.")

    @classmethod
    def throttled(cls, retry_after: int = 1) -> Self:
        return cls.error(429, "Rate limit exceeded", {"retry-after": str(retry_after)})

    @classmethod
    def overloaded(cls) -> Self:
        return cls.error(503, "The model is overloaded.")

    @classmethod
    def context_too_long(cls) -> Self:
        return cls.error(
            400,
            "This model's maximum context length is 8192 tokens. "
            "However, your messages resulted in 9000 tokens.",
        )

    @classmethod
    def silent(cls) -> Self:
        return cls(None, ending="stall")


@dataclass(frozen=True)
class Received:
    """One request that reached a scripted upstream. Header names are in lower case."""

    method: str
    path: str
    headers: Mapping[str, str]
    body: bytes

    @property
    def key(self) -> str:
        return self.headers.get("authorization", "").removeprefix("Bearer ")

    def json(self) -> Any:
        return json.loads(self.body)


def succeed(request: Received) -> Reply:
    """The success that fits the route."""
    if request.path.endswith("/models"):
        model = {"id": "test-model", "object": "model", "created": 0, "owned_by": "tellwhy"}
        return Reply.json(200, {"object": "list", "data": [model]})
    if request.path.endswith("/embeddings"):
        vector = {"object": "embedding", "index": 0, "embedding": [0.25, -0.5]}
        return Reply.json(200, {"object": "list", "data": [vector], "model": "test-model"})
    return Reply.streamed_completion() if request.json().get("stream") else Reply.completion()


def _completion(kind: str, choice: Mapping[str, object]) -> dict[str, object]:
    return {
        "id": "chatcmpl-1",
        "object": kind,
        "created": 0,
        "model": "test-model",
        "choices": [choice],
    }
