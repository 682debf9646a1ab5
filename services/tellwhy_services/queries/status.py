"""What the gateway needs to know of incidents and blocked accounts, without a query per request."""

import time

from tellwhy_services.alerts.activity import Activities, is_for_key
from tellwhy_services.alerts.dark import joined, spells
from tellwhy_services.alerts.incident import Incident
from tellwhy_services.alerts.streaks import StreakFailure
from tellwhy_services.store import Store
from tellwhy_services.store.activity import read_connections, read_watched_accounts
from tellwhy_services.store.incidents import read_incidents

# With thousands of accounts failing, they are read less often, to take at most 0.5% of a core.
_REST_PER_CPU_S = 200


class StatusCache:
    """`refresh` blocks, and raises `StoreUnavailable`. The rest only reads memory."""

    def __init__(self, store: Store) -> None:
        self.incidents: list[Incident] = []
        self._store = store
        self._accounts, self._connections = Activities(), Activities()
        self._accounts_due = 0.0

    def refresh(self) -> None:
        with self._store.read() as db:
            self.incidents = read_incidents(db, only_open=True)
            if time.monotonic() >= self._accounts_due:
                started = time.thread_time()
                self._accounts, self._connections = read_watched_accounts(db), read_connections(db)
                rest_s = (time.thread_time() - started) * _REST_PER_CPU_S
                self._accounts_due = time.monotonic() + rest_s

    def incident_on(self, connection: str | None, model: str | None) -> Incident | None:
        """The open incident that has reached this model, errors before any other kind."""
        reaching = [one for one in self.incidents if one.reaches(connection, model)]
        return min(reaching, key=lambda one: one.kind != "errors", default=None)

    def blocked(self, account_id: str, key_id: str) -> StreakFailure | None:
        """That key's failure that cannot pass by itself, unless that is cleared or mended."""
        if (activity := self._accounts.get(("account", account_id))) is None:
            return None
        found = spells(activity, self._connections, dark_after_s=0)
        ongoing = (one for one in found if not (one.ended_at or one.imported))
        return joined(one for one in ongoing if is_for_key(one.work, key_id)).latest_lasting
