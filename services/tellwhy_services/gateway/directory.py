"""Every account, in memory and kept fresh, so that a request with a good key reads no database."""

import asyncio
import contextlib
import time
from collections.abc import Callable

from tellwhy import Cause
from tellwhy_services.background import Outage
from tellwhy_services.gateway.refusal import refusal
from tellwhy_services.store.accounts import Account, Accounts, hash_key

MEMORY_LASTS_S = 300
_POLL_S = 0.5
# However many bad keys arrive, the store is read no more often than this.
_PAUSE_S = 0.005
_LONGEST_WAIT_S = 2


class AccountDirectory:
    def __init__(self, accounts: Accounts, clock: Callable[[], float] = time.monotonic) -> None:
        self._accounts = accounts
        self._clock = clock
        self._by_hash: dict[str, Account] = {}
        self._hash_of: dict[str, str] = {}
        self._revision = 0
        self._apply(accounts.changed_after(0))
        self._read_wanted = asyncio.Event()
        self._next_read = asyncio.Event()
        self._outage = Outage("Reading accounts")

    @property
    def trusted(self) -> bool:
        """False once the store has been unreadable for so long that a key may be revoked."""
        return self._clock() - self._read_at <= MEMORY_LASTS_S

    def known(self) -> list[Account]:
        return list(self._by_hash.values())

    async def find(self, key: bytes) -> Account:
        """Raises a `Refusal`, which calls the key invalid only if the store has just said so."""
        key_hash = hash_key(key)
        if (account := self._by_hash.get(key_hash)) and self.trusted:
            return account
        if not await self._read_now():
            detail = "the store cannot be read, so the key cannot be checked"
            raise refusal(
                "upstream_unavailable", detail, reason="store_unavailable", cause=Cause.OUTAGE
            )
        if account := self._by_hash.get(key_hash):
            return account
        raise refusal("key_invalid", "no account has this key", reason="unknown_key")

    async def keep_fresh(self) -> None:
        while True:
            this_read, self._next_read = self._next_read, asyncio.Event()
            self._read_wanted.clear()
            try:
                self._apply(await asyncio.to_thread(self._accounts.changed_after, self._revision))
                self._outage.ended()
            except Exception as error:
                self._outage.began(error)
            this_read.set()
            await asyncio.sleep(_PAUSE_S)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._read_wanted.wait(), _POLL_S)

    async def _read_now(self) -> bool:
        """Wait for a read that begins after this call, so that a new key works at once."""
        self._read_wanted.set()
        try:
            async with asyncio.timeout(_LONGEST_WAIT_S):
                await self._next_read.wait()
        except TimeoutError:
            return False
        return not self._outage.ongoing

    def _apply(self, changed: list[Account]) -> None:
        for account in changed:
            self._by_hash.pop(self._hash_of.pop(account.id, ""), None)
            if account.key_hash:
                self._by_hash[account.key_hash] = account
                self._hash_of[account.id] = account.key_hash
            self._revision = account.revision
        self._read_at = self._clock()
