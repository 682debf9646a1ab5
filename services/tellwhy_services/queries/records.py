"""The gateway's request records, as the other queries read them."""

from typing import Any

from sqlalchemy import Row, select

from tellwhy._internal import summarise
from tellwhy_services.queries.views import Moment, RequestSummary, Story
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
