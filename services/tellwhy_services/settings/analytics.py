"""`[[analytics.sinks]]`: where events go."""

import hashlib
import re
from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, TypeAdapter, field_validator, model_validator

from tellwhy._internal import EVENT_NAME
from tellwhy_services.settings.base import HttpUrl, Section, VariableName, is_loopback

SinkType = Literal["webhook", "posthog", "jsonl", "slack"]

_KEYS_OF = {
    "webhook": ("url", "url_env", "secret_env", "events", "concurrency"),
    "posthog": ("url", "url_env", "secret_env", "events"),
    "slack": ("url", "url_env", "events"),
    "jsonl": ("path", "events"),
}
_URL_HINTS = {
    "webhook": "your endpoint's address",
    "posthog": 'your PostHog host, like "https://eu.i.posthog.com"',
    "slack": "the incoming webhook's address (or name its variable in url_env)",
}
_SECRET_HINTS = {"webhook": "signing secret", "posthog": "project token"}
SLACK_EVENTS = ("account_dark", "account_recovered", "connection_dark", "connection_recovered")


def _encrypted(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme != "https" and not is_loopback(parts.hostname or ""):
        raise ValueError("a sink needs https://, except on loopback")
    return url


SinkUrl = Annotated[HttpUrl, AfterValidator(_encrypted)]
check_sink_url = TypeAdapter(SinkUrl).validate_python


class SinkSection(Section):
    type: SinkType
    name: str | None = None
    url: SinkUrl | None = Field(None, repr=False)
    url_env: VariableName | None = None
    secret_env: VariableName | None = None
    path: Path | None = None
    events: tuple[str, ...] | None = None
    concurrency: int = Field(1, ge=1, le=64)

    @property
    def id(self) -> str:
        """What its place in the stream is stored under. It does not depend on the other sinks,
        so that adding, removing or moving one never hands its place to another.
        """
        destination = self.url or self.url_env or (self.path or Path()).as_posix()
        if self.type == "posthog":
            destination += f" {self.secret_env}"
        return self.name or f"{self.type}-{hashlib.sha256(destination.encode()).hexdigest()[:6]}"

    @property
    def wanted_events(self) -> tuple[str, ...]:
        """Empty for all of them."""
        return self.events or (SLACK_EVENTS if self.type == "slack" else ())

    @field_validator("name")
    @classmethod
    def _plain_name(cls, name: str) -> str:
        if not re.fullmatch(r"\w[\w.-]{0,63}", name):
            raise ValueError("use up to 64 letters, digits, dots, dashes and underscores")
        return name

    @field_validator("events")
    @classmethod
    def _event_names(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        if not names or not all(map(EVENT_NAME.fullmatch, names)):
            raise ValueError('list whole event names, like ["account_dark"], or leave it out')
        return names

    @model_validator(mode="after")
    def _keys_fit_type(self) -> Self:
        keys = _KEYS_OF[self.type]
        if foreign := sorted(self.model_fields_set - {"type", "name", *keys}):
            raise ValueError(f"a {self.type} sink has no {foreign[0]}. Use: {', '.join(keys)}")
        if self.url and self.url_env:
            raise ValueError("url and url_env are both set. Keep one of them")
        if "url" in keys and not (self.url or self.url_env):
            raise ValueError(f"url is missing. Set it to {_URL_HINTS[self.type]}")
        if "secret_env" in keys and not self.secret_env:
            secret = _SECRET_HINTS[self.type]
            raise ValueError(f"secret_env is missing. Name the variable that holds the {secret}")
        if "path" in keys and not (self.path and self.path.name):
            raise ValueError('path is missing. Name the file, like "events.jsonl"')
        if self.type == "slack" and not set(self.wanted_events) <= set(SLACK_EVENTS):
            raise ValueError(f"events: Slack takes only {', '.join(SLACK_EVENTS)}")
        return self


class AnalyticsSection(Section):
    sinks: tuple[SinkSection, ...] = ()

    def sink_names(self) -> list[str]:
        """The keys of the `sinks` table."""
        return [sink.id for sink in self.sinks]

    @field_validator("sinks")
    @classmethod
    def _distinct(cls, sinks: tuple[SinkSection, ...]) -> tuple[SinkSection, ...]:
        names = [sink.id for sink in sinks]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValueError(f'two are both "{repeated[0]}". Remove one, or give each its own name')
        return sinks
