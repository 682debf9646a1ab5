"""OTLP's answers, each in the encoding that its request came in."""

from collections.abc import Mapping

from google.protobuf.json_format import MessageToJson
from google.protobuf.message import Message
from google.rpc import code_pb2
from google.rpc.status_pb2 import Status
from starlette.requests import HTTPConnection
from starlette.responses import Response

JSON = "application/json"
PROTOBUF = "application/x-protobuf"
_RPC_CODES = {
    401: code_pb2.UNAUTHENTICATED,
    403: code_pb2.PERMISSION_DENIED,
    404: code_pb2.NOT_FOUND,
    408: code_pb2.DEADLINE_EXCEEDED,
    413: code_pb2.RESOURCE_EXHAUSTED,
    429: code_pb2.RESOURCE_EXHAUSTED,
    500: code_pb2.INTERNAL,
    503: code_pb2.UNAVAILABLE,
}


def media_type(request: HTTPConnection) -> str:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower()


def respond(
    request: HTTPConnection,
    message: Message,
    status: int = 200,
    headers: Mapping[str, str] | None = None,
) -> Response:
    if media_type(request) == PROTOBUF:
        return Response(message.SerializeToString(), status, headers, PROTOBUF)
    return Response(MessageToJson(message, indent=None), status, headers, JSON)


def status_response(
    request: HTTPConnection, status: int, message: str, headers: Mapping[str, str] | None = None
) -> Response:
    """A refusal as exporters expect it: a `google.rpc.Status`, and not our envelope."""
    code = _RPC_CODES.get(status, code_pb2.INVALID_ARGUMENT)
    return respond(request, Status(code=code, message=message), status, headers)
