"""Several gateway processes on one socket, with one rate limit between them."""

import multiprocessing
import os
import signal
import socket
import threading
from collections.abc import Callable
from multiprocessing.process import BaseProcess

from loguru import logger

from tellwhy_services.gateway.rate_limit import SharedLimit
from tellwhy_services.settings import Settings

Work = Callable[[Settings, socket.socket, SharedLimit], None]

_CHECK_S = 1
# Not forked: this process has threads and open databases.
_processes = multiprocessing.get_context("spawn")


def supervise(
    work: Work, count: int, settings: Settings, listener: socket.socket, stop: threading.Event
) -> None:
    """Keep `count` workers running until `stop` is set, and then wait for them to finish."""
    limit = SharedLimit(settings.gateway.rate_limit)

    def start() -> BaseProcess:
        worker = _processes.Process(target=_work, args=(work, settings, listener, limit))
        worker.start()
        return worker

    workers = [start() for _ in range(count)]
    while not stop.wait(_CHECK_S):
        for index, worker in enumerate(workers):
            if not worker.is_alive():
                logger.error("A worker ended with code {}. Another starts.", worker.exitcode)
                workers[index] = start()
    listener.close()
    for worker in workers:
        worker.terminate()
    for worker in workers:
        worker.join()


def _work(work: Work, settings: Settings, listener: socket.socket, limit: SharedLimit) -> None:
    # Out of the terminal's reach, or Ctrl-C and our own signal would count as two.
    os.setpgrp()
    _end_with_parent(signal.SIGTERM)
    work(settings, listener, limit)


def _end_with_parent(number: int) -> None:
    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os.kill(os.getpid(), number)

    threading.Thread(target=watch, daemon=True).start()
