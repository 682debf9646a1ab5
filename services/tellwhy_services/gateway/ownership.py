"""Keeps stored responses their owner's. To the upstream, accounts that share a key are one user."""

import asyncio
import contextlib
from collections.abc import Iterable

from tellwhy import Reason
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

    async def check(self, account_id: str, references: References) -> Owner | None:
        """Where what the request names is kept. Raises a `Failure` unless it is this account's."""
        ids = [*references.responses, *references.items]
        if len(ids) > _MAX_REFERENCES:
            detail = f"the request names over {_MAX_REFERENCES} stored items"
            raise refusal(Reason.INVALID_PARAMETER, detail, parameter="input")
        possible = set(filter(is_id, ids))
        owners = {one: self._unsaved[one] for one in possible if one in self._unsaved}
        if unknown := possible - owners.keys():
            try:
                async with asyncio.timeout(_MAX_WAIT_S):
                    owners |= await asyncio.to_thread(read_owners, self._store, unknown)
            except (StoreUnavailable, TimeoutError):
                detail = "the store cannot be read, so the response's owner cannot be checked"
                raise refusal(GatewayReason.STORE_UNAVAILABLE, detail) from None
        # An item that we never saw may be the caller's own input, which has ids too.
        is_known = all(one in owners for one in references.responses)
        if not is_known or any(owner.account_id != account_id for owner in owners.values()):
            raise refusal(GatewayReason.UNKNOWN_RESPONSE, "the account has no such stored response")
        return next((owners[one] for one in ids if one in owners), None)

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
            del self._unsaved[stored_id]
        return True
