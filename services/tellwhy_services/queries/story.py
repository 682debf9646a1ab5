"""Gathers all that the store knows of one request."""

import math
from collections.abc import Iterable
from typing import Any

from msgspec.structs import asdict
from sqlalchemy import BindParameter, Connection, Executable, bindparam, select

from tellwhy import Code
from tellwhy._internal import Call, RequestRecord
from tellwhy_services.advice import summarise
from tellwhy_services.ingest import unrecorded
from tellwhy_services.queries import advice, formatting, span_tree
from tellwhy_services.queries.attempts import attempts_of
from tellwhy_services.queries.dark import served_again_at
from tellwhy_services.queries.events import event_of
from tellwhy_services.queries.names import names_of
from tellwhy_services.queries.requests import RECORDS, Record, in_one_line, outcome_of, summary_of
from tellwhy_services.queries.views import (
    Attempt,
    LogLine,
    ModelCall,
    Moment,
    Span,
    SpanEvent,
    Story,
    view_of,
)
from tellwhy_services.settings import Settings
from tellwhy_services.store import schema
from tellwhy_services.store.accounts.rows import ACCOUNTS, from_row
from tellwhy_services.store.incidents import read_incidents
from tellwhy_services.store.packed_spans import read_packed_spans
from tellwhy_services.store.records import is_failed_call, record_of
from tellwhy_services.store.schema import accounts, events, logs, requests

MAX_SPANS = 20_000
MAX_LOGS = 200
_MAX_TRACES = 20
_MAX_INCIDENTS = 1000
_MAX_OTHER_SPANS = 200

_spans = schema.spans
_AS_RECORDED = {*Story.__struct_fields__} & {*RequestRecord.__struct_fields__} - {
    "time",
    "calls",
    "unanswered_s",
}

# Built once, because building them takes longer than running them. The gateway's own spans and
# lines come first, so that a flood from outside cannot push them out.
_IDS: BindParameter[str] = bindparam("ids", expanding=True)
_TRACES: BindParameter[str] = bindparam("traces", expanding=True)
_RECORD = RECORDS.where(requests.c.id == bindparam("id"))
_SPANS = (
    select(*(_spans.c[name] for name in Span.__struct_fields__ if name != "depth"))
    .order_by(_spans.c.own.desc(), _spans.c.time)
    .limit(MAX_SPANS + 1)
)
_SPANS_WITH_ID = _SPANS.where(_spans.c.request_id.in_(_IDS))
_SPANS_OF_TRACE = _SPANS.where(_spans.c.trace_id.in_(_TRACES))
_SPANS_AROUND = _SPANS_OF_TRACE.where(
    _spans.c.request_id.is_(None) | _spans.c.request_id.not_in(_IDS)
)
_LOGS = select(logs).order_by(logs.c.own.desc(), logs.c.time).limit(MAX_LOGS + 1)
_LOGS_OF_TRACE = _LOGS.where(logs.c.trace_id.in_(_TRACES))
_LOGS_OF_REQUEST = _LOGS.where(
    logs.c.request_id.in_(_IDS)
    | logs.c.trace_id.in_(_TRACES)
    & (logs.c.request_id.is_(None) | (logs.c.request_id == bindparam("alias")))
)
_ACCOUNT = ACCOUNTS.where(accounts.c.id == bindparam("id"))
_WITH_SAME_ID = (
    RECORDS.where(requests.c.client_request_id == bindparam("id"), requests.c.id != bindparam("id"))
    .order_by(requests.c.time.desc())
    .limit(_MAX_TRACES)
)
_EVENTS = select(events).where(events.c.request_id.in_(_IDS))


