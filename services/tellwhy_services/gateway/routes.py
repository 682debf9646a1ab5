"""Which paths the gateway serves itself, and which it passes on with a forwarded key."""

import re
from collections.abc import Sequence

from tellwhy import Failure, Reason
from tellwhy._internal import PROTOCOLS, Route, scrubbed_excerpt
from tellwhy_services.gateway.refusal import refusal
from tellwhy_services.settings.gateway import ConnectionSection

OTHER = PROTOCOLS["other"]
STATUS = Route(OTHER, "GET", "/v1/status")

_METHODS = ("GET", "POST", "PUT", "PATCH", "DELETE")
_UNDER_V1 = {method: Route(OTHER, method, "/v1/*") for method in _METHODS}
_OUTSIDE_V1 = {method: Route(OTHER, method, "/*") for method in _METHODS}
# No dot segments, escapes or empty segments, by which the upstream could reach another path.
_PLAIN_PATH = re.compile(r"(?:/(?!\.\.?(?:/|$))[^/\\%;?#\x00-\x20]{1,2048}){1,13}/?")
# LiteLLM's management API under /v1/. `model/info` is among it, and shows providers' addresses.
_MANAGEMENT = re.compile(
    r"/v1/(?:admin|keys?|users?|teams?|customers?|organizations?|budgets?|spend|config|credentials"
    r"|(?:unified_)?access_group|tool|workflows|agents|model|indexes|rust_control_plane"
    r"|mcp(?!/tools/?$))(?:/|$)",
    re.IGNORECASE,
)
# Outside /v1/ most of LiteLLM is management, so only what its customers call is passed on.
_FOR_CUSTOMERS = re.compile(
    r"/(?:completions|moderations|audio|images|videos|files|batches|fine_tuning|assistants|threads"
    r"|vector_stores|containers|rerank|v2/rerank|search|ocr|rag|realtime|interactions|a2a"
    r"|engines|openai|azure|anthropic|gemini|bedrock|vertex_ai|cohere|mistral|vllm|cursor"
    r"|v1beta/(?:models|interactions)|mcp|mcp-rest/tools|utils/token_counter)(?:/|$)"
    r"|/models/.+:(?:generateContent|streamGenerateContent|countTokens)$"
    r"|/(?:key/info|user/info|team/info|model_group/info)$"
)


def with_version(method: str, path: str) -> str:
    """For a base URL that leaves `/v1` out, as LiteLLM allows."""
    versioned = f"/v1{path}"
    return (
        versioned
        if versioned == STATUS.path or PROTOCOLS.find_route(method, versioned)[0]
        else path
    )


class Routes:
    def __init__(self, connections: Sequence[ConnectionSection]) -> None:
        self.forwards_keys = any(connection.forward_keys for connection in connections)
        self._protocols = [
            protocol
            for protocol in PROTOCOLS.values()
            if any(connection.speaks(protocol) for connection in connections)
        ]

    def find(self, method: str, path: str) -> tuple[Route | None, str | None]:
        """The route, and the id in its path."""
        route, named_id = PROTOCOLS.find_route(method, path)
        if route:
            # Only a model's id may hold a slash, and no other id goes upstream unchecked.
            is_safe = not (named_id and route.protocol.is_optional) or _PLAIN_PATH.fullmatch(path)
            return (route if is_safe and route.protocol in self._protocols else None), named_id
        if (method, path) == (STATUS.method, STATUS.path):
            return STATUS, None
        if not (self.forwards_keys and _PLAIN_PATH.fullmatch(path)):
            return None, None
        if path.startswith("/v1/"):
            return (None if _MANAGEMENT.match(path) else _UNDER_V1.get(method)), None
        return (_OUTSIDE_V1.get(method) if _FOR_CUSTOMERS.match(path) else None), None

    def unknown(self, method: str, path: str) -> Failure:
        main = (protocol.routes[0] for protocol in self._protocols if protocol.routes)
        served = ", ".join(f"{route.method} {route.path}" for route in main)
        asked = scrubbed_excerpt(f"{method} {path}")
        return refusal(Reason.UNKNOWN_ROUTE, f"there is no route {asked}", routes=served)


def is_passed_through(route: Route) -> bool:
    return route.protocol is OTHER and route is not STATUS
