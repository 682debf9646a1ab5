"""How long an upstream asks us to wait, wherever and however it says so."""

import contextlib
import re
import time
from collections.abc import Mapping
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

from tellwhy._diagnosis.error_body import ErrorBody

_NUMBER = r"\d{1,13}(?:\.\d{1,12})?"
_UNIT = (
    r"ms|milliseconds?|s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:(?:ou)?rs?)?|d(?:ays?)?"
    r"|秒|分钟|小时"
)
_PART = re.compile(rf"({_NUMBER}) ?({_UNIT})(?![a-z])", re.ASCII)
_SPAN = rf"(?:{_NUMBER} ?(?:{_UNIT})(?![a-z]),? ?(?:and )?){{1,4}}"
_SAID = re.compile(
    rf"(?:(?:again|retry|retrying|resets?|available|replenished|renews?|back)\W{{1,3}}"
    rf"(?:[a-z]{{1,9}} ){{0,2}}?(?:in|after):? |wait(?: for)? |请在?|等待)"
    rf"(?:about |approximately |at least |~)? ?({_SPAN})",
    re.ASCII,
)
_ONE = re.compile(r"\b(?:an?|one)(?= (?:second|minute|hour|day)\b)")
_SECONDS_IN = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "秒": 1, "分": 60, "小": 3600}
_FIELDS = (
    *("retryafter", "retryafterseconds", "retrydelay", "quotaresetdelay", "resetsinseconds"),
    *("resetseconds", "resetafter", "resetin", "waitseconds", "estimatedtime"),
    *("resetsat", "resetat", "resettime", "xratelimitreset"),
)
_RESET_HEADER = re.compile(r"rate-?limit.*reset")


def wait_in_headers(headers: Mapping[str, str]) -> float | None:
    if (milliseconds := _seconds(headers.get("retry-after-ms"), headers)) is not None:
        return milliseconds / 1000
    return _seconds(headers.get("retry-after"), headers)


def wait_in_fields(error: ErrorBody, headers: Mapping[str, str]) -> float | None:
    if (milliseconds := _seconds(error.fields.get("retryafterms"), headers)) is not None:
        return milliseconds / 1000
    given = (_seconds(error.fields[name], headers) for name in _FIELDS if name in error.fields)
    return next((wait for wait in given if wait is not None), None)


def wait_in_message(message: str) -> float | None:
    said = _SAID.search(_ONE.sub("1", message.lower()))
    return _span(said[1]) if said else None


def wait_until_reset(headers: Mapping[str, str]) -> float | None:
    """Providers send a reset time for every limit. Only those that are used up count."""
    waits = [
        _seconds(value, headers)
        for name, value in headers.items()
        if _RESET_HEADER.search(name[:80])
        if headers.get(name.replace("reset", "remaining"), "0") == "0"
    ]
    return max((wait for wait in waits if wait is not None), default=None)


def _seconds(value: str | None, headers: Mapping[str, str]) -> float | None:
    """Reads seconds, a span such as `6m0s`, a date, or Unix time in seconds or milliseconds."""
    if not value or len(value) > 60:
        return None
    if re.fullmatch(_NUMBER, value, re.ASCII):
        number = float(value)
        if number < 1e9:
            return number
        return max(number / (1000 if number > 1e12 else 1) - _now(headers), 0)
    if re.fullmatch(_SPAN, value, re.ASCII):
        return _span(value)
    moment = _moment(value)
    return None if moment is None else max(moment - _now(headers), 0)


def _span(text: str) -> float:
    return sum(
        float(count) * (0.001 if unit[:3] in ("ms", "mil") else _SECONDS_IN[unit[0]])
        for count, unit in _PART.findall(text)
    )


def _moment(text: str) -> float | None:
    for parse in (parsedate_to_datetime, datetime.fromisoformat):
        with contextlib.suppress(ValueError, OverflowError, IndexError):
            moment = parse(text)
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return None


def _now(headers: Mapping[str, str]) -> float:
    # The upstream's own clock, so that a date means the same however far ours is off.
    return ("date" in headers and _moment(headers["date"][:60])) or time.time()
