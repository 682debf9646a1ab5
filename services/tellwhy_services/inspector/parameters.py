"""What a request may ask for. The pages and the API read theirs the same way."""

import dataclasses
import time
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar
from urllib.parse import parse_qsl

import msgspec
from msgspec import Meta, Struct
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from tellwhy_services.errors import InputError
from tellwhy_services.queries.paging import Cursor
from tellwhy_services.queries.requests import Filter
from tellwhy_services.times import parse_duration, parse_range

_MAX_BYTES = 256 << 10

Limit = Annotated[int, Meta(ge=1, le=1000)]
TimeSpan = Annotated[str, Meta(description="A time span, such as 15m, 2h or 7d.")]
Offset = Annotated[int, Meta(ge=0, le=2**31, description="How many to leave out at the start.")]
When = Annotated[str, Meta(description="A time or a day in UTC, or a span before now, such as 2h.")]
Name = Annotated[str, Meta(description="A whole name, or else a part of one in any case.")]
Query = TypeVar("Query", bound=Struct)


class Nothing(Struct):
    pass


class LastDay(Struct):
    since: TimeSpan = "24h"


class LastHour(Struct):
    since: TimeSpan = "1h"


class Pasted(Struct):
    q: Annotated[str, Meta(description="Anything that `tellwhy explain` takes.")]
    offset: Offset = 0


class Window(Struct):
    offset: Offset = 0
    limit: Limit = 50


class Listing(Window):
    q: str = ""


class Search(Listing):
    # Set by the redirect of a loose match, which must stay a list though `q` is now exact.
    list: bool = False


class Unrecognised(Window):
    since: When | None = None


class Incidents(Window):
    open: Annotated[bool, Meta(description="Leave out those that are resolved.")] = False
    since: When | None = None

    def as_options(self) -> dict[str, Any]:
        since = time_range(self.since, None)[0] or 0
        return {"only_open": self.open, "since": since, "offset": self.offset, "limit": self.limit}


class Paged(Struct):
    before: Annotated[str, Meta(description="The `next` of another page.")] | None = None
    after: Annotated[str, Meta(description="The `previous` of another page.")] | None = None
    limit: Limit = 50

    @property
    def cursor(self) -> Cursor:
        return Cursor(self.before, self.after)


class LatestEventsQuery(Paged):
    event: str | None = None


class Dark(Struct):
    at_least: TimeSpan | None = msgspec.field(default=None, name="for")
    ended: Annotated[
        bool, Meta(description="List those whose cause is over, and that have not called since.")
    ] = False


class AccountsQuery(Struct):
    q: Annotated[str, Meta(description="A part of a name or an id, in any case.")] = ""
    after: str = ""
    limit: Limit = 100


class Events(Struct):
    after: Annotated[int, Meta(ge=0)] = 0
    limit: Limit = 100
    event: str | None = None


class Failures(Paged):
    code: Annotated[str, Meta(description="One of the six codes, or cancelled.")] | None = None
    cause: str | None = None
    reason: str | None = None
    account: Annotated[str, Meta(description="An account's id or name, or a part.")] | None = None
    connection: Name | None = None
    model: Name | None = None
    service: Name | None = None
    since: When | None = None
    until: When | None = None

    def as_filter(self) -> Filter:
        since, until = time_range(self.since, self.until)
        given = {field.name: getattr(self, field.name) for field in dataclasses.fields(Filter)}
        return dataclasses.replace(Filter(**given), since=since, until=until)


def read_query(kind: type[Query], parameters: Mapping[str, str]) -> Query:
    """An empty value, which a form sends for a field that was left alone, counts as absent."""
    given = {name: value.strip() for name, value in parameters.items() if value.strip()}
    try:
        return msgspec.convert(given, kind, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"{str(error).replace('$.', '')}.") from None


def time_range(since: str | None, until: str | None) -> tuple[float | None, float | None]:
    try:
        return parse_range(since, until, time.time())
    except ValueError as error:
        raise InputError(str(error)) from None


def seconds_in(span: str) -> float:
    try:
        return parse_duration(span).total_seconds()
    except ValueError as error:
        raise InputError(str(error)) from None


async def read_form(request: Request) -> dict[str, str]:
    return dict(parse_qsl((await read_small_body(request)).decode(errors="replace")))


async def read_small_body(request: Request) -> bytes:
    body = b""
    try:
        async for piece in request.stream():
            if len(body := body + piece) > _MAX_BYTES:
                raise HTTPException(413, f"The body is over {_MAX_BYTES >> 10} KiB.")
    except ClientDisconnect:
        raise HTTPException(400, "The body did not arrive.") from None
    return body
