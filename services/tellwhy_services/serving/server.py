"""What `tellwhy serve` runs: the gateway, the inspector and the jobs, from one config at a time."""

import asyncio
import contextlib
import signal
import socket
import sys
from collections.abc import Awaitable, Callable
from functools import partial
from multiprocessing.connection import Connection

from loguru import logger
from starlette.types import ASGIApp, Receive, Scope, Send

from tellwhy import describe_failure
from tellwhy_services import delivery
from tellwhy_services.alerts import watch
from tellwhy_services.errors import TellwhyError
from tellwhy_services.gateway.app import Gateway
from tellwhy_services.gateway.rate_limit import SharedLimit
from tellwhy_services.ingest import settling
from tellwhy_services.serving.http import HttpServer, listen, url_of
from tellwhy_services.serving.jobs import Job, Jobs
from tellwhy_services.serving.open_files import SocketBudget, plan_sockets
from tellwhy_services.serving.process import Process, Signal
from tellwhy_services.serving.workers import Supervisor, WorkerStatus
from tellwhy_services.settings import Settings, keep_restart_keys
from tellwhy_services.store import content_removal, encryption, retention

# A job that is cut off loses nothing: the next process takes up its work from the store.
_JOBS_STOP_WITHIN_S = 2


def serve(load: Callable[[], Settings], only: str | None = None, workers: int = 1) -> bool:
    """Until SIGTERM or SIGINT. False if records were lost. `load` is called again on SIGHUP.

    Whatever is wrong with the set-up raises `SetupError` first.
    """
    hang_up = Signal()
    signal.signal(signal.SIGHUP, lambda *_: hang_up.set())
    with Process.open(load()) as process:
        _Server(process, only).run(workers, load, hang_up)
    return not process.has_lost_records()


class _Server:
    """The main process. It serves the gateway itself, or supervises the workers that do."""

    def __init__(self, process: Process, only: str | None) -> None:
        self._process = process
        self._has_gateway, self._has_inspector = only != "inspector", only != "gateway"
        self._budget = plan_sockets(
            process.settings, gateway=self._has_gateway, inspector=self._has_inspector
        )
        self._jobs = Jobs()
        self._gateway: Gateway | None = None
        self._inspector: ASGIApp | None = None

    def run(self, workers: int, load: Callable[[], Settings], hang_up: Signal) -> None:
        process, settings = self._process, self._process.settings
        jobs, self._inspector = self._build(settings)
        work = self._prepare_gateway(workers) if self._has_gateway else process.run_inspector
        if self._inspector:
            limits, connections = settings.gateway, self._budget.inspector_connections
            listener = listen("inspector", settings.inspector.listen, limits.client_timeout_s)
            process.add(HttpServer("inspector", self._inspect, listener, limits, connections))
            if address := settings.inspector.grpc_listen:
                from tellwhy_services.ingest.grpc_receiver import GrpcReceiver

                process.while_serving.append(GrpcReceiver(address, self._inspect).run)
        process.while_serving.append(partial(self._keep_reloading, load, hang_up))
        with self._jobs.running(jobs, _JOBS_STOP_WITHIN_S):
            process.run(work)

    def _build(self, settings: Settings) -> tuple[list[Job], ASGIApp | None]:
        store = self._process.store
        modules = delivery, watch, retention, settling, content_removal
        jobs = [module.job(settings, store) for module in modules]
        if not self._has_inspector:
            return jobs, None
        from tellwhy_services.inspector.app import create_app

        return jobs, create_app(settings, store)

    def _inspect(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        assert self._inspector
        return self._inspector(scope, receive, send)

    def _prepare_gateway(self, workers: int) -> Callable[[], Awaitable[None]]:
        process, budget = self._process, self._budget
        settings = process.settings.with_value("gateway.max_requests", budget.requests)
        limits = settings.gateway
        # Built even if workers will serve it, so that a mistake is reported once and at once.
        self._gateway = gateway = Gateway(settings, process.store, process.recorder)
        listener = listen("gateway", limits.listen, limits.client_timeout_s)
        encryption.record_gateway_secrets(process.store)
        if workers > 1:
            process.urls["gateway"] = url_of(listener)
            work = partial(_run_worker, budget, SharedLimit())
            return lambda: process.run_workers(Supervisor(work, settings, workers, listener))
        server = HttpServer("gateway", gateway.app, listener, limits, budget.gateway_connections)
        process.add(server)
        return partial(process.run_gateway, gateway, server)

    async def _keep_reloading(self, load: Callable[[], Settings], hang_up: Signal) -> None:
        while True:
            await hang_up.wait()
            try:
                await self._reload(await asyncio.to_thread(load))
            except Exception as error:
                logger.opt(exception=None if isinstance(error, TellwhyError) else error).error(
                    "The config was not reloaded, and nothing has changed. {}",
                    describe_failure(error, type(error).__name__, 2000),
                )

    async def _reload(self, loaded: Settings) -> None:
        """Everything that can fail comes before the first thing that changes."""
        process = self._process
        settings, need_restart = keep_restart_keys(process.settings, loaded)
        jobs, inspector = await asyncio.to_thread(self._build, settings)
        if self._gateway:
            within_budget = settings.with_value("gateway.max_requests", self._budget.requests)
            if process.supervisor:
                self._gateway.check(within_budget)
                await process.supervisor.reload(within_budget)
            else:
                await self._gateway.reload(within_budget)
        self._inspector = inspector
        self._jobs.replace(jobs)
        process.use(settings)
        if need_restart:
            keys = ", ".join(need_restart)
            logger.warning("These keys keep their old values until a restart: {}.", keys)
        logger.info("The config was reloaded.")


def _run_worker(
    budget: SocketBudget,
    limit: SharedLimit,
    settings: Settings,
    listener: socket.socket,
    status: WorkerStatus,
    pipe: Connection,
) -> None:
    try:
        with Process.open(settings) as process:
            gateway = Gateway(settings, process.store, process.recorder, shared_limit=limit)
            limits, connections = settings.gateway, budget.gateway_connections
            server = HttpServer("gateway", gateway.app, listener, limits, connections, status)
            process.servers.append(server)
            process.while_serving.append(partial(_follow_supervisor, pipe, gateway, process))
            process.run(partial(process.run_gateway, gateway, server))
    except TellwhyError as error:
        logger.error("A worker cannot start. {}", describe_failure(error, max_length=400))
        sys.exit(2)
    sys.exit(1 if process.has_lost_records() else 0)


async def _follow_supervisor(pipe: Connection, gateway: Gateway, process: Process) -> None:
    loop, is_readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(pipe.fileno(), is_readable.set)
    try:
        # The pipe closes when the supervisor ends.
        with contextlib.suppress(EOFError, OSError):
            while await is_readable.wait():
                is_readable.clear()
                if pipe.poll():
                    await gateway.reload(settings := pipe.recv())
                    process.use(settings)
                    pipe.send(True)
    finally:
        loop.remove_reader(pipe.fileno())
