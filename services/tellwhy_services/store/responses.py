"""Whose each stored response, thread, container or file is. We keep only its id."""

import hashlib
from collections.abc import Collection, Mapping
from typing import NamedTuple

from sqlalchemy import select

from tellwhy_services.store.database import Store
from tellwhy_services.store.schema import stored_responses
from tellwhy_services.store.writes import insert_new, insert_new_ids


class Owner(NamedTuple):
    account_id: str
    connection: str
    own_key: bool
    created_at: float


def copy_id(stored_id: str, account_id: str) -> str:
    """The row which says that an account was given an id that already had an owner.

    An upstream's cache gives two callers the same answer, and some servers reuse their ids.
    """
    return "copy " + hashlib.sha256(f"{stored_id}\n{account_id}".encode()).hexdigest()[:32]


def write_owners(store: Store, owners: Mapping[str, Owner]) -> None:
    """The first owner of an id keeps it."""
    with store.write() as db:
        new = insert_new_ids(db, stored_responses, _rows(owners))
        later = {copy_id(one, by.account_id): by for one, by in owners.items() if one not in new}
        if later:
            insert_new(db, stored_responses, _rows(later))


def _rows(owners: Mapping[str, Owner]) -> list[dict[str, object]]:
    return [{"id": stored_id, **owners[stored_id]._asdict()} for stored_id in sorted(owners)]


def read_owners(store: Store, ids: Collection[str]) -> dict[str, Owner]:
    columns = [stored_responses.c[name] for name in ("id", *Owner._fields)]
    with store.read() as db:
        rows = db.execute(select(*columns).where(stored_responses.c.id.in_(ids)))
        return {stored_id: Owner(*owner) for stored_id, *owner in rows}
