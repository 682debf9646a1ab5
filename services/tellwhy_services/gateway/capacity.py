"""What a gateway holds at once is bounded, and no account can take all of it."""

from tellwhy import Cause
from tellwhy_services.gateway.refusal import refusal


class Capacity:
    """An account may hold no more than is still free: alone, that is half."""

    def __init__(self, what: str, total: int) -> None:
        self._what = what
        self._free = total
        self._held: dict[str, int] = {}

    def take(self, account_id: str, amount: int) -> None:
        """Raises a `Refusal`. It blames the account only if the account holds a part."""
        held = self._held.get(account_id, 0)
        if held + amount > self._free:
            entry, cause = ("rate_limited", Cause.RATE) if held else _FULL
            detail = f"too many {self._what}: this account has {held}, and {self._free} are free"
            raise refusal(entry, detail, reason="over_capacity", cause=cause, retry_after=1)
        self._free -= amount
        self._held[account_id] = held + amount

    def give_back(self, account_id: str, amount: int) -> None:
        self._free += amount
        if left := self._held.pop(account_id, 0) - amount:
            self._held[account_id] = left


_FULL = "upstream_unavailable", Cause.OUTAGE
