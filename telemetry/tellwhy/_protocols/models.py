"""The list of models, which OpenAI's and Anthropic's clients ask for at the same path."""

from typing import Any, TypedDict

from tellwhy._protocols.protocol import CommonFields, Completion, Document, Protocol, Route, parts


class _Item(TypedDict, total=False):
    id: Any


class _Body(CommonFields, total=False):
    data: list[_Item]
    models: list[_Item]
    owned_by: Any


class Models(Protocol):
    name = "models"
    paths = (("GET", "/v1/models", None), ("GET", "/v1/models/{id}", None))
    is_optional = False
    telling_keys = frozenset({"data", "owned_by"})
    request_headers = ("anthropic-version", "anthropic-beta")
    tenant_headers = (*Protocol.tenant_headers, "anthropic-workspace-id")
    response_headers = ("x-models-etag",)
    body_fields = _Body

    def read(self, document: Document, completion: Completion) -> None:
        models = [document] if "owned_by" in document else parts(document, "data")
        completion.is_answer = bool(models) and all(model.get("id") for model in models)
        # Codex's own list has no `data`.
        completion.is_answer |= bool(parts(document, "models"))

    def sample_body(self, route: Route, text: str) -> Document:
        model = {"id": "test-model", "object": "model", "created": 0, "owned_by": "tellwhy"}
        return model if "{id}" in route.path else {"object": "list", "data": [model]}


PROTOCOL = Models()
