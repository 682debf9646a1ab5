"""Spans, logs and events over OTLP/HTTP: their form on the wire, and what each answer means.

The SDK's exporters do the sending. They say only that they failed, so their session is watched.
"""

import math
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, Generic, TypeVar

import requests
from google.protobuf.message import DecodeError
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.log_exporter import OTLPLogExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.logs import LogRecord, SeverityNumber
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from opentelemetry.sdk.logs import ReadableLogRecord
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from tellwhy import _attributes as attributes
from tellwhy._diagnosis.describe import describe_failure
from tellwhy._runtime.export import Backend, ExporterBackend, ExportOutcome, ExportResult
from tellwhy._runtime.logs import LOG_RECORD_UID, log_record_uid
from tellwhy._runtime.spans import clean_resource
from tellwhy._runtime.state import RUNTIME, count_drop, report_drop, warn
from tellwhy._text import one_line, printable

T = TypeVar("T")

_RETRYABLE = frozenset({429, 502, 503, 504})
# What a backend that takes only traces says to logs.
_NOT_SERVED = frozenset({401, 403, 404, 405, 415, 501})
_ASK_AGAIN_AFTER_S = 300
_ACCEPTED = ExportResult(ExportOutcome.ACCEPTED)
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


class _WatchedSession(requests.Session):
    """Keeps the latest answer, or the error that came instead."""

    latest: requests.Response | Exception | None = None

    def __init__(self) -> None:
        super().__init__()
        self._pid = os.getpid()

    def request(self, *args: Any, **kwargs: Any) -> requests.Response:
        if self._pid != os.getpid():
            # A forked child must not talk on its parent's sockets.
            self._pid, self.adapters = os.getpid(), requests.Session().adapters
        try:
            response = self.latest = super().request(*args, **kwargs)
        except Exception as error:
            self.latest = error
            raise
        return response


class _OtlpBackend(Generic[T]):
    def __init__(self, signal: str, exporter_class: Callable[..., Any]) -> None:
        self._signal = signal
        self._session = _WatchedSession()
        self._exporter = exporter_class(session=self._session)

    def send(self, batch: Sequence[T]) -> ExportResult:
        self._session.latest = None
        RUNTIME.thread.exporter_is_muted = True
        self._exporter.export(batch)
        answer: requests.Response | Exception | None = self._session.latest
        if answer is None:
            return self._send_what_can_be_encoded(batch)
        if isinstance(answer, Exception):
            return ExportResult(ExportOutcome.RETRYABLE, describe_failure(answer, "no answer", 200))
        return self._read(answer, len(batch))

    def _send_what_can_be_encoded(self, batch: Sequence[T]) -> ExportResult:
        """Nothing has left yet, so the batch may be halved until the bad record stands alone."""
        if len(batch) == 1:
            report_drop(self._signal, "invalid", "too large, or not valid in OTLP")
            return _ACCEPTED
        first = _OtlpBackend.send(self, batch[: len(batch) // 2])
        if first.outcome is ExportOutcome.RETRYABLE:
            return first
        second = _OtlpBackend.send(self, batch[len(batch) // 2 :])
        if first.outcome is second.outcome:
            return second
        # Part of the batch has had its final answer, so the batch may not go again.
        return ExportResult(ExportOutcome.REJECTED, first.cause or second.cause)

    def _read(self, answer: requests.Response, sent: int) -> ExportResult:
        status = answer.status_code
        if status < 300:
            # The answers to spans and to logs have the same fields.
            with suppress(DecodeError):
                partial = ExportTraceServiceResponse.FromString(answer.content).partial_success
                if partial.rejected_spans > 0:
                    cause = one_line(partial.error_message[:2000])
                    report_drop(self._signal, "rejected", cause, min(partial.rejected_spans, sent))
            return _ACCEPTED
        cause = f"the backend answered {status}"
        if status not in _RETRYABLE:
            return ExportResult(ExportOutcome.REJECTED, cause)
        wait = answer.headers.get("retry-after", "")
        return ExportResult(ExportOutcome.RETRYABLE, cause, float(wait) if wait.isdecimal() else 0)


class LogBackend(_OtlpBackend[Any]):
    """Logs or events. A backend that does not take them is named once, and then seldom asked."""

    def __init__(self, signal: str, to_record: Callable[[dict[str, Any]], LogRecord]) -> None:
        super().__init__(signal, OTLPLogExporter)
        self._to_record = to_record
        self._ask_again_at = 0.0

    def send(self, batch: Sequence[dict[str, Any]]) -> ExportResult:
        if time.monotonic() < self._ask_again_at:
            count_drop(self._signal, "not_served", len(batch))
            return _ACCEPTED
        resource = clean_resource(getattr(trace.get_tracer_provider(), "resource", Resource({})))
        return super().send(
            [ReadableLogRecord(self._to_record(item), resource, _SCOPE) for item in batch]
        )

    def _read(self, answer: requests.Response, sent: int) -> ExportResult:
        if answer.status_code not in _NOT_SERVED:
            return super()._read(answer, sent)
        self._ask_again_at = time.monotonic() + _ASK_AGAIN_AFTER_S
        count_drop(self._signal, "not_served", sent)
        if RUNTIME.is_due("logs are not served", every_s=math.inf):
            warn(
                f"The OTLP backend answers {answer.status_code} to logs and events, so it gets "
                "none. Set OTEL_EXPORTER_OTLP_LOGS_ENDPOINT to one that takes them, or set "
                "OTEL_LOGS_EXPORTER=none."
            )
        return _ACCEPTED


def span_backend() -> Backend[ReadableSpan]:
    if has_credential_provider():
        return ExporterBackend(OTLPSpanExporter())
    return _OtlpBackend("spans", OTLPSpanExporter)


def has_credential_provider() -> bool:
    """Such a plug-in brings a session of its own, which ours must not replace."""
    return any(
        name.startswith("OTEL_PYTHON_EXPORTER_OTLP_HTTP_") and name.endswith("CREDENTIAL_PROVIDER")
        for name in os.environ
    )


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
    record = _record(event["time"], "INFO", event["properties"])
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
