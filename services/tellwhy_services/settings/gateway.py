"""`[product]`, `[gateway]` and `[[connections]]`."""

import re
from fnmatch import fnmatchcase
from typing import Annotated, Literal, NamedTuple
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, PlainValidator, ValidationInfo, field_validator

from tellwhy._internal import PROTOCOLS, Protocol
from tellwhy_services.settings.base import Address, HttpUrl, Listen, Section, VariableName
from tellwhy_services.times import parse_duration

OPTIONAL_PROTOCOLS = tuple(name for name, protocol in PROTOCOLS.items() if protocol.is_optional)
_ROUTE_ENDINGS = tuple(
    route.path.removeprefix("/v1")
    for protocol in PROTOCOLS.values()
    for route in protocol.routes
    if route.operation
)
_FRAMING_HEADERS = ("content-length", "content-encoding", "transfer-encoding", "connection")
_SECRET_HEADER = re.compile(r"(?:auth|authorization|key|token|secret|password|cookie)$", re.I)


class Rate(NamedTuple):
    requests: int
    per_s: float

    def __str__(self) -> str:
        """As `parse_rate` reads it."""
        units = (("day", 86_400), ("hour", 3600), ("minute", 60), ("second", 1))
        unit, size = next((one for one in units if self.per_s % one[1] == 0), units[-1])
        period = unit if self.per_s == size else f"{self.per_s / size:g} {unit}s"
        return f"{self.requests}/{period}"


def parse_rate(value: object) -> Rate:
    match = re.fullmatch(r"\s*([0-9]{1,12})\s*(?:/|per)\s*([0-9]*)\s*([A-Za-z]+)\s*", str(value))
    if match and int(match[1]):
        seconds = parse_duration(f"{match[2] or 1}{match[3]}").total_seconds()
        if seconds:
            return Rate(int(match[1]), seconds)
    raise ValueError('write a count above zero and a period, like "600/minute"')


def _link(value: str) -> str:
    if not re.fullmatch(r"(?:https?://|mailto:)\S+", value):
        raise ValueError("write a whole link that starts with https:// or mailto:")
    return value


def _origin(value: str) -> str:
    origin = value.removesuffix("/").lower()
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^\s/*?#]+", origin):
        raise ValueError(
            'write a scheme and a host with no path, like "https://app.example", or "*"'
        )
    return origin


def _header_name(name: str) -> str:
    if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII):
        raise ValueError("a header's name is one word of letters, digits and dashes")
    if name.lower() in _FRAMING_HEADERS:
        raise ValueError(f"the gateway sets {name} itself. Leave it out")
    return name.lower()


Link = Annotated[str, AfterValidator(_link)]


class ProductSection(Section):
    name: str | None = None
    dashboard_url: Link | None = None
    support_url: Link | None = None


class GatewaySection(Section):
    listen: Listen = Address("127.0.0.1", 8787)
    rate_limit: Annotated[Rate, PlainValidator(parse_rate)] = Rate(600, 60)
    timeout_s: float = Field(600, gt=0)
    fold_message: Literal["sdk", "always", "never"] = "sdk"
    max_requests: int = Field(4096, gt=0)
    client_timeout_s: float = Field(60, gt=0)
    grace_s: float = Field(30, ge=0)
    drain_s: float = Field(5, ge=0)
    store_spans: bool = True
    quote_request_errors: bool = False
    cors_origins: tuple[Annotated[str, AfterValidator(_origin)], ...] = ()


class ConnectionSection(Section):
    name: str = Field(min_length=1, max_length=100)
    base_url: HttpUrl
    api_key_env: VariableName | None = None
    models: tuple[str, ...] = ("*",)
    shared_balance: bool = False
    propagate: bool = False
    protocols: tuple[str, ...] = OPTIONAL_PROTOCOLS
    auth: Literal["bearer", "x-api-key", "api-key"] = "bearer"
    headers: dict[str, str] = Field(default_factory=dict, repr=False)
    headers_env: dict[str, VariableName] = Field(default_factory=dict)
    forward_keys: bool = False
    key_header: str | None = None
    router: bool = False
    shared_ids: tuple[str, ...] = ()

    @field_validator("base_url")
    @classmethod
    def _ends_before_the_route(cls, url: str) -> str:
        if urlsplit(url).path.rstrip("/").endswith(_ROUTE_ENDINGS):
            raise ValueError("leave out the route, which the gateway adds: end it like .../v1")
        return url

    @field_validator("models")
    @classmethod
    def _serves_something(cls, models: tuple[str, ...]) -> tuple[str, ...]:
        if not models:
            raise ValueError('list at least one model or glob, like ["*"]')
        return models

    @field_validator("protocols")
    @classmethod
    def _known_protocols(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        if not names or not set(names) <= set(OPTIONAL_PROTOCOLS):
            raise ValueError(f"list one or more of: {', '.join(OPTIONAL_PROTOCOLS)}")
        return names

    @field_validator("headers", "headers_env")
    @classmethod
    def _sendable(cls, headers: dict[str, str], info: ValidationInfo) -> dict[str, str]:
        for name, value in headers.items():
            _header_name(name)
            if not (value.isascii() and value.isprintable()):
                raise ValueError(f"the value of {name} must be one line of ASCII")
            if info.field_name == "headers" and _SECRET_HEADER.search(name):
                raise ValueError(
                    f"{name} holds a secret, and secrets come from the environment. "
                    f'Write headers_env = {{ "{name}" = "MY_VARIABLE" }}'
                )
        return {name.lower(): value for name, value in headers.items()}

    @field_validator("key_header")
    @classmethod
    def _of_forwarded_keys(cls, name: str | None, info: ValidationInfo) -> str | None:
        if name and not info.data.get("forward_keys"):
            raise ValueError("it names where callers put a forwarded key, so it needs forward_keys")
        return name and _header_name(name)

    def speaks(self, protocol: Protocol) -> bool:
        return protocol.name in self.protocols or not protocol.is_optional

    def serves(self, model: str) -> bool:
        return any(fnmatchcase(model, pattern) for pattern in self.models)

    def shares(self, stored_id: str) -> bool:
        """Whether every account may name this file, vector store, prompt or the like."""
        return any(fnmatchcase(stored_id, pattern) for pattern in self.shared_ids)
