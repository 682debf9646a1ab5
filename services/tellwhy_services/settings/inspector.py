"""`[inspector]`, `[ingest]`, `[alerts]` and `[retention]`."""

import re
from datetime import timedelta
from typing import Annotated, Self

from pydantic import (
    ByteSize,
    PlainValidator,
    StringConstraints,
    TypeAdapter,
    ValidationError,
    field_validator,
    model_validator,
)

from tellwhy_services.settings.base import Address, Listen, Section, TimeSpan, VariableName


class InspectorSection(Section):
    """A token whose variable is not named here is read from its usual one, if that is set."""

    listen: Listen = Address("127.0.0.1", 4318)
    allowed_hosts: tuple[str, ...] = ()
    read_token_env: VariableName | None = None
    ingest_token_env: VariableName | None = None
    admin_token_env: VariableName | None = None

    @field_validator("allowed_hosts")
    @classmethod
    def _bare_names(cls, hosts: tuple[str, ...]) -> tuple[str, ...]:
        if not all(re.fullmatch(r"[A-Za-z0-9_.-]+", host) for host in hosts):
            raise ValueError('list host names with no scheme or port, like ["inspector.example"]')
        return tuple(host.lower() for host in hosts)


_Names = tuple[Annotated[str, StringConstraints(min_length=1)], ...]


class IngestSection(Section):
    """In each list of attributes the first one that is set wins, after our own."""

    request_id_attributes: _Names = (
        "litellm.call_id",
        "http.response.header.x-request-id",
        "http.request.header.x-request-id",
        # Instrumentations that follow the older conventions write headers like this.
        "http.response.header.x_request_id",
        "http.request.header.x_request_id",
        "faas.invocation_id",
    )
    account_attributes: _Names = (
        "metadata.user_api_key_user_id",
        "litellm.metadata.user_api_key_user_id",
        "metadata.user_api_key_team_id",
        "litellm.team.id",
        "metadata.user_api_key_alias",
        "litellm.metadata.user_api_key_alias",
        "user.id",
        "enduser.id",
        "enduser.pseudo.id",
        "user.hash",
    )
    ignored_routes: _Names = (
        "*/health",
        "*/health/*",
        "*/healthz",
        "*/healthcheck",
        "*/health-check",
        "*/_health",
        "*/livez",
        "*/liveness",
        "*/readyz",
        "*/readiness",
        "/live",
        "/ready",
        "/ping",
        "/up",
        "/metrics",
        "/metrics/",
        "/favicon.ico",
        "/robots.txt",
        "*grpc.health.v1.Health/*",
    )


class AlertsSection(Section):
    dark_after: TimeSpan = timedelta(minutes=15)
    recovered_after: TimeSpan = timedelta(minutes=2)


_MIN_SIZE_BYTES = 1_000_000


def _size(value: object) -> int:
    # A bare number is refused: 500 could be meant as megabytes, and would empty the store.
    try:
        size = TypeAdapter(ByteSize).validate_python(value)
    except ValidationError:
        size = None
    if size is None or not str(value).strip().upper().endswith("B") or "," in str(value):
        raise ValueError('write a size with its unit, like "500MB" or "1.5GB"')
    if size < _MIN_SIZE_BYTES:
        raise ValueError('give at least "1MB"')
    return int(size)


class RetentionSection(Section):
    successes: TimeSpan = timedelta(days=7)
    failures: TimeSpan = timedelta(days=30)
    events: TimeSpan = timedelta(days=90)
    max_size: Annotated[int, PlainValidator(_size)] = 10_000_000_000

    @model_validator(mode="after")
    def _keeps_what_explains(self) -> Self:
        if not self.failures or not self.events:
            raise ValueError('a span of 0 would keep nothing. To keep all, write "36500d"')
        if self.failures < self.successes:
            raise ValueError("failures must be kept at least as long as successes. Set both")
        return self
