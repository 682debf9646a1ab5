"""What a scripted upstream can answer."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from tellwhy._protocols import PROTOCOLS
from tellwhy._protocols.chat import PROTOCOL as CHAT
from tellwhy._protocols.protocol import Route

Ending = Literal["clean", "cut", "stall"]
_CHAT = "/v1/chat/completions"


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
    def completion(cls, text: str = "Hello there.", *, route: str = _CHAT) -> Self:
        """A success in the protocol of `route`, such as `/v1/messages`."""
        found = _route("POST", route)
        return cls.json(200, found.protocol.sample_body(found, text))

    @classmethod
    def stream(cls, *pieces: bytes | str | float, ending: Ending = "clean") -> Self:
        """An event stream of exactly these pieces. `Reply.chunk` makes one that holds text."""
        return cls(200, pieces, {"content-type": "text/event-stream"}, ending)

    @classmethod
    def streamed_completion(cls, text: str = "Hello there.", *, route: str = _CHAT) -> Self:
        """Its `body` is the list of its events, with one for each word."""
        found, (first, *rest) = _route("POST", route), text.split(" ")
        events = found.protocol.sample_events(found, [first, *(f" {word}" for word in rest)])
        return cls.stream(*(event.decode() for event in events))

    @staticmethod
    def chunk(text: str, finish_reason: str | None = None) -> str:
        return CHAT.sample_chunk(CHAT.routes[0], text, finish_reason).decode()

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
        bearer = self.headers.get("authorization", "").removeprefix("Bearer ")
        return bearer or self.headers.get("x-api-key") or self.headers.get("api-key", "")

    def json(self) -> Any:
        return json.loads(self.body)


def succeed(request: Received) -> Reply:
    """The success that fits the route, below whatever prefix. Any other path gets a bare 404."""
    parts = request.path.partition("?")[0].split("/")
    paths = (f"/v1/{'/'.join(parts[skipped:])}" for skipped in range(1, len(parts)))
    found = (PROTOCOLS.find_route(request.method, path)[0] for path in paths)
    if not (route := next(filter(None, found), None)):
        return Reply(404)
    if route.operation and request.json().get("stream"):
        if (stream := Reply.streamed_completion(route=route.path)).body:
            return stream
    return Reply.json(200, route.protocol.sample_body(route, "Hello there."))


def _route(method: str, path: str) -> Route:
    if not (route := PROTOCOLS.find_route(method, path)[0]):
        raise ValueError(f"{path} is not a route. Write it like {_CHAT}.")
    return route
