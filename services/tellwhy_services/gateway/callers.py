"""Who is calling: an account that we store, or a key that another gateway knows."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, Protocol

from tellwhy._internal import GatewayReason, refusal
from tellwhy_services.background import Outage
from tellwhy_services.errors import TellwhyError
from tellwhy_services.settings import Settings
from tellwhy_services.store import encryption
from tellwhy_services.store.accounts import MINTED_PREFIX, Account, Accounts, hash_key

_MEMORY_LASTS_S = 300
_POLL_S = 0.5
# However many bad keys arrive, the store is read no more often than this.
_PAUSE_S = 0.005
_MAX_WAIT_S = 2
_MAX_UNSAVED_KEYS = 10_000
_MAX_KEY_BYTES = 8192


class Identity(NamedTuple):
    """`account` is None for a forwarded key that no upstream has yet shown that it knows."""

    account: Account | None
    key_hash: str
    is_forwarded: bool = False


class Authenticator(Protocol):
    def presented_key(self, headers: Mapping[bytes, bytes]) -> bytes:
        """Empty if there is none."""

    async def identify(self, key: bytes) -> Identity:
        """Raises a `Failure` if the key is refused."""


class StoredAccounts:
    """Every account, in memory and kept fresh, so that a good key costs no read of the store."""

    def __init__(self, accounts: Accounts, clock: Callable[[], float]) -> None:
        self._accounts = accounts
        self._clock = clock
        self._by_id: dict[str, Account] = {}
        # Replaced keys are here too, so that whoever still uses one is known.
        self._by_hash: dict[str, Account] = {}
        self._unsaved: set[str] = set()
        self._revision = 0
        self._apply(accounts.changed_after(0))
        self._read_wanted = asyncio.Event()
        self._next_read = asyncio.Event()
        self._outage = Outage("Reading accounts")

    @property
    def trusted(self) -> bool:
        """False once the store has been unreadable for so long that a key may be revoked."""
        return self._clock() - self._read_at <= _MEMORY_LASTS_S

    def known(self) -> list[Account]:
        return list(self._by_id.values())

    def owner(self, key_hash: str) -> Account | None:
        return self._by_hash.get(key_hash)

    def presented_key(self, headers: Mapping[bytes, bytes]) -> bytes:
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        bearer = token.strip() if scheme.lower() == b"bearer" else b""
        return bearer or (headers.get(b"x-api-key") or headers.get(b"api-key", b"")).strip()

    async def identify(self, key: bytes) -> Identity:
        """It calls a key invalid only if the store has just said so."""
        key_hash = hash_key(key)
        account = self.owner(key_hash)
        if not (account and account.key_hash == key_hash and self.trusted):
            if not await self._read_now():
                detail = "the store cannot be read, so the key cannot be checked"
                raise refusal(GatewayReason.STORE_UNAVAILABLE, detail)
            if not (account := self.owner(key_hash)):
                raise refusal(GatewayReason.UNKNOWN_KEY, "no account has this key")
            if account.key_hash != key_hash:
                raise refusal(GatewayReason.ROTATED_KEY, "the account has a newer key")
        if account.is_unclaimed and not account.sealed_upstream_key:
            detail = "the key was another gateway's to judge, and no connection forwards keys now"
            raise refusal(GatewayReason.UNKNOWN_KEY, detail)
        return Identity(account, key_hash)

    def add_forwarded(self, key_hash: str) -> None:
        """Make the account of a key that an upstream knows, off the request's path."""
        if len(self._unsaved) < _MAX_UNSAVED_KEYS:
            self._unsaved.add(key_hash)
            self._read_wanted.set()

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
                async with asyncio.timeout(_POLL_S):
                    await self._read_wanted.wait()

    async def keep_saving(self) -> None:
        outage = Outage("Making accounts for forwarded keys")
        while True:
            try:
                for key_hash in list(self._unsaved):
                    await asyncio.to_thread(self._accounts.add_forwarded, key_hash)
                    self._unsaved.discard(key_hash)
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
                for key_hash in (old.key_hash, *old.retired_key_hashes):
                    if self._by_hash.get(key_hash or "") is old:
                        del self._by_hash[key_hash or ""]
            if account.key_hash:
                self._by_id[account.id] = self._by_hash[account.key_hash] = account
                for key_hash in account.retired_key_hashes:
                    self._by_hash.setdefault(key_hash, account)
            self._revision = account.revision
        self._read_at = self._clock()


class ForwardedKeys:
    """A key that we did not mint is the upstream's to judge. Nothing is kept of one it refuses."""

    def __init__(self, stored: StoredAccounts) -> None:
        self._stored = stored

    def presented_key(self, headers: Mapping[bytes, bytes]) -> bytes:
        # LiteLLM reads its own header first, and so must we, or we would know the wrong caller.
        theirs = headers.get(b"x-litellm-api-key", b"").strip().removeprefix(b"Bearer ")
        return theirs or self._stored.presented_key(headers)

    async def identify(self, key: bytes) -> Identity:
        key_hash = hash_key(key)
        if account := self._stored.owner(key_hash):
            is_ours = account.minted or account.sealed_upstream_key or account.key_hash != key_hash
        else:
            is_ours = key.startswith(MINTED_PREFIX)
        if is_ours:
            return await self._stored.identify(key)
        if len(key) > _MAX_KEY_BYTES or not key.isascii():
            raise refusal(GatewayReason.UNKNOWN_KEY, "the key is too long, or is not ASCII")
        return Identity(account, key_hash, is_forwarded=True)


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
