"""Analytics events: declared types with fixed properties, scrubbed on their way out."""

import re
import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, fields
from types import MappingProxyType
from typing import Any, ClassVar, dataclass_transform

import msgspec

from tellwhy._errors.context import work_context
from tellwhy._runtime.state import RUNTIME, deliver, report_drop, timestamp
from tellwhy._scrubbing import scrub_value

_declared: dict[str, type["Event"]] = {}


@dataclass_transform(frozen_default=True)
class Event:
    """Declare an event by subclassing: its annotations are its properties.

    class ReportExported(Event, name="report_exported"):
        pages: int
    """

    __dataclass_fields__: ClassVar[dict[str, Any]]
    NAME_PATTERN: ClassVar[re.Pattern[str]] = re.compile(r"[a-z][a-z0-9_.]{0,63}")
    event_name: ClassVar[str]

    def __init_subclass__(cls, *, name: str = "") -> None:
        if not Event.NAME_PATTERN.fullmatch(name):
            raise TypeError(
                f"{cls.__name__} needs the name that its consumers will see, in lower case: "
                f'class {cls.__name__}(Event, name="report_exported").'
            )
        earlier = _declared.get(name, cls)
        # The same class may be declared again, as when its module is reloaded.
        if earlier.__qualname__ != cls.__qualname__:
            raise TypeError(
                f"The event {name!r} is already declared by {earlier.__module__}."
                f"{earlier.__qualname__}. Use that class, or choose another name."
            )
        cls.event_name = name
        _declared[name] = dataclass(frozen=True)(cls)

    @staticmethod
    def declared_types() -> Mapping[str, type["Event"]]:
        """Every event declared so far, by name. The built-in ones are always among them."""
        return MappingProxyType(_declared)

    def to_wire(
        self, *, account_id: str | None = None, request_id: str | None = None
    ) -> dict[str, Any]:
        """The scrubbed record that consumers get, under a new id. Raises on a mistyped value."""
        if request := work_context.get():
            account_id, request_id = account_id or request.account_id, request_id or request.id
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        checked = msgspec.convert(values, type(self), strict=False)
        return {
            "id": str(uuid.uuid4()),
            "event": self.event_name,
            "time": timestamp(time.time()),
            "account_id": account_id and scrub_value(str(account_id), emails=True),
            "request_id": request_id and scrub_value(request_id, emails=True),
            "properties": scrub_value(msgspec.to_builtins(checked, str_keys=True), emails=True),
        }


def emit(event: Event, *, account_id: str | None = None) -> None:
    """Hand an event to the OTLP backend and the event sinks, or without sinks, to the log.

    Never raises. The account and the request id are those of the current request.
    """
    try:
        if not isinstance(event, Event):
            kind = type(event).__name__
            raise TypeError(f"Expected an instance of an Event subclass, not {kind}.")
        wire = event.to_wire(account_id=account_id)
    except Exception as error:
        report_drop("events", "invalid", error)
        return
    configuration = RUNTIME.configuration
    deliver("events", RUNTIME.events.all, wire)
    if configuration and configuration.export_event:
        deliver("events", [configuration.export_event], wire)
    if not (configuration and configuration.event_sinks):
        known = {name: value for name, value in wire.items() if value is not None}
        line = {"time": wire["time"], "level": "INFO", "message": wire["event"], **known}
        deliver("logs", RUNTIME.logs.all, line)


# Consumers depend on the names and properties of the built-in events, so these never change.


class CapExhausted(Event, name="pro_inference_cap_exhausted"):
    """A request was refused because the account's allowance is spent."""

    limit_usd: float | None
    trialing: bool
