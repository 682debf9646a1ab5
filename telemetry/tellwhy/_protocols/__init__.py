"""One object for each wire protocol. A file here that has a `PROTOCOL` is found by itself."""

import pkgutil
import re
from collections.abc import Mapping
from importlib import import_module

from tellwhy._protocols.protocol import MAX_ID_LENGTH, Protocol, Route

_MODULES = (import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__))
PROTOCOLS: dict[str, Protocol] = {
    module.PROTOCOL.name: module.PROTOCOL for module in _MODULES if hasattr(module, "PROTOCOL")
}

_ROUTES = [route for protocol in PROTOCOLS.values() for route in protocol.routes]
_FIXED = {(route.method, route.path): route for route in _ROUTES if "{id}" not in route.path}
# A model's id may hold slashes, so a pattern that ends with the id is tried last.
_WITH_ID = [
    (re.compile(re.escape(route.path).replace(r"\{id\}", f"(.{{1,{MAX_ID_LENGTH}}})")), route)
    for route in sorted(_ROUTES, key=lambda route: route.path.endswith("{id}"))
    if "{id}" in route.path
]


def find_route(method: str, path: str) -> tuple[Route | None, str | None]:
    """The route at a path that begins with `/v1/`, and the id in that path, if it has one."""
    if route := _FIXED.get((method, path)):
        return route, None
    for pattern, route in _WITH_ID:
        if route.method == method and (match := pattern.fullmatch(path)):
            return route, match[1]
    return None, None


def protocol_of_caller(route: Route | None, headers: Mapping[bytes, bytes]) -> Protocol | None:
    """The protocol in which a caller expects an error."""
    if not (route and route.protocol.is_optional):
        for protocol in PROTOCOLS.values():
            if protocol.client_header in headers:
                return protocol
    return route.protocol if route else None
