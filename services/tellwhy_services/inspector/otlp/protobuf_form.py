"""OTLP in protobuf."""

from collections.abc import Iterable
from typing import Any

from google.protobuf.message import DecodeError, Message
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue

from tellwhy_services.inspector.otlp.records import Undecodable


def parse(data: bytes, request_type: type[Message]) -> Message:
    try:
        return request_type.FromString(data)
    except DecodeError:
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
