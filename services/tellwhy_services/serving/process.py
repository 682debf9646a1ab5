"""Runs the gateway, the inspector and their background work."""

import asyncio
import contextlib
import gc
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from loguru import logger

import tellwhy
from tellwhy_services import alerts, delivery
from tellwhy_services.errors import SetupError, TellwhyError
from tellwhy_services.gateway.app import Gateway
from tellwhy_services.gateway.rate_limit import SharedLimit
from tellwhy_services.serving.http import HttpServer, listen, new_event_loop, url_of
from tellwhy_services.serving.workers import supervise
from tellwhy_services.settings import Settings
from tellwhy_services.store import Store, open_store, retention
from tellwhy_services.store.recorder import Recorder
from tellwhy_services.store.rows import SERVICE

Job = Callable[[threading.Event], None]

_JOB_STOPS_WITHIN_S = 20


def serve(settings: Settings, only: str | None = None, workers: int = 1) -> None:
    """Until SIGTERM or SIGINT. Whatever is wrong with the set-up raises `SetupError` first."""
    limits = settings.gateway
    with _recording(settings) as (store, recorder):
        # Built even if workers will serve it, so that a mistake is told once and at once.
        gateway = None if only == "inspector" else Gateway(settings, store, recorder)
        jobs = [module.job(settings, store) for module in (delivery, alerts, retention)]
        servers = [] if only == "gateway" else [_inspector(settings, store)]
        urls = {server.name: server.url for server in servers}
        if gateway:
            listener = listen("gateway", limits.listen, limits.client_timeout_s)
            urls = {"gateway": url_of(listener), **urls}
            if workers > 1:
                gateway = None
                jobs.append(partial(supervise, _be_a_worker, workers, settings, listener))
            else:
                servers.append(HttpServer("gateway", gateway.app, listener, limits))
        with _in_threads(jobs, _JOB_STOPS_WITHIN_S + limits.grace_s):
            _run(servers, gateway, urls)


def _be_a_worker(settings: Settings, listener: socket.socket, limit: SharedLimit) -> None:
    try:
        with _recording(settings) as (store, recorder):
            gateway = Gateway(settings, store, recorder, shared_limit=limit)
            _run([HttpServer("gateway", gateway.app, listener, settings.gateway)], gateway, {})
    except TellwhyError as error:
        logger.error("A worker cannot start. {}", tellwhy.describe_failure(error, max_length=400))
        sys.exit(2)


@contextlib.contextmanager
def _recording(settings: Settings) -> Iterator[tuple[Store, Recorder]]:
    with open_store(settings) as store:
        recorder = Recorder(store)
        try:
            tellwhy.configure(
                SERVICE,
                span_processors=[recorder] if settings.gateway.store_spans else [],
                log_sinks=[recorder.add_log],
                event_sinks=[recorder.add_event],
            )
        except ValueError as error:
            raise SetupError(str(error)) from None
        with _in_threads([recorder.run], _JOB_STOPS_WITHIN_S):
            yield store, recorder
        tellwhy.flush()


def _inspector(settings: Settings, store: Store) -> HttpServer:
    from tellwhy_services.inspector.app import create_app

    app = create_app(settings, store)
    listener = listen("inspector", settings.inspector.listen, settings.gateway.client_timeout_s)
    return HttpServer("inspector", app, listener, settings.gateway)


def _run(servers: Sequence[HttpServer], gateway: Gateway | None, urls: dict[str, str]) -> None:
    stopping = asyncio.Event()

    def stop(number: int) -> None:
        # A service manager may signal a worker as well as its parent. Only Ctrl-C is impatient.
        if number == signal.SIGINT or not stopping.is_set():
            for server in servers:
                server.stop()
        if gateway:
            gateway.draining = True
        stopping.set()

    async def until_stopped() -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop, number)
        async with gateway.running() if gateway else contextlib.nullcontext():
            for name, url in urls.items():
                logger.info("The {} is at {}", name, url)
            await asyncio.gather(stopping.wait(), *(one.run_until_stopped() for one in servers))

    _allow_many_sockets()
    # What exists by now lives for ever, so no collection need look at it again.
    gc.freeze()
    with asyncio.Runner(loop_factory=new_event_loop) as runner:
        runner.run(until_stopped())


def _allow_many_sockets() -> None:
    """A stream holds two, and the usual soft limit is 1,024."""
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 1 << 16)), hard))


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
        for thread in threads:
            thread.join(patience_s)
