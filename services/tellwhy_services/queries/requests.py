"""Request records as lists: filtered, counted and in pages."""

import re
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, Row, select, tuple_

from tellwhy import Code
from tellwhy._internal import printable, summarise
from tellwhy_services.errors import InputError, NotFound
from tellwhy_services.queries.views import FailurePage, Moment, RequestSummary, Story
from tellwhy_services.store import Store
from tellwhy_services.store.schema import accounts, requests

Record = Row[*tuple[Any, ...]]

RECORDS = select(requests, accounts.c.name.label("account_name")).outerjoin(
    accounts, accounts.c.id == requests.c.account_id
)


def summary_of(record: Record) -> RequestSummary:
    return RequestSummary(
        request_id=record.id,
        time=Moment(record.time),
        summary=in_one_line(record),
        duration_s=record.duration_s,
        status=record.status,
        code=record.code,
        cause=record.cause,
        reason=record.reason,
        sentence=record.sentence,
        detail=record.detail,
        account_id=record.account_id,
        account_name=record.account_name,
        connection=record.connection,
        model=record.model,
        trace_id=record.trace_id,
    )


def summary_of_story(story: Story) -> RequestSummary:
    """A trace with no request id goes by its own id."""
    fields = {name: getattr(story, name) for name in RequestSummary.__struct_fields__}
    fields["request_id"] = story.request_id or story.trace_id
    return RequestSummary(**fields)


def in_one_line(record: Record) -> str:
    if record.code:
        return summarise(record.reason, record.cause, record.transport_code)
    return "The caller hung up before the end" if record.cancelled else "The request succeeded"


@dataclass(frozen=True, slots=True)
class Filter:
    """`account` is an id or a name. `before` is the `next` of an earlier page."""

    code: str | None = None
    reason: str | None = None
    account: str | None = None
    connection: str | None = None
    model: str | None = None
    since: float | None = None
    until: float | None = None
    before: str | None = None


def list_failures(store: Store, wanted: Filter, limit: int) -> FailurePage:
    """A filter that can match nothing, such as an unknown code, raises `InputError`."""
    if wanted.code and wanted.code not in list(Code):
        raise InputError(f'"{wanted.code}" is not a code. Use one of: {", ".join(Code)}.')
    columns = requests.c
    query = RECORDS.where(columns.code.is_not(None))
    for name in ("code", "reason", "connection", "model"):
        if value := getattr(wanted, name):
            query = query.where(columns[name] == printable(value))
    if wanted.since is not None:
        query = query.where(columns.time >= wanted.since)
    if wanted.until is not None:
        query = query.where(columns.time < wanted.until)
    if wanted.before:
        query = query.where(tuple_(columns.time, columns.seq) < _position(wanted.before))
    with store.read() as db:
        if wanted.account:
            query = query.where(columns.account_id == account_id_of(db, wanted.account))
        rows = db.execute(query.order_by(columns.time.desc(), columns.seq.desc()).limit(limit + 1))
        records = rows.all()
    page = records[:limit]
    older = f"{page[-1].time!r}_{page[-1].seq}" if len(records) > limit else None
    return FailurePage(list(map(summary_of, page)), older)


def account_id_of(db: Connection, who: str) -> str:
    """A removed account is still found by its id, because its requests stay."""
    who = printable(who.strip())
    column = accounts.c.id if who.startswith("acct_") else accounts.c.name
    if found := db.scalar(select(accounts.c.id).where(column == who)):
        return str(found)
    raise NotFound(f'No account has the id or name "{who}". See `tellwhy accounts list`.')


def _position(cursor: str) -> tuple[float, int]:
    if match := re.fullmatch(r"([0-9]{1,12}\.[0-9]{1,20})_([0-9]{1,18})", cursor):
        return float(match[1]), int(match[2])
    raise InputError("before: give the `next` of an earlier page, unchanged.")
