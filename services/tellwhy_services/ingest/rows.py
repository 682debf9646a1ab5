"""Received spans, logs and events as the rows that are stored: checked and cleaned."""

import hashlib
import json
import re
from dataclasses import fields
from functools import cache

import msgspec

from tellwhy import Event
from tellwhy._internal import MARK, printable
from tellwhy._internal import attributes as names
from tellwhy_services.ingest.cleaning import Cleaner, clean_name, clean_text, clean_value
from tellwhy_services.ingest.otlp import (
    Attributes,
    Link,
    Log,
    ReceivedSpanEvent,
    Span,
)
from tellwhy_services.ingest.values import name_in
from tellwhy_services.store.rows import Row
from tellwhy_services.times import iso

# A resource is stored with each of its spans, so a large one would multiply.
_MAX_RESOURCE_LENGTH = 2000
_MAX_PROPERTIES_BYTES = 16 << 10
_LAST_NANOSECOND = 2**63 - 1
_TRACE_ID = re.compile(r"(?!0{32})[0-9a-f]{32}")
_SPAN_ID = re.compile(r"(?!0{16})[0-9a-f]{16}")
_REQUEST_ID = re.compile(r"[!-~]{1,200}")
_DIGEST = re.compile(r"[0-9a-f]{32}")
_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_HTTP_STATUS = "http.response.status_code"
_CURRENT_HTTP_NAMES = {
    "http.method": "http.request.method",
    "http.status_code": _HTTP_STATUS,
    "http.url": "url.full",
    "net.peer.name": "server.address",
    "net.peer.port": "server.port",
}
_FAILURE_MARKS = frozenset(
    (names.ERROR_CODE, names.ERROR_CAUSE, names.ERROR_KIND, names.ERROR_TYPE)
)
_LEVELS = ("TRACE", "DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL")
_LEVEL_OF_TEXT = {level[:3]: level for level in _LEVELS} | {"FAT": "CRITICAL"}


class Invalid(ValueError):
    """One record cannot be stored. The others of its batch can."""


class RowMaker:
    """Makes the rows of one resource's records."""

    def __init__(self, resource: Attributes, received_at: float, cleaner: Cleaner) -> None:
        self._attributes, self._body = cleaner.attributes, cleaner.body
        self.resource = resource
        self._received_at = received_at
        cleaned = dict(self._attributes(resource))
        self._service = clean_name(str(cleaned.pop("service.name", None) or "")) or None
        self._span_name = cache(clean_name)
        self._details = _as_many_as_fit(cleaned, _MAX_RESOURCE_LENGTH) or None

    def span_row(self, span: Span) -> Row:
        _check(span)
        attributes = _with_current_http_names(self._attributes(span.attributes))
        start = span.start_ns or span.end_ns
        return {
            "trace_id": span.trace_id,
            "span_id": span.span_id,
            "parent_id": span.parent_id if span.parent_id.strip("0") else None,
            "request_id": _request_id(attributes.get(names.REQUEST_ID)),
            "own": False,
            "failed": _has_failed(span.status, attributes),
            "service": self._service,
            "name": self._span_name(span.name),
            "kind": span.kind,
            "time": self._seconds(start),
            "duration_s": max(span.end_ns - start, 0) / 1e9,
            "status": span.status,
            "status_message": clean_text(span.status_message) or None,
            "attributes": attributes,
            "events": [self._span_event(e, start) for e in span.events] if span.events else None,
            "links": list(map(self._link, span.links)) if span.links else None,
            "resource": self._details,
            "received_at": self._received_at,
            "filtered": True,
        }

    def log_row(self, log: Log) -> Row:
        _check_time(log.time_ns)
        event_name = _event_name(log)
        attributes = _with_current_http_names(dict(self._attributes(log.attributes, event_name)))
        if event_name:
            attributes["event.name"] = event_name = clean_name(event_name)
        body = self._body(log.body, event_name)
        row = {
            "request_id": _request_id(
                attributes.get(names.REQUEST_ID) or attributes.get("request_id")
            ),
            "trace_id": _id_or_none(_TRACE_ID, log.trace_id),
            "span_id": _id_or_none(_SPAN_ID, log.span_id),
            "own": False,
            "service": self._service,
            "level": _level(log),
            "message": _message(body) or event_name,
            "attributes": attributes,
        }
        # Our gateway stores its own lines under this id, so their export is a repeat.
        digest = str(log.attributes.get(names.LOG_RECORD_UID))
        if _DIGEST.fullmatch(digest):
            attributes.pop(names.LOG_RECORD_UID, None)
        else:
            identity = json.dumps([log.time_ns, row, self._details], sort_keys=True)
            digest = hashlib.blake2b(identity.encode(), digest_size=16).hexdigest()
        return row | {
            "digest": digest,
            "time": self._seconds(log.time_ns),
            "received_at": self._received_at,
            "filtered": True,
        }

    def wire_event(self, log: Log) -> Row:
        """An analytics event, as `to_wire` gives one of our own."""
        _check_time(log.time_ns)
        event_id, name = str(log.attributes[names.EVENT_ID]).lower(), _event_name(log)
        if not _UUID.fullmatch(event_id):
            raise Invalid(f"{names.EVENT_ID} must be a UUID")
        if not Event.NAME_PATTERN.fullmatch(name) or clean_name(name) != name:
            raise Invalid("an event needs a name of up to 64 lower-case letters, digits, _ and .")
        attributes = self._attributes(log.attributes)
        return {
            "id": event_id,
            "event": name,
            "time": iso(min(self._seconds(log.time_ns), self._received_at)),
            "account_id": name_in(attributes, names.ACCOUNT_ID),
            "request_id": _request_id(attributes.get(names.REQUEST_ID)),
            "properties": _properties(name, {} if log.body is None else log.body),
        }

    def _span_event(self, event: ReceivedSpanEvent, span_start: int) -> Row:
        return {
            "name": clean_name(event.name),
            "time": self._seconds(event.time_ns or span_start),
            "attributes": self._attributes(event.attributes, event.name),
        }

    def _link(self, link: Link) -> Row:
        return {
            "trace_id": _id_or_none(_TRACE_ID, link.trace_id),
            "span_id": _id_or_none(_SPAN_ID, link.span_id),
            "attributes": self._attributes(link.attributes),
        }

    def _seconds(self, nanoseconds: int) -> float:
        return nanoseconds / 1e9 or self._received_at


