"""The door for tasks, cron jobs and scripts."""

import asyncio
import inspect
import math
import sys
import uuid
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, TypeVar, cast

from opentelemetry import trace
from opentelemetry.trace import SpanKind
from wrapt import register_post_import_hook

from tellwhy import _attributes as attributes
from tellwhy._errors.context import request_id as current_request_id
from tellwhy._runtime.export import flush_early, may_end_abruptly
from tellwhy._runtime.state import RUNTIME, warn
from tellwhy._scrubbing import scrubbed_excerpt
from tellwhy._verdict.wording import Plan
from tellwhy._work.http import USABLE_ID
from tellwhy._work.lifecycle import Lifecycle
from tellwhy._work.work import Work, account_id_for, current_work

Function = TypeVar("Function", bound=Callable[..., Any])

_CELERY_HEADER = "tellwhy_request_id"
_CELERY_SIGNALS = ("Retry", "Ignore")
_tracer = trace.get_tracer("tellwhy")


def job(name: str, *, account: str | None = None, request_id: str | None = None) -> "Job":
    """One piece of work outside a request, as a context manager or a decorator, sync or async.

    It fails if it raises, or if its last model call failed. Its exception goes on to the caller.
    Without a `request_id`, it has that of the request which runs it or queued its Celery task.
    """
    if not isinstance(name, str) or not name.strip():
        raise TypeError('job needs a name: with tellwhy.job("nightly-digest").')
    return Job(name, account, request_id)


class Job:
    def __init__(self, name: str, account: str | None, request_id: str | None) -> None:
        self._arguments = name, account, request_id

    def __call__(self, function: Function) -> Function:
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError("job cannot decorate a generator. Put it around the loop over it.")

        @wraps(function)
        def run(*args: Any, **kwargs: Any) -> Any:
            with Job(*self._arguments):
                return function(*args, **kwargs)

        @wraps(function)
        async def run_async(*args: Any, **kwargs: Any) -> Any:
            async with Job(*self._arguments):
                return await function(*args, **kwargs)

        return cast("Function", run_async if inspect.iscoroutinefunction(function) else run)

    def __enter__(self) -> None:
        name, account, request_id = self._arguments
        if not RUNTIME.configuration and RUNTIME.is_due("job without configure", every_s=math.inf):
            warn("tellwhy.job leaves no record in this process. Call tellwhy.configure first.")
        work = _new_work(account, str(request_id or current_request_id() or _id_of_celery_task()))
        known = {attributes.REQUEST_ID: work.id, attributes.WORK: "job"}
        if work.client_request_id:
            known[attributes.CLIENT_REQUEST_ID] = work.client_request_id
        self._lifecycle = Lifecycle(work)
        # A span takes its request id from the current work.
        token = current_work.set(work)
        self._lifecycle.open_span(_tracer, name, SpanKind.CONSUMER, known)
        current_work.reset(token)
        self._lifecycle.__enter__()

    def __exit__(self, kind: type[BaseException] | None, error: Any, _traceback: object) -> None:
        lifecycle = self._lifecycle
        try:
            if kind and kind.__module__ == "celery.exceptions" and kind.__name__ in _CELERY_SIGNALS:
                # Celery's control-flow exceptions carry the real error, if any, in `exc`.
                error = getattr(error, "exc", None)
            if isinstance(error, Exception):
                lifecycle.caught(error, propagates=True)
            lifecycle.is_cancelled = not isinstance(error, Exception | SystemExit | None)
            lifecycle.end()
        finally:
            lifecycle.__exit__(kind)
        flush_early()

    async def __aenter__(self) -> None:
        self.__enter__()

    async def __aexit__(self, kind: type[BaseException] | None, error: Any, traceback: Any) -> None:
        self.__exit__(kind, error, traceback)
        if may_end_abruptly() and not current_work.get():
            await asyncio.to_thread(flush_early)


def _new_work(account: str | None, request_id: str) -> Work:
    work = Work(request_id)
    if not USABLE_ID.fullmatch(request_id):
        work.id, work.client_request_id = str(uuid.uuid4()), scrubbed_excerpt(request_id)
    if outer := current_work.get():
        work.catalogue, work.secrets = outer.catalogue, outer.secrets
        work.account_id, work.own_key, work.plan = outer.account_id, outer.own_key, outer.plan
        if work.id == outer.id:
            work.announced_caps = outer.announced_caps
    if account is not None and account_id_for(account) != work.account_id:
        work.account_id, work.own_key, work.plan = account_id_for(account), False, Plan()
    return work


def _celery_request() -> Any:
    task = getattr(sys.modules.get("celery"), "current_task", None)
    return task.request if task else None


def _id_of_celery_task() -> object:
    """A task's own id is the same in each retry, so all retries share one request id."""
    request = _celery_request()
    return (request and (request.get(_CELERY_HEADER) or request.id)) or uuid.uuid4()


@cache
def watch_celery() -> None:
    register_post_import_hook(
        lambda signals: signals.before_task_publish.connect(_send_request_id), "celery.signals"
    )


def _send_request_id(headers: dict[str, Any] | None = None, **_: object) -> None:
    if RUNTIME.configuration and headers is not None:
        request = _celery_request()
        if known := current_request_id() or (request and request.get(_CELERY_HEADER)):
            headers.setdefault(_CELERY_HEADER, known)
