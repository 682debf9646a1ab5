"""Why a request failed, read from its spans. It does no I/O.

What a service says with our attributes is carried as it is. The rest is diagnosed from statuses
and exception text, by the same rules as an upstream's answer.
"""

import dataclasses
import json
import re
from collections.abc import Container, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from msgspec.structs import replace

from tellwhy import Cause, Code, Diagnosis, Reason, Rule, diagnose
from tellwhy._internal import (
    MARK,
    REASONS,
    GatewayReason,
    Key,
    Plan,
    RequestRecord,
    failure_for,
    one_line,
)
from tellwhy._internal import attributes as names
from tellwhy_services.store.rows import Row

CODES = frozenset(Code)
_CAUSES = frozenset(Cause)
_BASES = ("field", "wording", "status")
_MAX_NAME_LENGTH = 200
_MAX_TEXT_LENGTH = 1000
_MAX_ERRORS_READ = 8

# What a code means when nothing else is said.
_MEANING_OF_CODE: dict[Code, tuple[Cause | None, GatewayReason | None]] = {
    Code.ALLOWANCE_EXHAUSTED: (Cause.QUOTA, None),
    Code.KEY_INVALID: (None, GatewayReason.UNKNOWN_KEY),
    Code.SUBSCRIPTION_INACTIVE: (None, GatewayReason.SUBSCRIPTION_INACTIVE),
    Code.RATE_LIMITED: (Cause.RATE, None),
    Code.BAD_REQUEST: (Cause.REQUEST, None),
    Code.UPSTREAM_UNAVAILABLE: (None, None),
}
_STATUS_ATTRIBUTES = ("http.response.status_code", "litellm.provider.error.code", "error.code")
_STATUS_IN_TEXT = re.compile(r"""(?:^(?=\d+ )|code:? |status:? |error ['"]|HTTP )([45]\d\d)\b""")
# Only a call to a provider raises these.
_CLIENT_ERROR = re.compile(r"(?:openai|anthropic|httpx2?|requests|aiohttp)\.|AI_\w+Error")
_TRANSPORT_CODE = re.compile(
    r"\b(?:ECONNREFUSED|ECONNRESET|ENOTFOUND|EAI_AGAIN|ETIMEDOUT|EPIPE|EHOSTUNREACH|ENETUNREACH)\b"
)
_NO_CONNECTION = re.compile(r"Connect(?:ion)?(?:Error|Exception)|Connection error|fetch failed")
_OPAQUE_ID = re.compile(
    r"(?<![A-Za-z\d])(?=(?:[A-Za-z]*+\d){3})[A-Za-z\d]{20,}"
    r"|[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}"
)
_TIMEOUT = re.compile(r"Timeout|ETIMEDOUT")


class _Error(NamedTuple):
    """`status` is an error's, never a 200. A `call` went out to another service."""

    status: int | None
    type: str
    message: str
    call: bool


def with_failure(
    record: RequestRecord, failed: Row, spans: Sequence[Row], rules: Sequence[Rule]
) -> RequestRecord:
    """`failed` is the one among the request's `spans` that says that it failed."""
    told = next((one for one in (failed, *spans) if _is_classified(one)), failed)["attributes"]
    record = replace(
        record,
        code=_one_of(told, names.ERROR_CODE, CODES),
        cause=_one_of(told, names.ERROR_CAUSE, _CAUSES),
        reason=_one_of(told, names.ERROR_REASON, REASONS),
        basis=_one_of(told, names.ERROR_BASIS, _BASES),
        sentence=_text(told.get(names.ERROR_SENTENCE)),
        detail=_text(told.get(names.ERROR_DETAIL)),
    )
    if not (record.code and record.reason):
        record = _diagnosed(record, _errors(failed, spans), rules)
    code = Code(record.code or "")
    usual_cause, usual_reason = _MEANING_OF_CODE[code]
    reason = REASONS.get(record.reason or "") or (None if record.cause else usual_reason)
    cause = record.cause or (reason.cause if reason else usual_cause)
    is_lasting = reason.lasting if reason else cause in (Cause.QUOTA, Cause.CREDENTIAL)
    return replace(
        record,
        cause=cause and str(cause),
        reason=reason and reason.value,
        should_retry=code.kind.retryable and not is_lasting,
    )


