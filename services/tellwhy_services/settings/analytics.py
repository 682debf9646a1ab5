"""`[[analytics.sinks]]`: where events go."""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, TypeAdapter, field_validator, model_validator

from tellwhy import Event
from tellwhy_services.settings.base import HttpUrl, Section, VariableName, is_loopback

SinkType = Literal["webhook", "posthog", "jsonl", "slack", "pagerduty", "apprise"]

_KEYS_OF = {
    "webhook": ("url", "url_env", "secret_env", "concurrency"),
    "posthog": ("url", "url_env", "secret_env"),
    "slack": ("url", "url_env"),
    "pagerduty": ("secret_env", "url", "url_env"),
    "apprise": ("url_env",),
    "jsonl": ("path",),
}
_URL_HINTS = {
    "webhook": "your endpoint's address",
    "posthog": 'your PostHog host, like "https://eu.i.posthog.com"',
    "slack": "the incoming webhook's address (or name its variable in url_env)",
}
_SECRET_HINTS = {
    "webhook": "signing secret",
    "posthog": "project token",
    "pagerduty": "integration key",
}
_OPENING_EVENTS = ("incident_opened", "account_dark", "connection_dark", "store_unavailable")
CLOSING_EVENTS = (
    "incident_resolved",
    "account_recovered",
    "connection_recovered",
    "store_recovered",
)
ALERT_EVENTS = (*_OPENING_EVENTS, "incident_updated", *CLOSING_EVENTS)
_CAP_EVENT = "pro_inference_cap_exhausted"
_CHATS = ("slack", "apprise")
_FOR_PEOPLE = (*_CHATS, "pagerduty")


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
    faults: tuple[Literal["customer", "operator", "upstream"], ...] = ()
    concurrency: int = Field(1, ge=1, le=64)

    @property
    def id(self) -> str:
        """What its place in the stream is stored under. It does not depend on the other sinks,
        so that adding, removing or moving one never hands its place to another.
        """
        destination = self.url or self.url_env or (self.path or Path()).as_posix()
        if self.type in ("posthog", "pagerduty"):
            destination += f" {self.secret_env}"
        return self.name or f"{self.type}-{hashlib.sha256(destination.encode()).hexdigest()[:6]}"

    @property
    def wanted_events(self) -> tuple[str, ...]:
        """Empty for all of them."""
        return self.events or (ALERT_EVENTS if self.type in _FOR_PEOPLE else ())

    @property
    def lanes(self) -> list["Lane"]:
        wanted = self.wanted_events
        alerts = tuple(name for name in ALERT_EVENTS if name in wanted or not wanted)
        others = tuple(name for name in wanted if name not in ALERT_EVENTS)
        lanes = [Lane(f"{self.id} alerts", self, alerts)] if alerts else []
        return [*lanes, Lane(self.id, self, others)] if others or not wanted else lanes

    @property
    def lane_names(self) -> list[str]:
        return [lane.name for lane in self.lanes]

    def wants(self, event: Mapping[str, Any]) -> bool:
        name, properties = event["event"], event["properties"]
        if self.wanted_events and name not in self.wanted_events:
            return False
        # An update is one more message in a chat, so by default only a new cause is posted.
        if name == "incident_updated" and self.type in _CHATS and not self.events:
            if properties.get("change") != "cause":
                return False
        fault = "customer" if name == _CAP_EVENT else properties.get("fault")
        if name in ALERT_EVENTS and isinstance(faults := properties.get("faults"), list):
            return not self.faults or any(one in faults for one in self.faults)
        # An alert that does not say whose fault it is must still reach someone.
        return not self.faults or fault in self.faults or (fault is None and name in ALERT_EVENTS)

    @field_validator("name")
    @classmethod
    def _plain_name(cls, name: str) -> str:
        if not re.fullmatch(r"\w[\w.-]{0,63}", name):
            raise ValueError("use up to 64 letters, digits, dots, dashes and underscores")
        return name

    @field_validator("events")
    @classmethod
    def _event_names(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        if not names or not all(map(Event.NAME_PATTERN.fullmatch, names)):
            raise ValueError('list whole event names, like ["account_dark"], or leave it out')
        return names

    @model_validator(mode="after")
    def _keys_fit_type(self) -> Self:
        keys = _KEYS_OF[self.type]
        if foreign := sorted(self.model_fields_set - {"type", "name", "events", "faults", *keys}):
            raise ValueError(f"a {self.type} sink has no {foreign[0]}. Use: {', '.join(keys)}")
        if self.url and self.url_env:
            raise ValueError("url and url_env are both set. Keep one of them")
        if self.type in _URL_HINTS and not (self.url or self.url_env):
            raise ValueError(f"url is missing. Set it to {_URL_HINTS[self.type]}")
        if self.type == "apprise" and not self.url_env:
            raise ValueError("url_env is missing. Name the variable that holds the Apprise URL")
        if "secret_env" in keys and not self.secret_env:
            secret = _SECRET_HINTS[self.type]
            raise ValueError(f"secret_env is missing. Name the variable that holds the {secret}")
        if "path" in keys and not (self.path and self.path.name):
            raise ValueError('path is missing. Name the file, like "events.jsonl"')
        if self.type in _FOR_PEOPLE and not set(self.wanted_events) <= set(ALERT_EVENTS):
            raise ValueError(f"events: a {self.type} sink takes only {', '.join(ALERT_EVENTS)}")
        # An incident can pass between these two, and only an update tells the new one of it.
        takes_one_side = ("operator" in self.faults) != ("upstream" in self.faults)
        listed = self.events or ()
        if takes_one_side and "incident_opened" in listed and "incident_updated" not in listed:
            raise ValueError("events: add incident_updated, because an incident's fault can change")
        if self.type == "pagerduty":
            for opening, closing in zip(_OPENING_EVENTS, CLOSING_EVENTS, strict=True):
                if (opening in self.wanted_events) != (closing in self.wanted_events):
                    raise ValueError(f"events: a pager needs both {opening} and {closing}")
        return self


class Lane(NamedTuple):
    """A sink's alerts, or its other events. Each has its own cursor, so no flood delays an alert.

    No `events` means all that are not alerts.
    """

    name: str
    section: SinkSection
    events: tuple[str, ...]

    def carries(self, event: Mapping[str, Any]) -> bool:
        is_listed = event["event"] in (self.events or ALERT_EVENTS)
        return is_listed == bool(self.events) and self.section.wants(event)


class AnalyticsSection(Section):
    sinks: tuple[SinkSection, ...] = ()

    def sink_names(self) -> list[str]:
        """The keys of the `sinks` table."""
        return [name for sink in self.sinks for name in sink.lane_names]

    @field_validator("sinks")
    @classmethod
    def _distinct(cls, sinks: tuple[SinkSection, ...]) -> tuple[SinkSection, ...]:
        names = [sink.id for sink in sinks]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValueError(f'two are both "{repeated[0]}". Remove one, or give each its own name')
        return sinks
