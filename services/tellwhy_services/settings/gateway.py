"""`[product]`, `[gateway]` and `[[connections]]`."""

import re
from fnmatch import fnmatchcase
from typing import Annotated, Literal, NamedTuple
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, PlainValidator, field_validator

from tellwhy_services.settings.base import Address, HttpUrl, Listen, Section, VariableName
from tellwhy_services.times import parse_duration


class Rate(NamedTuple):
    requests: int
    per_s: float


def _rate(value: object) -> Rate:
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


Link = Annotated[str, AfterValidator(_link)]


class ProductSection(Section):
    name: str | None = None
    dashboard_url: Link | None = None
    support_url: Link | None = None


class GatewaySection(Section):
    listen: Listen = Address("127.0.0.1", 8787)
    rate_limit: Annotated[Rate, PlainValidator(_rate)] = Rate(600, 60)
    timeout_s: float = Field(600, gt=0)
    fold_message: Literal["sdk", "always", "never"] = "sdk"
    max_requests: int = Field(4096, gt=0)
    client_timeout_s: float = Field(60, gt=0)
    grace_s: float = Field(30, ge=0)
    store_spans: bool = True


class ConnectionSection(Section):
    name: str = Field(min_length=1, max_length=100)
    base_url: HttpUrl
    api_key_env: VariableName | None = None
    models: tuple[str, ...] = ("*",)
    shared_balance: bool = False
    propagate: bool = False

    @field_validator("base_url")
    @classmethod
    def _ends_before_the_route(cls, url: str) -> str:
        if urlsplit(url).path.rstrip("/").endswith(("/chat/completions", "/embeddings")):
            raise ValueError("leave out the route, which the gateway adds: end it like .../v1")
        return url

    @field_validator("models")
    @classmethod
    def _serves_something(cls, models: tuple[str, ...]) -> tuple[str, ...]:
        if not models:
            raise ValueError('list at least one model or glob, like ["*"]')
        return models

    def serves(self, model: str) -> bool:
        return any(fnmatchcase(model, pattern) for pattern in self.models)
