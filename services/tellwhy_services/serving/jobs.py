"""Background jobs, each in a thread, which a reload replaces one for one."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest

# It returns soon after the event is set.
Job = Callable[[threading.Event], None]


class Jobs:
    def __init__(self) -> None:
        self._stop = threading.Event()
        self._threads: list[threading.Thread] = []

    def replace(self, jobs: Sequence[Job]) -> None:
        """Each starts once the job that had its place has returned."""
        self._stop.set()
        self._stop = threading.Event()
        self._threads = [
            threading.Thread(target=_run_after, args=(previous, job, self._stop), daemon=True)
            for job, previous in zip_longest(jobs, self._threads)
        ]
        for thread in self._threads:
            thread.start()

    @contextlib.contextmanager
    def running(self, jobs: Sequence[Job], patience_s: float) -> Iterator[None]:
        self.replace(jobs)
        try:
            yield
        finally:
            self._stop.set()
            deadline = time.monotonic() + patience_s
            for thread in self._threads:
                thread.join(max(deadline - time.monotonic(), 0))


def _run_after(previous: threading.Thread | None, job: Job, stop: threading.Event) -> None:
    if previous:
        previous.join()
    job(stop)
