"""OTLP in protobuf."""

from collections.abc import Iterable
from functools import cache
from typing import Any

from google.protobuf.descriptor import Descriptor
from google.protobuf.message import DecodeError, Message
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue

from tellwhy_services.ingest.limits import MAX_OBJECTS, check_objects
from tellwhy_services.ingest.records import Undecodable

_SMALLEST_MESSAGE = 2
_DEEPEST = 100
_VARINT, _LENGTH_FIRST = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


def parse(data: bytes, request_type: type[Message]) -> Message:
    try:
        if len(data) > MAX_OBJECTS * _SMALLEST_MESSAGE:
            check_objects(_count_messages(data, request_type.DESCRIPTOR))
        return request_type.FromString(data)
    except (DecodeError, IndexError):
        raise Undecodable(f"It is not an {request_type.__name__} in protobuf.") from None


def plain(value: AnyValue) -> Any:
    if text := value.string_value:
        return text
    match value.WhichOneof("value"):
        case None:
            return None
        case "array_value":
            return [plain(item) for item in value.array_value.values]
        case "kvlist_value":
            return attributes(value.kvlist_value.values)
        case scalar:
            return getattr(value, scalar)


def attributes(pairs: Iterable[KeyValue]) -> dict[str, Any]:
    return {pair.key: plain(pair.value) for pair in pairs}


def hex_id(data: bytes) -> str:
    return data.hex()


def _count_messages(data: bytes, root: Any) -> int:
    """Up to the limit. The library cannot be told to stop, and would take gigabytes."""
    count = position = 0
    unfinished = [(len(data), root)]
    while position < len(data) and count <= MAX_OBJECTS:
        while position >= unfinished[-1][0]:
            unfinished.pop()
        tag, position = _varint(data, position)
        wire_type, size = tag & 7, _FIXED_SIZES.get(tag & 7, 0)
        if wire_type == _VARINT:
            _, position = _varint(data, position)
        elif wire_type == _LENGTH_FIRST:
            size, position = _varint(data, position)
            if inner := _message_fields(unfinished[-1][1]).get(tag >> 3):
                unfinished.append((position + size, inner))
                count, size = count + 1, 0
        if not tag or len(unfinished) > _DEEPEST:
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