def story_of_request(db: Connection, request_id: str) -> Story | None:
    record = db.execute(_RECORD, {"id": request_id}).first()
    call = attempts_of(db, record) if record else None
    attempts = [] if not (record and call) else call.attempts if call.proven else [record]
    ids = [attempt.id for attempt in attempts] or [request_id]
    carrying, more = _read_spans(db, _SPANS_WITH_ID, ids=ids)
    # Callers may choose a received request's id. A second record with it keeps it as an alias.
    is_received = record is not None and record.service is not None
    alias = record.client_request_id if record and is_received else None
    same_id = db.execute(_WITH_SAME_ID, {"id": request_id}).all() if is_received else []
    foreign = {one.trace_id for one in same_id} - {one.trace_id for one in attempts}
    carrying = [one for one in carrying if one.trace_id not in foreign]
    # Traces come from the records, so that a forged span with this id cannot pull in its trace.
    traces = [one.trace_id for one in attempts] or [one.trace_id for one in carrying]
    traces = list(dict.fromkeys(filter(None, traces)))[:_MAX_TRACES]
    around, more_around = _read_spans(db, _SPANS_AROUND, ids=ids, traces=traces)
    packed = _read_packed(db, ids, traces)
    # A received copy of one of the gateway's spans is left out.
    found = {(one.trace_id, one.span_id): one for one in [*carrying, *around, *packed]}
    ordered = span_tree.in_tree_order(list(found.values()))
    roots = {_root_span_id(one, ordered) for one in attempts if one.service}
    branch = span_tree.branch_of(
        ordered, lambda span: span.request_id in ids or span.span_id in roots, alias
    )
    spans = branch.spans
    logged = db.execute(_LOGS_OF_REQUEST, {"ids": ids, "traces": traces, "alias": alias})
    lines, other_lines = _split_logs(
        (row for row in logged if row.trace_id not in foreign), ids, branch
    )
    if record and call:
        story = _as_recorded(db, record_of(record), record.account_name)
        story.attempts = [_attempt(*numbered) for numbered in enumerate(call.attempts)]
        story.attempts_proven = call.proven
        story.same_id = list(map(summary_of, same_id))
    elif spans or lines:
        story = _without_record(db, request_id, spans, lines)
    else:
        return None
    emitted = sorted(db.execute(_EVENTS, {"ids": ids}), key=lambda row: row.seq)
    story.events = list(map(event_of, emitted))
    story.other_spans = span_tree.most_relevant(branch.others, _MAX_OTHER_SPANS)
    story.other_logs = sorted(other_lines, key=lambda line: line.time)
    return _with(story, spans, more or more_around, lines)


def story_of_trace(db: Connection, trace_id: str) -> Story | None:
    """For a trace in which no span has a request id."""
    found, more = _read_spans(db, _SPANS_OF_TRACE, traces=[trace_id])
    if not found:
        return None
    spans = span_tree.in_tree_order(found)
    lines = _read_logs(db, _LOGS_OF_TRACE, traces=[trace_id])
    return _with(_without_record(db, None, spans, lines), spans, more, lines)


def add_context(db: Connection, story: Story, settings: Settings | None) -> None:
    """Adds what comes from the config, the account and the incidents."""
    settings = settings or Settings()
    story.trace_url = settings.inspector.trace_link(story.trace_id)
    _link_incidents(db, story.calls)
    _add_key_and_advice(db, story, settings)


def advice_for_request(db: Connection, request_id: str | None, settings: Settings) -> str | None:
    """The `what_to_check` of its story, for an event: it names the account only by its id."""
    if not (row := db.execute(_RECORD, {"id": request_id}).first()):
        return None
    story = _as_recorded(db, record_of(row), account_name=None)
    _add_key_and_advice(db, story, settings)
    return story.what_to_check


def _add_key_and_advice(db: Connection, story: Story, settings: Settings) -> None:
    row = db.execute(_ACCOUNT, {"id": story.account_id}).first()
    account = from_row(row) if row else None
    keys = account.keys if account else ()
    story.key_name = next((key.name for key in keys if key.id == story.key_id), None)
    if story.verdict_from == "gateway" and story.own_key:
        forwarding = [one.name for one in settings.connections if one.forward_keys]
        stored_for = account and account.sealed_upstream_key and account.connection
        story.forwarded_key = story.code == Code.KEY_INVALID or (
            story.connection in forwarding and stored_for != story.connection
        )
    if story.code:
        story.what_to_check = advice.for_request(story)


def _link_incidents(db: Connection, calls: list[ModelCall]) -> None:
    """A call that was served is linked only if the incident was one of slowness."""
    for incident in read_incidents(db, since=calls[0].time, limit=_MAX_INCIDENTS) if calls else ():
        until = incident.last_harm_at if incident.resolved_at else math.inf
        for call in calls:
            is_hit = call.fault != "customer" or incident.kind == "model_gone"
            is_hit &= call.outcome != "served" or incident.kind == "slow"
            is_during = incident.started_at <= call.time + call.duration_s <= until
            if is_hit and is_during and incident.reaches(call.connection, call.model):
                call.incident_id = incident.id


def _attempt(index: int, record: Record) -> Attempt:
    number = index if record.attempt is None else record.attempt
    return Attempt(**asdict(summary_of(record)), number=number + 1)


def _with(story: Story, spans: list[Span], more_spans: bool, lines: list[LogLine]) -> Story:
    story.spans, story.more_spans = spans, more_spans
    story.logs = sorted(lines[:MAX_LOGS], key=lambda line: line.time)
    story.more_logs = len(lines) > MAX_LOGS
    return story


def _root_span_id(record: Record, spans: list[Span]) -> str | None:
    """Received spans need not carry a request id, so the record names its own span."""
    if record.span_id:
        return str(record.span_id)
    # Release 234a4a4 stored no span id, but a record has the times of its root span.
    times = record.trace_id, record.time, record.duration_s
    for span in spans:
        if record.id.endswith(span.span_id) or (span.trace_id, span.time, span.duration_s) == times:
            return span.span_id
    return None


