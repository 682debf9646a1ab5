"""Runs the gateway, the inspector and their background work, and ends them in good order."""

import asyncio
import contextlib
import gc
import math
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from functools import partial

from loguru import logger

import tellwhy
from tellwhy_services import alerts, delivery
from tellwhy_services.errors import SetupError, TellwhyError
from tellwhy_services.gateway.app import Gateway
from tellwhy_services.gateway.rate_limit import SharedLimit
from tellwhy_services.ingest import settling
from tellwhy_services.serving.http import HttpServer, listen, new_event_loop, url_of
from tellwhy_services.serving.open_files import SocketBudget, plan_sockets
from tellwhy_services.serving.workers import Supervisor, WorkerStatus
from tellwhy_services.settings import Settings
from tellwhy_services.store import Store, encryption, open_store, retention
from tellwhy_services.store.recorder import Recorder
from tellwhy_services.store.rows import SERVICE

Job = Callable[[threading.Event], None]

# From the end of the last request to the end of the process, whatever hangs.
_LAST_WRITES_S = 8
# A job that is cut off loses nothing: the next process takes up its work from the store.
_JOBS_STOP_WITHIN_S = 2


def serve(settings: Settings, only: str | None = None, workers: int = 1) -> bool:
    """Until SIGTERM or SIGINT. False if records were lost.

    Whatever is wrong with the set-up raises `SetupError` first.
    """
    with _Process.open(settings) as process:
        budget = plan_sockets(settings, gateway=only != "inspector", inspector=only != "gateway")
        jobs = [
            module.job(settings, process.store)
            for module in (delivery, alerts, retention, settling)
        ]
        if only == "inspector":
            work = process.run_inspector
        else:
            work = _prepare_gateway(process, budget, workers)
        if only != "gateway":
            process.add_inspector(budget.inspector_connections)
        with _in_threads(jobs, _JOBS_STOP_WITHIN_S):
            process.run(work)
    return not process.has_lost_records()


def _prepare_gateway(
    process: "_Process", budget: SocketBudget, workers: int
) -> Callable[[], Coroutine[None, None, None]]:
    limits = process.settings.gateway.model_copy(update={"max_requests": budget.requests})
    settings = process.settings.model_copy(update={"gateway": limits})
    # Built even if workers will serve it, so that a mistake is told once and at once.
    gateway = Gateway(settings, process.store, process.recorder)
    listener = listen("gateway", limits.listen, limits.client_timeout_s)
    encryption.record_gateway_secrets(process.store)
    process.urls["gateway"] = url_of(listener)
    if workers > 1:
        work = partial(_be_a_worker, settings, budget, SharedLimit())
        return lambda: process.run_workers(Supervisor(work, workers, listener))
    server = HttpServer("gateway", gateway.app, listener, limits, budget.gateway_connections)
    return partial(process.run_gateway, gateway, server)


def _be_a_worker(
    settings: Settings,
    budget: SocketBudget,
    limit: SharedLimit,
    listener: socket.socket,
    status: WorkerStatus,
) -> None:
    try:
        with _Process.open(settings) as process:
            gateway = Gateway(settings, process.store, process.recorder, shared_limit=limit)
            connections = budget.gateway_connections
            server = HttpServer(
                "gateway", gateway.app, listener, settings.gateway, connections, status
            )
            process.run(partial(process.run_gateway, gateway, server))
    except TellwhyError as error:
        logger.error("A worker cannot start. {}", tellwhy.describe_failure(error, max_length=400))
        sys.exit(2)
    sys.exit(1 if process.has_lost_records() else 0)


