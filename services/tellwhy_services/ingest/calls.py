"""The model calls among one piece of work's spans. It does no I/O.

Stacked instrumentations each write a span for the same call. The innermost one is the attempt, and
those around it add what it lacks: the model, the tokens, the error's words.
"""

from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from tellwhy._internal import Call
from tellwhy._internal import attributes as names
from tellwhy_services.ingest.conventions import (
    HTTP_STATUS,
    LANGFUSE_TYPE,
    LITELLM_CALL_ID,
    LITELLM_SERVED,
    CallFacts,
    Mark,
    facts_of,
    has_failed,
    is_http_client,
    mark_of,
)
from tellwhy_services.ingest.failures import Judge, SpanError, error_of, states_verdict
from tellwhy_services.ingest.values import is_true, name_in, number_in, seconds
from tellwhy_services.ingest.work import Work, end_of
from tellwhy_services.store.rows import Row

_MAX_WRAPPERS = 8
_MAX_SIBLINGS_COMPARED = 200
# A call that ends this close to the caller's hang-up was ended by it.
_HANG_UP_TOLERANCE_S = 0.25
_LITELLMS_OWN_ERRORS = ("Proxy", "Budget", "KeyNotFound", "HTTPException")
_SOURCES = ("transport", "response", "stream")


class Attempt(Struct, gc=False):
    """A call, with the span that describes it and, if it failed, its error."""

    call: Call
    span: Row
    error: SpanError | None = None


class _CallSpan(Struct):
    span: Row
    mark: Mark
    outer: "_CallSpan | None" = None
    # The attempt inside it that ended last.
    last: Row | None = None
    # A failed span below it that is no call, such as that of the service which was called.
    failed_below: Row | None = None


def attempts_in(work: Work, judge: Judge) -> list[Attempt]:
    """In the order of their ends."""
    found = _call_spans(work, judge) or _unmarked_call(work)
    if len(found) > 1:
        _nest_langfuse_siblings(found)
        wrappers = {id(one.outer) for one in found}
        found = [one for one in found if id(one) not in wrappers]
        found.sort(key=lambda one: (end_of(one.span), one.span["span_id"]))
        for one in found:
            for wrapper in _wrappers(one):
                wrapper.last = one.span
    return [_attempt(one, work, judge) for one in found]


def _is_refusal(span: Row, judge: Judge) -> bool:
    """LiteLLM marks a request that it refused by itself as a call too."""
    if LITELLM_CALL_ID not in span["attributes"] or not span["failed"]:
        return False
    error = error_of(span)
    is_own = any(word in error.type for word in _LITELLMS_OWN_ERRORS)
    return is_own and (error.status or 500) < 500 and not judge.diagnosis(error, None).relayed


def _call_spans(work: Work, judge: Judge) -> list[_CallSpan]:
    found: list[_CallSpan] = []
    nearest: dict[str, _CallSpan] = {}
    for span in work.spans:
        outer, mark = nearest.get(span["parent_id"]), mark_of(span)
        if outer and span["name"] == LITELLM_SERVED:
            # After a fallback, LiteLLM leaves the first call's error on the span above this one.
            if outer.span["failed"] and outer.mark is Mark.SDK:
                outer.span = outer.span | {"duration_s": max(span["time"] - outer.span["time"], 0)}
                found.append(_CallSpan(span, Mark.SDK))
        elif mark and not (outer and outer.mark is Mark.OURS) and not _is_refusal(span, judge):
            found.append(outer := _CallSpan(span, mark, outer))
        elif outer and span["failed"] and not outer.failed_below and error_of(span).message:
            outer.failed_below = span
        if outer:
            nearest[span["span_id"]] = outer
    return found


def _unmarked_call(work: Work) -> list[_CallSpan]:
    """Work on a model's route that shows no call: its last HTTP request, if that ended alike."""
    is_failure = any(span["failed"] for span in work.answering)
    requests = [
        span
        for span in work.spans
        if is_http_client(span) and (work.operation or "url.full" not in span["attributes"])
    ]
    last = max(requests, key=end_of, default=None)
    if not last or last["failed"] != is_failure or not (is_failure or work.operation):
        return []
    answers = (one for one in work.spans if one["parent_id"] == last["span_id"] and one["failed"])
    return [_CallSpan(last, Mark.HTTP, failed_below=next(answers, None))]


def _nest_langfuse_siblings(found: list[_CallSpan]) -> None:
    """Langfuse does not make its span current, so the spans of its call are its siblings."""
    generations = [one for one in found if LANGFUSE_TYPE in one.span["attributes"]]
    if len(generations) > _MAX_SIBLINGS_COMPARED:
        return
    generations.sort(key=lambda one: (one.span["time"], one.span["span_id"]), reverse=True)
    for one in found if generations else ():
        span = one.span
        if LANGFUSE_TYPE not in span["attributes"]:
            around = [
                outer
                for outer in generations
                if outer.span["parent_id"] == span["parent_id"]
                and outer.span["time"] <= span["time"] < end_of(outer.span)
            ]
            # Of parallel calls, each gets an attempt before any gets a second.
            if outer := next((it for it in around if not it.last), around[0] if around else None):
                one.outer, outer.last = outer, span