def _split_logs(
    rows: Iterable[Record], ids: list[str], branch: span_tree.Branch
) -> tuple[list[LogLine], list[LogLine]]:
    """The request's own lines, and those that another branch of its trace may have written."""
    exclusive = {span.span_id for span in branch.spans} - branch.forks
    own: list[LogLine] = []
    others: list[LogLine] = []
    for row in rows:
        is_own = row.request_id in ids or row.span_id in exclusive or not branch.others
        (own if is_own else others).append(view_of(LogLine, row._asdict()))
    return own, others


def _without_record(
    db: Connection, request_id: str | None, spans: list[Span], lines: list[LogLine]
) -> Story:
    """For spans or log lines that have no record, such as a health probe's."""
    rows = list(map(_as_row, spans))
    has_spans = any(span.request_id == request_id for span in spans)
    record = (
        unrecorded.record_of_spans(rows, request_id)
        if has_spans
        else unrecorded.record_of_logs(list(map(asdict, lines)))
    )
    name = names_of(db, [record.account_id]).get(record.account_id or "")
    story = _as_recorded(db, record, name)
    story.request_id = request_id
    story.duration_s = record.duration_s if has_spans else None
    return story


def _as_row(span: Span) -> dict[str, Any]:
    return asdict(span) | {"events": list(map(asdict, span.events))}


def _as_recorded(db: Connection, record: RequestRecord, account_name: str | None) -> Story:
    story = Story(
        request_id=record.id,
        time=Moment(record.time),
        verdict_from="spans" if record.service else "gateway",
        outcome=outcome_of(record),
        summary=in_one_line(record),
        account_name=account_name,
        calls=list(map(_call, record.calls)),
        **{name: getattr(record, name) for name in _AS_RECORDED},
    )
    if story.outcome == "succeeded":
        return story
    if story.outcome == "cancelled":
        last = record.calls[-1] if record.calls else None
        if last and last.first_output_s is None:
            story.unanswered_s = last.silent_s
        if last or not record.service:
            story.waited_for, story.what_to_check = _why_cancelled(last)
    story.served_again_at = served_again_at(db, record.account_id, record.time + record.duration_s)
    story.reply = formatting.reply_to_customer(story)
    return story


def _call(call: Call) -> ModelCall:
    copied = ("duration_s", "outcome", "connection", "model", "operation", "first_output_s")
    shown = ModelCall(
        time=Moment(call.time),
        summary="Served" if call.outcome == "served" else "The caller gave up",
        status=call.status,
        request_id=call.request_id,
        detail=call.detail,
        **{name: getattr(call, name) for name in copied},
    )
    if verdict := call.verdict:
        shown.summary = summarise(verdict.reason, verdict.cause, call.transport_code)
        shown.cause, shown.reason, shown.fault = verdict.cause, verdict.reason, verdict.fault
    elif call.silent_s:
        shown.summary += f" after {formatting.duration(call.silent_s)} of silence"
    return shown


def _why_cancelled(last: Call | None) -> tuple[str, str]:
    """What the caller was waiting for, and what to check."""
    if last is None:
        return "Nothing upstream: no connection had been called.", "Check the caller's own network."
    source = f"connection {last.connection}" if last.connection else "the provider"
    silence = formatting.duration(last.silent_s or 0)
    if last.silent_s is not None and last.first_output_s is None:
        return (
            f"An answer from {source}, which sent no output in {silence}.",
            "If the model is only slow, the caller needs a longer timeout, or to stream. "
            f"If other callers give up too, check the server behind {source}, and any proxy.",
        )
    if is_failed_call(last):
        return (
            f"The rest of the answer from {source}, which had stalled for {silence}.",
            f"Check the server behind {source}, and any proxy that buffers streams.",
        )
    return (
        f"The rest of the answer from {source}.",
        "Often someone pressed stop. If not, check the caller's timeout, and any proxy "
        "between the caller and the service.",
    )


def _read_spans(db: Connection, query: Executable, **values: list[str]) -> tuple[list[Span], bool]:
    rows = db.execute(query, values).all()
    return [_span(row._asdict()) for row in rows[:MAX_SPANS]], len(rows) > MAX_SPANS


def _read_packed(db: Connection, ids: list[str], traces: list[str]) -> list[Span]:
    """The spans of the gateway's successes have no rows of their own."""
    rows = read_packed_spans(db, ids, traces)
    return [_span({c.name: row[c.name] for c in _SPANS.selected_columns}) for row in rows]


def _span(values: dict[str, Any]) -> Span:
    values["events"] = [
        SpanEvent(event["name"], Moment(event["time"]), event["attributes"])
        for event in values["events"] or ()
    ]
    values["time"] = Moment(values["time"])
    return Span(**values, depth=0)


def _read_logs(db: Connection, query: Executable, **values: list[str]) -> list[LogLine]:
    return [view_of(LogLine, row._asdict()) for row in db.execute(query, values)]
