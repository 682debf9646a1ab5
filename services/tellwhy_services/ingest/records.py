"""What an OTLP request holds, as plain values, whichever encoding it came in. Not yet scrubbed."""

from collections.abc import Iterator
from typing import Any

from msgspec import Struct

Attributes = dict[str, Any]


class Undecodable(ValueError):
    """The data is not OTLP. The text says where and why, and quotes none of the data."""


class TooLarge(Undecodable):
    """The data is past a stated limit."""


class Event(Struct):
    name: str
    time_ns: int
    attributes: Attributes


class Link(Struct):
    trace_id: str
    span_id: str
    attributes: Attributes


class Span(Struct):
    """Ids are lower case, empty where absent, and not yet checked."""

    trace_id: str
    span_id: str
    parent_id: str
    name: str
    kind: str
    start_ns: int
    end_ns: int
    status: str
    status_message: str
    attributes: Attributes
    events: list[Event]
    links: list[Link]
    resource: Attributes


class Log(Struct):
    trace_id: str
    span_id: str
    time_ns: int
    severity_number: int
    severity_text: str
    event_name: str
    body: Any
    attributes: Attributes
    resource: Attributes


class Batch(Struct):
    """`records` are made one at a time. Those of one resource share one `resource` object.

    `signals` are the ones that the request has a list for: `spans`, `logs` or `metrics`.
    """

    signals: list[str]
    records: Iterator[Span | Log]
    metric_points: int
