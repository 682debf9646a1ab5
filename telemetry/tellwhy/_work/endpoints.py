"""Which of a service's outgoing requests are model calls."""

import contextlib
import re
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

from tellwhy._protocols import PROTOCOLS
from tellwhy._protocols.json_text import parse_json
from tellwhy._protocols.protocol import Route

# The endings of inference paths for which we have no protocol, with their operations.
_OTHER_PATHS = {
    r"/completions|/generate": "text_completion",
    r"/chat|/converse(?:-stream)?|/invoke(?:-with-response-stream)?|:(?:stream)?rawPredict": "chat",
    r":(?:stream)?generateContent": "generate_content",
    r"/embed|:(?:batch)?embedContents?": "embeddings",
    r"/rerank": "rerank",
    r"/images/(?:generations|edits)": "image_generation",
    r"/audio/speech": "speech",
    r"/audio/(?:transcriptions|translations)": "transcription",
}
# Azure, Bedrock and Google name the model in the path.
_MODEL_IN_PATH = re.compile(r"/(?:models?|deployments)/([^/]+?)(?:/|:[A-Za-z]+$)")
# Only providers have these. A path such as `/messages` is a model call only if it names a model.
_UNAMBIGUOUS = ("/chat/completions", "/audio/transcriptions", "/audio/translations")


class Endpoint(NamedTuple):
    route: Route
    model: str | None
    stream: bool
    # None where the request's body is a stream.
    body: bytes | None


class _Fields(msgspec.Struct):
    model: Any = None
    stream: Any = None


def model_endpoint(request: Any) -> Endpoint | None:
    """What an httpx request asks of a model, or None if it is no model call."""
    if request.method != "POST" or not (route := _route_at(path := request.url.path.rstrip("/"))):
        return None
    body = None
    # httpx raises `RequestNotRead` for a body that is a stream.
    with contextlib.suppress(RuntimeError):
        body = request.content
    fields = parse_json(body or b"{}", _Fields)
    if not isinstance(fields, _Fields):
        known = fields if isinstance(fields, dict) else {}
        fields = _Fields(known.get("model"), known.get("stream"))
    in_path = _MODEL_IN_PATH.search(path)
    model = fields.model if isinstance(fields.model, str) else in_path and in_path[1]
    if model or path.endswith(_UNAMBIGUOUS) or "anthropic-version" in request.headers:
        return Endpoint(route, model, fields.stream is True or "stream" in path[-24:], body)
    return None


def is_of_other_service(error: BaseException) -> bool:
    """Whether httpx raised this for a request that is no model call, as one to a payment API."""
    if type(error).__module__.partition(".")[0] not in ("httpx", "httpx2"):
        return False
    # httpx raises this for an error that has no request.
    with contextlib.suppress(RuntimeError, AttributeError):
        return model_endpoint(error.request) is None  # type: ignore[attr-defined]
    return False


@lru_cache(maxsize=256)
def _route_at(path: str) -> Route | None:
    for protocol in PROTOCOLS.values():
        for route in protocol.routes:
            is_inference = route.method == "POST" and route.operation
            if is_inference and path.endswith(route.path.removeprefix("/v1")):
                return route
    for ending, operation in _OTHER_PATHS.items():
        if re.search(f"(?:{ending})$", path, re.IGNORECASE):
            return Route(PROTOCOLS["other"], "POST", path, operation)
    return None
