"""A log line, span, event or request record, reduced to what the checks ask about."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import msgspec

from tellwhy import Code
from tellwhy._internal import attributes as names

_CODES = frozenset(code.value for code in Code)
# The common log format. urllib3 logs its own calls alike, after the port that it called.
_COMMON_LOG = re.compile(r'"[A-Z]{3,7} \S{1,2000} HTTP/[\d.]{1,3}" (\d{3})\b')
_CALLED = re.compile(r'://[\w.-]{1,255}:\d{1,5} "[A-Z]')
# morgan, Hono, Koa and Next.js: a method, a path, the status, perhaps a size, and the time.
_TIMED_LOG = re.compile(
    r" /(?<=[A-Z]{3} /)\S{0,2000} (?:HTTP/[\d.]{1,3} )?(\d{3}) "
    r"(?:in |[\d-]{1,12} - )?[\d.,]{1,12} ?m?s\b"
)
_GIN_LOG = re.compile(r"\| (\d{3}) \|")
_LOGFMT_STATUS = re.compile(r'status(?:_?[cC]ode)?="?\d{3}\b')
_LOGFMT_PAIR = re.compile(r'(?<!\S)([\w.]{1,64})=(?:"((?:[^"\\]|\\.){0,4000})"|(\S*))')
_REQUEST_ID = re.compile(r"""(?:\(req |\brequest[_-]?id["']?[=:] ?["']?)([\w.:-]{4,128})""", re.I)
_LEVEL = re.compile(r"\b(DEBUG|INFO|WARN|ERROR|CRITICAL|FATAL)")
_RETRYING = re.compile(r"\b(?<!not )(?:retrying|will retry)\b", re.IGNORECASE)
_ABOUT_A_CALL = re.compile(r"\b(?:request|upstream|provider|completion)\b", re.IGNORECASE)
_ABOUT_AN_UPSTREAM = re.compile(r"upstream|provider|outgoing|outbound", re.IGNORECASE)
_ERROR_LEVELS = {"ERROR", "CRITICAL", "FATAL", "50", "60"}
_STATUSES = {form: code for code in range(100, 600) for form in (code, str(code), f"{code}.0")}

# What loguru, structlog, pino, other gateways and we call each field, the surest name first.
_FIELDS = {
    "message": ("message", "msg", "event"),
    "level": ("level", "levelname", "severity"),
    "service": ("service", "service.name"),
    "request_id": (
        *("request_id", names.REQUEST_ID, "requestId", "req_id", "reqId", "x-request-id"),
        *("x_request_id", "correlation_id", "correlationId", "litellm_call_id"),
    ),
    "our_code": (names.ERROR_CODE,),
    "code": ("code", "error_code", "errorCode", "error_type", "errorType", "error.type"),
    "kind": ("kind", names.ERROR_KIND),
    "status": (
        "http.response.status_code",
        "http.status_code",
        "status",
        "status_code",
        "statusCode",
    ),
    "url": ("url",),
}
_HOLDERS = ("record", "extra", "attributes", "res")
_NESTED = frozenset({*_HOLDERS, "error", "err", "req"})


class Entry(msgspec.Struct, gc=False):
    """`text` is all of it. `status` is one that this service sent, never one that it got.

    `is_failure` marks one that a caller was told of. `code` is one of ours; another gateway's sets
    only `has_other_code`. `call` is the same for every attempt of one call. A sentence that is not
    `exact` may have other words before it. One that `is_screened` passes all checks of text.
    """

    text: str
    is_screened: bool = False
    is_event: bool = False
    is_failure: bool = False
    is_error_line: bool = False
    is_retry_line: bool = False
    service: str | None = None
    request_id: str | None = None
    code: str | None = None
    has_other_code: bool = False
    kind: str | None = None
    status: int | None = None
    sentence: str | None = None
    exact: bool = True
    call: str | None = None
    attempt: int = 0
    should_retry: bool | None = None

    @property
    def may_quote_a_provider(self) -> bool:
        """With `gateway.quote_request_errors`, this sentence holds words that are not ours."""
        return self.code == "bad_request" and "(req " in self.text


def of_text(line: str) -> Entry:
    entry = Entry(line, exact=False)
    level = _LEVEL.search(line, 0, 200)
    entry.is_error_line = level is not None and level[1] in _ERROR_LEVELS
    _read_words(entry, line)
    if not entry.status and "=" in line and _LOGFMT_STATUS.search(line):
        entry.status = _logfmt_status(line)
    return entry


def _logfmt_status(line: str) -> int | None:
    fields = {key: quoted or bare for key, quoted, bare in _LOGFMT_PAIR.findall(line)}
    # Where no field holds the message, it is the words before the first field.
    known = {"message": line.partition("=")[0].rpartition(" ")[0]} | _known_fields(fields)
    if len(fields) < 2 or _is_about_a_call_out(known):
        return None
    return _STATUSES.get(known.get("status", ""))


def _access_log_status(line: str) -> int | None:
    if "HTTP/" in line and (sent := _COMMON_LOG.search(line)):
        return None if _CALLED.search(line, 0, sent.start() + 2) else int(sent[1])
    sent = _GIN_LOG.search(line) if "[GIN]" in line else _TIMED_LOG.search(line)
    return int(sent[1]) if sent else None


def _read_words(entry: Entry, words: str) -> None:
    """Each pattern waits behind a plain search, which is many times quicker."""
    if not entry.request_id and ("eq" in words or "EQ" in words):
        entry.request_id = named[1] if (named := _REQUEST_ID.search(words)) else None
    if "/" in words:
        entry.status = _access_log_status(words)
    if (
        ("etry" in words or "ETRY" in words)
        and _RETRYING.search(words)
        and not entry.may_quote_a_provider
    ):
        entry.is_retry_line = True
        entry.code = entry.code or next((code.value for code in Code if code in words), None)
    if words.endswith(f"(req {entry.request_id})"):
        entry.sentence = words


def of_log(text: str, fields: dict[str, Any]) -> Entry:
    """One JSON object."""
    if "event" in fields and isinstance(fields.get("properties"), dict):
        return Entry(text, is_event=True)
    if not _NESTED.isdisjoint(fields):
        fields = _flattened(fields)
    known = _known_fields(fields)
    message, level, code = (
        known.get("message", ""),
        known.get("level", "").upper(),
        known.get("code"),
    )
    entry = Entry(
        text,
        is_error_line=level in _ERROR_LEVELS,
        service=known.get("service"),
        request_id=known.get("request_id"),
        code=known.get("our_code") or (code if code in _CODES else None),
        has_other_code=code is not None and code not in _STATUSES,
        kind=known.get("kind"),
        exact=False,
    )
    _read_words(entry, message)
    entry.is_retry_line |= "attempt" in fields and not entry.is_error_line
    if (status := _STATUSES.get(known.get("status", ""))) and (
        entry.code or not _is_about_a_call_out(known)
    ):
        entry.status = status
    if entry.code:
        entry.is_failure = True
        if not entry.is_retry_line and level not in ("INFO", "DEBUG"):
            entry.sentence, entry.exact = message, True
    else:
        failed_call = entry.is_error_line and (entry.request_id or _ABOUT_A_CALL.search(message))
        # A worker that reached no gateway has a kind, and can have neither a code nor an id.
        entry.is_failure = bool(failed_call and not entry.kind) or _is_failure(entry.status)
    return entry


def of_span(text: str, kind: str, parent: str | None, attributes: Mapping[str, Any]) -> Entry:
    known, sentence = _known_fields(attributes), attributes.get(names.ERROR_SENTENCE)
    entry = Entry(
        text,
        request_id=known.get("request_id"),
        code=known.get("our_code"),
        has_other_code=known.get("code", "500") not in _STATUSES,
        kind=known.get("kind") if names.ERROR_KIND in attributes else None,
        sentence=sentence if isinstance(sentence, str) else None,
    )
    status = _STATUSES.get(known.get("status", ""))
    if kind == "server":
        entry.status = status
        entry.is_failure = bool(entry.code or entry.kind) or _is_failure(status)
    elif kind == "client" and status and parent:
        repeats = attributes.get("http.request.resend_count")
        entry.call, entry.attempt = parent, repeats if isinstance(repeats, int) else 0
        entry.should_retry = False if status in (400, 402) and not entry.kind else None
    return entry


def of_request(text: str, row: Mapping[str, Any]) -> Entry:
    return Entry(
        text,
        is_failure=bool(row["code"]),
        request_id=row["id"],
        code=row["code"],
        status=row["status"],
        sentence=row["sentence"],
        call=row["trace_id"] and f"{row['trace_id']} {row['account_id']} {row['body_bytes']}",
        attempt=row["attempt"] or 0,
        should_retry=row["should_retry"],
    )


def _is_failure(status: int | None) -> bool:
    # Any app gets asked for pages that it does not have.
    return status is not None and status >= 400 and status != 404


def _is_about_a_call_out(known: Mapping[str, str]) -> bool:
    is_named = _ABOUT_AN_UPSTREAM.search(known.get("message", "")) is not None
    return is_named or known.get("url", "").startswith("http")


def _known_fields(fields: Mapping[str, Any]) -> dict[str, str]:
    known = {}
    for field, key in _keys_to_read(tuple(fields)):
        if type(value := fields[key]) is str:
            if value and (field != "status" or value in _STATUSES):
                known[field] = value
        elif type(value) in (int, float) and value:
            known[field] = str(value)
    return known


@lru_cache(maxsize=64)
def _keys_to_read(keys: tuple[str, ...]) -> list[tuple[str, str]]:
    """A log has few shapes of line. The surest name comes last, so that it wins."""
    return [(field, key) for field, all_ in _FIELDS.items() for key in all_[::-1] if key in keys]


def _flattened(fields: dict[str, Any]) -> dict[str, Any]:
    for holder in _HOLDERS:
        if isinstance(inner := fields.get(holder), dict):
            fields = inner | fields
    found = {}
    if isinstance(error := fields.get("error") or fields.get("err"), dict):
        found = {
            "error_type": error.get("code") or error.get("type"),
            "reqId": error.get("request_id"),
        }
    if isinstance(request := fields.get("req"), dict):
        found["req_id"] = request.get("id")
    if isinstance(level := fields.get("level"), dict):
        fields = fields | {"level": level.get("name")}
    return found | fields
