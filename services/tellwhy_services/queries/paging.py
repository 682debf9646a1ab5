"""Keyset pagination, so that new rows shift nothing on later pages."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import Column, ColumnElement, Connection, Row, Select, func, select, tuple_

from tellwhy_services.errors import InputError


class Cursor(NamedTuple):
    """`before` is a page's `next`, and `after` is its `previous`."""

    before: str | None = None
    after: str | None = None


class Page(NamedTuple):
    """`offset` is how many of the `total` rows come before this page."""

    rows: Sequence[Row[*tuple[Any, ...]]]
    total: int
    offset: int
    previous: str | None
    next: str | None


def newest_first(
    db: Connection,
    query: Select[*tuple[Any, ...]],
    conditions: Sequence[ColumnElement[bool]],
    order: Sequence[Column[Any]],
    cursor: Cursor,
    limit: int,
) -> Page:
    """The `order` columns are numbers of one table, and together they are unique."""
    key, query = tuple_(*order), query.where(*conditions).limit(limit)
    rows: Sequence[Row[*tuple[Any, ...]]] = []
    if cursor.after:
        newer = query.where(key > _position("after", cursor.after, order))
        rows = db.execute(newer.order_by(*order)).all()[::-1]
    elif cursor.before:
        query = query.where(key < _position("before", cursor.before, order))
    if len(rows) < limit:
        rows = db.execute(query.order_by(*(column.desc() for column in order))).all()
    positions = [tuple(row._mapping[column] for column in order) for row in rows]
    ahead = func.count().filter(key > positions[0]) if rows else func.count()
    counts = select(func.count(), ahead).select_from(order[0].table).where(*conditions)
    total, offset = db.execute(counts).one()
    return Page(
        rows,
        total,
        offset,
        previous=_cursor(positions[0]) if rows and offset else None,
        next=_cursor(positions[-1]) if offset + len(rows) < total else None,
    )


def _cursor(position: tuple[float, ...]) -> str:
    return "_".join(map(repr, position))


def _position(name: str, cursor: str, order: Sequence[Column[Any]]) -> tuple[float, ...]:
    numbers = cursor.split("_")
    if len(numbers) != len(order) or not all(
        re.fullmatch(r"[0-9]{1,18}(\.[0-9]{1,20})?", number) for number in numbers
    ):
        source = "next" if name == "before" else "previous"
        raise InputError(f"{name}: give the `{source}` of another page, unchanged.")
    return tuple(float(number) if "." in number else int(number) for number in numbers)
