"""Why an upstream's answer is a failure, if it is one."""

import re
from collections.abc import Sequence

from tellwhy._diagnosis.answers import read_answer
from tellwhy._diagnosis.classify import classify
from tellwhy._diagnosis.headers import Headers, upstream_request_id
from tellwhy._diagnosis.result import Diagnosis
from tellwhy._diagnosis.rule import Rule
from tellwhy._diagnosis.streams import StreamReader
from tellwhy._errors.reasons import Reason

__all__ = ["Diagnosis", "Reason", "Rule", "diagnose", "upstream_request_id"]

_EVENT_STREAM = re.compile(rb"(?:\xef\xbb\xbf)?\s*(?:data:|event:|id:|retry:|:)")


def diagnose(
    status: int,
    body: bytes | str,
    headers: Headers | None = None,
    *,
    rules: Sequence[Rule] = (),
    request: bytes | None = None,
) -> Diagnosis | None:
    """None for a real success, else what went wrong. It never raises.

    `body` is JSON, HTML, plain text or a whole event stream. `rules` are tried before the built-in
    ones. With the `request` that was sent, what the upstream repeats of it is neither believed nor
    kept in `detail`.
    """
    body = body.encode(errors="replace") if isinstance(body, str) else bytes(body or b"")
    is_stream = _EVENT_STREAM.match(body)
    if 200 <= status < 300:
        answer = read_answer(body)
        if answer and answer.has_result and not answer.reports_error:
            return None
    if is_stream:
        reader = StreamReader(headers, rules=rules, request=request)
        reader.feed(body)
        reader.close()
        if 200 <= status < 300:
            return reader.failure
        body = reader.failed_data or b""
    return classify(status, body, headers, rules, request)
