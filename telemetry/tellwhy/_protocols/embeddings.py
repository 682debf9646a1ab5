"""OpenAI's embeddings."""

from typing import TypedDict

from msgspec import Raw

from tellwhy._protocols.protocol import (
    CommonFields,
    Completion,
    Document,
    Protocol,
    Route,
    part,
    parts,
)

_NO_VECTOR: tuple[object, ...] = (None, [], "", Raw(b"null"), Raw(b"[]"), Raw(b'""'))


class _Item(TypedDict, total=False):
    embedding: Raw


class _Body(CommonFields, total=False):
    data: list[_Item]


class Embeddings(Protocol):
    name = "embeddings"
    paths = (("POST", "/v1/embeddings", "embeddings"),)
    telling_keys = frozenset({"data"})
    body_fields = _Body

    def read(self, document: Document, completion: Completion) -> None:
        completion.note_names(document)
        completion.note_tokens(part(document, "usage").get("prompt_tokens"), None)
        vectors = [item.get("embedding") for item in parts(document, "data")]
        completion.is_answer = bool(vectors) and not any(one in _NO_VECTOR for one in vectors)

    def sample_body(self, route: Route, text: str) -> Document:
        vector = {"object": "embedding", "index": 0, "embedding": [0.25, -0.5]}
        return {"object": "list", "data": [vector], "model": "test-model"}


PROTOCOL = Embeddings()
