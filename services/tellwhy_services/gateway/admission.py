"""Who may come in: the key, then the subscription, then the rate limit."""

from collections.abc import Mapping

from tellwhy import Cause
from tellwhy_services.gateway.refusal import refusal
from tellwhy_services.store.accounts import SERVED, Account, Status

_ENTRY_OF_STATUS = {
    Status.PAST_DUE: "subscription_past_due",
    Status.CANCELLED: "subscription_cancelled",
}


def presented_key(headers: Mapping[bytes, bytes]) -> bytes:
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    bearer = token.strip() if scheme.lower() == b"bearer" else b""
    if key := bearer or headers.get(b"x-api-key", b"").strip():
        return key
    raise refusal("key_invalid", "the request has no Bearer key", reason="missing_key")


def check_subscription(account: Account) -> None:
    if account.status not in SERVED:
        entry = _ENTRY_OF_STATUS.get(account.status, "subscription_inactive")
        raise refusal(entry, f"the account's status is {account.status}")


def check_rate(wait_s: float | None) -> None:
    if wait_s is not None:
        detail = "the account is over gateway.rate_limit"
        raise refusal(
            "rate_limited",
            detail,
            reason="account_rate_limit",
            cause=Cause.RATE,
            retry_after=wait_s,
        )
