"""`[inspector]`, `[ingest]`, `[alerts]` and `[retention]`."""

import re
from datetime import timedelta
from typing import Annotated, Self
from urllib.parse import quote, urlsplit

from pydantic import (
    ByteSize,
    PlainValidator,
    StringConstraints,
    TypeAdapter,
    ValidationError,
    field_validator,
    model_validator,
)

from tellwhy_services.settings.base import (
    Address,
    HttpUrl,
    Listen,
    Section,
    TimeSpan,
    VariableName,
)

# Not `str.format`: Grafana's links hold JSON, and a browser percent-encodes the braces.
_TRACE_ID = re.compile(r"\{trace_id\}|%7Btrace_id%7D", re.IGNORECASE)


class InspectorSection(Section):
    """A token whose variable is not named here is read from its usual one, if that is set."""

    listen: Listen = Address("127.0.0.1", 4318)
    grpc_listen: Listen | None = None
    allowed_hosts: tuple[str, ...] = ()
    public_url: HttpUrl | None = None
    trace_url: HttpUrl | None = None
    read_token_env: VariableName | None = None
    ingest_token_env: VariableName | None = None
    admin_token_env: VariableName | None = None

    @field_validator("allowed_hosts")
    @classmethod
    def _bare_names(cls, hosts: tuple[str, ...]) -> tuple[str, ...]:
        if not all(re.fullmatch(r"[A-Za-z0-9_.-]+", host) for host in hosts):
            raise ValueError('list host names with no scheme or port, like ["inspector.example"]')
        return tuple(host.lower() for host in hosts)

    @field_validator("public_url")
    @classmethod
    def _origin_only(cls, url: str | None) -> str | None:
        if url and (urlsplit(url).path.strip("/") or re.search("[?#@]", url)):
            raise ValueError(
                'give only a scheme, a host and a port, like "https://tellwhy.example"'
            )
        return url and url.rstrip("/")

    @field_validator("trace_url")
    @classmethod
    def _has_placeholder(cls, url: str | None) -> str | None:
        if url and not _TRACE_ID.search(url):
            raise ValueError(
                'put {trace_id} where the id goes, like "https://jaeger.example/trace/{trace_id}"'
            )
        return url

    def page_url(self, *segments: str | int) -> str | None:
        """The link for `("incidents", id)` or `("accounts", id)`, or None with no `public_url`."""
        path = "/".join(quote(str(segment), safe="") for segment in segments)
        return f"{self.public_url}/{path}" if self.public_url else None

    def trace_link(self, trace_id: str | None) -> str | None:
        if not self.trace_url or not trace_id:
            return None
        return _TRACE_ID.sub(quote(trace_id, safe=""), self.trace_url)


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
        "langfuse.user.id",
        "traceloop.association.properties.user_id",
        "ai.telemetry.metadata.userId",
        "ai.telemetry.metadata.user_id",
        "gen_ai.user",
    )
    # Globs. Text under these names is stored whole, though still scrubbed.
    keep_attributes: _Names = ()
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
    def _check_spans(self) -> Self:
        if not self.failures or not self.events:
            raise ValueError('a span of 0 would keep nothing. To keep all, write "36500d"')
        if self.failures < self.successes:
            raise ValueError("failures must be kept at least as long as successes. Set both")
        return self
