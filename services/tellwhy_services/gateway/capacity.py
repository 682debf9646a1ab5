"""Shares what one gateway process can hold, requests and bytes, fairly among accounts."""

import asyncio
from collections.abc import Callable
from weakref import WeakValueDictionary

from tellwhy import Failure
from tellwhy._internal import GatewayReason
from tellwhy_services.gateway.refusal import refusal

MAX_BYTES_HELD = 512 << 20


class _Pool:
    """An account may hold at most as much as is still free, which is half if it is alone.

    The account None stands for all forwarded keys that no upstream has accepted yet.
    """

    def __init__(self, what: str, total: int) -> None:
        self._what = what
        self._total = self._free = total
        self._held: dict[str | None, int] = {}

    def take(self, account_id: str | None, amount: int) -> bool:
        held = self._held.get(account_id, 0) + amount
        if has_room := held <= self._free:
            self._free -= amount
            self._held[account_id] = held
        return has_room

    def give_back(self, account_id: str | None, amount: int) -> None:
        self._free += amount
        if left := self._held.pop(account_id, 0) - amount:
            self._held[account_id] = left

    def refusal_for(self, account_id: str | None) -> Failure:
        """It asks a caller to slow down only if that caller holds a large part of the whole."""
        held = self._held.get(account_id, 0)
        who = "this account has" if account_id else "unverified keys have"
        detail = f"too many {self._what}: {who} {held}, and {self._free} are free"
        is_own_doing = account_id and 4 * held >= self._total
        told = GatewayReason.ACCOUNT_RATE_LIMIT if is_own_doing else GatewayReason.OVER_CAPACITY
        return refusal(told, detail, retry_after=1)


class Capacity:
    """Anyone can make up a forwarded key, and an upstream can refuse it only once it has the body.

    So all unverified keys have one account's share. When that is full, the oldest of their
    unfinished uploads is evicted, and a first-time customer still gets in.
    """

    def __init__(self, max_requests: int) -> None:
        self.requests = _Pool("requests at once", max_requests)
        self.bytes = _Pool("bytes at once", MAX_BYTES_HELD)
        # The oldest first, each with the function that interrupts it.
        self.unverified_uploads: dict[Reservation, Callable[[], None]] = {}
        self.decompression_locks: WeakValueDictionary[str | None, asyncio.Lock] = (
            WeakValueDictionary()
        )


class Reservation:
    """One request's place and bytes, until `release`. What does not fit raises a `Failure`."""

    __slots__ = ("_account_id", "_capacity", "_is_released", "held")

    def __init__(self, capacity: Capacity, account_id: str | None) -> None:
        self._capacity = capacity
        self._account_id = account_id
        self._is_released = False
        self.held = 0
        self._take(capacity.requests, 1)

    def hold(self, size: int) -> None:
        self.raise_if_evicted()
        self._take(self._capacity.bytes, size)
        self.held += size

    def free(self, size: int) -> None:
        self._capacity.bytes.give_back(self._account_id, size)
        self.held -= size

    def release(self) -> None:
        if not self._is_released:
            self._is_released = True
            self.end_upload()
            self.free(self.held)
            self._capacity.requests.give_back(self._account_id, 1)

    def begin_upload(self, interrupt: Callable[[], None]) -> None:
        if self._account_id is None:
            self._capacity.unverified_uploads[self] = interrupt

    def end_upload(self) -> None:
        self._capacity.unverified_uploads.pop(self, None)

    def raise_if_evicted(self) -> None:
        if self._is_released:
            detail = "the unfinished upload of an unverified key was evicted for a newer one"
            raise refusal(GatewayReason.OVER_CAPACITY, detail, retry_after=1)

    def decompression_lock(self) -> asyncio.Lock:
        """One for all of the account's requests."""
        return self._capacity.decompression_locks.setdefault(self._account_id, asyncio.Lock())

    def _take(self, pool: _Pool, amount: int) -> None:
        uploads = self._capacity.unverified_uploads
        while not pool.take(self._account_id, amount):
            oldest = next(iter(uploads), self)
            if self._account_id is not None or oldest is self:
                raise pool.refusal_for(self._account_id)
            uploads[oldest]()
            oldest.release()
