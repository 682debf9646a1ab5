"""What ingest writes and reads back: other services' spans, logs and events."""

import json
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, bindparam, exists, func, select, text

from tellwhy import Code
from tellwhy._internal import CapExhausted
from tellwhy_services.store.database import Lookup, is_among
from tellwhy_services.store.rows import Row
from tellwhy_services.store.schema import events, logs, requests, spans, writers
from tellwhy_services.store.writes import append_events, insert_new

# A batch job can put any number of requests in one trace. Only its latest spans are read again.
MAX_SPANS_OF_A_TRACE = 2000
_MAX_SPANS_READ = 20_000
_READ_BACK = select(*(one for one in spans.c if one.name not in ("seq", "links", "resource")))
_trace_sizes = Lookup(
    select(spans.c.trace_id, func.count()).group_by(spans.c.trace_id), spans.c.trace_id
)
_gateways_traces, _gateways_upstream_ids = (
    Lookup(select(column).distinct().where(requests.c.service.is_(None)), column)
    for column in (requests.c.trace_id, requests.c.upstream_request_id)
)
# These are asked every second, and building a query takes longer than running it.
_own = requests.alias()
_RECEIVED_BETWEEN = select(requests.c.id).where(
    requests.c.received_at > bindparam("after"), requests.c.received_at <= bindparam("until")
)
_ALSO_RECORDED = _RECEIVED_BETWEEN.where(
    exists().where(_own.c.service.is_(None), _own.c.trace_id == requests.c.trace_id)
    | exists().where(_own.c.service.is_(None), _own.c.upstream_request_id == requests.c.id)
)
_OWED_CAP_EVENT = _RECEIVED_BETWEEN.where(
    # `+ ""` keeps the planner off these columns' indexes, which span all times.
    requests.c.code + "" == Code.ALLOWANCE_EXHAUSTED.value,
    requests.c.account_id + "" != "",
    ~exists().where(
        events.c.request_id == requests.c.id, events.c.event == CapExhausted.event_name
    ),
).order_by(requests.c.received_at, requests.c.seq)
# Locks of two 32-bit keys, so that they cannot collide with the store's own 64-bit ones.
_TRY_LOCK_TRACES = text(
    "SELECT id FROM json_array_elements_text(CAST(:ids AS json)) AS id"
    " WHERE NOT pg_try_advisory_xact_lock(1, hashtext(id))"
)
_LOCK_REQUESTS = text(
    "SELECT pg_advisory_xact_lock(2, hashtext(id))"
    " FROM json_array_elements_text(CAST(:ids AS json)) AS id"
)


class Recorded(NamedTuple):
    """Which work a received record is of."""

    trace_id: str
    id: str
    span_id: str | None
    duration_s: float


def try_lock_traces(db: Connection, trace_ids: Collection[str]) -> Sequence[str]:
    """Locks those that are free until the transaction ends, and returns the others.

    Two replicas that each get half of a trace must not both miss the other half.
    """
    if db.dialect.name == "sqlite" or not trace_ids:
        return ()
    return db.scalars(_TRY_LOCK_TRACES, {"ids": json.dumps(list(trace_ids))}).all()


def add_spans(db: Connection, rows: Sequence[Row]) -> None:
    insert_new(db, spans, rows)


def add_logs(db: Connection, rows: Sequence[Row]) -> None:
    insert_new(db, logs, rows)


def add_events(db: Connection, wire_events: Sequence[Mapping[str, Any]]) -> None:
    """A request has one cap event, whether its service sends it or it is made from its spans."""
    capped = {one["request_id"] for one in wire_events if one["event"] == CapExhausted.event_name}
    if capped := capped - {None}:
        if db.dialect.name != "sqlite":
            # In one order, so that two replicas cannot deadlock.
            db.execute(_LOCK_REQUESTS, {"ids": json.dumps(sorted(capped))})
        stored = select(events.c.request_id).filter_by(event=CapExhausted.event_name)
        capped -= set(db.scalars(stored.where(events.c.request_id.in_(capped))))
    new = []
    for event in wire_events:
        if event["event"] == CapExhausted.event_name and event["request_id"]:
            if event["request_id"] not in capped:
                continue
            capped.remove(event["request_id"])
        new.append(event)
    append_events(db, new)


def read_traces(db: Connection, trace_ids: Collection[str]) -> dict[str, list[Row]]:
    """The stored spans of those traces that have any."""
    sizes = {row[0]: row[1] for row in _trace_sizes(db, trace_ids)}
    limit = MAX_SPANS_OF_A_TRACE
    if sum(min(size, limit) for size in sizes.values()) > _MAX_SPANS_READ:
        limit = _MAX_SPANS_READ // len(sizes)
    small = [trace_id for trace_id, size in sizes.items() if size <= limit]
    wanted: list[ColumnElement[bool]] = [is_among(db, spans.c.trace_id, small)] if small else []
    for trace_id in sizes.keys() - small:
        # `+ 0` stops the planner from scanning the whole table by its primary key.
        latest = select(spans.c.seq).filter_by(trace_id=trace_id).order_by((spans.c.seq + 0).desc())
        wanted.append(spans.c.seq.in_(latest.limit(limit)))
    found = defaultdict(list)
    for condition in wanted:
        for row in db.execute(_READ_BACK.where(condition)):
            found[row.trace_id].append(row._asdict())
    return dict(found)


def records_of_spans(
    db: Connection, traces: Mapping[str, Sequence[Row]]
) -> dict[str, list[Recorded]]:
    """By trace, the received records whose roots are among these spans, or are not named."""
    found = defaultdict(list)
    if traces:
        span_ids = (span["span_id"] for of_trace in traces.values() for span in of_trace)
        query = select(*requests.c[Recorded._fields]).where(
            is_among(db, requests.c.trace_id, traces),
            requests.c.service.is_not(None),
            requests.c.span_id.is_(None) | is_among(db, requests.c.span_id, span_ids),
        )
        for row in db.execute(query):
            found[row.trace_id].append(Recorded(*row))
    return found


def traces_of_gateway(db: Connection, trace_ids: Collection[str]) -> set[str]:
    """Those in which our gateway has recorded a request."""
    return set(_gateways_traces(db, trace_ids).scalars())


def upstream_ids_of_gateway(db: Connection, request_ids: Collection[str]) -> set[str]:
    """Those of the ids that an upstream gave to a request which our gateway has recorded."""
    return set(_gateways_upstream_ids(db, request_ids).scalars()) if request_ids else set()


def gateway_skips_records(db: Connection) -> bool:
    """Whether a gateway on this store has counted requests without storing them, as in a flood."""
    return db.scalar(select(writers.c.id).limit(1)) is not None


def also_recorded_by_gateway(db: Connection, after: float, until: float) -> list[str]:
    """The ids of the records received in that time whose work the gateway has recorded too."""
    return list(db.scalars(_ALSO_RECORDED, {"after": after, "until": until}))


def capped_without_event(db: Connection, after: float, until: float) -> list[str]:
    """The ids of the records received in that time that are still owed the cap event."""
    return list(db.scalars(_OWED_CAP_EVENT, {"after": after, "until": until}))
