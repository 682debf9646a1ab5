"""A request, encoded once for all its attempts."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from tellwhy_services.errors import SetupError
from tellwhy_services.worker.files import json_bytes
from tellwhy_services.worker.settings import MODEL

CHAT, EMBEDDINGS = "/chat/completions", "/embeddings"


@dataclass(frozen=True, slots=True)
class Request:
    route: str
    model: str
    stream: bool
    content: bytes = field(repr=False)

    @classmethod
    def build(
        cls, route: str, body: Mapping[str, Any], default_model: str | None, *, stream: bool = False
    ) -> Self:
        """`stream` overrules the body, because it decides how the answer is read."""
        if not (model := body.get("model") or default_model):
            raise SetupError(f"No model is named. Set {MODEL}, or name one for this request.")
        document = {**body, "model": model, "stream": True}
        if not stream:
            del document["stream"]
            document.pop("stream_options", None)
        try:
            return cls(route, str(model), stream, json_bytes(document))
        except (ValueError, RecursionError) as error:
            raise SetupError(f"The request cannot be sent as JSON: {error}.") from None
