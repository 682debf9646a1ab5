"""A log line, span, event or request record, reduced to what the checks ask about."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tellwhy import Code
from tellwhy._internal import attributes as names

_CODES = frozenset(Code)
_SENT_STATUS = re.compile(r'"[A-Z]{3,7} \S{1,2000} HTTP/[\d.]{1,3}" (\d{3})\b')
_REQUEST_ID = re.compile(r"""(?:\(req |\brequest[_-]?id["']?[=:] ?["']?)([\w.:-]{4,128})""", re.I)
_LEVEL = re.compile(r"\b(DEBUG|INFO|WARN|ERROR|CRITICAL|FATAL)")
_RETRYING = re.compile(r"\b(?<!not )(?:retrying|will retry)\b", re.IGNORECASE)
_ABOUT_A_CALL = re.compile(r"\b(?:request|upstream|provider|completion)\b", re.IGNORECASE)
_ABOUT_AN_UPSTREAM = re.compile(r"upstream|provider|outgoing|outbound", re.IGNORECASE)
_ERROR_LEVELS = {"ERROR", "CRITICAL", "FATAL", "50", "60"}
_STATUS_FIELDS = (
    "http.response.status_code",
    "http.status_code",
    "status",
    "status_code",
    "statusCode",
)


@dataclass(slots=True)
class Record:
    """`text` is all of it. `status` is one that this service sent, never one that it got.

    `is_answer` marks a failure that a caller was told of. `call` is the same for every attempt of
    one call. A sentence that is not `exact` may have other words before it.
    """

    text: str
    is_event: bool = False
    is_answer: bool = False
    is_error_line: bool = False
    is_retry_line: bool = False
    service: str | None = None
    request_id: str | None = None
    code: str | None = None
    kind: str | None = None
    status: int | None = None
    sentence: str | None = None
    exact: bool = True
    call: str | None = None
    attempt: int = 0
    should_retry: bool | None = None


def of_text(line: str) -> Record:
    level, sent = _LEVEL.search(line, 0, 200), _SENT_STATUS.search(line)
    named = _REQUEST_ID.search(line)
    record = Record(line, request_id=named[1] if named else None, exact=False)
    record.is_error_line = level is not None and level[1] in _ERROR_LEVELS
    record.status = int(sent[1]) if sent else None
    if _RETRYING.search(line):
        record.is_retry_line = True
        record.code = next((code for code in Code if code in line), None)
    if line.endswith(f"(req {record.request_id})"):
        record.sentence = line
    return record


def of_log(text: str, fields: Mapping[str, Any]) -> Record:
    """One JSON object: ours, or in the shapes of loguru, structlog, pino and their kin."""
    if isinstance(fields.get("properties"), dict) and "event" in fields:
        return Record(text, is_event=True)
    fields = _flattened(fields)
    message = _first(fields, "message", "msg", "event") or ""
    level = (_first(fields, "level", "levelname", "severity") or "").upper()
    record = of_text(message)
    record.text, record.is_error_line = text, level in _ERROR_LEVELS
    record.is_retry_line |= "attempt" in fields and not record.is_error_line
    record.service = _first(fields, "service", "service.name")
    ids = ("request_id", names.REQUEST_ID, "requestId", "req_id", "reqId")
    record.request_id = _first(fields, *ids) or record.request_id
    code = _first(fields, "code", "error_code")
    record.code = _first(fields, names.ERROR_CODE) or (code if code in _CODES else record.code)
    record.kind = _first(fields, "kind", names.ERROR_KIND)
    is_about_a_call_out = (_first(fields, "url") or "").startswith("http")
    if record.code or not (is_about_a_call_out or _ABOUT_AN_UPSTREAM.search(message)):
        record.status = _status(fields) or record.status
    failed_call = record.is_error_line and (record.request_id or _ABOUT_A_CALL.search(message))
    # A worker that reached no gateway has a kind, and can have neither a code nor an id.
    record.is_answer = bool(
        record.code or (failed_call and not record.kind) or _is_failure(record.status)
    )
    if record.code and not record.is_retry_line and level not in ("INFO", "DEBUG"):
        record.sentence, record.exact = message, True
    return record


def of_span(text: str, kind: str, parent: str | None, attributes: Mapping[str, Any]) -> Record:
    record = Record(
        text,
        request_id=_first(attributes, names.REQUEST_ID),
        code=_first(attributes, names.ERROR_CODE),
        kind=_first(attributes, names.ERROR_KIND),
        sentence=_first(attributes, names.ERROR_SENTENCE),
    )
    status = _status(attributes)
    if kind == "server":
        record.status = status
        record.is_answer = bool(record.code or record.kind) or _is_failure(status)
    elif kind == "client" and status and parent:
        repeats = attributes.get("http.request.resend_count")
        record.call, record.attempt = parent, repeats if isinstance(repeats, int) else 0
        record.should_retry = False if status in (400, 402) and not record.kind else None
    return record


def _is_failure(status: int | None) -> bool:
    # Any app gets asked for pages that it does not have.
    return status is not None and status >= 400 and status != 404


def _flattened(fields: Mapping[str, Any]) -> dict[str, Any]:
    found = dict(fields)
    for holder in ("record", "extra", "attributes", "res"):
        if isinstance(inner := found.get(holder), dict):
            found = inner | found
    if isinstance(level := found.get("level"), dict):
        found["level"] = level.get("name")
    return found


def _first(fields: Mapping[str, Any], *wanted: str) -> str | None:
    values = (fields.get(name) for name in wanted)
    return next((str(value) for value in values if value and isinstance(value, str | int)), None)


def _status(fields: Mapping[str, Any]) -> int | None:
    values = (str(fields[name]).removesuffix(".0") for name in _STATUS_FIELDS if name in fields)
    return next((int(value) for value in values if re.fullmatch("[1-5][0-9][0-9]", value)), None)
