"""`tellwhy.toml`: one module per section, and one function that reads the file."""

import tomllib
from operator import attrgetter
from pathlib import Path
from typing import Any, Self

from pydantic import Field, ValidationError, field_validator, model_validator

from tellwhy import Catalogue
from tellwhy_services.errors import SetupError
from tellwhy_services.settings.analytics import AnalyticsSection
from tellwhy_services.settings.base import Section, VariableName
from tellwhy_services.settings.gateway import ConnectionSection, GatewaySection, ProductSection
from tellwhy_services.settings.inspector import (
    AlertsSection,
    IngestSection,
    InspectorSection,
    RetentionSection,
)
from tellwhy_services.settings.rules import DiagnosisSection
from tellwhy_services.settings.validation import describe_errors

DEFAULT_PATH = Path("tellwhy.toml")
# What a server has opened or sized at its start, and a reload cannot change.
RESTART_KEYS = (
    *("data_dir", "database_url", "database_url_env", "redis_url", "redis_url_env"),
    *("gateway.listen", "gateway.max_requests", "gateway.client_timeout_s", "gateway.store_spans"),
    *("inspector.listen", "inspector.grpc_listen"),
)


class Settings(Section):
    data_dir: Path = Path(".tellwhy")
    database_url: str | None = Field(None, repr=False)
    database_url_env: VariableName | None = None
    redis_url: str | None = Field(None, repr=False)
    redis_url_env: VariableName | None = None
    product: ProductSection = ProductSection()
    catalogue: dict[str, dict[str, str]] = Field(default_factory=dict)
    gateway: GatewaySection = GatewaySection()
    connections: tuple[ConnectionSection, ...] = ()
    diagnosis: DiagnosisSection = DiagnosisSection()
    inspector: InspectorSection = InspectorSection()
    ingest: IngestSection = IngestSection()
    alerts: AlertsSection = AlertsSection()
    analytics: AnalyticsSection = AnalyticsSection()
    retention: RetentionSection = RetentionSection()
    # The linter reads and checks its own section.
    lint: dict[str, Any] = Field(default_factory=dict)
    # The folder that relative paths start from: that of the config file.
    _folder: Path = Path()

    @field_validator("connections")
    @classmethod
    def _names_differ(cls, found: tuple[ConnectionSection, ...]) -> tuple[ConnectionSection, ...]:
        names = [connection.name for connection in found]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValueError(f'two are named "{repeated[0]}". Give each its own name')
        if sum(connection.forward_keys for connection in found) > 1:
            raise ValueError("a caller's key goes to one connection only. Keep forward_keys on one")
        return found

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for key in ("database_url", "redis_url"):
            if getattr(self, key) and getattr(self, f"{key}_env"):
                raise ValueError(f"{key}: {key}_env is set too. Keep one of them")
        try:
            self.wording()
        except ValueError as error:
            raise ValueError(f"catalogue.{error}") from None
        return self

    def wording(self) -> Catalogue:
        return Catalogue(**self.product.model_dump(), overrides=self.catalogue)

    def resolve(self, path: Path) -> Path:
        """A path of the config, which means the same from whichever folder a command runs."""
        return (self._folder / path.expanduser()).absolute()

    def with_value(self, key: str, value: object) -> Self:
        """A copy with another value, unchecked, for a key such as `gateway.listen`."""
        name, _, inner = key.partition(".")
        if inner:
            value = getattr(self, name).model_copy(update={inner: value})
        return self.model_copy(update={name: value})

    def connection(self, name: str) -> ConnectionSection:
        for connection in self.connections:
            if connection.name == name:
                return connection
        known = ", ".join(connection.name for connection in self.connections) or "none"
        raise SetupError(f'No connection is named "{name}". The config has: {known}.')


def keep_restart_keys(running: Settings, loaded: Settings) -> tuple[Settings, list[str]]:
    """`loaded` with the running values of `RESTART_KEYS`, and those of them that had changed."""
    changed = [key for key in RESTART_KEYS if attrgetter(key)(loaded) != attrgetter(key)(running)]
    for key in changed:
        loaded = loaded.with_value(key, attrgetter(key)(running))
    return loaded, changed


def load_settings(path: Path | None = None, *, required: bool = True) -> Settings:
    """Read `path`, or else `tellwhy.toml`, which may be absent unless it is `required`."""
    if path is None and not DEFAULT_PATH.exists():
        if required:
            raise SetupError(
                "There is no tellwhy.toml in this folder. Write one with `tellwhy init`, "
                "or name one with --config."
            )
        return Settings()
    path = path or DEFAULT_PATH
    try:
        settings = Settings.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except OSError as error:
        raise SetupError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise SetupError(f"{path} is not UTF-8. Save it with that encoding.") from None
    except tomllib.TOMLDecodeError as error:
        advice = "Text goes in straight quotes, and a path with backslashes in single ones."
        if str(error).startswith(("Cannot declare", "Cannot overwrite")):
            advice = "Write each table and each key once: merge this one into the earlier one."
        raise SetupError(f"{path} is not valid TOML: {error}. {advice}") from None
    except RecursionError:
        raise SetupError(f"{path} is nested too deeply to be read.") from None
    except ValidationError as error:
        raise SetupError(describe_errors(path, error, Settings)) from None
    settings._folder = path.absolute().parent
    return settings