def is_event(log: Log) -> bool:
    """Other log records have event names too, such as those of the GenAI conventions."""
    return names.EVENT_ID in log.attributes


def _event_name(log: Log) -> str:
    return log.event_name or str(log.attributes.get("event.name") or "")


def _properties(event_name: str, body: object) -> Row:
    if not isinstance(body, dict):
        raise Invalid("an event's body must be a map of its properties")
    if len(msgspec.json.encode(body)) > _MAX_PROPERTIES_BYTES:
        raise Invalid("an event's properties must fit in 16 KiB")
    properties: Row = clean_value(body)
    if not (declared := Event.declared_types().get(event_name)):
        return properties
    expected = [one.name for one in fields(declared)]
    if properties.keys() != set(expected):
        raise Invalid(f"{event_name} has exactly these properties: {', '.join(expected)}")
    try:
        checked: Row = msgspec.to_builtins(msgspec.convert(properties, declared))
    except msgspec.ValidationError:
        raise Invalid(f"a property of {event_name} has the wrong type") from None
    return checked


def _check(span: Span) -> None:
    if not _TRACE_ID.fullmatch(span.trace_id):
        raise Invalid("a trace id must be 16 bytes (32 hex digits in JSON), and not all zero")
    if not _SPAN_ID.fullmatch(span.span_id):
        raise Invalid("a span id must be 8 bytes (16 hex digits in JSON), and not all zero")
    if span.parent_id.strip("0") and not _SPAN_ID.fullmatch(span.parent_id):
        raise Invalid("a parent span id must be empty or 8 bytes (16 hex digits in JSON)")
    _check_time(max(span.start_ns, span.end_ns))
    for event in span.events:
        _check_time(event.time_ns)


def _check_time(nanoseconds: int) -> None:
    if nanoseconds > _LAST_NANOSECOND:
        raise Invalid("a time must be in nanoseconds since 1970, and before the year 2262")


def _id_or_none(shape: re.Pattern[str], found: str) -> str | None:
    return found if shape.fullmatch(found) else None


def _request_id(value: object) -> str | None:
    is_id = isinstance(value, str) and _REQUEST_ID.fullmatch(value) and MARK not in value
    return str(value).lower() if is_id else None


def _has_failed(status: str, attributes: Attributes) -> bool:
    """A server span that answers 4xx has no error status, and most of our codes are 4xx."""
    if status == "error" or not _FAILURE_MARKS.isdisjoint(attributes):
        return True
    return status == "unset" and str(attributes.get(_HTTP_STATUS)).startswith(("4", "5"))


def _with_current_http_names(attributes: Attributes) -> Attributes:
    for old, current in _CURRENT_HTTP_NAMES.items():
        if old in attributes:
            attributes.setdefault(current, attributes[old])
    return attributes


def _level(log: Log) -> str:
    if 1 <= log.severity_number <= 24:
        return _LEVELS[(log.severity_number - 1) // 4]
    return _LEVEL_OF_TEXT.get(log.severity_text[:3].upper(), "INFO")


def _message(body: object) -> str:
    if body is None or isinstance(body, str):
        return printable(body or "")
    return printable(json.dumps(body, ensure_ascii=False))


def _as_many_as_fit(attributes: Attributes, room: int) -> Attributes:
    kept = {}
    for name, value in attributes.items():
        if (size := len(json.dumps([name, value]))) <= room:
            kept[name] = value
            room -= size
    return kept
