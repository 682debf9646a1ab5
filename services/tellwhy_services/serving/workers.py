"""Several gateway processes on one socket: what they know of each other, and who restarts them."""

import asyncio
import ctypes
import multiprocessing
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Self

from loguru import logger

from tellwhy_services.settings import Settings

_CHECK_S = 1
_FROZEN_AFTER_CHECKS = 60
_RELOAD_WITHIN_S = 30
# Workers report ten times a second. One that is later than this is not waited for.
_LATE_AFTER_S = 0.3
# Not forked: this process has threads and open databases.
_processes = multiprocessing.get_context("spawn")


class _Row(ctypes.Structure):
    _fields_ = (
        ("connections", ctypes.c_int64),
        ("reported_at", ctypes.c_double),
        ("probed_at", ctypes.c_double),
    )


class WorkerStatus:
    """One worker's row in a table that all can read. Only its owner writes a row."""

    def __init__(self, table: Sequence[_Row], index: int) -> None:
        self._rows = list(table)
        self._own = self._rows[index]
        self.has_peers = len(self._rows) > 1

    @classmethod
    def alone(cls) -> Self:
        return cls([_Row()], 0)

    @property
    def connections(self) -> int:
        """As last reported."""
        return int(self._own.connections)

    def report(self, connections: int) -> None:
        self._own.connections, self._own.reported_at = connections, time.monotonic()

    def note_probe(self) -> None:
        self._own.probed_at = time.monotonic()

    def was_probed(self, within_s: float) -> bool:
        """Whether any worker has had a request for `/readyz` in that time."""
        since = max(time.monotonic() - within_s, 0)
        return any(row.probed_at > since for row in self._rows)

    def has_more_than_its_share(self) -> bool:
        """Whether another worker is responsive and has clearly fewer connections."""
        fewer, awake_since = 0.95 * self._own.connections - 4, time.monotonic() - _LATE_AFTER_S
        return any(row.connections < fewer and row.reported_at > awake_since for row in self._rows)


# The last argument brings each new config, and takes the answer once that is in use.
Work = Callable[[Settings, socket.socket, WorkerStatus, Connection], None]


@dataclass
class _Worker:
    process: BaseProcess
    pipe: Connection
    reported_at: float = 0
    silent_checks: int = 0


class Supervisor:
    """Keeps `count` processes doing `work`, and replaces one that ends or freezes."""

    def __init__(self, work: Work, settings: Settings, count: int, listener: socket.socket) -> None:
        self._work = work
        self._settings = settings
        self._listener = listener
        self._table = _processes.RawArray(_Row, count)
        self._workers = [self._start(index) for index in range(count)]

    async def keep_running(self) -> None:
        """Until it is cancelled."""
        while True:
            await asyncio.sleep(_CHECK_S)
            for index, worker in enumerate(self._workers):
                if not worker.process.is_alive():
                    code = worker.process.exitcode
                    logger.error("A worker ended with code {}. Another starts.", code)
                    self._workers[index] = self._start(index)
                elif self._is_frozen(worker, self._table[index]):
                    logger.error("A worker has done nothing for a minute, so it is killed.")
                    worker.process.kill()

    async def reload(self, settings: Settings) -> None:
        """Every worker gets these very settings, and so does any that replaces one."""
        self._settings = settings
        sending = (asyncio.to_thread(_send_and_wait, one.pipe, settings) for one in self._workers)
        for worker, has_reloaded in zip(
            list(self._workers), await asyncio.gather(*sending), strict=True
        ):
            if not has_reloaded and worker.process.is_alive():
                logger.error("A worker did not take the new config, so it is replaced.")
                worker.process.terminate()

    def pass_on(self, number: int) -> None:
        """Give every worker the signal that stops us."""
        self._listener.close()
        for worker in self._workers:
            if worker.process.is_alive() and worker.process.pid:
                os.kill(worker.process.pid, number)

    async def wait_until_ended(self, timeout_s: float) -> bool:
        """Kills what is left after `timeout_s`. False if a worker may have lost records."""
        processes = [worker.process for worker in self._workers]
        deadline = time.monotonic() + timeout_s
        while any(process.is_alive() for process in processes) and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        for process in processes:
            if process.is_alive():
                logger.error("A worker did not stop, so it is killed. Its last records are lost.")
                process.kill()
        # A worker that died of the signal had no handler yet, so it had served no request.
        return all(one.exitcode in (0, -signal.SIGTERM, -signal.SIGINT) for one in processes)

    def _start(self, index: int) -> _Worker:
        ours, theirs = _processes.Pipe()
        arguments = (self._work, self._settings, self._listener, self._table, index, theirs)
        process = _processes.Process(target=_run_worker, args=arguments, daemon=True)
        process.start()
        theirs.close()
        return _Worker(process, ours)

    def _is_frozen(self, worker: _Worker, row: _Row) -> bool:
        # Checks are counted rather than seconds, so that a machine's resume kills no worker.
        is_silent = row.reported_at == worker.reported_at
        worker.silent_checks = worker.silent_checks + 1 if is_silent else 0
        worker.reported_at = row.reported_at
        return worker.silent_checks >= _FROZEN_AFTER_CHECKS


def _send_and_wait(pipe: Connection, settings: Settings) -> bool:
    try:
        pipe.send(settings)
        return pipe.poll(_RELOAD_WITHIN_S) and pipe.recv()
    except (OSError, EOFError):
        return False


def _run_worker(
    work: Work,
    settings: Settings,
    listener: socket.socket,
    table: Sequence[_Row],
    index: int,
    pipe: Connection,
) -> None:
    # The supervisor reads the config for all.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    # In its own process group, or Ctrl-C and the supervisor's signal would count as two.
    os.setpgrp()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    work(settings, listener, WorkerStatus(table, index), pipe)


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)
