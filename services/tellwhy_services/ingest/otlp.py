"""From the bytes of an export request to plain values. It does no I/O and scrubs nothing."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import msgspec
from google.protobuf.descriptor import Descriptor
from google.protobuf.message import DecodeError, Message
from msgspec import Struct
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.logs.v1.logs_pb2 import SeverityNumber

from tellwhy_services.ingest import otlp_json

MAX_BYTES = 64 << 20
# Real spans of `MAX_BYTES` hold about this many. Decoding grows an empty object 90-fold.
MAX_OBJECTS = 4_000_000
_MIN_MESSAGE_BYTES = 2
_MAX_DEPTH = 100
_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}

Attributes = dict[str, Any]


class Undecodable(ValueError):
    """The data is not OTLP. The text says where and why, and quotes none of the data."""


class TooLarge(Undecodable):
    """The data is past a stated limit."""


class ReceivedSpanEvent(Struct, gc=False):
    name: str
    time_ns: int
    attributes: Attributes


class Link(Struct, gc=False):
    trace_id: str
    span_id: str
    attributes: Attributes


class Span(Struct, gc=False):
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
    events: list[ReceivedSpanEvent]
    links: list[Link]
    resource: Attributes


class Log(Struct, gc=False):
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
    `rejected` and `dropped_values` count what had the wrong type, as in `otlp_json.Parsed`.
    """

    signals: list[str]
    records: Iterator[Span | Log]
    metric_points: int
    rejected: Counter[str] = msgspec.field(default_factory=Counter)
    dropped_values: int = 0


def _by_number_or_name(prefix: str, *names: str) -> dict[int | str, str]:
    return {key: name for n, name in enumerate(names) for key in (n, str(n), prefix + name.upper())}


_KINDS = _by_number_or_name(
    "SPAN_KIND_", "unspecified", "internal", "server", "client", "producer", "consumer"
)
_STATUSES = _by_number_or_name("STATUS_CODE_", "unset", "ok", "error")
_SEVERITIES = dict(SeverityNumber.items())
_SIGNALS = ("spans", "logs", "metrics")
_METRIC_TYPES = ("gauge", "sum", "histogram", "exponential_histogram", "summary")


class _Encoding(NamedTuple):
    """The few things in which the decoded messages of JSON and protobuf differ."""

    hex_id: Callable[[Any], str]
    plain: Callable[[Any], Any]
    attributes: Callable[[Any], Attributes]


def check_bytes(count: int) -> None:
    if count > MAX_BYTES:
        raise TooLarge("It is larger than 64 MiB. Make the batches smaller.")


def check_objects(count: int) -> None:
    if count > MAX_OBJECTS:
        raise TooLarge(f"It holds more than {MAX_OBJECTS:,} objects. Make the batches smaller.")


def read_json(data: bytes) -> Batch:
    """One request of any signal. Raises `Undecodable`."""
    check_objects(data.count(b"{"))
    try:
        parsed = otlp_json.parse(data)
    except msgspec.DecodeError as error:
        raise Undecodable(f"It is not OTLP/JSON: {error}.") from None
    except UnicodeDecodeError:
        raise Undecodable("It is not UTF-8.") from None
    except RecursionError:
        raise Undecodable("It is nested too deeply.") from None
    batch = _batch(
        parsed.request, _Encoding(otlp_json.hex_id, otlp_json.plain, otlp_json.attributes)
    )
    batch.rejected, batch.dropped_values = parsed.rejected, parsed.dropped_values
    return batch


def read_protobuf(data: bytes, request_type: type[Message]) -> Batch:
    """Raises `Undecodable`."""
    try:
        if len(data) > MAX_OBJECTS * _MIN_MESSAGE_BYTES:
            check_objects(_count_messages(data, request_type.DESCRIPTOR))
        request = request_type.FromString(data)
    except (DecodeError, IndexError):
        raise Undecodable(f"It is not an {request_type.__name__} in protobuf.") from None
    return _batch(request, _Encoding(bytes.hex, _protobuf_value, _protobuf_attributes))


def _batch(request: object, encoding: _Encoding) -> Batch:
    points = sum(
        len(getattr(getattr(metric, metric_type), "data_points", None) or ())
        for source in getattr(request, "resource_metrics", None) or ()
        for scope in source.scope_metrics or ()
        for metric in scope.metrics or ()
        for metric_type in _METRIC_TYPES
    )
    signals = [name for name in _SIGNALS if getattr(request, f"resource_{name}", None) is not None]
    return Batch(signals, _records(request, encoding), points)


