"""The numbers and names in an error that a customer may be shown."""

import re

from tellwhy._diagnosis.error_body import Report
from tellwhy._diagnosis.request import SentRequest
from tellwhy._errors.reasons import Reason

_COUNT = r"(\d[\d,]{0,11}\d|\d)(?!\d)"
_LIMIT = re.compile(
    r"(?:context (?:length|window|size|limit)|max(?:imum)?(?: [a-z-]{1,12}){0,3}?|limit|allowed)"
    rf"(?: is| of| only|:|,| |\(){{1,4}}{_COUNT}|> {_COUNT}|{_COUNT} maximum",
    re.IGNORECASE | re.ASCII,
)
_NEEDED = re.compile(
    r"(?:requested|resulted in|request has|prompt contains|current length is|too long:|count"
    r"|got|given:|(?:request|input|prompt)(?: length)?(?= \())"
    rf"(?: about| up to|:|~| |\(){{1,4}}{_COUNT}",
    re.IGNORECASE | re.ASCII,
)
_NAMED = re.compile(
    r"""(?:parameter|param|argument|field|property|name|key|value for)s?(?: supplied)?:? \[?"""
    r"""['"`]?([\w.\[\]]{1,80})|['"`]([\w.\[\]]{1,80})['"`]|^([\w.\[\]]{1,80})""",
    re.IGNORECASE,
)
_PARAMETER = re.compile(r"[A-Za-z_]\w{0,39}(?:\.\w{1,40}|\[\d{1,6}\]){0,6}", re.ASCII)
# A parameter that is missing cannot be found in the request.
_USUAL_PARAMETERS = {"model", "messages", "max_tokens", "max_completion_tokens", "temperature"}
_USUAL_PARAMETERS |= {"top_p", "tools", "tool_choice", "response_format", "stream_options"}


def token_counts(report: Report) -> dict[str, int]:
    """`tokens` and `limit`, as far as the error gives them."""
    found = {
        "tokens": report.fields.get("nprompttokens") or _first(_NEEDED, report.text),
        "limit": report.fields.get("nctx") or _first(_LIMIT, report.text),
    }
    digits = {name: (count or "").replace(",", "") for name, count in found.items()}
    return {name: int(count) for name, count in digits.items() if count.isdecimal()}


def safe_facts(reason: Reason, report: Report, sent: SentRequest) -> dict[str, int | str]:
    if reason is Reason.INVALID_PARAMETER:
        names = [report.fields.get("param", ""), *map("".join, _NAMED.findall(report.text))]
        own = (name for name in (name.rstrip(".") for name in names[:8]) if _is_own(name, sent))
        return {"parameter": name} if (name := next(own, None)) else {}
    if reason in (Reason.CONTEXT_TOO_LONG, Reason.TOO_LARGE):
        counts = token_counts(report)
        # A limit in bytes would read as tokens, and a count under the limit explains nothing.
        if reason is Reason.CONTEXT_TOO_LONG or "token" in report.text.lower():
            if counts.get("tokens", 0) <= counts.get("limit", 0):
                counts.pop("tokens", None)
            return dict(counts)
    return {}


def _is_own(name: str, sent: SentRequest) -> bool:
    return _PARAMETER.fullmatch(name) is not None and all(
        part in _USUAL_PARAMETERS or sent.has_key(part) for part in re.findall(r"[^\W\d]\w*", name)
    )


def _first(pattern: re.Pattern[str], text: str) -> str | None:
    return next(
        (count for match in pattern.finditer(text) for count in match.groups() if count), None
    )
