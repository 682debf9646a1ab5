"""The events that the alert job raises. Consumers depend on their names and properties."""

from datetime import datetime
from typing import Literal

from tellwhy import Event


class AccountDark(Event, name="account_dark"):
    """An account cannot get what it keeps asking for. An incident may explain that."""

    code: str
    failures: int
    since: datetime
    incident_id: str | None = None
    reason: str | None = None
    fault: str | None = None
    what_to_check: str | None = None


class AccountRecovered(Event, name="account_recovered"):
    """A dark account is `served` again, or else the cause is over and it has not called since."""

    dark_for_s: float
    served: bool = True
    incident_id: str | None = None
    fault: str | None = None


class ConnectionDark(Event, name="connection_dark"):
    """In an incident, a connection has served nothing for `alerts.dark_after`."""

    connection: str
    cause: str
    since: datetime
    incident_id: str | None = None
    fault: str | None = None


class ConnectionRecovered(Event, name="connection_recovered"):
    """A dark connection serves calls again, or its incident is over."""

    connection: str
    dark_for_s: float
    incident_id: str | None = None
    fault: str | None = None


class IncidentOpened(Event, name="incident_opened"):
    """A connection, or one model on it, is doing clearly worse than it usually does.

    `fault` is that of its present cause, and `faults` has every one that it has had.
    """

    incident_id: str
    kind: Literal["errors", "slow", "model_gone"]
    connection: str
    model: str | None
    cause: str
    reason: str | None
    fault: str
    faults: list[str]
    since: datetime
    requests: int
    accounts: int
    covered: int
    share: float
    usual_share: float | None
    first_output_s: float | None
    usual_first_output_s: float | None
    summary: str
    what_to_check: str | None


class IncidentUpdated(IncidentOpened, name="incident_updated"):
    """An incident has reached another model, has become much worse, or has another cause now."""

    change: Literal["wider", "worse", "cause"]


class IncidentResolved(IncidentOpened, name="incident_resolved"):
    """An incident is over. `duration_s` runs from its first harm to its last."""

    duration_s: float


ALERT_NAMES = tuple(
    event.event_name
    for event in (
        IncidentOpened,
        IncidentUpdated,
        IncidentResolved,
        AccountDark,
        AccountRecovered,
        ConnectionDark,
        ConnectionRecovered,
    )
)
