"""OTLP/JSON, under the field names of the protobuf messages so that one reader walks both.

Protobuf's own JSON parser is no help: it would read the hex ids as base64.
"""

import json
import re
from base64 import b64decode
from codecs import BOM_UTF8
from collections import Counter
from functools import partial
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

_Nanoseconds = Annotated[int, Meta(ge=0)] | Annotated[float, Meta(ge=0, le=1e30)] | None
# Enums are numbers, but some writers give their names.
_Enum = int | str | None
_BASE64_ID = re.compile(r"[A-Za-z0-9+/]{22}==|[A-Za-z0-9+/]{11}=")
_SURROGATE = re.compile(rb"(?i)(\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w)|\\ud[89a-f]\w\w")


class _Message(Struct, rename="camel", gc=False):
    """Any field may be null or absent, and unknown ones are ignored."""


class AnyValue(_Message):
    string_value: str | None = None
    bool_value: bool | None = None
    int_value: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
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
_convert = partial(msgspec.convert, strict=False)
_RECORDS = (("Spans", "spans", _JsonSpan), ("Logs", "logRecords", _LogRecord))
_OPTIONAL_LISTS = (("attributes", KeyValue), ("events", _JsonEvent), ("links", _InTrace))


class Parsed(Struct):
    """`rejected` counts the spans and log records that could not be read, by what was wrong.

    `dropped_values` counts the attributes, events and links that were left out of the others.
    """

    request: ExportRequest = msgspec.field(default_factory=ExportRequest)
    rejected: Counter[str] = msgspec.field(default_factory=Counter)
    dropped_values: int = 0


def parse(data: bytes) -> Parsed:
    """Raises `msgspec.DecodeError`, `UnicodeDecodeError` or `RecursionError`."""
    data = data.removeprefix(BOM_UTF8)
    if b"\\ud" in data or b"\\uD" in data:
        # JavaScript writes half a character where a length limit has cut a string.
        data = _SURROGATE.sub(lambda escape: escape[1] or rb"\ufffd", data)
    try:
        return Parsed(_decode(data))
    except msgspec.DecodeError as error:
        return _parse_piecemeal(data, error)


def _parse_piecemeal(data: bytes, first_error: msgspec.DecodeError) -> Parsed:
    """The slow path, on which a wrongly typed field costs only its own value or record."""
    try:
        # Unlike msgspec, it takes NaN and numbers out of range, which some senders write.
        document = json.loads(data.decode())
    except ValueError:
        raise first_error from None
    parsed = Parsed()
    for signal, key, record_type in _RECORDS:
        name = f"resource{signal}"
        # Anything but a list there is no request at all, and is refused whole.
        if not (isinstance(document, dict) and isinstance(document.get(name), list)):
            continue
        for source in _keep_objects(document, name, parsed):
            _drop_bad_values(source.get("resource"), parsed)
            if not _is_valid(source.get("resource"), _Attributed | None):
                source["resource"] = None
                parsed.dropped_values += 1
            for scope in _keep_objects(source, f"scope{signal}", parsed):
                read = (
                    _record(one, record_type, parsed) for one in _keep_objects(scope, key, parsed)
                )
                scope[key] = [record for record in read if record is not None]
    parsed.request = _convert(document, ExportRequest)
    return parsed


def _record(record: Any, record_type: type, parsed: Parsed) -> Any:
    if _is_valid(record, record_type):
        return record
    _drop_bad_values(record, parsed)
    try:
        _convert(record, record_type)
    except msgspec.ValidationError as error:
        # Without indexes, so that a batch has only a few different messages.
        field = re.search(r"at `\$\.([\w.]+)", str(error))
        parsed.rejected[f"{field[1] if field else 'the record'} has the wrong type"] += 1
        return None
    return record


def _drop_bad_values(holder: Any, parsed: Parsed) -> None:
    if not isinstance(holder, dict):
        return
    if not _is_valid(holder.get("body"), AnyValue | None):
        holder["body"] = None
        parsed.dropped_values += 1
    for key, item_type in _OPTIONAL_LISTS:
        if (items := holder.get(key)) is not None:
            listed = items if isinstance(items, list) else [None]
            for item in listed if key != "attributes" else ():
                _drop_bad_values(item, parsed)
            holder[key] = [item for item in listed if _is_valid(item, item_type)]
            parsed.dropped_values += len(listed) - len(holder[key])


def _keep_objects(holder: dict[str, Any], key: str, parsed: Parsed) -> list[dict[str, Any]]:
    """Leaves a list of objects under `key`, and counts whatever else was there as rejected."""
    items = holder.get(key)
    listed = items if isinstance(items, list) else [] if items is None else [None]
    kept = holder[key] = [one for one in listed if isinstance(one, dict)]
    if len(kept) < len(listed):
        parsed.rejected[f"{key} has the wrong type"] += len(listed) - len(kept)
    return kept


def _is_valid(value: Any, expected: Any) -> bool:
    try:
        _convert(value, expected)
    except msgspec.ValidationError:
        return False
    return True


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
    # Tempo writes ids in base64, as protobuf's own JSON mapping does.
    if text and text[-1] == "=" and _BASE64_ID.fullmatch(text):
        return b64decode(text).hex()
    return (text or "").lower()
