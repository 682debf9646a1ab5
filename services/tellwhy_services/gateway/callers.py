"""Who is calling: an account that we store, or a key that another gateway knows."""

import asyncio
import contextlib
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from tellwhy._internal import GatewayReason
from tellwhy_services.background import Outage
from tellwhy_services.errors import TellwhyError
from tellwhy_services.gateway.refusal import refusal
from tellwhy_services.settings import Settings
from tellwhy_services.store import encryption
from tellwhy_services.store.accounts import (
    MINTED_PREFIX,
    SERVED,
    Account,
    Accounts,
    Key,
    Status,
    hash_key,
    key_id,
)

_MAX_STALE_S = 300
_POLL_S = 0.5
# However many bad keys arrive, the store is read no more often than this.
_PAUSE_S = 0.005
_MAX_WAIT_S = 2
_MAX_UNSAVED_KEYS = 10_000
# With a space in it, a key could be spelled in ways that LiteLLM takes for one and we for many.
_FORWARDABLE = re.compile(rb"[!-~]{1,8192}")
_REASON_OF_STATUS = {
    Status.PAST_DUE: GatewayReason.SUBSCRIPTION_PAST_DUE,
    Status.CANCELLED: GatewayReason.SUBSCRIPTION_CANCELLED,
}


class Identity(NamedTuple):
    """`account` is None for a forwarded key that no upstream has yet shown that it knows."""

    account: Account | None
    key_hash: str
    is_forwarded: bool = False

    @property
    def key_id(self) -> str:
        return key_id(self.key_hash)


class Presented(NamedTuple):
    """The credential that decides who is calling, with its account and entry if we know it."""

    secret: bytes
    hash: str
    account: Account | None = None
    key: Key | None = None


