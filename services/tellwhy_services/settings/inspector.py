"""`[inspector]`."""

import re

from pydantic import field_validator

from tellwhy_services.settings.base import Address, Listen, Section, VariableName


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
