"""One object for each wire protocol. A file here that has a `PROTOCOL` is found by itself."""

import pkgutil
import re
from collections.abc import Iterable, Mapping
from importlib import import_module

from tellwhy._protocols.protocol import MAX_ID_LENGTH, Protocol, Route


class Protocols(dict[str, Protocol]):
    """The protocols by name, and the routing table of their paths."""

    def __init__(self, protocols: Iterable[Protocol]) -> None:
        super().__init__((protocol.name, protocol) for protocol in protocols)
        routes = [route for protocol in self.values() for route in protocol.routes]
        self._fixed = {(one.method, one.path): one for one in routes if "{id}" not in one.path}
        # A model's id may hold slashes, so a pattern that ends with the id is tried last.
        self._with_id = [
            (re.compile(re.escape(one.path).replace(r"\{id\}", f"(.{{1,{MAX_ID_LENGTH}}})")), one)
            for one in sorted(routes, key=lambda one: one.path.endswith("{id}"))
            if "{id}" in one.path
        ]

    def find_route(self, method: str, path: str) -> tuple[Route | None, str | None]:
        """The route at a path that begins with `/v1/`, and the id in that path, if it has one."""
        if route := self._fixed.get((method, path)):
            return route, None
        for pattern, route in self._with_id:
            if route.method == method and (match := pattern.fullmatch(path)):
                return route, match[1]
        return None, None

    def of_caller(self, route: Route | None, headers: Mapping[bytes, bytes]) -> Protocol | None:
        """The protocol in which a caller expects an error."""
        if not (route and route.protocol.is_optional):
            for protocol in self.values():
                if protocol.client_header in headers:
                    return protocol
        return route.protocol if route else None


_MODULES = (import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__))
PROTOCOLS = Protocols(module.PROTOCOL for module in _MODULES if hasattr(module, "PROTOCOL"))