class _Process:
    """One process's store and servers, from its start to the signal, and then to its deadline."""

    def __init__(self, settings: Settings, store: Store) -> None:
        self.settings = settings
        self.store = store
        self.recorder = Recorder(store)
        self.urls: dict[str, str] = {}
        self._inspector: HttpServer | None = None
        self._supervisor: Supervisor | None = None
        self._servers: list[HttpServer] = []
        self._signal: int | None = None
        self._signalled: Callable[[], object] = lambda: None
        self._deadline = math.inf
        self._workers_lost_records = False

    @classmethod
    @contextlib.contextmanager
    def open(cls, settings: Settings) -> Iterator["_Process"]:
        with open_store(settings) as store:
            process = cls(settings, store)
            recorder = process.recorder
            try:
                tellwhy.configure(
                    SERVICE,
                    span_processors=[recorder] if settings.gateway.store_spans else [],
                    log_sinks=[recorder.add_log],
                    event_sinks=[recorder.add_event],
                )
            except ValueError as error:
                raise SetupError(str(error)) from None
            # Longer than the deadline, which reports a write that hangs.
            with _in_threads([recorder.run], 2 * _LAST_WRITES_S):
                yield process
            tellwhy.flush()

    def add_inspector(self, max_connections: int) -> None:
        from tellwhy_services.inspector.app import create_app

        app, limits = create_app(self.settings, self.store), self.settings.gateway
        listener = listen("inspector", self.settings.inspector.listen, limits.client_timeout_s)
        self._inspector = HttpServer("inspector", app, listener, limits, max_connections)
        self.urls["inspector"] = self._inspector.url

    def has_lost_records(self) -> bool:
        return self._workers_lost_records or bool(self.recorder.unwritten())

    def run(self, work: Callable[[], Coroutine[None, None, None]]) -> None:
        # Not the event loop's handlers: these still work while it is stuck, and after it has ended.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._on_signal)
        threading.Thread(target=self._exit_at_deadline, daemon=True).start()
        # What exists by now lives for ever, so no collection need look at it again.
        gc.freeze()
        # A request leaves no cycles. Records that wait for the store would only set off searches.
        gc.set_threshold(10_000)
        with asyncio.Runner(loop_factory=new_event_loop) as runner:
            runner.run(work())

    async def run_inspector(self) -> None:
        async with self._serving():
            await self._until_signalled()
            if self._inspector and self._signal == signal.SIGTERM:
                await self._inspector.drain()

    async def run_gateway(self, gateway: Gateway, server: HttpServer) -> None:
        async with gateway.running(), self._serving(server):
            await self._until_signalled()
            gateway.draining = True
            # Whoever presses Ctrl-C has no load balancer to wait for.
            if self._signal == signal.SIGTERM:
                await server.drain()

    async def run_workers(self, supervisor: Supervisor) -> None:
        async with self._serving():
            restarting = asyncio.create_task(supervisor.keep_running())
            number = await self._until_signalled()
            restarting.cancel()
            self._supervisor = supervisor
            supervisor.pass_on(number)
            # Each worker has the same deadline as ours, and must be let meet it first.
            patience_s = self._deadline - time.monotonic() + 1
            self._deadline += 3
            self._workers_lost_records = not await supervisor.wait_until_ended(patience_s)

    @contextlib.asynccontextmanager
    async def _serving(self, *servers: HttpServer) -> AsyncIterator[None]:
        self._servers = [*servers, self._inspector] if self._inspector else [*servers]
        async with asyncio.TaskGroup() as group:
            for server in self._servers:
                group.create_task(server.run_until_stopped())
            for name, url in self.urls.items():
                logger.info("The {} is at {}", name, url)
            yield
            for server in self._servers:
                server.stop()
        self._deadline = min(self._deadline, time.monotonic() + _LAST_WRITES_S)

    async def _until_signalled(self) -> int:
        signalled = asyncio.Event()
        self._signalled = partial(asyncio.get_running_loop().call_soon_threadsafe, signalled.set)
        while self._signal is None:
            await signalled.wait()
        return self._signal

    def _on_signal(self, number: int, _: object) -> None:
        if self._signal is None:
            self._signal = number
            self._deadline = time.monotonic() + self.settings.gateway.grace_s + _LAST_WRITES_S
            self._signalled()
        # A service manager may signal a worker as well as its parent. Only Ctrl-C is impatient.
        elif number == signal.SIGINT:
            for server in self._servers:
                server.stop(at_once=True)
            if self._supervisor:
                self._supervisor.pass_on(number)

    def _exit_at_deadline(self) -> None:
        while time.monotonic() < self._deadline:
            time.sleep(0.25)
        if unwritten := self.recorder.unwritten():
            level, outcome = "ERROR", f"{unwritten} records were not stored"
        else:
            level, outcome = "WARNING", "Every record was stored"
        text = f"Something still hangs, so the process ends without it. {outcome}."
        # The log may be what hangs.
        last_words = threading.Thread(target=logger.log, args=(level, text), daemon=True)
        last_words.start()
        last_words.join(0.5)
        os._exit(1 if self.has_lost_records() else 0)


@contextlib.contextmanager
def _in_threads(jobs: Sequence[Job], patience_s: float) -> Iterator[None]:
    stop = threading.Event()
    threads = [threading.Thread(target=job, args=(stop,), daemon=True) for job in jobs]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stop.set()
        deadline = time.monotonic() + patience_s
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))
