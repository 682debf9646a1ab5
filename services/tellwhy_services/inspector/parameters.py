"""What a request may ask for. The pages and the API read theirs the same way."""

import time
from collections.abc import Mapping
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from tellwhy_services.errors import InputError
from tellwhy_services.queries.requests import Filter
from tellwhy_services.times import from_iso, parse_duration

Limit = Annotated[int, Meta(ge=1, le=1000)]
TimeSpan = Annotated[str, Meta(description="A time span, such as 15m, 2h or 7d.")]
When = Annotated[str, Meta(description="An RFC 3339 time, or a span before now, such as 2h.")]
Query = TypeVar("Query", bound=Struct)


class Nothing(Struct):
    pass


class Recent(Struct):
    since: TimeSpan = "24h"


class Pasted(Struct):
    q: Annotated[str, Meta(description="Anything that `tellwhy explain` takes.")]


class Dark(Struct):
    at_least: TimeSpan | None = msgspec.field(default=None, name="for")


class Accounts(Struct):
    after: str = ""
    limit: Limit = 100


class Events(Struct):
    after: Annotated[int, Meta(ge=0)] = 0
    limit: Limit = 100
    event: str | None = None


class Failures(Struct):
    code: str | None = None
    reason: str | None = None
    account: Annotated[str, Meta(description="An account's id or name.")] | None = None
    connection: str | None = None
    model: str | None = None
    since: When | None = None
    until: When | None = None
    before: str | None = None
    limit: Limit = 50

    def as_filter(self) -> Filter:
        wanted = msgspec.structs.asdict(self)
        del wanted["limit"]
        wanted.update(since=_moment(self.since), until=_moment(self.until))
        return Filter(**wanted)


def read_query(kind: type[Query], parameters: Mapping[str, str]) -> Query:
    """An empty value, which a form sends for a field that was left alone, counts as absent."""
    given = {name: value.strip() for name, value in parameters.items() if value.strip()}
    try:
        return msgspec.convert(given, kind, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"{str(error).replace('$.', '')}.") from None


def seconds_in(span: str) -> float:
    try:
        return parse_duration(span).total_seconds()
    except ValueError as error:
        raise InputError(str(error)) from None


def _moment(text: str | None) -> float | None:
    if text is None:
        return None
    try:
        return from_iso(text)
    except ValueError:
        return time.time() - seconds_in(text)


_MAX_BYTES = 256 << 10


async def read_small_body(request: Request) -> bytes:
    body = b""
    try:
        async for piece in request.stream():
            if len(body := body + piece) > _MAX_BYTES:
                raise HTTPException(413, f"The body is over {_MAX_BYTES >> 10} KiB.")
    except ClientDisconnect:
        raise HTTPException(400, "The body did not arrive.") from None
    return body
