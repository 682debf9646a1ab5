"""Carry the current request into plain threads and thread pools, as asyncio does for tasks."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context, copy_context
from functools import cache, partial, wraps
from typing import Any

from tellwhy._context import current_request


@cache
def follow_threads() -> None:
    start = threading.Thread.start
    submit: Callable[..., Any] = ThreadPoolExecutor.submit

    @wraps(start)
    def start_in_request(self: threading.Thread) -> None:
        if current_request.get() is not None:
            self.run = partial(copy_context().run, self.run)  # type: ignore[method-assign]
        start(self)

    @wraps(submit)
    def submit_in_request(self: ThreadPoolExecutor, job: Any, /, *args: Any, **kwargs: Any) -> Any:
        if current_request.get() is None:
            return submit(self, job, *args, **kwargs)
        # The job belongs to the request. A worker thread that this call starts does not.
        return Context().run(submit, self, partial(copy_context().run, job), *args, **kwargs)

    threading.Thread.start = start_in_request  # type: ignore[method-assign]
    ThreadPoolExecutor.submit = submit_in_request  # type: ignore[assignment, method-assign]
