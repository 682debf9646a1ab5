"""Keeps stored state its owner's. To the upstream, accounts that share a key are one user."""

import asyncio
import contextlib
from collections.abc import Iterable

from tellwhy import Failure, Reason
from tellwhy._internal import DROPS, GatewayReason, References, is_id
from tellwhy_services.background import Outage
from tellwhy_services.errors import StoreUnavailable
from tellwhy_services.gateway.refusal import refusal
from tellwhy_services.store import Store
from tellwhy_services.store.responses import Owner, copy_id, read_owners, write_owners

_MAX_WAIT_S = 2
_RETRY_AFTER_S = 1
_MAX_UNSAVED = 100_000
_MAX_REFERENCES = 10_000

Owners = dict[str, Owner]


class Ownership:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._unsaved: Owners = {}
        self._wanted = asyncio.Event()
        self._next_save = asyncio.Event()
        self._outage = Outage("Noting whose stored responses are")

    async def look_up(self, account_id: str, references: References) -> tuple[Owners, bool]:
        """The owners that we know of, and whether the store could be read.

        Raises a `Failure` if any named thing is another's.
        """
        replayed = [*references.bare_items, *references.labels]
        named = [*references.ids, *replayed]
        if len(named) > _MAX_REFERENCES:
            detail = f"the request names over {_MAX_REFERENCES} stored items"
            raise refusal(Reason.INVALID_PARAMETER, detail, parameter="input")
        owners, was_read = await self._read([*named, references.encrypted or ""])
        others = [one for one in named if one in owners and owners[one].account_id != account_id]
        if others and set(others).isdisjoint(references.ids):
            copies, has_copies = await self._read(copy_id(one, account_id) for one in others)
            others = [one for one in others if copy_id(one, account_id) not in copies]
            if others and not has_copies:
                raise store_unavailable()
        if others:
            raise unknown_id(references, others[0], "it is another account's")
        # An agent that sends its whole history goes on working without the store.
        if not was_read and any(
            one not in owners for one in (*references.ids, *references.bare_items)
        ):
            raise store_unavailable()
        return owners, was_read

    async def _read(self, ids: Iterable[str]) -> tuple[Owners, bool]:
        wanted = set(filter(is_id, ids))
        owners = {one: self._unsaved[one] for one in wanted if one in self._unsaved}
        if unknown := wanted - owners.keys():
            try:
                async with asyncio.timeout(_MAX_WAIT_S):
                    owners |= await asyncio.to_thread(read_owners, self._store, unknown)
            except (StoreUnavailable, TimeoutError):
                return owners, False
        return owners, True

    def note(self, ids: Iterable[str], owner: Owner) -> None:
        for stored_id in ids:
            if len(self._unsaved) >= _MAX_UNSAVED:
                DROPS.add("response_owners", "store_backlog")
            elif self._unsaved.setdefault(stored_id, owner).account_id != owner.account_id:
                self._unsaved[copy_id(stored_id, owner.account_id)] = owner
        self._wanted.set()

    async def saved(self) -> None:
        """Wait until every replica can know what was noted. A paid answer is not lost for it."""
        if self._unsaved and not self._outage.ongoing:
            self._wanted.set()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_MAX_WAIT_S):
                    await self._next_save.wait()

    async def keep_saving(self) -> None:
        while True:
            await self._wanted.wait()
            if not await self.save():
                await asyncio.sleep(_RETRY_AFTER_S)
                self._wanted.set()

    async def save(self) -> bool:
        self._wanted.clear()
        this_save, self._next_save = self._next_save, asyncio.Event()
        try:
            if saving := dict(self._unsaved):
                await asyncio.to_thread(write_owners, self._store, saving)
        except Exception as error:
            self._outage.began(error)
            return False
        finally:
            this_save.set()
        self._outage.ended()
        for stored_id in saving:
            self._unsaved.pop(stored_id, None)
        return True


def store_unavailable() -> Failure:
    detail = "the store cannot be read, so what the request names cannot be traced"
    return refusal(GatewayReason.STORE_UNAVAILABLE, detail)


def unknown_id(
    references: References,
    stored_id: str,
    why: str,
    reason: Reason | GatewayReason = GatewayReason.UNKNOWN_RESPONSE,
) -> Failure:
    """The caller never reads `why`, so it cannot probe for others' ids."""
    failure = refusal(reason, f"the request names stored state, but {why}")
    failure.details = references.details_if_unknown.get(stored_id)
    return failure
