"""Whose each stored response, thread, container or file is. We keep only its id."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from sqlalchemy import select

from tellwhy_services.store.database import Store
from tellwhy_services.store.schema import stored_responses
from tellwhy_services.store.writes import insert_new


class Owner(NamedTuple):
    account_id: str
    connection: str
    own_key: bool
    created_at: float


def write_owners(store: Store, owners: Mapping[str, Owner]) -> None:
    """The first owner of an id keeps it."""
    rows = [{"id": stored_id, **owners[stored_id]._asdict()} for stored_id in sorted(owners)]
    with store.write() as db:
        insert_new(db, stored_responses, rows)


def read_owners(store: Store, ids: Collection[str]) -> dict[str, Owner]:
    columns = [stored_responses.c[name] for name in ("id", *Owner._fields)]
    with store.read() as db:
        rows = db.execute(select(*columns).where(stored_responses.c.id.in_(ids)))
        return {stored_id: Owner(*owner) for stored_id, *owner in rows}
