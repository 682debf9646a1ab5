"""`[ingest]`: where other services' spans keep their ids, and which of them are no requests."""

from typing import Annotated

from pydantic import StringConstraints

from tellwhy_services.settings.base import Section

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
