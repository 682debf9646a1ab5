"""A verdict from spans and log lines, for a request of which the gateway has no record."""

from collections.abc import Mapping, Sequence
from typing import Any

from tellwhy import Code
from tellwhy._internal import attributes as names
from tellwhy._internal import summarise, whose_fault
from tellwhy_services.queries.views import LogLine, Span, Story

_CODES = [code.value for code in Code]
_ERROR_LEVELS = ("ERROR", "CRITICAL", "FATAL")


def story_from_spans(
    request_id: str | None, spans: Sequence[Span], lines: Sequence[LogLine]
) -> Story:
    """There is at least one span or line."""
    carrying = [span for span in spans if span.request_id == request_id]
    if not carrying:
        return _from_log(request_id, lines)
    # The gateway's spans may outlast its record, and a server knows more than its caller.
    ranked = sorted(carrying, key=lambda span: (not span.own, span.kind != "server", span.depth))
    witnesses = [span for span in ranked if span.own == ranked[0].own]
    failed = _failed_span(witnesses)
    told = [span.attributes for span in ([failed] if failed else []) + witnesses]
    status = _first(told, "http.response.status_code", "http.status_code") or ""
    story = Story(
        request_id=request_id,
        trace_id=ranked[0].trace_id,
        time=min(span.time for span in carrying),
        duration_s=max(span.duration_s for span in carrying),
        verdict_from="spans",
        outcome="succeeded",
        summary="No span reports a failure",
        status=int(status) if status.isdecimal() and len(status) == 3 else None,
        account_id=_first(told, names.ACCOUNT_ID),
        connection=_first(told, names.CONNECTION),
        model=_first(told, "gen_ai.request.model"),
        route=_first(told, "http.route"),
        client_request_id=_first(told, names.CLIENT_REQUEST_ID),
        upstream_request_id=_first(told, names.UPSTREAM_REQUEST_ID),
    )
    if failed:
        story.sentence = _first([failed.attributes], names.ERROR_SENTENCE)
        story.detail = _first(told, names.ERROR_DETAIL) or _complaint(failed)
        _blame(story, _first(told, names.ERROR_CODE), _first(told, names.ERROR_CAUSE))
    return story


def _failed_span(ranked: Sequence[Span]) -> Span | None:
    classified = (span for span in ranked if _first([span.attributes], names.ERROR_CODE))
    return next(classified, None) or next((span for span in ranked if span.failed), None)


def _complaint(span: Span) -> str | None:
    events = [event.attributes for event in span.events]
    return (
        span.status_message
        or _first(events, "exception.message", "exception.type")
        or _first([span.attributes], names.ERROR_TYPE)
    )


def _from_log(request_id: str | None, lines: Sequence[LogLine]) -> Story:
    story = Story(
        request_id=request_id,
        time=min(line.time for line in lines),
        verdict_from="spans",
        outcome="succeeded",
        summary="No log line reports a failure",
    )
    for line in lines:
        code = _first([line.attributes], "code")
        if code in _CODES or line.level.upper() in _ERROR_LEVELS:
            story.sentence = line.message if code in _CODES else None
            story.detail = _first([line.attributes], "detail") if code in _CODES else line.message
            _blame(story, code, _first([line.attributes], "cause"))
            break
    return story


def _blame(story: Story, code: str | None, cause: str | None) -> None:
    story.outcome = "failed"
    story.code = code if code in _CODES else None
    story.cause = cause
    story.summary = summarise(None, cause)
    story.fault = whose_fault(story.code, cause, None)


def _first(attribute_sets: Sequence[Mapping[str, Any]], *keys: str) -> str | None:
    """Anyone may have sent the attributes, so a value can be of any type."""
    values = (attributes.get(key) for attributes in attribute_sets for key in keys)
    return next((str(value) for value in values if value and isinstance(value, str | int)), None)
