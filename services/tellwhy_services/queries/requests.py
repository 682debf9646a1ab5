"""Request records as lists: filtered, counted and in pages."""

from dataclasses import dataclass
from typing import Any

from sqlalchemy import (
    Column,
    ColumnElement,
    Connection,
    Row,
    Table,
    func,
    literal_column,
    select,
    true,
    union,
)

from tellwhy import Code, Reason
from tellwhy._internal import GatewayReason, RequestRecord, printable
from tellwhy_services.advice import summarise
from tellwhy_services.errors import InputError, NotFound
from tellwhy_services.queries import advice, formatting
from tellwhy_services.queries.names import accounts_named, fold
from tellwhy_services.queries.paging import Cursor, newest_first
from tellwhy_services.queries.views import FailurePage, Moment, Outcome, RequestSummary, Story
from tellwhy_services.store import Store
from tellwhy_services.store.database import is_among
from tellwhy_services.store.schema import accounts, failed_calls, request_counts, requests

Record = Row[*tuple[Any, ...]]
Condition = ColumnElement[bool]

RECORDS = select(requests, accounts.c.name.label("account_name")).outerjoin(
    accounts, accounts.c.id == requests.c.account_id
)
FAILED = requests.c.code.is_not(None)
# A caller with no key, on a route that serves no model, such as a scanner.
_PROBE = (
    ~requests.c.inference
    & requests.c.account_id.is_(None)
    & func.coalesce(requests.c.reason, "").in_((GatewayReason.MISSING_KEY, Reason.UNKNOWN_ROUTE))
)
# SQLite uses a partial index only if the condition is written exactly as in the index.
CANCELLED = literal_column("requests.cancelled") & requests.c.code.is_(None)
# The filter value that matches a null.
NONE = "-"


@dataclass(frozen=True, slots=True)
class Filter:
    """`code` may also be `cancelled`. A name with no exact match is matched as a substring."""

    code: str | None = None
    cause: str | None = None
    reason: str | None = None
    account: str | None = None
    connection: str | None = None
    model: str | None = None
    service: str | None = None
    since: float | None = None
    until: float | None = None


def list_failures(
    store: Store, wanted: Filter, limit: int, cursor: Cursor | None = None
) -> FailurePage:
    """A connection's failures include the requests whose failed call there was made up for.

    A filter that can match nothing, such as an unknown code, raises `InputError`.
    """
    among = _with_code(wanted.code)
    conditions = _between(wanted.since, wanted.until)
    with store.read() as db:
        # Counted first, so that a failure that is written meanwhile does not seem to be missing.
        counted = _counted(db, wanted)
        if wanted.account:
            conditions.append(_of_account(db, wanted.account))
        if wanted.service:
            conditions.append(_named(db, requests.c.service, wanted.service, among))
        own = [among, ~_PROBE, *_with_labels(db, requests, wanted, among)]
        on_connection = None
        if wanted.connection and wanted.connection != NONE and not wanted.code:
            on_connection = _with_labels(db, failed_calls, wanted, true())
            on_connection.append(failed_calls.c.time >= (wanted.since or 0))
            ids = select(failed_calls.c.request_id).where(*on_connection)
            failed = select(requests.c.id).where(*own, *conditions).correlate(None)
            own = [requests.c.id.in_(union(ids, failed))]
        page = page_of_requests(db, [*own, *conditions], limit, cursor or Cursor())
        page.not_stored = max(counted - page.total, 0)
        if on_connection:
            name_covered_failures(db, page.failures, on_connection)
    return page


def _with_labels(db: Connection, table: Table, wanted: Filter, among: Condition) -> list[Condition]:
    given = {name: getattr(wanted, name) for name in ("cause", "reason", "connection", "model")}
    return [_named(db, table.c[name], value, among) for name, value in given.items() if value]


def name_covered_failures(
    db: Connection, listed: list[RequestSummary], conditions: list[Condition]
) -> None:
    """Rewrites the summary of each listed success to name its matching failed call."""
    served = {one.request_id: one for one in listed if one.outcome == "succeeded"}
    query = select(failed_calls).where(is_among(db, failed_calls.c.request_id, served), *conditions)
    for call in db.execute(query):
        failure = summarise(call.reason if call.cause else GatewayReason.NOT_ANSWERING, call.cause)
        served[call.request_id].summary = f"{failure} on {call.connection}, but a later call worked"


