"""Keeps stored state its owner's. To the upstream, accounts that share a key are one user."""

import asyncio
import contextlib
from collections.abc import Iterable

from tellwhy import Failure, Reason
from tellwhy._internal import GatewayReason, References, count_drop, is_id, refusal
from tellwhy_services.background import Outage
from tellwhy_services.errors import StoreUnavailable
from tellwhy_services.store import Store
from tellwhy_services.store.responses import Owner, read_owners, write_owners

_MAX_WAIT_S = 2
_RETRY_AFTER_S = 1
_MAX_UNSAVED = 100_000
_MAX_REFERENCES = 10_000


class Ownership:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._unsaved: dict[str, Owner] = {}
        self._wanted = asyncio.Event()
        self._next_save = asyncio.Event()
        self._outage = Outage("Noting whose stored responses are")

    async def look_up(self, account_id: str, references: References) -> dict[str, Owner]:
        """The owners that we know of. Raises a `Failure` if any named thing is another's."""
        named = [*references.ids, *references.labels]
        if len(named) > _MAX_REFERENCES:
            detail = f"the request names over {_MAX_REFERENCES} stored items"
            raise refusal(Reason.INVALID_PARAMETER, detail, parameter="input")
        wanted = set(filter(is_id, [*named, references.encrypted or ""]))
        owners = {one: self._unsaved[one] for one in wanted if one in self._unsaved}
        if unknown := wanted - owners.keys():
            try:
                async with asyncio.timeout(_MAX_WAIT_S):
                    owners |= await asyncio.to_thread(read_owners, self._store, unknown)
            except (StoreUnavailable, TimeoutError):
                # An agent that sends its whole history and stores nothing goes on working.
                if references.ids or references.stores:
                    detail = "the store cannot be read, so the owner of an id cannot be checked"
                    raise refusal(GatewayReason.STORE_UNAVAILABLE, detail) from None
        for one in named:
            if one in owners and owners[one].account_id != account_id:
                raise unknown_id(references, one, "it is another account's")
        return owners

    def note(self, ids: Iterable[str], owner: Owner) -> None:
        for stored_id in ids:
            if len(self._unsaved) < _MAX_UNSAVED:
                self._unsaved.setdefault(stored_id, owner)
            else:
                count_drop("response_owners", "store_backlog")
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


def unknown_id(references: References, stored_id: str, why: str) -> Failure:
    """The caller reads the same words whatever the reason, so it cannot probe for others' ids."""
    failure = refusal(GatewayReason.UNKNOWN_RESPONSE, f"the request names stored state, but {why}")
    failure.details = references.details_if_unknown.get(stored_id)
    return failure
