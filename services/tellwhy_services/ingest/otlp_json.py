"""OTLP/JSON, under the field names of the protobuf messages so that one reader walks both.

Protobuf's own JSON parser is no help: it would read the hex ids as base64.
"""

import re
from codecs import BOM_UTF8
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

_Nanoseconds = Annotated[int, Meta(ge=0)] | None
# Enums are numbers, but some writers give their names.
_Enum = int | str | None
_SURROGATE = re.compile(rb"(?i)(\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w)|\\ud[89a-f]\w\w")


class _Message(Struct, rename="camel", gc=False):
    """Any field may be null or absent, and unknown ones are ignored."""


class AnyValue(_Message):
    string_value: str | None = None
    bool_value: bool | None = None
    int_value: int | None = None
    double_value: float | Literal["NaN", "Infinity", "-Infinity"] | None = None
    array_value: "ArrayValue | None" = None
    kvlist_value: "KeyValueList | None" = None
    bytes_value: bytes | None = None


class ArrayValue(_Message):
    values: list[AnyValue] | None = None


class KeyValue(_Message):
    key: str | None = None
    value: AnyValue | None = None


class KeyValueList(_Message):
    values: list[KeyValue] | None = None


class _Attributed(_Message):
    attributes: list[KeyValue] | None = None


class _JsonEvent(_Attributed):
    name: str | None = None
    time_unix_nano: _Nanoseconds = None


class _InTrace(_Attributed):
    trace_id: str | None = None
    span_id: str | None = None


class _JsonStatus(_Message):
    code: _Enum = None
    message: str | None = None


class _JsonSpan(_InTrace):
    parent_span_id: str | None = None
    name: str | None = None
    kind: _Enum = None
    start_time_unix_nano: _Nanoseconds = None
    end_time_unix_nano: _Nanoseconds = None
    events: list[_JsonEvent] | None = None
    links: list[_InTrace] | None = None
    status: _JsonStatus | None = None


class _LogRecord(_InTrace):
    time_unix_nano: _Nanoseconds = None
    observed_time_unix_nano: _Nanoseconds = None
    severity_number: _Enum = None
    severity_text: str | None = None
    event_name: str | None = None
    body: AnyValue | None = None


class _Points(_Message):
    data_points: list[_Message] | None = None


class _Metric(_Message):
    gauge: _Points | None = None
    sum: _Points | None = None
    histogram: _Points | None = None
    exponential_histogram: _Points | None = None
    summary: _Points | None = None


class _JsonScope(_Message):
    spans: list[_JsonSpan] | None = None
    log_records: list[_LogRecord] | None = None
    metrics: list[_Metric] | None = None


class _OfResource(_Message):
    resource: _Attributed | None = None
    scope_spans: list[_JsonScope] | None = None
    scope_logs: list[_JsonScope] | None = None
    scope_metrics: list[_JsonScope] | None = None


class ExportRequest(_Message):
    resource_spans: list[_OfResource] | None = None
    resource_logs: list[_OfResource] | None = None
    resource_metrics: list[_OfResource] | None = None


# Not strict, because 64-bit integers come as strings or as numbers.
_decode = msgspec.json.Decoder(ExportRequest, strict=False).decode


def parse(data: bytes) -> ExportRequest:
    if b"\\ud" in data or b"\\uD" in data:
        # JavaScript writes half a character where a length limit has cut a string.
        data = _SURROGATE.sub(lambda escape: escape[1] or rb"\ufffd", data)
    return _decode(data.removeprefix(BOM_UTF8))


def plain(value: AnyValue | None) -> Any:
    if value is None:
        return None
    for scalar in (value.string_value, value.int_value, value.bool_value, value.bytes_value):
        if scalar is not None:
            return scalar
    if value.array_value:
        return [plain(item) for item in value.array_value.values or ()]
    if value.kvlist_value:
        return attributes(value.kvlist_value.values)
    return None if value.double_value is None else float(value.double_value)


def attributes(pairs: list[KeyValue] | None) -> dict[str, Any]:
    return {pair.key or "": plain(pair.value) for pair in pairs or ()}


def hex_id(text: str | None) -> str:
    return (text or "").lower()
