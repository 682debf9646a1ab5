"""The built-in events. Consumers depend on their names and properties, so these never change."""

from datetime import datetime

from tellwhy._runtime.events import Event


class CapExhausted(Event, name="pro_inference_cap_exhausted"):
    """A request was refused because the account's allowance is spent."""

    limit_usd: float | None
    trialing: bool


class AccountDark(Event, name="account_dark"):
    """An account keeps failing and has had no success since."""

    code: str
    failures: int
    since: datetime


class AccountRecovered(Event, name="account_recovered"):
    """A dark account had a success."""

    dark_for_s: float


class ConnectionDark(Event, name="connection_dark"):
    """An upstream connection keeps failing and has had no success since."""

    connection: str
    cause: str
    since: datetime


class ConnectionRecovered(Event, name="connection_recovered"):
    """A dark connection had a success."""

    connection: str
    dark_for_s: float