def page_of_requests(
    db: Connection, conditions: list[Condition], limit: int, cursor: Cursor
) -> FailurePage:
    page = newest_first(db, RECORDS, conditions, (requests.c.time, requests.c.seq), cursor, limit)
    listed = list(map(summary_of, page.rows))
    return FailurePage(listed, page.next, page.previous, page.total, page.offset)


def summary_of(record: Record) -> RequestSummary:
    return RequestSummary(
        request_id=record.id,
        time=Moment(record.time),
        summary=in_one_line(record),
        outcome=outcome_of(record),
        **{name: getattr(record, name) for name in _AS_RECORDED},
    )


_AS_RECORDED = [
    name
    for name in RequestSummary.__struct_fields__
    if name in RECORDS.selected_columns and name != "time"
]


def summary_of_story(story: Story) -> RequestSummary:
    """A trace with no request id goes by its own id."""
    fields = {name: getattr(story, name) for name in RequestSummary.__struct_fields__}
    fields["request_id"] = story.request_id or story.trace_id
    return RequestSummary(**fields)


def outcome_of(record: Record | RequestRecord) -> Outcome:
    """Work that made no model call can end in an HTTP error and have no code."""
    if record.code:
        return "failed"
    return "cancelled" if record.cancelled else "failed" if _is_error(record) else "succeeded"


def _is_error(record: Record | RequestRecord) -> bool:
    return (record.status or 0) >= 400


def in_one_line(record: Record | RequestRecord) -> str:
    if record.code:
        return advice.summary(record.code, record.cause, record.reason, record.transport_code)
    if record.cancelled:
        return f"The caller hung up after {formatting.duration(record.duration_s)}"
    if _is_error(record):
        return f"The service answered {record.status}, and no model call failed"
    return "The request succeeded"


def _counted(db: Connection, wanted: Filter) -> int:
    """The overview's total for this filter, or 0 if per-minute counts cannot answer it."""
    since, until, counts = wanted.since, wanted.until, request_counts.c
    by_the_minute = since is not None and not since % 60 and not (until or 0) % 60
    if not by_the_minute or wanted.account or wanted.model or wanted.service:
        return 0
    query = select(func.sum(counts["count"])).where(counts.minute >= since)
    query = query.where(counts.code.in_([wanted.code] if wanted.code else list(map(str, Code))))
    if until is not None:
        query = query.where(counts.minute < until)
    for name in ("cause", "reason", "connection"):
        if value := getattr(wanted, name):
            query = query.where(counts[name] == ("" if value == NONE else printable(value)))
    return int(db.scalar(query) or 0)


def _with_code(given: str | None) -> Condition:
    code = (given or "").strip().lower()
    if code == "cancelled":
        return CANCELLED
    if code and code not in list(Code):
        raise InputError(f'"{given}" is not a code. Use one of: {", ".join(Code)}, cancelled.')
    return FAILED & (requests.c.code == code) if code else FAILED


def _between(since: float | None, until: float | None) -> list[Condition]:
    if since is not None and until is not None and until < since:
        raise InputError(
            f"The range is backwards: since is {formatting.date_and_time(since)}, "
            f"and until is {formatting.date_and_time(until)}."
        )
    return [
        *([] if since is None else [requests.c.time >= since]),
        *([] if until is None else [requests.c.time < until]),
    ]


def _named(db: Connection, column: Column[str], given: str, among: Condition) -> Condition:
    if (name := printable(given.strip())) == NONE:
        return column.is_(None)
    names = list(db.scalars(select(column).distinct().where(among, column.is_not(None))))
    wanted = fold(name)
    matching = (
        [one for one in names if one == name]
        or [one for one in names if fold(one) == wanted]
        or [one for one in names if wanted in fold(one)]
    )
    return is_among(db, column, matching)


def _of_account(db: Connection, who: str) -> Condition:
    """A removed account is still found by its id, because its requests stay."""
    who = printable(who.strip())
    if db.scalar(select(requests.c.seq).where(requests.c.account_id == who).limit(1)):
        ids = [who]
    elif not (ids := [account.id for account in accounts_named(db, who, exact_only=True)]):
        raise NotFound(f'No account has "{who}" in its id or name.')
    # `+ ""` keeps the planner off the account index, which would also read every success.
    return is_among(db, requests.c.account_id + "", ids)
