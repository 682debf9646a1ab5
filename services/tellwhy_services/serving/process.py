"""Runs the gateway, the inspector and their background work in one process."""

import asyncio
import contextlib
import signal
import threading
from collections.abc import Callable, Iterator, Sequence

from loguru import logger

import tellwhy
from tellwhy_services import delivery
from tellwhy_services.errors import SetupError
from tellwhy_services.gateway.app import Gateway
from tellwhy_services.inspector import alerts
from tellwhy_services.serving.http import HttpServer, listen, new_event_loop
from tellwhy_services.settings import Settings
from tellwhy_services.store import Store, open_store, retention
from tellwhy_services.store.recorder import Recorder
from tellwhy_services.store.rows import SERVICE

Job = Callable[[threading.Event], None]
_JOB_STOPS_WITHIN_S = 20


def serve(settings: Settings, only: str | None = None) -> None:
    """Until SIGTERM or SIGINT. Whatever is wrong with the set-up raises `SetupError` first."""
    with open_store(settings) as store:
        recorder = Recorder(store)
        _configure_telemetry(recorder)
        gateway = None if only == "inspector" else Gateway(settings, store, recorder)
        servers = [] if only == "gateway" else [_inspector(settings, store)]
        if gateway:
            listener = listen("gateway", settings.gateway.listen, settings.gateway.client_timeout_s)
            servers.insert(
                0, HttpServer("gateway", gateway.app, listener, settings.gateway.grace_s)
            )
        jobs = [module.job(settings, store) for module in (delivery, alerts, retention)]
        with (
            _in_threads([recorder.run]),
            _in_threads(jobs),
            asyncio.Runner(loop_factory=new_event_loop) as runner,
        ):
            runner.run(_until_stopped(servers, gateway))
        tellwhy.flush()


def _configure_telemetry(recorder: Recorder) -> None:
    try:
        tellwhy.configure(
            SERVICE,
            span_processors=[recorder],
            log_sinks=[recorder.add_log],
            event_sinks=[recorder.add_event],
        )
    except ValueError as error:
        raise SetupError(str(error)) from None


def _inspector(settings: Settings, store: Store) -> HttpServer:
    from tellwhy_services.inspector.app import create_app

    app = create_app(settings, store)
    listener = listen("inspector", settings.inspector.listen, settings.gateway.client_timeout_s)
    return HttpServer("inspector", app, listener, settings.gateway.grace_s)


async def _until_stopped(servers: Sequence[HttpServer], gateway: Gateway | None) -> None:
    def stop() -> None:
        if gateway:
            gateway.draining = True
        for server in servers:
            server.stop()

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop)
    async with gateway.running() if gateway else contextlib.nullcontext():
        for server in servers:
            logger.info("The {} is at {}", server.name, server.url)
        await asyncio.gather(*(server.run_until_stopped() for server in servers))


@contextlib.contextmanager
def _in_threads(jobs: Sequence[Job]) -> Iterator[None]:
    stop = threading.Event()
    threads = [threading.Thread(target=job, args=(stop,), daemon=True) for job in jobs]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stop.set()
        for thread in threads:
            thread.join(_JOB_STOPS_WITHIN_S)