class StoredAccounts:
    """Every account, in memory and kept fresh, so that a good key costs no read of the store."""

    def __init__(self, accounts: Accounts, clock: Callable[[], float]) -> None:
        self._accounts = accounts
        self._clock = clock
        self._by_id: dict[str, Account] = {}
        # Keys that have ended are here too, so that whoever still uses one is known.
        self._by_hash: dict[str, tuple[Account, Key]] = {}
        self._unsaved: set[str] = set()
        self._revision = 0
        self._apply(accounts.changed_after(0))
        self._read_wanted = asyncio.Event()
        self._next_read = asyncio.Event()
        self._outage = Outage("Reading accounts")

    @property
    def trusted(self) -> bool:
        """False once the store has been unreadable for so long that a key may be revoked."""
        return self._clock() - self._read_at <= _MAX_STALE_S

    def known(self) -> list[Account]:
        return list(self._by_id.values())

    def choose(self, secrets: Sequence[bytes]) -> Presented:
        """An active key before one that has ended, and that before one that we do not know."""
        found = []
        for secret in secrets:
            account, key = self._by_hash.get(key_hash := hash_key(secret), (None, None))
            found.append(presented := Presented(secret, key_hash, account, key))
            if key and key.is_active:
                return presented
        # One that looks like ours may have been made since the accounts were last read.
        return min(found, key=lambda one: (not one.key, not one.secret.startswith(MINTED_PREFIX)))

    async def identify(self, secrets: Sequence[bytes], *, may_forward: bool) -> Identity:
        """Raises a `Failure`. It calls a key invalid only if the store has just said so."""
        presented = self.choose(secrets)
        if may_forward and _is_upstreams_to_judge(presented):
            if not _FORWARDABLE.fullmatch(presented.secret):
                detail = "the key is too long, holds a space or is not ASCII"
                raise refusal(GatewayReason.UNKNOWN_KEY, detail)
            return Identity(presented.account, presented.hash, is_forwarded=True)
        if not (presented.key and presented.key.is_active and self.trusted):
            if not await self._read_now():
                detail = "the store cannot be read, so the key cannot be checked"
                raise refusal(GatewayReason.STORE_UNAVAILABLE, detail)
            presented = self.choose(secrets)
        _, key_hash, account, key = presented
        if not (account and key):
            raise refusal(GatewayReason.UNKNOWN_KEY, "no account has this key")
        if not key.is_active:
            raise refusal(GatewayReason.ROTATED_KEY, f"this key of the account was {key.state}")
        if may_forward and _is_upstreams_to_judge(presented):
            return Identity(account, key_hash, is_forwarded=True)
        if not key.minted and account.is_unclaimed and not account.sealed_upstream_key:
            detail = "the key was another gateway's to judge, and no connection forwards keys now"
            raise refusal(GatewayReason.UNKNOWN_KEY, detail)
        return Identity(account, key_hash)

    def add_forwarded(self, key_hash: str) -> None:
        """Make the account of a key that an upstream knows, off the request's path."""
        if len(self._unsaved) < _MAX_UNSAVED_KEYS:
            self._unsaved.add(key_hash)

    async def keep_in_sync(self) -> None:
        """Until it is cancelled."""
        # Threads of its own, so that no other work can delay the check of a key.
        threads = ThreadPoolExecutor(2, "accounts")
        try:
            await asyncio.gather(self._keep_reading(threads), self._keep_saving(threads))
        finally:
            threads.shutdown(wait=False)

    async def _keep_reading(self, threads: ThreadPoolExecutor) -> None:
        run = asyncio.get_running_loop().run_in_executor
        while True:
            this_read, self._next_read = self._next_read, asyncio.Event()
            self._read_wanted.clear()
            try:
                self._apply(await run(threads, self._accounts.changed_after, self._revision))
                self._outage.ended()
            except Exception as error:
                self._outage.began(error)
            this_read.set()
            await asyncio.sleep(_PAUSE_S)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_POLL_S):
                    await self._read_wanted.wait()

    async def _keep_saving(self, threads: ThreadPoolExecutor) -> None:
        run = asyncio.get_running_loop().run_in_executor
        outage = Outage("Making accounts for forwarded keys")
        while True:
            try:
                for key_hash in list(self._unsaved):
                    await run(threads, self._accounts.add_forwarded, key_hash)
                    self._unsaved.discard(key_hash)
                    self._read_wanted.set()
                    outage.ended()
            except Exception as error:
                outage.began(error)
            await asyncio.sleep(_POLL_S / 2)

    async def _read_now(self) -> bool:
        """Wait for a read that begins after this call, so that a new key works at once."""
        self._read_wanted.set()
        try:
            async with asyncio.timeout(_MAX_WAIT_S):
                await self._next_read.wait()
        except TimeoutError:
            return False
        return not self._outage.ongoing

    def _apply(self, changed: list[Account]) -> None:
        for account in changed:
            if old := self._by_id.pop(account.id, None):
                for key in old.keys:
                    if self._by_hash.get(key.hash, (None,))[0] is old:
                        del self._by_hash[key.hash]
            if account.keys:
                self._by_id[account.id] = account
                self._by_hash.update((key.hash, (account, key)) for key in account.keys)
            self._revision = account.revision
        self._read_at = self._clock()


def check_subscription(account: Account) -> None:
    if account.status not in SERVED:
        reason = _REASON_OF_STATUS.get(account.status, GatewayReason.SUBSCRIPTION_INACTIVE)
        raise refusal(reason, f"the account's status is {account.status}")


def _is_upstreams_to_judge(presented: Presented) -> bool:
    """Where keys are forwarded: any that we did not make, unless we know better."""
    secret, _, account, key = presented
    if account and key:
        return key.is_active and not (key.minted or account.sealed_upstream_key)
    return not secret.startswith(MINTED_PREFIX)


def unusable_keys(accounts: Iterable[Account], settings: Settings) -> list[str]:
    """Why accounts' own upstream keys cannot be used: each problem once, with its accounts."""
    having = defaultdict(list)
    for account in accounts:
        if account.connection and account.sealed_upstream_key:
            try:
                settings.connection(account.connection)
                encryption.decrypt(account.sealed_upstream_key, register=False)
            except TellwhyError as error:
                having[str(error)].append(account.id)
    return [f"{problem} This stops {_some_of(ids)}." for problem, ids in having.items()]


def _some_of(ids: list[str]) -> str:
    return ", ".join(ids[:3]) + (f" and {len(ids) - 3} more" if len(ids) > 3 else "")
