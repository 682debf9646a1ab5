"""Removes old records, by age and by size, in transactions too short to hold anyone up."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from filelock import FileLock, Timeout
from sqlalchemy import func, select

from tellwhy_services.background import repeat
from tellwhy_services.settings import Settings
from tellwhy_services.store.database import Store
from tellwhy_services.store.retention.sweeper import Sweeper

_SIZE_INTERVAL_S = 60
# Looking for old successes passes over every failure that is kept, so it is done less often.
_AGE_INTERVAL_S = 3600
_POSTGRES_LOCK = int.from_bytes(b"twsweep")


def job(settings: Settings, store: Store) -> Callable[[threading.Event], None]:
    def run(stop: threading.Event) -> None:
        sweeper = Sweeper(store, settings.retention, settings.analytics.sink_names(), stop)
        age_due = 0.0

        def step() -> None:
            nonlocal age_due
            with _alone(store) as is_alone:
                if is_alone and (now := time.time()) >= age_due:
                    sweeper.remove_expired(now)
                    age_due = now + _AGE_INTERVAL_S
                if is_alone:
                    sweeper.remove_excess()

        repeat("Removing old records", step, _SIZE_INTERVAL_S, stop)

    return run


@contextmanager
def _alone(store: Store) -> Iterator[bool]:
    """Two processes that measured the same excess would remove it twice."""
    if not store.path:
        with store.read() as db:
            yield bool(db.scalar(select(func.pg_try_advisory_xact_lock(_POSTGRES_LOCK))))
        return
    try:
        held = FileLock(f"{store.path}.retention.lock").acquire(blocking=False)
    except Timeout:
        yield False
    else:
        with held:
            yield True