def name_in(attributes: dict[str, Any], *keys: str) -> str | None:
    """The first of these that is set. Anyone may have sent it, so it can be of any type."""
    for key in keys:
        if key not in attributes:
            continue
        value = attributes[key]
        # A captured header is a list.
        value = value[0] if type(value) is list and value else value
        if type(value) is int:
            return str(value)
        # What was scrubbed would make one name of many.
        if type(value) is str and value not in ("", "None") and MARK not in value:
            is_plain = len(value) <= _MAX_NAME_LENGTH and value.isprintable()
            if name := value.strip() if is_plain else one_line(value, _MAX_NAME_LENGTH):
                return name
    return None


def number_in(attributes: dict[str, Any], *keys: str) -> int | None:
    for key in keys:
        if (value := attributes.get(key)) is None:
            continue
        if type(value) is str and len(value) < 12 and value.isdecimal():
            value = int(value)
        if type(value) in (int, float) and 0 <= value < 2**31:
            return int(value)
    return None


def _diagnosed(record: RequestRecord, errors: list[_Error], rules: Sequence[Rule]) -> RequestRecord:
    """With what the service did not say. It then has a code."""
    # Each span on an error's way out repeats it.
    distinct = {error._replace(call=False) for error in errors}
    diagnoses = {error: _remembered_diagnosis(error, rules, record.model) for error in distinct}
    readings = [(error, *diagnoses[error._replace(call=False)]) for error in errors]
    # A status that came from the provider says more than the 502 that it was wrapped in.
    error, diagnosis, transport_code = min(
        readings, key=lambda one: (one[1].basis == "status", not one[0].call, not one[0].message)
    )
    was_relayed = any(one.call or found.relayed for one, found, _ in readings)
    # If it called nobody, a service that refuses is judging the caller's own key and budget.
    is_own_refusal = not was_relayed and _is_refusal(record.status)
    has_own_key = record.own_key and not diagnosis.relayed
    key: Key = "forwarded" if is_own_refusal else "own" if has_own_key else "shared"
    said = error.message or error.type or "no message"
    detail = _text(f"status {error.status}: {said}" if error.status else said)
    if record.code or record.cause:
        detail = record.detail or _text(error.message)
        expected = record.cause or _MEANING_OF_CODE[Code(record.code or "")][0]
        is_open = expected is None and record.code == Code.UPSTREAM_UNAVAILABLE
        # The status that goes with a code is no evidence of anything more.
        if not ((error.call or error.message) and (is_open or expected == diagnosis.cause)):
            code = record.code or _code(_of_cause(diagnosis, Cause(record.cause or "")), key)
            return replace(record, code=code, detail=detail)
    record = replace(
        record,
        code=record.code or _code(diagnosis, key),
        cause=diagnosis.cause.value,
        reason=diagnosis.reason.value,
        basis=diagnosis.basis,
        transport_code=transport_code,
        detail=detail,
    )
    if was_relayed:
        answer = "stream" if record.status == 200 else "response"
        source = answer if diagnosis.basis else "transport"
        return replace(record, source=source, upstream_status=error.status if error.call else None)
    # The reasons for these speak of a provider, and none was called.
    if is_own_refusal and diagnosis.cause in (Cause.CREDENTIAL, Cause.RATE):
        return replace(record, reason=None)
    if diagnosis.reason is Reason.SERVER_ERROR:
        is_crash = record.status in (500, None) and error.type
        return replace(record, reason=GatewayReason.CRASH.value if is_crash else None)
    return record


def _code(diagnosis: Diagnosis, key: Key) -> str:
    """The one that our gateway would answer with."""
    return str(failure_for(diagnosis, key, Plan()).code)


def _of_cause(diagnosis: Diagnosis, cause: Cause) -> Diagnosis:
    reason = next(one for one in Reason if one.cause is cause)
    return dataclasses.replace(diagnosis, cause=cause, reason=reason, scope=reason.scope)


