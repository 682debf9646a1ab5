"""What the alert job needs of some records: their streaks, and their calls by the minute."""

import time
from collections import defaultdict

from sqlalchemy import Connection

from tellwhy._internal import RequestRecord
from tellwhy_services.alerts.activity import Activities, subjects_of
from tellwhy_services.alerts.counts import Minute, count_calls, new_minute
from tellwhy_services.store.activity import read_for_update, write_activities
from tellwhy_services.store.call_counts import append_batches


class Observations:
    """Its size depends on the accounts, models and minutes, and not on the number of records."""

    def __init__(self) -> None:
        self._activities = Activities()
        self._taken_back: list[RequestRecord] = []
        self._live: defaultdict[int, Minute] = defaultdict(new_minute)
        self._imported: defaultdict[int, Minute] = defaultdict(new_minute)

    def add(self, record: RequestRecord, times: int = 1) -> None:
        """With `times` of -1, it takes back a record that was added before."""
        count_calls(record, self._imported if record.imported else self._live, times)
        if times > 0:
            self._activities.add(record)
        else:
            self._taken_back.append(record)

    def write(self, db: Connection) -> None:
        """The caller holds the aggregates lock. After a rollback, it can be called again."""
        append_batches(db, self._live, imported=False)
        append_batches(db, self._imported, imported=True)
        news, now = self._activities, time.time()
        stored = read_for_update(db, set(news).union(*map(subjects_of, self._taken_back)))
        for activity in stored.values():
            activity.clamp_future_times(now)
        # Taken back first, because a corrected failure has the time of the one that it replaces.
        unmatched = [fact for record in self._taken_back for fact in stored.take_back(record)]
        for subject, activity in news.items():
            stored[subject].merge(activity)
        stored.remove(unmatched)
        write_activities(db, stored.values())
