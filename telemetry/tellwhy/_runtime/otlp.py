"""The SDK's OTLP exporters, and the form in which logs and events travel."""

import json
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from opentelemetry import trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from tellwhy import _attributes as attributes
from tellwhy._attributes import LOG_RECORD_UID
from tellwhy._runtime.environment import Transport, otlp_timeout_s
from tellwhy._runtime.export import ExportQueue
from tellwhy._runtime.logs import log_record_uid
from tellwhy._runtime.spans import clean_resource
from tellwhy._text import printable

# Until 1.46, OpenTelemetry published its logs modules under names that begin with an underscore.
_PREFIX = "" if find_spec("opentelemetry.logs") else "_"
if TYPE_CHECKING or not _PREFIX:
    from opentelemetry.logs import LogRecord, SeverityNumber
    from opentelemetry.sdk.logs import LogRecordLimits, ReadWriteLogRecord
    from opentelemetry.sdk.logs.export import BatchLogRecordProcessor
else:
    from opentelemetry._logs import LogRecord, SeverityNumber
    from opentelemetry.sdk._logs import LogRecordLimits, ReadWriteLogRecord
    from opentelemetry.sdk._logs.export import BatchLogRecordProcessor

_EXPORTERS = "opentelemetry.exporter.otlp.proto"
_NO_RESOURCE = Resource.get_empty()
_SCOPE = InstrumentationScope("tellwhy")
_SEVERITIES = {
    **SeverityNumber.__members__,
    "SUCCESS": SeverityNumber.INFO2,
    "WARNING": SeverityNumber.WARN,
    "CRITICAL": SeverityNumber.FATAL,
}
_ATTRIBUTE_OF = {
    "request_id": attributes.REQUEST_ID,
    "account_id": attributes.ACCOUNT_ID,
    "exception": "exception.stacktrace",
}


def span_exporter(transport: Transport) -> Callable[[], Any]:
    module = import_module(f"{_EXPORTERS}.{transport}.trace_exporter")
    return partial(module.OTLPSpanExporter, timeout=otlp_timeout_s("TRACES"))


class LogQueue(ExportQueue):
    """Takes log entries or events, as the dictionaries that sinks get."""

    def __init__(self, signal: str, transport: Transport) -> None:
        module = import_module(f"{_EXPORTERS}.{transport}.{_PREFIX}log_exporter")
        make_exporter = partial(module.OTLPLogExporter, timeout=otlp_timeout_s("LOGS"))
        super().__init__(signal, make_exporter, BatchLogRecordProcessor, "LOGS")
        self._to_record = event_record if signal == "events" else log_record
        # Otherwise each record reads them from the environment again.
        self._limits = LogRecordLimits()

    def _hand_over(self, processor: Any, item: Any) -> None:
        resource = clean_resource(getattr(trace.get_tracer_provider(), "resource", _NO_RESOURCE))
        processor.on_emit(ReadWriteLogRecord(self._to_record(item), resource, _SCOPE, self._limits))


def log_record(entry: dict[str, Any]) -> LogRecord:
    fields = dict(entry)
    level, message = fields.pop("level"), fields.pop("message")
    record = _record(fields.pop("time"), level, printable(message))
    # The application may have given these two names values of its own.
    with suppress(KeyError, TypeError, ValueError):
        ids = bytes.fromhex(fields["trace_id"]), bytes.fromhex(fields["span_id"])
        if [len(one) for one in ids] == [16, 8]:
            record.trace_id, record.span_id = map(int.from_bytes, ids)
            del fields["trace_id"], fields["span_id"]
    record.attributes = {
        **{_ATTRIBUTE_OF.get(name, name): value for name, value in fields.items()},
        LOG_RECORD_UID: log_record_uid(entry),
    }
    return record


def event_record(event: dict[str, Any]) -> LogRecord:
    # One lone surrogate in a body would keep its whole batch from being encoded.
    properties = json.dumps(event["properties"], ensure_ascii=False)
    record = _record(event["time"], "INFO", json.loads(printable(properties)))
    record.event_name = event["event"]
    ids = {
        attributes.EVENT_ID: event["id"],
        attributes.ACCOUNT_ID: event["account_id"],
        attributes.REQUEST_ID: event["request_id"],
    }
    record.attributes = {name: value for name, value in ids.items() if value}
    return record


def _record(when: str, level: str, body: Any) -> LogRecord:
    nanoseconds = round(datetime.fromisoformat(when).timestamp() * 1000) * 1_000_000
    return LogRecord(
        timestamp=nanoseconds,
        observed_timestamp=nanoseconds,
        severity_text=level,
        severity_number=_SEVERITIES.get(level, SeverityNumber.UNSPECIFIED),
        body=body,
    )
