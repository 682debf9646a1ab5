"""OTLP over gRPC, through a real inspector."""

import socket
import sys

import grpc
import pytest
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.logs.v1.logs_service_pb2_grpc import LogsServiceStub
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2_grpc import TraceServiceStub

from tellwhy_services.errors import SetupError
from tellwhy_services.ingest.grpc_receiver import GrpcReceiver
from tellwhy_services.settings.base import Address
from tests.support.gateway import config
from tests.support.processes import free_port

TOKEN = "fake-ingest-token-0001"
TRACE_ID = b"\xab" * 16


def export(*spans):
    return ExportTraceServiceRequest(resource_spans=[{"scope_spans": [{"spans": spans}]}])


def refusal(call, *args, **options):
    with pytest.raises(grpc.RpcError) as raised:
        call(*args, timeout=60, **options)
    return raised.value.code().name


def test_it_has_the_tokens_limits_and_partial_success_of_http(serve):
    address = f"127.0.0.1:{free_port()}"
    toml = config("", inspector=f'grpc_listen = "{address}"')
    inspector = serve(toml, "--only", "inspector", env={"TELLWHY_INGEST_TOKEN": TOKEN})
    signed = {"metadata": [("authorization", f"Bearer {TOKEN}")], "wait_for_ready": True}
    good = {"trace_id": TRACE_ID, "span_id": b"\x01" * 8, "name": "POST", "kind": 2}
    line = {"trace_id": TRACE_ID, "body": {"string_value": "It broke."}}
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        send = TraceServiceStub(channel).Export
        answer = send(export(good, {"name": "no ids"}), compression=grpc.Compression.Gzip, **signed)
        logs = ExportLogsServiceRequest(resource_logs=[{"scope_logs": [{"log_records": [line]}]}])
        LogsServiceStub(channel).Export(logs, **signed)
        assert refusal(send, export(good | {"span_id": b"\x02" * 8})) == "UNAUTHENTICATED"
        raw = channel.unary_unary("/opentelemetry.proto.collector.trace.v1.TraceService/Export")
        assert refusal(raw, b"\xff\xff", **signed) == "INVALID_ARGUMENT"
        bomb = {"compression": grpc.Compression.Gzip, **signed}
        assert refusal(raw, bytes(65 << 20), **bomb) == "RESOURCE_EXHAUSTED"
    assert answer.partial_success.rejected_spans == 1
    story = inspector.http.get(f"{inspector.inspector_url}/api/requests/{TRACE_ID.hex()}").json()
    assert ([one["name"] for one in story["spans"]], len(story["logs"])) == (["POST"], 1)
    assert inspector.stop() == 0


def test_a_taken_port_and_a_missing_extra_are_named(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = Address(*taken.getsockname())
        with pytest.raises(SetupError, match=r"inspector\.grpc_listen: .* already in use"):
            GrpcReceiver(address, None)
    monkeypatch.setitem(sys.modules, "grpc", None)
    with pytest.raises(SetupError, match=r"inspector\.grpc_listen needs the grpc extra"):
        GrpcReceiver(address, None)