def _remembered_diagnosis(
    error: _Error, rules: Sequence[Rule], model: str | None
) -> tuple[Diagnosis, str | None]:
    """An incident repeats one error with a new id each time, and no built-in rule reads ids."""
    if rules or _OPAQUE_ID.search(model or ""):
        return _diagnosis(error, rules, model)
    return _built_in_diagnosis(error._replace(message=_OPAQUE_ID.sub("0a0", error.message)), model)


@lru_cache(1024)
def _built_in_diagnosis(error: _Error, model: str | None) -> tuple[Diagnosis, str | None]:
    return _diagnosis(error, (), model)


def _diagnosis(
    error: _Error, rules: Sequence[Rule], model: str | None
) -> tuple[Diagnosis, str | None]:
    """With the transport's code, if the text has one."""
    body = json.dumps({"error": {"message": error.message, "type": error.type.rpartition(".")[2]}})
    # The model's name is the caller's own word, and an error that repeats it proves nothing.
    request = json.dumps({"model": model}).encode() if model else None
    diagnosis = diagnose(error.status or 500, body, rules=rules, request=request)
    assert diagnosis is not None
    if diagnosis.cause is not Cause.OUTAGE:
        return diagnosis, None
    text = f"{error.type} {error.message}"
    code = next(iter(_TRANSPORT_CODE.findall(text)), None)
    if _TIMEOUT.search(text) and (code or not error.status):
        return dataclasses.replace(diagnosis, reason=Reason.TIMEOUT, basis=None), code
    if code or (_NO_CONNECTION.search(text) and diagnosis.basis == "status"):
        return dataclasses.replace(diagnosis, reason=Reason.UNREACHABLE, basis=None), code
    return diagnosis, None


def _errors(failed: Row, spans: Sequence[Row]) -> list[_Error]:
    """The request's own, then those inside it, the latest first. Each is given once."""
    inside, overcome = [], set()
    for span in sorted(spans, key=lambda span: span["time"] + span["duration_s"], reverse=True):
        call = span["kind"], span["name"], name_in(span["attributes"], "server.address")
        if not span["failed"] and span["kind"] == "client":
            overcome.add(call)
        elif span["failed"] and span is not failed and call not in overcome:
            inside.append(span)
    return list(dict.fromkeys(map(_error, [failed, *inside[:_MAX_ERRORS_READ]])))


def _error(span: Row) -> _Error:
    attributes = span["attributes"]
    events = (event["attributes"] for event in span["events"] or () if event["name"] == "exception")
    exception = next(events, attributes)
    message = _text(
        attributes.get(names.ERROR_DETAIL)
        or attributes.get("error.message")
        or exception.get("exception.message")
        or span["status_message"]
    )
    kind = name_in(exception, "exception.type") or name_in(attributes, names.ERROR_TYPE) or ""
    if kind.isdecimal() or kind in CODES:
        kind, message = "", None if message == kind else message
    status = number_in(attributes, *_STATUS_ATTRIBUTES)
    is_call = bool(_CLIENT_ERROR.match(kind))
    # What a client raised has the provider's status in its text, and the span has the service's.
    said = _STATUS_IN_TEXT.search(message or "")
    if said and (is_call or not _is_refusal(status)):
        status, is_call = int(said[1]), True
    is_database = "db.system" in attributes or "db.system.name" in attributes
    is_call |= span["kind"] == "client" and not is_database
    return _Error(status if status and 400 <= status < 600 else None, kind, message or "", is_call)


def _is_classified(span: Row) -> bool:
    attributes = span["attributes"]
    return bool(
        _one_of(attributes, names.ERROR_CODE, CODES)
        or _one_of(attributes, names.ERROR_CAUSE, _CAUSES)
    )


def _is_refusal(status: int | None) -> bool:
    return status is not None and 400 <= status < 500


def _one_of(attributes: dict[str, Any], key: str, known: Container[str]) -> str | None:
    value = attributes.get(key)
    return value if type(value) is str and value in known else None


def _text(value: object) -> str | None:
    return one_line(value, _MAX_TEXT_LENGTH) or None if isinstance(value, str) else None
