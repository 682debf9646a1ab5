"""One process's store and servers, from its start to a signal, and then to its deadline."""

import asyncio
import contextlib
import gc
import math
import os
import signal
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from functools import partial
from typing import Self

from loguru import logger

import tellwhy
from tellwhy_services.gateway.app import Gateway
from tellwhy_services.serving.http import HttpServer, new_event_loop
from tellwhy_services.serving.jobs import Jobs
from tellwhy_services.serving.workers import Supervisor
from tellwhy_services.settings import Settings
from tellwhy_services.store import Store, open_store
from tellwhy_services.store.recorder import Recorder
from tellwhy_services.store.rows import SERVICE

# From the end of the last request to the end of the process, whatever hangs.
_LAST_WRITES_S = 8


class Signal:
    """An event that a signal handler may set, even before the event loop runs or after it."""

    def __init__(self) -> None:
        self._is_set = False
        self._wake: Callable[[], object] | None = None

    def set(self) -> None:
        self._is_set = True
        if self._wake:
            self._wake()

    async def wait(self) -> None:
        """It clears the event again."""
        woken = asyncio.Event()
        self._wake = partial(asyncio.get_running_loop().call_soon_threadsafe, woken.set)
        try:
            if not self._is_set:
                await woken.wait()
        finally:
            self._wake = None
        self._is_set = False


class Process:
    """`while_serving` lists what runs beside the `servers`, and is cancelled once they stop."""

    def __init__(self, settings: Settings, store: Store) -> None:
        self.settings = settings
        self.store = store
        self.recorder = Recorder(store)
        self.urls: dict[str, str] = {}
        self.servers: list[HttpServer] = []
        self.while_serving: list[Callable[[], Coroutine[None, None, None]]] = []
        self.supervisor: Supervisor | None = None
        self._signal: int | None = None
        self._signalled = Signal()
        self._deadline = math.inf
        self._workers_lost_records = False

    @classmethod
    @contextlib.contextmanager
    def open(cls, settings: Settings) -> Iterator[Self]:
        with open_store(settings) as store:
            process = cls(settings, store)
            recorder = process.recorder
            tellwhy.configure(
                SERVICE,
                span_processors=[recorder] if settings.gateway.store_spans else [],
                log_sinks=[recorder.add_log],
                event_sinks=[recorder.add_event],
            )
            # Longer than the deadline, which reports a write that hangs.
            with Jobs().running([recorder.run], 2 * _LAST_WRITES_S):
                yield process
            tellwhy.flush()

    def add(self, server: HttpServer) -> None:
        """One whose address is announced in the log."""
        self.servers.append(server)
        self.urls[server.name] = server.url

    def use(self, settings: Settings) -> None:
        self.settings = settings
        for server in self.servers:
            server.limits = settings.gateway

    def has_lost_records(self) -> bool:
        return self._workers_lost_records or bool(self.recorder.unwritten())

    def run(self, work: Callable[[], Awaitable[None]]) -> None:
        async def main() -> None:
            await work()

        # Not the event loop's handlers: these still work while it is stuck, and after it has ended.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._on_signal)
        threading.Thread(target=self._exit_at_deadline, daemon=True).start()
        # What exists by now is permanent, so later garbage collections can skip it.
        gc.freeze()
        # A request leaves no reference cycles, so frequent collections would find nothing.
        gc.set_threshold(10_000)
        with asyncio.Runner(loop_factory=new_event_loop) as runner:
            runner.run(main())

    async def run_inspector(self) -> None:
        async with self._serving():
            await self._signalled.wait()
            if self._signal == signal.SIGTERM:
                await asyncio.gather(*(server.drain() for server in self.servers))

    async def run_gateway(self, gateway: Gateway, server: HttpServer) -> None:
        async with gateway.running(), self._serving():
            await self._signalled.wait()
            gateway.draining = True
            # Ctrl-C comes from a terminal, where there is no load balancer to wait for.
            if self._signal == signal.SIGTERM:
                await server.drain()

    async def run_workers(self, supervisor: Supervisor) -> None:
        self.supervisor = supervisor
        async with self._serving():
            restarting = asyncio.create_task(supervisor.keep_running())
            await self._signalled.wait()
            restarting.cancel()
            supervisor.pass_on(self._signal or signal.SIGTERM)
            # Each worker has the same deadline as ours, so ours moves behind theirs.
            patience_s = self._deadline - time.monotonic() + 1
            self._deadline += 3
            self._workers_lost_records = not await supervisor.wait_until_ended(patience_s)

    @contextlib.asynccontextmanager
    async def _serving(self) -> AsyncIterator[None]:
        async with asyncio.TaskGroup() as group:
            for server in self.servers:
                group.create_task(server.run_until_stopped())
            beside = [group.create_task(work()) for work in self.while_serving]
            for name, url in self.urls.items():
                logger.info("The {} is at {}", name, url)
            yield
            for task in beside:
                task.cancel()
            for server in self.servers:
                server.stop()
        self._deadline = min(self._deadline, time.monotonic() + _LAST_WRITES_S)

    def _on_signal(self, number: int, _: object) -> None:
        if self._signal is None:
            self._signal = number
            self._deadline = time.monotonic() + self.settings.gateway.grace_s + _LAST_WRITES_S
            self._signalled.set()
        # A service manager may signal a worker as well as its parent. So only Ctrl-C counts twice.
        elif number == signal.SIGINT:
            for server in self.servers:
                server.stop(at_once=True)
            if self.supervisor:
                self.supervisor.pass_on(number)

    def _exit_at_deadline(self) -> None:
        while time.monotonic() < self._deadline:
            time.sleep(min(max(self._deadline - time.monotonic(), 0), 1))
        if unwritten := self.recorder.unwritten():
            level, outcome = "ERROR", f"{unwritten} records were not stored"
        else:
            level, outcome = "WARNING", "Every record was stored"
        text = f"Something still hangs, so the process ends without it. {outcome}."
        # The log may be what hangs.
        logging = threading.Thread(target=logger.log, args=(level, text), daemon=True)
        logging.start()
        logging.join(0.5)
        os._exit(1 if self.has_lost_records() else 0)