def _records(request: object, encoding: _Encoding) -> Iterator[Span | Log]:
    for source in getattr(request, "resource_spans", None) or ():
        resource = encoding.attributes(source.resource and source.resource.attributes)
        for scope in source.scope_spans or ():
            for span in scope.spans or ():
                yield _span(span, resource, encoding)
    for source in getattr(request, "resource_logs", None) or ():
        resource = encoding.attributes(source.resource and source.resource.attributes)
        for scope in source.scope_logs or ():
            for log in scope.log_records or ():
                yield _log(log, resource, encoding)


def _span(span: Any, resource: Attributes, encoding: _Encoding) -> Span:
    hex_id, status = encoding.hex_id, span.status
    return Span(
        trace_id=hex_id(span.trace_id),
        span_id=hex_id(span.span_id),
        parent_id=hex_id(span.parent_span_id),
        name=span.name or "",
        kind=_KINDS.get(span.kind, "unspecified"),
        start_ns=span.start_time_unix_nano or 0,
        end_ns=span.end_time_unix_nano or 0,
        status=_STATUSES.get(status and status.code, "unset"),
        status_message=(status and status.message) or "",
        attributes=encoding.attributes(span.attributes),
        events=[_span_event(event, encoding) for event in span.events] if span.events else [],
        links=[_link(link, encoding) for link in span.links] if span.links else [],
        resource=resource,
    )


def _span_event(event: Any, encoding: _Encoding) -> ReceivedSpanEvent:
    attributes = encoding.attributes(event.attributes)
    return ReceivedSpanEvent(event.name or "", event.time_unix_nano or 0, attributes)


def _link(link: Any, encoding: _Encoding) -> Link:
    hex_id = encoding.hex_id
    return Link(hex_id(link.trace_id), hex_id(link.span_id), encoding.attributes(link.attributes))


def _log(log: Any, resource: Attributes, encoding: _Encoding) -> Log:
    severity = log.severity_number
    return Log(
        trace_id=encoding.hex_id(log.trace_id),
        span_id=encoding.hex_id(log.span_id),
        time_ns=log.time_unix_nano or log.observed_time_unix_nano or 0,
        severity_number=severity if isinstance(severity, int) else _SEVERITIES.get(severity, 0),
        severity_text=log.severity_text or "",
        event_name=log.event_name or "",
        body=encoding.plain(log.body),
        attributes=encoding.attributes(log.attributes),
        resource=resource,
    )


def _protobuf_value(value: AnyValue) -> Any:
    match value.WhichOneof("value"):
        case None:
            return None
        case "array_value":
            return [_protobuf_value(item) for item in value.array_value.values]
        case "kvlist_value":
            return _protobuf_attributes(value.kvlist_value.values)
        case scalar:
            return getattr(value, scalar)


def _protobuf_attributes(pairs: Sequence[KeyValue]) -> dict[str, Any]:
    # A slice, because the container has no iterator and would end by raising IndexError.
    return {
        pair.key: (value := pair.value).string_value or value.int_value or _protobuf_value(value)
        for pair in pairs[:]
    }


def _count_messages(data: bytes, root: Any) -> int:
    """Counts up to the limit, because protobuf's parser has none and could take gigabytes."""
    count = position = 0
    unfinished = [(len(data), root)]
    while position < len(data) and count <= MAX_OBJECTS:
        while position >= unfinished[-1][0]:
            unfinished.pop()
        tag, position = _varint(data, position)
        wire_type, size = tag & 7, _FIXED_SIZES.get(tag & 7, 0)
        if wire_type == _VARINT:
            _, position = _varint(data, position)
        elif wire_type == _LENGTH_DELIMITED:
            size, position = _varint(data, position)
            if inner := _message_fields(unfinished[-1][1]).get(tag >> 3):
                unfinished.append((position + size, inner))
                count, size = count + 1, 0
        if not tag or len(unfinished) > _MAX_DEPTH:
            raise DecodeError
        position += size
    return count


@cache
def _message_fields(message: Descriptor) -> dict[int, Descriptor | None]:
    return {field.number: field.message_type for field in message.fields}


def _varint(data: bytes, position: int) -> tuple[int, int]:
    if (value := data[position]) < 0x80:
        return value, position + 1
    value = 0
    for index, byte in enumerate(data[position : position + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, position + index + 1
    raise DecodeError