def _wrappers(inner: _CallSpan) -> Iterator[_CallSpan]:
    outer = inner.outer
    for _ in range(_MAX_WRAPPERS):
        if not outer:
            return
        yield outer
        outer = outer.outer


def _attempt(found: _CallSpan, work: Work, judge: Judge) -> Attempt:
    span, attributes = found.span, found.span["attributes"]
    facts, end = facts_of(span), end_of(span)
    error = error_of(span) if has_failed(span) else None
    if error and not error.message and found.failed_below:
        error = error_of(found.failed_below)._replace(status=error.status)
    status = number_in(attributes, HTTP_STATUS) or None
    for wrapper in _wrappers(found) if found.outer and found.mark is not Mark.OURS else ():
        is_last = wrapper.last is span
        _add_facts(facts, facts_of(wrapper.span), is_last=is_last)
        if has_failed(wrapper.span):
            error = _with_outer_error(error, error_of(wrapper.span), is_last=is_last)
        # An HTTP client's span ends at the headers.
        if is_last and found.mark is Mark.HTTP:
            end = max(end, end_of(wrapper.span))
    first_output_at = facts.first_output_at
    call = Call(
        span["time"],
        end - span["time"],
        "served",
        name_in(attributes, names.CONNECTION)
        or name_in(work.root["attributes"], names.CONNECTION)
        or facts.host
        or facts.provider,
        facts.model or name_in(work.root["attributes"], "gen_ai.request.model"),
        facts.operation or (None if found.mark is Mark.OURS else work.operation or "chat"),
        is_true(attributes.get(names.OWN_KEY, work.attributes.get(names.OWN_KEY))),
        facts.stream or first_output_at is not None,
        None if first_output_at is None else seconds(round(first_output_at - span["time"], 6)),
        None,
        status if status and status < 600 else None,
        facts.request_id,
        facts.input_tokens,
        facts.output_tokens,
    )
    if _was_abandoned(call, found, error, work):
        waited = seconds(attributes.get(names.SILENT_S))
        if waited is None and call.first_output_s is None and not (call.status and call.stream):
            waited = call.duration_s
        return Attempt(replace(call, outcome="abandoned", silent_s=waited), span)
    return Attempt(failed_call(call, error, span, judge) if error else call, span, error)


def failed_call(call: Call, error: SpanError, span: Row, judge: Judge) -> Call:
    attributes = span["attributes"]
    verdict, transport_code = judge.verdict(
        "provider", error, stated=attributes, own_key=call.own_key, model=call.model
    )
    source = attributes.get(names.ERROR_SOURCE)
    if source not in _SOURCES:
        has_begun = not error.status and (call.status or call.first_output_s is not None)
        source = "stream" if has_begun else "response" if verdict.basis else "transport"
    return replace(
        call,
        outcome="failed",
        status=error.status or call.status,
        verdict=verdict,
        source=source,
        transport_code=transport_code,
        detail=(error.message or None) if states_verdict(attributes) else error.detail,
    )


def _add_facts(facts: CallFacts, outer: CallFacts, *, is_last: bool) -> None:
    facts.operation = facts.operation or outer.operation
    facts.model = facts.model or outer.model
    facts.host = facts.host or outer.host
    facts.provider = facts.provider or outer.provider
    facts.stream |= outer.stream
    if is_last:
        facts.first_output_at = facts.first_output_at or outer.first_output_at
        facts.input_tokens = facts.input_tokens or outer.input_tokens
        facts.output_tokens = facts.output_tokens or outer.output_tokens
        facts.request_id = facts.request_id or outer.request_id


def _with_outer_error(
    own: SpanError | None, outer: SpanError, *, is_last: bool
) -> SpanError | None:
    """The SDK raises only its last attempt's error. Earlier ones of that status met the same."""
    if own is None:
        return outer if is_last else None
    if own.message or not (is_last or own.status == outer.status):
        return own
    return SpanError(own.status or outer.status, outer.type or own.type, outer.message)


def _was_abandoned(call: Call, found: _CallSpan, error: SpanError | None, work: Work) -> bool:
    attributes = found.span["attributes"]
    if found.mark is Mark.OURS:
        return bool(attributes[names.CALL_OUTCOME] == "abandoned")
    if is_true(attributes.get(names.CANCELLED)) or (error and error.is_cancellation):
        return True
    if not work.hung_up or call.time + call.duration_s < end_of(work.root) - _HANG_UP_TOLERANCE_S:
        return False
    if error:
        return error.status in (None, 499)
    return call.output_tokens is None and (call.stream or not call.status)
